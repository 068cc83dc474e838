"""Products of small types: right on every instruction set, with the weights kept as they are."""

import pathlib
import re

import ml_dtypes
import numpy as np
import pytest
import torch

from harness import random, step
from ops.cases_packing import CASES as PACKING_CASES
from training.driver import op
from tremula._ir import Module
from tremula._session import Session

RANDOM = np.random.default_rng(5)
FLAGS = set(pathlib.Path("/proc/cpuinfo").read_text().split())
NEEDS = {"neon-dot": "asimddp", "avx2": "avx2", "avx-vnni": "avx_vnni", "avx512": "avx512bw"}
NEEDS["avx512-vnni"] = "avx512_vnni"
INSTRUCTION_SETS = ["portable", *(name for name, flag in NEEDS.items() if flag in FLAGS)]
on_every_isa = pytest.mark.parametrize("_settings", INSTRUCTION_SETS, indirect=True)


@pytest.fixture(autouse=True)
def _settings(request, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    monkeypatch.setenv("TREMULA_CPU_ISA", getattr(request, "param", ""))


def codes(*shape, dtype, most=None):
    limits = ml_dtypes.iinfo(dtype)
    low, high = (-most, most) if most else (limits.min, limits.max)
    return np.asarray(RANDOM.integers(low, high, shape, endpoint=True)).astype(dtype)


class Program:
    """Many small graphs in one, each with the result that it must give."""

    def __init__(self):
        self.module, self.feeds, self.outputs, self.expected = Module(), [], [], []
        self.constant = self.module.main.add_constant

    def input(self, x):
        self.feeds.append(x)
        return self.module.main.add_input(x.shape, x.dtype)

    def expect(self, y, expected, tolerance=0.0):
        self.outputs.append(y)
        self.expected.append((np.asarray(expected), tolerance))

    def check(self):
        """Gives the program as it is just before fusion."""
        self.module.main.set_outputs(self.outputs)
        texts = {}
        results = step(Session(self.module, on_program=texts.__setitem__), *self.feeds)
        for index, (actual, (wanted, tolerance)) in enumerate(
            zip(results, self.expected, strict=True)
        ):
            assert actual.shape == wanted.shape, index
            assert (
                np.abs(actual.astype(float) - wanted).max() <= tolerance * np.abs(wanted).max()
            ), index
        return texts["simplify"]


def packed_types(text):
    return set(re.findall(r"(\w+)\[[\d,]*\] = Pack\b", text))


SIZES = [(1, 2048, 70), (2, 64, 64), (5, 67, 17), (7, 5000, 130), (300, 96, 200)]


@on_every_isa
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights(dtype):
    p = Program()
    for m, k, n in SIZES:
        x, w = random(m, k, dtype=dtype), random(k, n, dtype=dtype, seed=1)
        w[0, 0] = ml_dtypes.finfo(dtype).smallest_subnormal
        expected, tolerance = x.astype(float) @ w.astype(float), float(ml_dtypes.finfo(dtype).eps)
        p.expect(op("MatMul", p.input(x), p.constant(w)), expected, tolerance)
        p.expect(op("MatMul", p.input(x), p.input(w)), expected, tolerance)
        p.expect(op("Gemm", p.input(x), p.input(w.T), transB=1), expected, tolerance)
    assert packed_types(p.check()) == {np.dtype(dtype).name}


@on_every_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_few_rows_read_a_changing_matrix_where_it_lies(dtype):
    p, tolerance = Program(), max(float(ml_dtypes.finfo(dtype).eps), 1e-5)
    for m, k, n in [(1, 1031, 259), (2, 70, 4099), (3, 4099, 67), (4, 515, 1029)]:
        x, w = random(m, k, dtype=dtype), random(k, n, dtype=dtype, seed=1)
        expected = x.astype(float) @ w.astype(float)
        p.expect(op("MatMul", p.input(x), p.input(w)), expected, tolerance)
        p.expect(op("Gemm", p.input(x), p.input(w.T), transB=1), expected, tolerance)
    assert not packed_types(p.check())


@on_every_isa
def test_integer_products_are_exact():
    p = Program()
    types = [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8), (np.int8, np.uint8)]
    for (m, k, n), (left, right) in zip([*SIZES, (9, 20, 20)], [*types, *types[:2]], strict=True):
        x, w = codes(m, k, dtype=left), codes(k, n, dtype=right)
        x_zero, w_zero = codes(m, dtype=left), codes(n, dtype=right)
        expected = (x.astype(int) - x_zero[:, None]) @ (w.astype(int) - w_zero)
        for stored in (p.constant(w), p.input(w)):
            p.expect(
                op("MatMulInteger", p.input(x), stored, p.input(x_zero), p.constant(w_zero)),
                expected,
            )
    # Pairs of these products pass 16 bits, just or by far; with 64 they just fit.
    for value in (64, -64, 65, -65, 127, -128):
        x, w = np.full((7, 64), 255, np.uint8), np.full((64, 80), value, np.int8)
        p.expect(op("MatMulInteger", p.input(x), p.constant(w)), x.astype(int) @ w)
    x, w = codes(3, 9, 40, dtype=np.uint8), codes(3, 40, 50, dtype=np.int8, most=64)
    p.expect(op("MatMulInteger", p.input(x), p.constant(w)), x.astype(int) @ w)
    assert p.check().count("Head") == len(p.outputs)


# Channels in and out, groups, taps, stride, padding.
CONVOLUTIONS = [
    (3, 20, 1, 5, 2, 2),
    (1, 120, 1, 3, 1, 0),
    (16, 70, 1, 3, 1, 1),
    (32, 40, 1, 1, 2, 0),
    (24, 32, 2, 3, 1, 1),
]
DEPTHWISE = (24, 24, 24, 3, 2, 1)


def convolved(x, w, groups, stride, padding):
    x, w = (torch.from_numpy(each.astype(float)) for each in (x, w))
    return torch.conv2d(x, w, None, stride, padding, 1, groups).numpy()


@on_every_isa
def test_integer_convolutions_are_exact():
    p = Program()
    for index, (channels, maps, groups, taps, stride, padding) in enumerate(
        [*CONVOLUTIONS, DEPTHWISE]
    ):
        dtype = (np.uint8, np.int8)[index % 2]
        x, w = (
            codes(2, channels, 9, 11, dtype=dtype),
            codes(maps, channels // groups, taps, taps, dtype=np.int8),
        )
        x_zero, w_zero = codes(dtype=dtype), codes(maps, dtype=np.int8)
        attrs = {"group": groups, "strides": [stride] * 2, "pads": [padding] * 4}
        y = op(
            "ConvInteger", p.input(x), p.constant(w), p.input(x_zero), p.constant(w_zero), **attrs
        )
        centred = x.astype(int) - x_zero, w.astype(int) - w_zero[:, None, None, None]
        p.expect(y, convolved(*centred, groups, stride, padding))
    assert p.check().count("Head") == len(CONVOLUTIONS)


@pytest.mark.parametrize("side", [6, 60])
def test_a_zero_point_that_is_computed_can_pad(side):
    p, x, w = Program(), codes(1, 4, side, side, dtype=np.uint8), codes(40, 4, 3, 3, dtype=np.int8)
    x[0, 0, 0, :2] = 0, 255
    centred = x.astype(np.float32) - 100
    image, _, zero = p.module.main.add_op(
        "DynamicQuantizeLinear", [p.input(centred)], {}, outputs=3
    ).outputs
    p.expect(
        op("ConvInteger", image, p.constant(w), zero, pads=[1] * 4), convolved(centred, w, 1, 1, 1)
    )
    p.check()


def test_products_between_dequantising_and_quantising_run_in_integers():
    p = Program()
    scale, zero = np.float32(0.03), np.uint8(100)
    parameters = p.constant(scale), p.constant(zero)

    def expect_quantised(y, exact):
        expected = np.clip(np.rint(exact / scale) + zero, 0, 255)
        p.expect(op("QuantizeLinear", y, *parameters), expected, 1 / expected.max())

    for channels, maps, groups, taps, stride, padding in CONVOLUTIONS:
        x, w = (
            codes(1, channels, 9, 11, dtype=np.uint8),
            codes(maps, channels // groups, taps, taps, dtype=np.int8),
        )
        w_scale = random(maps, low=1e-4, high=1e-3)
        image = op("DequantizeLinear", p.input(x), *parameters)
        weights = op("DequantizeLinear", p.constant(w), p.constant(w_scale), axis=0)
        y = op("Conv", image, weights, group=groups, strides=[stride] * 2, pads=[padding] * 4)
        floats = (x.astype(float) - zero) * scale, w * w_scale[:, None, None, None]
        expect_quantised(y, convolved(*floats, groups, stride, padding))
    x = codes(2, 6, 40, dtype=np.uint8)
    rows, floats = op("DequantizeLinear", p.input(x), *parameters), (x.astype(float) - zero) * scale
    expect_quantised(op("MatMul", rows, op("Transpose", rows, perm=[0, 2, 1])), floats @ floats.mT)
    assert re.findall(r"(\w+)\[[\d,]*\] = Head", p.check()) == ["int32"] * len(p.outputs)


def test_a_scale_that_changes_along_the_sum_keeps_a_product_in_floats():
    p = Program()
    x, w, scales = codes(5, 40, dtype=np.int8), codes(40, 30, dtype=np.int8), random(40)
    rows = op("DequantizeLinear", p.input(x), p.constant(scales), axis=1)
    weights = op("DequantizeLinear", p.constant(w), p.constant(np.float32(2)))
    p.expect(op("MatMul", rows, weights), 2 * (x * scales.astype(float)) @ w, 1e-5)
    assert re.findall(r"(\w+)\[[\d,]*\] = Head", p.check()) == ["float32"]


def add_dequantised(p, k, n, dtype, block, has_zero):
    """Gives the weights as a tensor and as an array."""
    shape = (k // block, n) if block else (n,)
    w, scales = codes(k, n, dtype=dtype), random(*shape, low=0.5)
    zeros = codes(*shape, dtype=dtype) if has_zero else np.zeros(shape, dtype)
    tensor = op(
        "DequantizeLinear",
        *map(p.constant, [w, scales, zeros][: 2 + has_zero]),
        axis=int(not block),
        block_size=block,
    )
    scales, zeros = (np.repeat(x.astype(float), block or 1, 0) for x in (scales, zeros))
    return tensor, (w.astype(float) - zeros) * scales


@on_every_isa
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.uint4])
def test_weights_in_blocks_stay_codes(dtype):
    p = Program()
    for index, (m, k, n, block) in enumerate(
        [(1, 8192, 70, 32), (3, 128, 40, 16), (9, 2560, 130, 512), (70, 90, 100, 0), (1, 96, 64, 0)]
    ):
        x, (w, floats) = random(m, k), add_dequantised(p, k, n, dtype, block, index % 2)
        p.expect(op("MatMul", p.input(x), w), x @ floats, 2e-5)
    assert len(re.findall(r"uint32\S* = Pack", p.check())) == len(p.outputs)


@on_every_isa
def test_bytes_in_blocks_by_4_bit_weights():
    p = Program()
    for index, (m, k, n, block) in enumerate(
        [(1, 8192, 70, 32), (5, 64, 100, 16), (40, 9216, 24, 128)]
    ):
        w, floats = add_dequantised(p, k, n, ml_dtypes.uint4, block, index % 2)
        x, scales = codes(m, k, dtype=np.int8), random(m, k // block, low=0.5)
        x[0] = -128
        rows = op("DequantizeLinear", p.input(x), p.input(scales), axis=1, block_size=block)
        p.expect(
            op("MatMul", rows, w), x * np.repeat(scales.astype(float), block, 1) @ floats, 2e-5
        )
    assert not re.search(r"float32\[40,9216\]", p.check())


FORMATS = [case for case in PACKING_CASES if case.op == "DequantizePacked" and case.inputs[0].size]


@pytest.mark.parametrize("case", FORMATS, ids=lambda case: case.attrs["format"])
def test_gguf_weights_stay_codes(case):
    p, (blocks, width), rows, repeats = Program(), case.attrs["shape"], 72, 4
    picks = RANDOM.integers(blocks, size=rows * repeats)
    stored = case.inputs[0].reshape(blocks, -1)[picks].ravel()
    floats = case.judge()[0].astype(float)[picks].reshape(rows, -1)
    w = op(
        "DequantizePacked",
        p.constant(stored),
        format=case.attrs["format"],
        shape=list(floats.shape),
    )
    x, ids = (
        random(7, repeats * width) / np.float32(max(np.abs(floats).max(), 1)),
        np.int64([5, -1, 0]),
    )
    p.expect(op("Gemm", p.input(x), w, transB=1), x @ floats.T, 2e-3)
    p.expect(op("Gather", w, p.input(ids)), floats[ids], 1e-3)
    assert "uint32" in packed_types(p.check())


def test_rows_of_a_table_are_picked_before_they_are_decoded():
    p, ids = Program(), np.int64([[7, -2], [0, 7]])
    table, floats = add_dequantised(p, 512, 48, ml_dtypes.int4, 32, True)
    p.expect(op("Gather", table, p.input(ids)), floats[ids], 1e-6)
    p.expect(op("Gather", table, p.input(ids), axis=1), floats[:, ids], 1e-6)
    p.expect(op("Gather", table, p.input(np.int64([600])), zero_OOR=1), np.zeros((1, 48)))
    assert "float32[512,48]" not in p.check()
