"""Elementwise ops and reductions. A name that ends in `_` writes over its first operand."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from popxl import dtypes
from popxl.ops.utils import add_op, cast_if_needed, emit, factor, ints
from popxl.tensor import Tensor, constant

Axes = int | Iterable[int] | None


def _unary(op_type: str, in_place: bool = False, **attrs: str) -> Callable[..., Tensor]:
    def op(t: Tensor) -> Tensor:
        return emit(op_type, t, in_place=in_place, **attrs)

    return op


def _binary(op_type: str, in_place: bool = False, **attrs: int) -> Callable[..., Tensor]:
    def op(lhs: Tensor, rhs: Tensor) -> Tensor:
        return emit(op_type, lhs, rhs, in_place=in_place, **attrs)

    return op


def _reduction(op_type: str, **attrs: int) -> Callable[..., Tensor]:
    def op(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        axes = None if axis is None else ints(axis)
        flags = {"keepdims": keepdims, "noop_with_empty_axes": axes is not None}
        return add_op(op_type, [t, axes], attrs | flags, [f"{op_type.lower()}_out"])[1][0]

    return op


abs, negate, sign, sqrt = map(_unary, ("Abs", "Neg", "Sign", "Sqrt"))
ceil, floor, log, log2 = map(_unary, ("Ceil", "Floor", "Log", "Log2"))
isfinite, isinf, isnan = map(_unary, ("IsFinite", "IsInf", "IsNaN"))
cos, sin, tanh = map(_unary, ("Cos", "Sin", "Tanh"))
exp, exp_ = _unary("Exp"), _unary("Exp", True)
relu, relu_ = _unary("Relu"), _unary("Relu", True)
swish, swish_ = _unary("Swish"), _unary("Swish", True)
gelu, gelu_ = _unary("Gelu", approximate="tanh"), _unary("Gelu", True, approximate="tanh")
geluerf, geluerf_ = _unary("Gelu"), _unary("Gelu", True)
add, sub, mul, div, equal = map(_binary, ("Add", "Sub", "Mul", "Div", "Equal"))
add_, fmod = _binary("Add", True), _binary("Mod", fmod=1)
sum, prod, mean = map(_reduction, ("ReduceSum", "ReduceProd", "ReduceMean"))
max, min = _reduction("ReduceMax", whole_ties=1), _reduction("ReduceMin", whole_ties=1)
l1, l2 = map(_reduction, ("ReduceL1", "ReduceL2"))
logsum, logsumexp = map(_reduction, ("ReduceLogSum", "ReduceLogSumExp"))
sumsquare, median = map(_reduction, ("ReduceSumSquare", "ReduceMedian"))


def greater(input: Tensor, other: Tensor) -> Tensor:
    return emit("Greater", input, other)


def maximum(*ts: Tensor) -> Tensor:
    return emit("Max", *ts, whole_ties=1)


def pow(t: Tensor, e: Tensor | float) -> Tensor:
    return emit("Pow", t, e if isinstance(e, Tensor) else constant(e))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    limits = (None if math.isinf(x) else np.array(x).astype(t.dtype._core) for x in (min, max))
    return emit("Clip", t, *limits)


clamp = clip


def _truth(t: Tensor) -> Tensor:
    return cast_if_needed(t, dtypes.bool)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return emit("And", _truth(lhs), _truth(rhs))


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return emit("Or", _truth(lhs), _truth(rhs))


def logical_not(t: Tensor) -> Tensor:
    return emit("Not", _truth(t))


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    return emit("Where", _truth(condition), lhs, rhs)


def scaled_add(X: Tensor, Y: Tensor, a: Tensor | float = 1.0, b: Tensor | float = 1.0) -> Tensor:
    """`a * X + b * Y`, in the type of `X`."""
    return emit("ScaledAdd", X, Y, factor(a), factor(b))


def scaled_add_(X: Tensor, Y: Tensor, a: Tensor | float = 1.0, b: Tensor | float = 1.0) -> Tensor:
    return emit("ScaledAdd", X, Y, factor(a), factor(b), in_place=True)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`(t + increment) % modulus`."""
    return emit("IncrementMod", t, increment=float(increment), modulus=float(modulus))


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return emit(
        "IncrementMod", t, increment=float(increment), modulus=float(modulus), in_place=True
    )


def lamb_square(t: Tensor) -> Tensor:
    """The sum of all the squares, in float32."""
    return sumsquare(cast_if_needed(t, dtypes.float32))


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return cast_if_needed(emit("ArgMax", t, axis=dim, keepdims=keepdim), dtypes.int32)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return cast_if_needed(emit("ArgMin", t, axis=dim, keepdims=keepdim), dtypes.int32)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return emit("CumSum", t, np.array(dim, np.int64))


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The values, and their int32 indices."""
    attrs = {"axis": axis, "largest": largest, "sorted": sorted}
    values, indices = add_op("TopK", [t, ints(k)], attrs, ["topk_values", "topk_indices"])[1]
    return values, cast_if_needed(indices, dtypes.int32)


def histogram(t: Tensor, levels: Sequence[float], absolute_of_input: bool) -> Tensor:
    """Counts the elements below the first level, between each two, and from the last one up."""
    if sorted(set(levels)) != list(levels):
        raise ValueError(f"the levels must rise, but are {levels}")
    return emit("Histogram", t, levels=[*map(float, levels)], absolute_of_input=absolute_of_input)
