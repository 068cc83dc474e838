import numpy as np

from harness import random
from ops.operands import INTEGER_TYPES, SPECIAL, edge, whole
from ops.table import Case

COMPARISONS = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
P, Q = np.array([[False], [True]]), np.array([False, True])


def integer_cases(dtype):
    x, y = whole(4, 6, dtype=dtype), whole(6, dtype=dtype, seed=1)
    yield from (Case(op, [x, y]) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Less"))
    yield Case("BitwiseNot", [x])
    yield Case("BitwiseXnor", [x, y], {}, lambda x, y: ~(x ^ y))
    distances = np.array([0, 1, 3, 7, 8 * x.itemsize, 100], dtype)
    yield Case("BitShift", [x, distances], {"direction": "LEFT"}, np.left_shift)
    yield Case("BitShift", [x, distances], {"direction": "RIGHT"}, np.right_shift)


CASES = [
    *(edge(op, [SPECIAL[:, None], SPECIAL], {}, judge) for op, judge in COMPARISONS.items()),
    *(case for dtype in INTEGER_TYPES for case in integer_cases(dtype)),
    *(Case(op, [P, Q]) for op in ("And", "Or", "Xor", "Equal", "BitwiseAnd")),
    Case("And", [np.int32([0, 1, 2]), np.int32([1, 2, 1])], {}, np.logical_and),
    Case("Not", [Q]),
    Case("BitwiseNot", [Q], {}, np.logical_not),
    Case("Where", [P, random(3, 1, 4), random(4, seed=1)]),
    *(edge("IsNaN", [x], {}, np.isnan) for x in (SPECIAL, whole(3))),
    *(edge("IsFinite", [x], {}, np.isfinite) for x in (SPECIAL, whole(3), np.float16([1, np.inf]))),
    *(
        edge("IsInf", [SPECIAL], {"detect_negative": negative, "detect_positive": positive})
        for negative in (0, 1)
        for positive in (0, 1)
    ),
]
