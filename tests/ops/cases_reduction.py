import numpy as np
import torch

from harness import random
from ops.operands import by_torch, edge, ints, whole
from ops.table import Case, Known

X = random(3, 4, 5, low=0.2)
TIES = np.float32([[1, 3, 3, 0, 0], [2, np.nan, 7, np.nan, 1], [-np.inf] * 5, [1, np.inf, 0, 2, 3]])
REDUCTIONS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
OF_ONE_ELEMENT = {"ReduceSumSquare": np.square, "ReduceLogSum": np.log}


def reduction_cases(op):
    yield Case(op, [X])
    yield Case(op, [X, ints(0, -1)], {"keepdims": 0})
    alone = OF_ONE_ELEMENT.get(op, np.array)
    yield Case(op, [X, ints()], {"noop_with_empty_axes": 1}, lambda x, _: alone(x))
    yield Case(op, [random(low=0.2)], {}, alone)
    yield edge(op, [random(2, 0), ints(1)])


def median_over_two_axes(x, _):
    return by_torch(lambda x: tuple(x.permute(1, 0, 2).flatten(1).median(1)))(x)


CASES = [
    *(case for name in REDUCTIONS for case in reduction_cases(f"Reduce{name}")),
    *(Case(f"Reduce{name}", [whole(3, 4), ints(1)]) for name in REDUCTIONS[:7]),
    Case("ReduceSumSquare", [np.int32([3, -4])], {}, lambda _: np.int32([25])),
    *(Case(op, [X > 1, ints(1)]) for op in ("ReduceMax", "ReduceMin")),
    Case("ReduceMean", [np.full(9, 100, np.int8)], {}, lambda x: x[:1]),
    edge("ReduceMean", [np.full(3000, 60000, np.float16)], {}, lambda x: x[:1]),
    edge("ReduceMax", [TIES, ints(1)]),
    edge("ReduceLogSumExp", [TIES * 500, ints(1)], {}, by_torch(lambda x, _: x.logsumexp(1, True))),
    *(
        edge(op, [TIES], {"axis": 1, "keepdims": last, "select_last_index": last})
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    Case("ReduceMedian", [X, ints(1)], {}, by_torch(lambda x, _: tuple(x.median(1, True))), 2),
    Case("ReduceMedian", [X, ints(0, 2)], {"keepdims": 0}, median_over_two_axes, 2),
    edge("ReduceMedian", [TIES, ints(1)], {}, by_torch(lambda x, _: x.median(1, True).values)),
    *(
        Case(op, [X, Known(-2)], {"exclusive": exclusive, "reverse": reverse})
        for op in ("CumSum", "CumProd")
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ),
    Case("CumSum", [whole(9), Known(0)], {}, lambda x, _: x.cumsum(dtype=x.dtype)),
    Case("CumMax", [X], {"axis": 1}, by_torch(lambda x: tuple(x.cummax(1))), 2),
    Case("CumMin", [X], {"axis": 1}, by_torch(lambda x: tuple(x.cummin(1))), 2),
    edge("CumMin", [TIES], {"axis": 1}, by_torch(lambda x: tuple(x.cummin(1))), outputs=2),
    Case("LogCumSumExp", [X], {"axis": -1}, by_torch(lambda x: x.logcumsumexp(-1))),
    edge("LogCumSumExp", [TIES * 500], {"axis": 1}, by_torch(lambda x: x.logcumsumexp(1))),
    Case("Sort", [X], {"axis": 1}, by_torch(lambda x: tuple(x.sort(1))), 2),
    edge(
        "Sort",
        [TIES],
        {"descending": 1},
        by_torch(lambda x: tuple(x.sort(descending=True, stable=True))),
        outputs=2,
    ),
    *(
        Case("TopK", [X, ints(k)], {"axis": 1, "largest": largest}, outputs=2)
        for k in (1, 3)
        for largest in (0, 1)
    ),
    Case(
        "KthValue",
        [X, ints(2)],
        {"axis": 1},
        by_torch(lambda x, _: tuple(x.kthvalue(2, 1, True))),
        2,
    ),
    Case("TopK", [whole(2, 9, low=0, high=3, dtype=np.int64), ints(4)], outputs=2),
    *(
        edge(
            "Bucketize",
            [TIES, np.float32([0, 1, 1, 2.5, 3, 6][:count])],
            {"right": right},
            lambda x, edges, side=side: np.searchsorted(edges, x, side),
        )
        for right, side in enumerate(["left", "right"])
        for count in (0, 1, 4, 6)
    ),
    Case(
        "Bucketize",
        [X, np.sort(random(3, 4, 7))],
        {},
        by_torch(lambda x, e: torch.searchsorted(e, x)),
    ),
    Case(
        "Histogram",
        [np.float32([-3, -1, 0, 0.5, 1, 2, 9])],
        {"levels": [0.5, 2.0], "absolute_of_input": 1},
        lambda _: np.uint32([1, 3, 3]),
    ),
]
