"""`torch.compile` on sizes and floats that change, against eager PyTorch."""

import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tremula import _core
from tremula.torch.compiled import Compiled
from tremula.torch.errors import Error
from tremula.torch.signatures import Axes, Varying


@pytest.fixture
def check(caplog):
    """Compares results, strides and changed arguments. Gives the number of executables."""

    def run(function, calls, dynamic=True):
        torch.compiler.reset()
        caplog.set_level(logging.DEBUG, "tremula")
        compiled = torch.compile(function, backend="tremula", dynamic=dynamic)
        for args in calls:
            copies = [x.clone() if torch.is_tensor(x) else x for x in args]
            with torch.no_grad():
                actual, expected = compiled(*args), function(*copies)
            assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)
            assert_close(list(args), copies)
        return [entry[:2] for entry in caplog.record_tuples].count(("tremula", logging.DEBUG))

    return run


def attend(x):
    q = x.unflatten(-1, (2, -1)).transpose(1, 2)
    rotated = torch.cat([-q[..., 4:], q[..., :4]], -1) * torch.arange(x.shape[1])[:, None].cos()
    y = F.scaled_dot_product_attention(rotated, q, q, is_causal=True)
    return y.transpose(1, 2).flatten(2)


def overwrite(x):
    x[:, 1:].mul_(2)
    x[:, -1] = x.shape[1]
    return x.mT


ON_SEQUENCES = {
    "attention": attend,
    "encoder layer": nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(),
    "views": lambda x: (x[:, 1:], x[:, -1], x.sin().mT[1:], x.cos().unfold(1, 3, 2)),
    "a size as a result": lambda x: (x + 1, 2 * x.shape[1] + 1),
    "sizes as numbers": lambda x: x / math.sqrt(x.shape[1]) + x.shape[0] ** -0.5 - x.shape[1],
    "rounded sizes": lambda x: x[:, : math.ceil(x.shape[1] / 2)] * int(x.shape[1] * 0.5),
    "subscripts": lambda x: x[torch.arange(x.shape[0]), x.sum(-1).argmax(-1)],
    "a loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmax(-1).flatten()),
    "statistics": lambda x: (x.var(1), x.cumsum(1).roll(1, 1), x.softmax(1).topk(2, 1).values),
    "writes": overwrite,
}


@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_sequences(check, name):
    calls = [(torch.randn(*size, 16),) for size in [(2, 7), (3, 11), (5, 9), (4, 37), (6, 20)]]
    assert check(ON_SEQUENCES[name], calls) == 1


@pytest.mark.parametrize(
    "resample",
    [
        lambda x, like: F.interpolate(x, scale_factor=2.0),
        lambda x, like: F.interpolate(x, scale_factor=1.5),
        lambda x, like: F.interpolate(x, size=like.shape[2:], mode="nearest-exact"),
        lambda x, like: F.interpolate(x, size=like.shape[2:], mode="bilinear"),
    ],
)
def test_images(check, resample):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.MaxPool2d(2)).eval()
    sizes = [(2, 23, 31), (4, 41, 27), (5, 33, 52), (2, 26, 45), (6, 61, 38)]
    calls = [(torch.randn(n, 3, h, w),) for n, h, w in sizes]
    assert check(lambda x: resample(layers(x), x), calls) == 1


def test_a_cache_that_grows(check):
    def step(past, new):
        present = torch.cat([past, new], 2)
        return present, F.scaled_dot_product_attention(new, present, present)

    calls = [(torch.randn(1, 2, n, 8), torch.randn(1, 2, 1, 8)) for n in range(3, 70)]
    assert check(step, calls, dynamic=None) == 2


def test_integers_and_strides(check):
    whole = torch.randn(40, 50)
    calls = [(whole[: n + 9, 3 : 2 * n + 9], -n) for n in (2, 5, 7, 12)]
    assert check(lambda x, n: (x[n:] + n).contiguous(), calls) <= 2


def test_floats_share_an_executable(check):
    calls = [(torch.randn(3, 4), f) for f in (0.3, 1.7, -2.0, 1e-3)]
    assert check(lambda x, f: (x * f + (1 - f)).clamp(max=2 * f) / f, calls) == 1


def test_a_float_that_an_op_fixes(check):
    calls = [(torch.randn(3, 4), f) for f in (0.3, 0.5, 0.3, 2.0)]
    assert check(lambda x, f: F.leaky_relu(x, f) + x.abs() ** f, calls) == 3


def every_size_varies(function):
    return Compiled(function, Varying({0: Axes(frozenset({0, 1}), frozenset({0, 1}))}))


def test_a_division_by_a_float_of_zero_raises_as_in_python():
    compiled = Compiled(lambda x, f: x * (1 / f), Varying(floats=[1]))
    assert_close(compiled(torch.ones(2), torch.tensor(4.0).double()), torch.full([2], 0.25))
    with pytest.raises(ZeroDivisionError):
        compiled(torch.ones(2), torch.tensor(0.0).double())


def test_an_error_has_the_sizes_of_its_call():
    compiled = every_size_varies(lambda x: x @ x)
    compiled(torch.ones(3, 3))
    with pytest.raises(Error, match=r"4x5"):
        compiled(torch.ones(4, 5))
    assert_close(compiled(torch.ones(6, 6)), torch.full([6, 6], 6.0))
    assert compiled.compilations == 2


def test_what_cannot_take_a_symbol_is_compiled_for_each_size_within_a_bound():
    compiled = every_size_varies(lambda x: x * {3: 10}.get(x.shape[0], 1))
    for n in range(2, _core.TRM_MOST_VARIANTS + 6):
        assert_close(compiled(torch.ones(n, 1)), torch.full([n, 1], 10.0 if n == 3 else 1.0))
    assert len(compiled._executables) == _core.TRM_MOST_VARIANTS


VIEWS = [
    lambda x, k: x.transpose(0, -1),
    lambda x, k: x[k % 3 :],
    lambda x, k: x[..., : -(k % 3) or None : 1 + k % 2],
    lambda x, k: x[: x.shape[-1] // 2],
    lambda x, k: x.select(0, k % 5 - 2),
    lambda x, k: x.unsqueeze(k % (x.dim() + 1)),
    lambda x, k: x.squeeze(),
    lambda x, k: x.expand(x.shape[-1], *x.shape),
    lambda x, k: x.flatten(k % x.dim()),
    lambda x, k: x.reshape(x.shape[::-1]),
    lambda x, k: x.chunk(2, -1)[-1],
    lambda x, k: x.split(3)[k % 2],
    lambda x, k: x.unfold(0, 2, 1 + k % 3),
    lambda x, k: x.diagonal(k % 3 - 1),
    lambda x, k: x + 1,
    lambda x, k: x.contiguous(),
    lambda x, k: x.clone()[::2].neg_(),
]


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_views_at_random_sizes(first, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
    for seed in range(first, first + 50):
        rng = random.Random(seed)
        steps = [(rng.choice(VIEWS), rng.randrange(30)) for _ in range(rng.randint(1, 5))]

        def program(x, steps=steps):
            for view, k in steps:
                x = view(x, k)
            return (x,)

        compiled = every_size_varies(program)
        for _ in range(8):
            x = torch.randn(rng.randint(0, 9), rng.randint(1, 9))
            x = rng.choice([x, x, x.T, x[:, 1:]])
            try:
                [expected] = program(x)
            except (RuntimeError, IndexError, ZeroDivisionError):
                with pytest.raises((Error, RuntimeError, IndexError, ZeroDivisionError)):
                    compiled(x)
                continue
            [actual] = compiled(x)
            strides = [n > 1 and bool(actual.numel()) for n in actual.shape]
            assert_close(actual, expected, msg=f"seed {seed} on {x.shape}")
            for matters, *pair in zip(strides, actual.stride(), expected.stride(), strict=True):
                assert not matters or pair[0] == pair[1], f"seed {seed} on {x.shape}"
