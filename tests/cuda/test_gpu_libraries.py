"""Products, convolutions and attention, which cuBLASLt and cuDNN do."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poptorch
from cuda.gpu import counter, needs_gpu, program_of
from harness import assert_close, random, run
from networks import Network
from training.driver import op
from tremula._ir import Module
from tremula._session import Session

pytestmark = needs_gpu


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed):
    network = Network(seed)
    network.check(network.grow(4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_operands_reach_the_libraries(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.Flatten(), nn.Linear(400, 8)).to(dtype)
    x = torch.randn(4, 8, 5, 5).to(dtype)
    predict = poptorch.inferenceModel(model)
    actual = predict(x).float()
    calls = [line for line in program_of(predict) if "= Gpu" in line]
    assert len(calls) == 2 and all(re.search("of b?float16", line) for line in calls)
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


def compare(model, x, calls=3, tolerance=1e-4):
    """Gives the wrapper. Its later calls replay a graph."""
    predict = poptorch.inferenceModel(model)
    for _ in range(calls):
        torch.testing.assert_close(predict(x), model(x), rtol=tolerance, atol=tolerance)
    return predict


def convolution():
    return nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.Tanh()), torch.randn(2, 8, 6, 6)


def test_a_convolution_is_replayed_in_the_default_precision(monkeypatch):
    monkeypatch.delenv("TREMULA_TF32")
    model, x = convolution()
    compare(nn.Sequential(model, nn.Linear(6, 8)), x, tolerance=5e-3)


@pytest.mark.parametrize(
    ("setting", "note"),
    [("TREMULA_TF32=1", 0), ("TREMULA_TF32=0", 9), ("TREMULA_DETERMINISTIC=0", 4)],
)
def test_the_engine_suits_the_settings(setting, note, monkeypatch):
    """The notes are cuDNN's for tensor cores, for a plain engine, and for not repeating."""
    used = counter("simulated_engine_note")
    monkeypatch.setenv(*setting.split("="))
    compare(*convolution())
    assert used.value == note


@pytest.mark.parametrize("fault", ["engines", "epilogue"])
def test_what_a_library_refuses_is_done_another_way(fault, monkeypatch):
    counter("simulated_engine_note")
    monkeypatch.setenv("SIMULATOR_FAULTS", fault)
    network = Network(0)
    network.check(network.convolve(network.leaf(2, 4, 6, 6), 8, 3, pad=1))
    compare(nn.Linear(6, 8), torch.randn(4, 6))


def test_a_batch_of_more_matrices_than_a_grid_holds():
    module, x = Module(), random(65540, 2, 2)
    given = module.main.add_input(x.shape, x.dtype)
    module.main.set_outputs([op("MatMul", given, given)])
    assert_close(run(module, x)[0], x @ x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_layer_is_one_call(dtype):
    predict = compare(nn.Linear(16, 8).to(dtype), torch.randn(4, 16).to(dtype), tolerance=2e-2)
    program = "".join(program_of(predict))
    assert "GpuProduct" in program and "Kernel" not in program and "float32" not in program


class Attention(nn.Module):
    def __init__(self, shapes, dtype=torch.float32, **options):
        super().__init__()
        self.operands = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)
        self.options = options

    def forward(self, weights):
        y = F.scaled_dot_product_attention(*self.operands, enable_gqa=True, **self.options)
        return y, poptorch.identity_loss((y * weights).float(), "sum")


def train_once(model, weights):
    """The wrapper, and the result with the weights after a step of 1."""
    train = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))
    return train, [train(weights)[0], *(x.detach() for x in model.parameters())]


def assert_trains_as_pytorch(model, weights, tolerance):
    y, loss = model(weights)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    expected = [y, *(x - dx for x, dx in zip(model.parameters(), gradients, strict=True))]
    train, actual = train_once(model, weights)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return [line for line in program_of(train) if "= GpuProduct" in line]


def test_every_product_of_narrow_attention_is_narrow():
    model = Attention([(1, 2, 16, 8)] * 3, torch.bfloat16)
    products = assert_trains_as_pytorch(model, torch.randn(16, 8).bfloat16(), 5e-2)
    assert len(products) == 7 and all("of bfloat16" in line for line in products)


@pytest.mark.parametrize("keys", [200, 700])
def test_causal_attention_takes_queries_in_blocks(keys):
    model = Attention([(1, 2, 520, 4), (1, 1, keys, 4), (1, 1, keys, 2)], is_causal=True)
    assert len(assert_trains_as_pytorch(model, torch.randn(520, 2), 1e-4)) == 3 * 7


def test_blocks_drop_what_the_cpu_drops(monkeypatch):
    found = []
    for device in "cuda", "cpu":
        monkeypatch.setenv("TREMULA_DEVICE", device)
        torch.manual_seed(0)
        model = Attention([(1, 1, 300, 2)] * 3, is_causal=True, dropout_p=0.3)
        found.append(train_once(model, torch.randn(300, 2))[1])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_attention_s_memory_is_not_quadratic():
    module, shape = Module(), (1, 8, 8192, 16)
    module.main.set_outputs([op("Attention", *(module.main.add_input(shape, "f") for _ in "qkv"))])
    assert Session(module).working_bytes < 8 * 8192**2 * 4 / 3


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(4096, 4096), (4096, 4096)),
        (lambda: nn.Conv2d(256, 256, 3, padding=1), (32, 256, 56, 56)),
        (lambda: nn.TransformerEncoderLayer(512, 8, batch_first=True).eval(), (2, 4096, 512)),
    ],
)
def test_large_layers(make, shape):
    compare(make(), torch.randn(shape), calls=2, tolerance=1e-3)
