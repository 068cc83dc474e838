"""Arithmetic, comparisons and activations."""

from typing import Any

import torch
from torch import Tensor

from tremula.torch.rules.table import (
    Number,
    Value,
    cast,
    common_type,
    family,
    float_type,
    like,
    op,
    rule,
    wide,
)

_ON_BOOLS = {"Add": "Or", "Mul": "And", "Max": "Or", "Min": "And"}


def _apply(op_type: str, dtype: torch.dtype, *values: Value, **attrs: Any) -> Tensor:
    if dtype == torch.bool:
        op_type = _ON_BOOLS.get(op_type, op_type)
    return op(op_type, *(cast(x, dtype) for x in values), **attrs)


def _same(op_type: str, *values: Value, **attrs: Any) -> Tensor:
    return _apply(op_type, common_type(*values), *values, **attrs)


def _floating(op_type: str, *values: Value) -> Tensor:
    return _apply(op_type, float_type(*values), *values)


def _arithmetic(op_type: str, dtype: torch.dtype, x: Value, y: Value) -> Tensor:
    """A Python number is not rounded to half precision first, nor is a scalar factor or divisor."""
    exact = isinstance(x, Tensor) and isinstance(y, Tensor)
    if isinstance(y, Tensor) and op_type in ("Mul", "Div") and not y.dim() and y.dtype != dtype:
        exact = False
    return cast(_apply(op_type, dtype if exact else wide(dtype), x, y), dtype)


def _rounding(op_type: str, x: Tensor) -> Tensor:
    return op(op_type if x.is_floating_point() else "Identity", x)


def _compare(op_type: str, x: Tensor, y: Value) -> Tensor:
    dtype = common_type(x, y)
    if isinstance(y, int | torch.SymInt) and dtype in (torch.uint8, torch.int8, torch.int16):
        dtype = torch.int32  # The number may lie outside the tensor's range.
    return _apply(op_type, torch.uint8 if dtype == torch.bool else dtype, x, y)


def _logical(op_type: str, *values: Tensor) -> Tensor:
    return _apply(op_type, torch.bool, *values)


def _sum(op_type: str, x: Value, y: Value, alpha: Number = 1) -> Tensor:
    return _arithmetic(op_type, common_type(x, y), x, y if alpha == 1 else y * alpha)


def _shift(direction: str, x: Tensor, y: Value) -> Tensor:
    power = torch.pow(2, cast(y, x.dtype))
    return x * power if direction == "LEFT" else x // power


def _attributed(spec: tuple[str, dict[str, float]], x: Tensor, *given: float) -> Tensor:
    """The op's further arguments are its attributes, in order."""
    op_type, defaults = spec
    return op(op_type, x, **(defaults | dict(zip(defaults, map(float, given), strict=False))))


_FLOATING = (
    "Exp Expm1 Log Log1p Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh "
    "Acosh Atanh Erf Erfc Erfinv Sigmoid Mish Rsqrt Log2 Log10 Exp2 Lgamma Digamma Hypot "
    "CopySign LogAddExp IsNaN IsInf IsFinite SignBit"
)
family(_floating, {name.lower(): name for name in _FLOATING.split()})
family(_floating, {"silu": "Swish", "hardswish": "HardSwish", "log_sigmoid": "LogSigmoid"})
family(_same, {"abs": "Abs", "neg": "Neg", "sign sgn": "Sign", "relu": "Relu"})
family(_same, {"floor_divide": "FloorDiv", "remainder": "Mod"})
family(_same, {"maximum": "Max", "minimum": "Min", "bitwise_not": "BitwiseNot"})
family(_same, {f"bitwise_{name.lower()}": f"Bitwise{name}" for name in ("And", "Or", "Xor")})
family(_logical, {f"logical_{name.lower()}": name for name in ("And", "Or", "Xor", "Not")})
family(_rounding, {"floor": "Floor", "ceil": "Ceil", "trunc": "Trunc", "round.default": "Round"})
family(_compare, {"eq": "Equal", "ne": "NotEqual", "lt": "Less", "gt": "Greater"})
family(_compare, {"le": "LessOrEqual", "ge": "GreaterOrEqual"})
family(_sum, {"add": "Add", "sub": "Sub"})
family(_shift, {"bitwise_left_shift __lshift__": "LEFT", "bitwise_right_shift __rshift__": "RIGHT"})
family(
    _attributed,
    {
        "leaky_relu": ("LeakyRelu", {"alpha": 0.01}),
        "celu": ("Celu", {"alpha": 1.0}),
        "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}),
        "softplus": ("Softplus", {"beta": 1.0, "threshold": 20.0}),
        "hardshrink": ("Shrink", {"lambd": 0.5}),
    },
)
rule("rsub")(lambda x, y, alpha=1: _sum("Sub", y, x, alpha))
rule("mul")(lambda x, y: _arithmetic("Mul", common_type(x, y), x, y))
rule("round.decimals")(lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals)
rule("fmod")(lambda x, y: _same("Mod", x, y, fmod=1))
rule("fmax")(lambda x, y: torch.where(y.isnan() | (x >= y), x, y))
rule("fmin")(lambda x, y: torch.where(y.isnan() | (x <= y), x, y))
rule("threshold")(lambda x, limit, value: x.masked_fill(x <= limit, value))
rule("gelu")(lambda x, approximate="none": op("Gelu", x, approximate=approximate))
rule("softshrink")(lambda x, lambd=0.5: op("Shrink", x, lambd=float(lambd), bias=float(lambd)))
rule("_prelu_kernel")(lambda x, slope: op("PRelu", x, like(slope, x)))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Tensor, x: Value, y: Value) -> Tensor:
    dtype = common_type(x, y)
    return cast(op("Where", cast(condition, torch.bool), cast(x, dtype), cast(y, dtype)), dtype)


@rule("div")
def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _arithmetic("Div", float_type(x, y), x, y)
    return _same("FloorDiv", x, y) if rounding_mode == "floor" else _same("Div", x, y).trunc()


@rule("pow")
def _power(x: Value, y: Value) -> Tensor:
    dtype = common_type(x, y)
    if isinstance(x, Tensor) and not isinstance(y, Tensor) and y in (2, 3, 0.5):
        x = cast(x, dtype)
        return x.sqrt() if y == 0.5 else x * x if y == 2 else x * x * x
    return _arithmetic("Pow", dtype, x, y)


@rule("clamp")
def _clamp(x: Tensor, low: Value | None = None, high: Value | None = None) -> Tensor:
    dtype = common_type(x, low, high)
    x = cast(x, dtype)
    if not any(isinstance(limit, Tensor) for limit in (low, high)):
        return op("Clip", x, *(None if n is None else cast(n, dtype) for n in (low, high)))
    x = x if low is None else _where(x < low, low, x)
    return x if high is None else _where(x > high, high, x)


@rule("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if input_scale != 1:
        x = _where(x > 0, x, x * input_scale)
    y = op("Elu", x, alpha=float(alpha))
    return y if scale == 1 else y * scale


@rule("rrelu")
def _rrelu(
    x: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    slope = torch.empty_like(x).uniform_(low, high) if training else (low + high) / 2
    return _where(x > 0, x, x * slope)


rule("clamp_min")(lambda x, low: _clamp(x, low))
rule("clamp_max")(lambda x, high: _clamp(x, None, high))
rule("hardtanh")(lambda x, low=-1, high=1: cast(_clamp(x, low, high), x.dtype))
rule("masked_fill")(lambda x, mask, value: _where(mask, cast(value, x.dtype), x))
