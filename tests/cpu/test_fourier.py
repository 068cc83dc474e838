"""Fourier transforms against NumPy's and PyTorch's, at lengths that reach each method."""

import logging

import numpy as np
import pytest
import torch

from harness import random, run
from tremula._ir import Module

RADICES = [1, 2, 3, 4, 6, 8, 15, 64, 127, 254, 400, 1001, 2048]
LARGE_PRIMES = [131, 2 * 1031]
LONG = 3 << 15


@pytest.fixture(autouse=True)
def _on_threads(monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1].astype(float) if x.shape[-1] == 2 else 0)


def assert_like(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def check(lengths, signals, dtype=np.float32, tolerance=2e-6):
    """Each kind of transform, of signals that are longer than the length, shorter, or as long."""
    kinds = [
        (np.fft.fft, 2, {}),
        (np.fft.fft, 1, {}),
        (np.fft.ifft, 2, {"inverse": 1}),
        (np.fft.rfft, 1, {"onesided": 1}),
        (np.fft.irfft, 2, {"inverse": 1, "onesided": 1}),
    ]
    module, feeds, outputs, expected = Module(), [], [], []
    graph = module.main
    for i, length in enumerate(lengths):
        for j, (judge, parts, attributes) in enumerate(kinds):
            given = [length, length + 3, length * 2 // 3 + 1][(i + j) % 3]
            feeds.append(x := random(signals, given, parts, dtype=dtype, seed=j))
            operands = [graph.add_input(x.shape, dtype), graph.add_constant(length, np.int64)]
            outputs += graph.add_op("DFT", operands, attributes).outputs
            expected.append(judge(as_complex(x), length))
    graph.set_outputs(outputs)
    for actual, wanted in zip(run(module, *feeds), expected, strict=True):
        assert_like(as_complex(actual), wanted, tolerance)


@pytest.mark.usefixtures("each_instruction_set")
def test_each_radix():
    check(RADICES, signals=37)


@pytest.mark.usefixtures("device")
def test_each_back_end():
    check([1, 6, 67, 131, 400], signals=2)


def test_large_primes_and_long_signals():
    check([*LARGE_PRIMES, LONG], signals=2)


def test_float64():
    check([6, 131, 400], signals=5, dtype=np.float64, tolerance=1e-14)


def test_a_nan_stays_in_its_signal():
    x = torch.from_numpy(random(20, 96))
    x[3, 5] = torch.nan
    y = torch.compile(lambda x: torch.fft.rfft(x).abs(), backend="tremula")(x)
    assert y.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.irfft(torch.fft.rfft(x, n=50) * (1 + 2j), n=36),
        lambda x: torch.fft.irfft(torch.fft.rfft(x, n=45) * (1 + 2j), n=131),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)[:, :5, :7], x.shape[1:]),
        lambda x: torch.stft(x[:, 0], 20, 5, window=x[0, 1, :20], return_complex=True).imag,
    ],
)
def test_gradients_with_any_number_of_signals(function, caplog):
    torch.compiler.reset()
    caplog.set_level(logging.INFO, "tremula")
    compiled = torch.compile(function, backend="tremula")
    for batch in 2, 3, 19:
        x, found = torch.from_numpy(random(batch, 12, 40)).requires_grad_(), []
        for call in compiled, function:
            y = call(x)
            weights = torch.arange(y.numel()).cos().view(y.shape)
            found.append((y, *torch.autograd.grad(y, x, weights)))
        for actual, expected in zip(*found, strict=True):
            assert_like(actual.detach().numpy(), expected.detach().numpy(), 1e-5)
    assert "runs in PyTorch" not in caplog.text
