"""The GPU as a device: which one, its memory, transfers and graphs."""

import gc
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import poptorch
from cuda.gpu import counter, needs_gpu, simulator
from harness import assert_close, random, run, step
from onnx_models import with_weight
from training.driver import Regression, op, variable
from tremula import Code, Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer

pytestmark = needs_gpu


def layer():
    module = Module()
    x = module.main.add_input((3, 3), "f")
    module.main.set_outputs([op("Tanh", op("MatMul", x, variable(module, random(3, 3))))])
    return module


@pytest.mark.parametrize("check", [False, True])
def test_replayed_steps_follow_pytorch(check):
    """With checks, the weights change places with their shadows after each run."""
    model, data = Regression(), random(40, 4, 3)
    optimizer = Optimizer(Method.SGD, [Group(model.weights, {"learning_rate": 0.01})])
    train = model.train(optimizer, [Anchor("loss", model.loss)], check=check, iterations=8)
    w, b = (torch.tensor(x.data, requires_grad=True) for x in model.weights)
    losses, judge = [], torch.optim.SGD([w, b], lr=0.01)
    for x in torch.tensor(data):
        judge.zero_grad()
        (loss := (x @ w + b).square().sum()).backward()
        judge.step()
        losses.append(loss.item())
    actual = np.concatenate([train(x=part)["loss"].ravel() for part in np.split(data, 5)])
    assert_close(actual, np.float32(losses), 1e-4)


def test_transfers_that_outgrow_the_ring():
    module, x = Module(), np.arange(34 << 20, dtype=np.int32)
    module.main.set_outputs([module.main.add_input(x.shape, x.dtype)])
    assert np.array_equal(run(module, x)[0], x)


def test_later_runs_replay_a_graph_and_nothing_leaks():
    gc.collect()
    replays, allocations = counter("simulated_replays"), counter("simulated_allocations")
    before, session = (replays.value, allocations.value), Session(layer())
    for _ in range(4):
        step(session, random(3, 3))
    del session
    assert (replays.value, allocations.value) == (before[0] + 3, before[1])


def test_running_out_of_memory_gives_the_bytes():
    module = Module()
    x = module.main.add_variable((2**38,), "f")
    op("Neg", x, in_place=True)
    with pytest.raises(
        Error, match=rf"{2**40} bytes are needed, and \d+ of \d+ are free"
    ) as caught:
        Session(module)
    assert caught.value.code == Code.OUT_OF_MEMORY


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cuda:99")
    with pytest.raises(Error, match="cuda:99"):
        Session(Module())


@pytest.mark.parametrize("setting", ["SIMULATOR_FAULTS=recording", "TREMULA_CUDA_GRAPHS=0"])
def test_plain_launches_take_the_place_of_a_graph(setting, monkeypatch):
    replays = counter("simulated_replays")
    monkeypatch.setenv(*setting.split("="))
    before, session = replays.value, Session(layer())
    for seed in range(6):
        x = random(3, 3, seed=seed)
        assert_close(step(session, x)[0], np.tanh(x @ random(3, 3)))
    assert replays.value == before


def test_dropout_draws_anew_within_one_graph(monkeypatch):
    def results():
        torch.manual_seed(0)
        layers = [part for _ in range(3) for part in (nn.Linear(8, 8), nn.Dropout())]
        predict = poptorch.inferenceModel(nn.Sequential(*layers))
        return torch.stack([predict(torch.ones(4, 8)) for _ in range(4)])

    before = simulator() and counter("simulated_replays").value
    actual = results()
    assert not simulator() or counter("simulated_replays").value == before + 3
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
    torch.testing.assert_close(actual, results())
    assert not torch.equal(actual[2], actual[3])


def test_the_thread_keeps_its_own_device(monkeypatch):
    counter("simulated_last_gpu")
    monkeypatch.setenv("TREMULA_DEVICE", "cuda:1")
    seen, current = [], simulator().simulated_current_gpu
    session = Session(layer())
    seen.append(current())
    session.run((random(3, 3), lambda replica, data: seen.append(current())))
    seen.append(current())
    del session
    assert [*seen, current()] == [-1] * 4


@pytest.mark.parametrize(("rank", "gpu"), [(1, 1), (2, 0)])
def test_a_job_s_processes_take_the_gpus_in_turn(rank, gpu, monkeypatch):
    last = counter("simulated_last_gpu")
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "SIZE": 4}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    Session(layer())
    assert last.value == gpu


def test_a_missing_driver_is_named(monkeypatch):
    counter("simulated_last_gpu")
    monkeypatch.setenv("SIMULATOR_FAULTS", "driver")
    with pytest.raises(Error, match="no NVIDIA driver"):
        Session(Module())


def test_pytorch_s_libraries_are_the_ones_loaded():
    script = """if True:
        import tremula._ir, tremula._session
        tremula._session.Session(tremula._ir.Module())
        import torch
        print(torch.backends.cudnn.version(), open("/proc/self/maps").read())"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    paths = {word for word in printed.split() if "libcudnn.so" in word}
    assert len(paths) == 1 and "nvidia/cudnn" in paths.pop()


def test_the_command_finds_the_gpu(tmp_path):
    onnx.save(with_weight(random(3)), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", random(3))
    subprocess.run(["tremula", "run", "m.onnx", "x.npy", "-o", "y.npy"], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy"), 2 * random(3))
