"""What is particular to the GPU. tests/cuda/run runs these, and the shared tests, on it."""

import ctypes
import gc
import os

import numpy as np
import pytest
import torch
from torch import nn

import poptorch
from harness import assert_close, random, run, step
from networks import Network
from training.driver import Regression, op, variable
from tremula import Code, Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer

pytestmark = pytest.mark.skipif(os.getenv("TREMULA_DEVICE") != "cuda", reason="see tests/cuda/run")


def counter(name):
    try:
        return ctypes.c_long.in_dll(ctypes.CDLL("libtremula_cuda.so"), name)
    except (OSError, ValueError):
        pytest.skip("only the simulator counts this")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70, 19), [1]),
        ((5, 3000), [1]),
        ((900, 37), [0]),
        ((300, 3), [0]),
        ((6, 40, 5, 21), [1, 3]),
        ((70000,), [0]),
    ],
)
def test_threads_share_reductions(shape, axes):
    module, x = Module(), random(*shape)
    given, listed = module.main.add_input(shape, x.dtype), module.main.add_constant(axes)
    module.main.set_outputs(
        [op("Sub", given, op("ReduceMean", given, listed)), op("ReduceMax", given, listed)]
    )
    centred, peaks = run(module, x)
    assert_close(centred, x - x.mean(tuple(axes), float, keepdims=True).astype("f"), atol=1e-5)
    assert_close(peaks, x.max(tuple(axes), keepdims=True))


def test_a_scatter_keeps_its_order():
    module, updates = Module(), random(500, 3)
    indices = np.random.default_rng(0).integers(-40, 40, (500, 3))
    inputs = [module.main.add_input(x.shape, x.dtype) for x in (indices, updates)]
    base = module.main.add_constant(expected := np.zeros((40, 3), "f"))
    module.main.set_outputs([op("ScatterElements", base, *inputs, axis=0)])
    for row, values in zip(indices, updates, strict=True):
        expected[row, range(3)] = values
    assert_close(run(module, indices, updates)[0], expected)


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed):
    network = Network(seed)
    network.check(network.grow(4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_operands_reach_the_libraries(dtype, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.Flatten(), nn.Linear(400, 8)).to(dtype)
    x = torch.randn(4, 8, 5, 5).to(dtype)
    predict, programs = poptorch.inferenceModel(model), {}
    actual = predict(x).float()
    Session(predict._executable.program.step.module, on_program=programs.__setitem__)
    calls = [line for line in programs["fuse"].splitlines() if "= Gpu" in line]
    assert len(calls) == 2 and not any("float32" in line.partition("=")[2] for line in calls)
    torch.testing.assert_close(actual, model.float()(x.float()), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("disabled", "kernels"), [((), 0), (("bias",), 1)])
def test_a_bias_is_an_epilogue(disabled, kernels):
    module, programs, values = Module(), {}, (random(5, 7), random(7, 3), random(3))
    module.main.set_outputs(
        [op("Gemm", *(module.main.add_input(x.shape, x.dtype) for x in values))]
    )
    (y,) = run(module, *values, disabled_passes=disabled, on_program=programs.__setitem__)
    assert_close(y, values[0] @ values[1] + values[2])
    assert programs["fuse"].count("Kernel") == kernels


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


def test_transfers_larger_than_the_ring():
    module, x = Module(), np.arange(34 << 20, dtype=np.int32)
    module.main.set_outputs([module.main.add_input(x.shape, x.dtype)])
    assert np.array_equal(run(module, x)[0], x)


def test_later_runs_replay_a_graph_and_nothing_leaks():
    gc.collect()
    replays, allocations = counter("simulated_replays"), counter("simulated_allocations")
    before, module = (replays.value, allocations.value), Module()
    x = module.main.add_input((3, 3), "f")
    module.main.set_outputs([op("Tanh", op("MatMul", x, variable(module, random(3, 3))))])
    session = Session(module)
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
