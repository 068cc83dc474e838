"""Sorting, selection and scans, at lengths that reach each way of doing them."""

import numpy as np
import pytest
import torch

from harness import assert_close, run
from tremula._ir import Module

TYPES = [np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, np.uint32]


def apply(op, x, constants=(), outputs=1, **attributes):
    module = Module()
    graph = module.main
    operands = [
        graph.add_input(x.shape, x.dtype),
        *(graph.add_constant(c, np.int64) for c in constants),
    ]
    graph.set_outputs(graph.add_op(op, operands, attributes, outputs=outputs).outputs)
    return run(module, x)


def lines(length, dtype):
    """Random, with ties, all alike, rising and falling; floats also with special values."""
    rng = np.random.default_rng(length)
    wild = np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype)
    plain = (rng.normal(0, 30, length) + 100 * (np.dtype(dtype).kind == "u")).clip(-120, 120)
    rows = [
        wild,
        np.abs(plain),
        rng.integers(0, 3, length),
        np.ones(length),
        np.sort(wild),
        np.sort(wild)[::-1],
    ]
    if np.dtype(dtype).kind == "f":
        rows += [plain, rng.choice([0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1], length)]
    return np.stack([row.astype(dtype) for row in rows])


def order(x, descending):
    comparable = torch.from_numpy(x.astype(np.int64 if x.dtype == np.uint32 else x.dtype))
    return comparable.argsort(dim=1, descending=descending, stable=True).numpy()


@pytest.fixture(autouse=True)
def _on_threads(monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [7, 3001])
def test_ranks_are_those_of_a_stable_sort(dtype, length, device):
    x = lines(length, dtype)
    for descending in (False, True):
        expected = order(x, descending)
        assert_close(apply("Sort", x, outputs=2, descending=descending)[1], expected)
        for k in (2, 5, length // 2):
            assert_close(apply("TopK", x, [[k]], 2, largest=descending)[1], expected[:, :k])
    for k in (1, 3, length // 2, length):
        assert_close(apply("KthValue", x, [[k]], 2)[1], order(x, False)[:, k - 1 : k])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.int8])
@pytest.mark.parametrize(("shape", "axis"), [((9, 5000), 1), ((3, 40, 301), 1), ((700, 3), 0)])
def test_scans(dtype, shape, axis):
    x = np.random.default_rng(0).normal(0, 20, shape).astype(dtype)
    wide = x.astype(float) if x.dtype.kind == "f" else x
    assert_close(apply("CumSum", x, [axis])[0], wide.cumsum(axis).astype(dtype))
    factors = (1 + x / 2000).astype(dtype) if x.dtype.kind == "f" else x | 1
    assert_close(
        apply("CumProd", factors, [axis])[0], factors.cumprod(axis, wide.dtype).astype(dtype)
    )
    if x.dtype.kind == "f":
        x.flat[::997] = np.nan
    for op, scan in (("CumMax", torch.cummax), ("CumMin", torch.cummin)):
        for actual, expected in zip(
            apply(op, x, outputs=2, axis=axis), scan(torch.from_numpy(x), axis), strict=True
        ):
            assert_close(actual, expected.numpy())
