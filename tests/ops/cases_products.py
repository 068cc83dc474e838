import ml_dtypes
import numpy as np
import torch.nn.functional as F

from harness import random
from ops.table import Case, Known
from ops.torch_judge import by_torch


def integers(*shape, dtype=np.uint8, low=0, high=100):
    return random(*shape, dtype=dtype, low=low, high=high)


def einsum(equation, *shapes):
    inputs = [random(*shape, seed=i) for i, shape in enumerate(shapes)]
    return Case(
        "Einsum", inputs, {"equation": equation}, lambda *x: np.einsum(equation, *x), atol=1e-5
    )


def conv(op, x, w, expected=None, bias=0, **attrs):
    inputs = [random(*x), random(*w), *([random(bias)] if bias else [])]
    return Case(op, inputs, attrs, expected, atol=1e-5)


def spread_conv(x, w):
    """A transposed convolution with the flipped kernel is a convolution of the spread input."""
    return F.pad(F.conv_transpose1d(x, w.flip(2).transpose(0, 1), stride=2, padding=2), (1, 2))


def quantised(x, w, scales):
    scale, zero = np.float32(0.0213), np.uint8(51)
    weights = [integers(*w), random(*scales, low=0.01, high=0.02), integers(*scales)]
    return [integers(*x), scale, zero, *weights, np.float32(0.0317), np.uint8(120)]


def pow2_scaled(op, product, x, w):
    def expected(a, b, scale):
        y = product(a.astype(np.float32), b.astype(np.float32))
        return (np.reshape(y, np.shape(y)[-len(x) :]) * 2.0 ** int(scale)).astype(np.float16)

    inputs = [
        random(*x, dtype=ml_dtypes.float8_e4m3fnuz),
        random(*w, dtype=ml_dtypes.float8_e5m2fnuz),
    ]
    return Case(op, [*inputs, np.int32(-2)], {}, expected, rtol=1e-3, no_gradient="8-bit floats")


CASES = [
    *(
        Case("MatMul", [random(*a), random(*b, seed=1)], atol=1e-5)
        for a, b in [((3, 4), (4, 5)), ((4,), (4,)), ((2, 1, 3, 4), (3, 4, 2)), ((2, 3, 4), (4,))]
    ),
    Case("Gemm", [random(3, 4), random(4, 5)]),
    Case("Gemm", [random(2, 3, 4), random(5, 4), random(5)], {"transB": 1}),
    Case(
        "Gemm", [random(4, 3), random(4, 5), random(3, 1)], {"transA": 1, "alpha": 0.5, "beta": 2.0}
    ),
    Case("GroupedMatMul", [random(5, 3), random(2, 3, 4), integers(5, 2, dtype=np.int64, high=2)]),
    Case(
        "GroupedMatMul",
        [random(1, 3), random(5, 4, 3), np.array([[4, 1]]), random(5, 4)],
        {"transB": 1},
    ),
    Case("Det", [random(2, 4, 4)], atol=1e-5),
    Case("Det", [np.float32([[0, 1], [0, 2]])], no_gradient="it is singular"),
    einsum("ij,jk", (2, 3), (3, 4)),
    einsum("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    einsum("...ii->...i", (2, 3, 3)),
    einsum("ii", (3, 3)),
    einsum("i , J", (3,), (2,)),
    einsum("ab,bc,cde->da", (2, 3), (3, 4), (4, 2, 3)),
    einsum("...ij,...j->i...", (2, 1, 3, 4), (5, 4)),
    einsum("ij,jk->ik", (2, 1), (3, 4)),
    einsum("ij,jk->ik", (2, 0), (0, 4)),
    conv("Conv", (2, 3, 7), (4, 3, 3), bias=4, strides=[2], pads=[1, 2]),
    conv("Conv", (1, 4, 6, 5), (6, 2, 2, 3), group=2, dilations=[2, 1], pads=[1, 0, 0, 1]),
    conv("Conv", (1, 2, 5, 5), (2, 2, 2, 2), auto_pad="SAME_LOWER"),
    conv("Conv", (1, 2, 3, 4, 3), (2, 2, 2, 2, 2), auto_pad="SAME_UPPER"),
    conv(
        "Conv", (1, 2, 4), (3, 2, 3), by_torch(spread_conv), input_dilations=[2], output_pads=[1, 2]
    ),
    conv("ConvTranspose", (2, 3, 4), (3, 2, 3), bias=2, strides=[2], pads=[1, 0]),
    conv("ConvTranspose", (1, 1, 3, 3), (1, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    conv(
        "ConvTranspose",
        (1, 4, 3, 4),
        (4, 3, 2, 3),
        by_torch(F.conv_transpose2d, None, (2, 1), 1, (1, 2), 2, (1, 3)),
        strides=[2, 1],
        pads=[1] * 4,
        output_padding=[1, 2],
        group=2,
        dilations=[1, 3],
    ),
    Case(
        "Col2Im",
        [random(2, 8, 12), Known([5, 4]), Known([2, 2])],
        {"strides": [2, 1], "pads": [1] * 4, "dilations": [1, 2]},
        by_torch(lambda x, *_: F.fold(x, (5, 4), 2, (1, 2), 1, (2, 1))),
    ),
    Case("MatMulInteger", [integers(3, 4), integers(4, 2), np.uint8(40), integers(2)]),
    Case(
        "ConvInteger", [integers(1, 2, 4, 4), integers(3, 2, 2, 2), np.uint8(9)], {"pads": [1] * 4}
    ),
    Case("QLinearMatMul", quantised((3, 4), (4, 5), (5,)), no_gradient="it rounds"),
    Case("QLinearConv", quantised((1, 2, 4, 4), (3, 2, 2, 2), (3,)), no_gradient="it rounds"),
    pow2_scaled("MatMulPow2Scaled", np.matmul, (3, 4), (4, 2)),
    pow2_scaled("ConvPow2Scaled", by_torch(F.conv2d), (1, 2, 4, 4), (3, 2, 2, 2)),
]
