"""Attention as one primitive, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

from cpu.test_typed_products import INSTRUCTION_SETS


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    torch.manual_seed(0)
    torch._dynamo.reset()


def operands(batch, heads, key_heads, queries, keys, width, value_width):
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    return [torch.randn(batch, *shape) for shape in shapes]


def both_passes(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves)
    dy = torch.linspace(-1, 2, y.numel()).view(y.shape).sin()
    return [y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))]


def check(function, tensors, compiled=None):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = both_passes(function, [x.double() for x in tensors])
    compiled = compiled or torch.compile(function, backend="tremula", dynamic=False)
    for actual, wanted in zip(both_passes(compiled, tensors), expected, strict=True):
        torch.testing.assert_close(actual, wanted.float(), rtol=1e-4, atol=2e-5)


SIZES = [(1, 2, 1, 600, 531, 24, 40), (3, 4, 2, 9, 130, 5, 3), (1, 1, 1, 257, 700, 64, 72)]


@pytest.mark.parametrize(
    "isa", [x for x in INSTRUCTION_SETS if x in ("portable", "avx2", "avx512")]
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_sizes_that_fit_no_block(isa, is_causal, monkeypatch):
    monkeypatch.setenv("TREMULA_CPU_ISA", isa)
    for sizes in SIZES:
        check(
            lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=is_causal, enable_gqa=True),
            operands(*sizes),
        )


def masks():
    padding = torch.arange(300) < torch.tensor([300, 20])[:, None, None, None]
    band = (torch.arange(300)[:, None] - torch.arange(300)).abs() < 30
    empty_rows = torch.ones(300, 1).bool().index_fill(0, torch.arange(64, 130), False) & band
    finite = torch.where(padding & empty_rows, 0, torch.finfo(torch.float32).min)
    return {
        "padding": padding,
        "band": band,
        "empty rows": empty_rows,
        "finite": finite,
        "bias": torch.randn(2, 300, 300).mT,
    }


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", masks())
def test_masks(name, device, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", device)
    mask = masks()[name]
    width = 8 if device == "cpu" else 2

    def function(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, mask.to(q.dtype) if mask.is_floating_point() else mask
        )

    check(function, operands(2, 2, 2, 300, 300, width, width))


def test_a_bias_that_is_trained():
    check(
        F.scaled_dot_product_attention, [*operands(2, 3, 3, 20, 30, 8, 8), torch.randn(3, 20, 30)]
    )


def test_operands_are_read_where_they_lie_at_any_length():
    def function(x):
        q, k, v = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k.mT.contiguous().mT, v, is_causal=True)

    compiled = torch.compile(function, backend="tremula", dynamic=True)
    for batch, length in [(2, 70), (3, 5), (2, 300)]:
        check(function, [torch.randn(batch, length, 48)], compiled)


def test_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands(1, 1, 1, 200, 200, 8, 8)
    k[..., 150, 0] = torch.nan
    y = torch.compile(F.scaled_dot_product_attention, backend="tremula")(q, k, v, is_causal=True)
    assert y[0, 0].isnan().all(1).tolist() == [False] * 150 + [True] * 50


def test_dropout_is_one_mask_in_both_passes_on_any_back_end_and_threads(monkeypatch):
    q, k, _ = operands(1, 2, 2, 270, 140, 4, 1)
    identity, results = torch.eye(140).expand(1, 2, 140, 140), []
    for device, threads in [("cpu", "1"), ("cpu", "16"), ("reference", "1")]:
        monkeypatch.setenv("TREMULA_DEVICE", device)
        monkeypatch.setenv("TREMULA_NUM_THREADS", threads)
        torch._dynamo.reset()
        torch.manual_seed(1)
        function = torch.compile(
            lambda *xs: F.scaled_dot_product_attention(*xs, dropout_p=0.25), backend="tremula"
        )
        results.append(both_passes(function, [q, k, identity]))
    kept = results[0][0] != 0
    assert abs(kept.float().mean() - 0.75) < 0.01 and not kept[0, 0].equal(kept[0, 1])
    expected = both_passes(
        lambda q, k, v: (q @ k.mT / 2).softmax(-1) * kept / 0.75 @ v, [q, k, identity]
    )
    assert all(map(torch.equal, results[0], results[1]))
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)
