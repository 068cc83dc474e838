import ml_dtypes
import numpy as np
import torch
from scipy import special

from harness import random
from ops.operands import INTEGER_TYPES, SPECIAL, by_torch, edge, whole
from ops.table import Case, Known

# Each function, with a range in which it is smooth.
UNARY = {
    **dict.fromkeys(["Neg", "Exp", "Exp2", "Expm1", "Sin", "Cos", "Atan", "Sinh", "Cosh"], (-2, 2)),
    **dict.fromkeys(["Tanh", "Asinh", "Erf", "Erfc", "Sigmoid", "Square", "Abs"], (-2, 2)),
    **dict.fromkeys(["Floor", "Ceil", "Round", "Trunc", "SignBit"], (-2, 2)),
    **dict.fromkeys(["Sqrt", "Rsqrt", "Log", "Log2", "Log10", "Reciprocal", "Acosh"], (1.1, 9)),
    **dict.fromkeys(["Asin", "Acos", "Atanh", "Tan", "Log1p", "Erfinv"], (-0.9, 0.9)),
    **dict.fromkeys(["Lgamma", "Digamma"], (0.1, 30)),
}
BINARY = {
    **{op: getattr(torch, op.lower()) for op in ["Add", "Sub", "Mul", "Div", "Pow", "Atan2"]},
    **{op: getattr(torch, op.lower()) for op in ["Hypot", "LogAddExp", "CopySign"]},
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mod": torch.remainder,
    "FloorDiv": torch.floor_divide,
}
SMALL = np.float32([-1e-3, -1e-6, -1e-12, 1e-12, 1e-6, 1e-3])
MODERATE = SPECIAL[(np.abs(SPECIAL) != np.float32(1e30)) & (np.float32(1e-30) != SPECIAL)]
X, Y = random(3, 1, 5, low=0.5), random(4, 1, low=0.3, seed=1)
FEW_ULP = {"rtol": 1e-6, "atol": 1e-37}


def unary_cases(op, low, high):
    judge = by_torch(getattr(torch, op.lower()))
    yield Case(op, [random(3, 7, low=low, high=high)], {}, judge, rtol=1e-6, atol=1e-7)
    yield edge(op, [np.concatenate([SPECIAL, SMALL])], {}, judge, **FEW_ULP)
    yield edge(op, [random(9, low=low, high=high, dtype=np.float64)], {}, judge, rtol=1e-13, atol=0)
    yield edge(op, [random(9, low=low, high=high, dtype=np.float16)], {}, judge, rtol=1e-3)


def integer_cases(dtype):
    x, y = whole(4, 6, dtype=dtype), whole(6, dtype=dtype, seed=1) | dtype(1)
    for op, judge in [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)]:
        yield Case(op, [x, y], {}, judge)
    yield Case("Mod", [x, y], {}, np.mod)
    yield Case("Mod", [x, y], {"fmod": 1}, np.fmod)
    yield Case("FloorDiv", [x, y], {}, np.floor_divide)
    yield Case("Max", [x, y], {}, np.maximum)
    yield Case("Sign", [x], {}, np.sign)
    yield Case("Abs", [x], {}, np.abs)


CASES = [
    *(case for op, limits in UNARY.items() for case in unary_cases(op, *limits)),
    *(case for dtype in INTEGER_TYPES for case in integer_cases(dtype)),
    *(Case(op, [X, Y], {}, by_torch(judge)) for op, judge in BINARY.items()),
    *(edge(op, [MODERATE[:, None], MODERATE], {}, by_torch(f)) for op, f in BINARY.items()),
    *(Case(op, [X, Y, random(5)]) for op in ("Sum", "Max", "Min")),
    *(Case(op, [X]) for op in ("Sum", "Mean", "Sign")),
    Case("Mean", [X, Y, X], {}, lambda *terms: sum(terms) / 3),
    Case("Mul", [np.float16([2**-10]), np.float32([2**20])], {}, lambda *_: np.float16([1024])),
    Case("Mul", [np.array(3, np.float32), np.float16([1, 2])], {}, lambda _, y: 3 * y),
    Case("Add", [random(0, 3), random(3)]),
    Case("Mul", [random(4, dtype=ml_dtypes.bfloat16)] * 2, {}, np.multiply),
    Case("Div", [np.int32([7, -7, 7]), np.int32([2, 2, -2])], {}, lambda *_: np.int32([3, -3, -3])),
    Case("Mod", [random(9), random(9, low=0.4, seed=1)], {"fmod": 1}, np.fmod),
    Case("Mod", [random(9), -random(9, low=0.4, seed=1)], {}, np.mod),
    edge("FloorDiv", [np.float32([1, -1]), np.float32([0.1, 0.1])], {}, np.floor_divide),
    edge("Hypot", [np.float32([3e30, 3e-30]), np.float32([4e30, 4e-30])], {}, np.hypot, atol=0),
    edge("Sign", [SPECIAL], {}, np.sign),
    edge("Round", [np.float32([-2.5, -0.5, 0.5, 1.5, 2.5])]),
    edge(
        "Log2", [np.float32(2) ** np.arange(-30, 30, dtype=np.float32)], {}, np.log2, rtol=0, atol=0
    ),
    edge(
        "Exp2",
        [np.arange(-126, 128, dtype=np.float32)],
        {},
        lambda x: np.ldexp(np.float32(1), x.astype(int)),
        rtol=0,
        atol=0,
    ),
    edge(
        "Erfinv",
        [np.float64([0, 1e-300, -1e-9, 1, -1, 2, np.nan])],
        {},
        special.erfinv,
        rtol=1e-13,
        atol=0,
    ),
    edge("Erfinv", [1 - 2.0 ** -np.arange(1, 53, 3)], {}, special.erfinv, rtol=1e-13),
    Case("Digamma", [np.float32([-0.3, -1.6, -7.2])], {}, by_torch(torch.digamma)),
    *(Case("Pow", [X, Known(n, np.float32)]) for n in (1, 2, 3, 0.5, -0.5, -1, 1.7)),
    Case("Pow", [random(5), Known([[2]], np.int64)]),
    Case("Pow", [random(5), np.int32([0, 1, 2, 3, -2])]),
    Case("Pow", [np.int32([4, 9, 5]), np.float32([0.5, 0.5, 2])]),
    Case("Pow", [np.int64([3, -2]), np.int64([39, 5])], {}, np.power),
    Case("Scale", [X], {"scale": -1.5}, lambda x: x * -1.5),
    Case("Scale", [whole(5)], {"scale": 0.5}, lambda x: (x * 0.5).astype(x.dtype)),
    Case("ScaledAdd", [X, Y], {"scale0": 2.0, "scale1": -0.5}, lambda x, y: 2 * x - 0.5 * y),
    Case("ScaledAdd", [X, Y, None, random(1)], {"scale1": 9.0}, lambda x, y, _, b: x + b * y),
    Case("IncrementMod", [whole(9, low=0)], {"increment": 3, "modulus": 5}, lambda x: (x + 3) % 5),
    Case("IncrementMod", [X], {"increment": 0.5, "modulus": 2.0}, lambda x: (x + 0.5) % 2),
    Case("Clip", [random(20), np.array(-1, np.float32), np.array(0.5, np.float32)]),
    Case("Clip", [random(20), None, Known(0.5, np.float32)]),
    Case("Clip", [random(4, 5), random(5, seed=1)], {}, np.maximum),
    Case("Clip", [whole(9), Known(3, np.int32), Known(-1, np.int32)]),
    edge("Clip", [SPECIAL, Known(-1, np.float32), Known(1, np.float32)]),
]
