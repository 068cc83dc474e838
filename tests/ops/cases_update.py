import numpy as np

from harness import random
from ops.table import Case, Known

A, X, V = random(4, 3), random(4, 3, seed=1), random(4, 3, low=0.1, seed=2)
ACCUMULATIONS = {
    "add": lambda a, x, f: a + f * x,
    "add_square": lambda a, x, f: a + f * x**2,
    "mean": lambda a, x, f: (f * a + x) / (f + 1),
    "moving_average": lambda a, x, f: f * a + (1 - f) * x,
    "moving_average_square": lambda a, x, f: f * a + (1 - f) * x**2,
    "infinity": lambda a, x, f: np.maximum(f * a, abs(x)),
}
REDUCTIONS = {
    "add": np.sum,
    "mean": np.mean,
    "square_add": lambda terms, axis: np.square(terms).sum(axis),
}


def scalars(*values):
    return [np.array(value, np.float32) for value in values]


def sparse(total, x, indices, factor):
    total = total.copy()
    np.add.at(total, (slice(None), indices), factor * x)
    return total


def adam(m, v, epsilon, weight, decay, step, beta1, beta2):
    return m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + epsilon) + decay * weight


CASES = [
    *(Case("Accumulate", [A, X, *scalars(0.7)], {"mode": k}, f) for k, f in ACCUMULATIONS.items()),
    Case("Accumulate", [A, X], {}, np.add),
    Case(
        "SparseAccumulate",
        [A, random(4, 2, 2), np.int32([[2, 0], [2, 2]]), *scalars(0.5)],
        {"axis": 1},
        sparse,
    ),
    Case("AccumulatorScale", [A, *scalars(0.5)], {}, np.multiply),
    Case("AccumulatorScale", [Known([np.inf, np.nan]), Known(0.0)], {}, lambda *_: np.zeros(2)),
    Case("AdamUpdater", [A, V, *scalars(0.01)], {}, lambda m, v, e: m / (np.sqrt(v) + e)),
    Case("AdamUpdater", [A, V, *scalars(0.01), X, *scalars(0.1, 3, 0.6, 0.8)], {}, adam),
    Case(
        "AdamUpdater",
        [A, V, *scalars(0.01), None, None, *scalars(2, 0.5)],
        {"adamax": 1},
        lambda m, v, epsilon, *_: m / 0.75 / (v + epsilon),
    ),
    Case("AdamVarUpdate", [A, X, *scalars(0.1)], {}, lambda w, x, rate: w - rate * x),
    Case(
        "AdamVarUpdate",
        [A, X, *scalars(0.1, 25, 4, 3)],
        {},
        lambda w, x, rate, *_: w - rate * 3 / 2 * x,
    ),
    *(
        Case("AllReduce", [A, X, V], {"op": how}, lambda *terms, f=f: [f(terms, axis=0)] * 3, 3)
        for how, f in REDUCTIONS.items()
    ),
]
