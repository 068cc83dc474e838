import numpy as np
import torch

from harness import random
from ops.operands import by_torch, whole
from ops.table import Case, Known

X = random(4, 5, 3)
COMBINERS = ["add", "mul", "max", "min", "mean"]
KEYS = np.int64([2, 0, 2, 5, 0])


def taken_or_zero(x, at):
    valid = (at >= 0) & (at < len(x))
    return np.where(valid[:, None, None], x[np.where(valid, at, 0)], 0)


def scatter_reduce(reduction, name, start):
    def judge(source, keys, initial=None):
        base = torch.full((4, 6, 3), start, dtype=source.dtype) if initial is None else initial
        keys = keys.reshape(1, 5, 1).expand_as(source)
        return base.scatter_reduce(1, keys, source, name, include_self=initial is not None)

    attrs = {"axis": 1, "axis_size": 6, "reduction": reduction}
    yield Case("ScatterReduce", [X, KEYS], attrs, by_torch(judge))
    yield Case("ScatterReduce", [X, KEYS.reshape(1, 5, 1), random(4, 6, 3)], attrs, by_torch(judge))


def dynamic_cases(axes, sizes, corner):
    ranges = [np.arange(size) for size in X.shape]
    for axis, size, start in zip(axes, sizes, corner, strict=True):
        ranges[axis] = start + np.arange(size)
    box = np.ix_(*ranges)

    def put(x, part):
        x = x.copy()
        x[box] = part
        return x

    attrs, at, part = {"axes": axes, "sizes": sizes}, np.uint32(corner), random(*X[box].shape)
    yield Case("DynamicSlice", [X, at], attrs, lambda x, _: x[box])
    yield Case("DynamicUpdate", [X, at, part], attrs, lambda x, _, part: put(x, part))
    yield Case("DynamicAdd", [X, at, part], attrs, lambda x, _, part: put(x, x[box] + part))
    yield Case("DynamicZero", [X, at], attrs, lambda x, _: put(x, 0))


def sequence_slice(zero):
    def judge(source, target, *runs):
        target = target * (1 - zero)
        for length, start, to in zip(*runs, strict=True):
            target[to : to + length] = source[start : start + length]
        return target

    runs = np.uint32([[2, 1, 0], [3, 0, 0], [0, 4, 0]])
    return Case("SequenceSlice", [random(5, 2), random(6, 2), *runs], {"zeroUnused": zero}, judge)


CASES = [
    Case("Gather", [X, whole(2, 3, low=-5, high=5)], {"axis": 1}),
    Case("Gather", [X, whole(6, low=0, high=3, dtype=np.uint8)], {"axis": -1}),
    *(Case("Gather", [X, Known(at)], {"axis": 1}) for at in (-1, [4, 2, 0], [[1, 1]], [0, 3, 1])),
    Case("Gather", [X, whole(0)], {}, lambda x, at: x[at]),
    Case("Gather", [X, np.int64([-1, 2, 4, 2**40])], {"zero_OOR": 1}, taken_or_zero),
    Case(
        "GroupedGather",
        [X, whole(4, 2, 2, low=0, high=3)],
        {"axis": 2, "group_size": 4},
        lambda x, at: np.stack([x[i][:, at[i]] for i in range(4)]),
    ),
    Case("GatherElements", [X, whole(4, 7, 3, low=-5, high=5)], {"axis": 1}),
    Case(
        "GatherElements",
        [X, whole(2, 1, 6, low=0, high=3, dtype=np.int64)],
        {"axis": 2},
        by_torch(lambda x, at: x.gather(2, at)),
    ),
    *(Case("GatherND", [X, whole(2, 3, k, low=-3, high=3, dtype=np.int64)]) for k in (1, 2, 3)),
    Case("GatherND", [X, whole(4, 2, 2, low=0, high=3, dtype=np.int64)], {"batch_dims": 1}),
    Case("ScatterElements", [random(3, 5), np.int64([[1, -1], [0, 2]]), random(2, 2)], {"axis": 1}),
    *(
        Case("ScatterElements", [x, whole(6, 3, low=0, high=4), updates], {"reduction": how})
        for how in COMBINERS
        for x, updates in [(random(4, 3), random(6, 3)), (whole(4, 3), whole(6, 3))]
    ),
    Case("ScatterND", [X, np.int64([[3], [0]]), random(2, 5, 3)]),
    *(
        Case(
            "ScatterND", [X, np.int64([[1, 2], [-1, 0], [1, 2]]), random(3, 3)], {"reduction": how}
        )
        for how in COMBINERS
    ),
    *scatter_reduce("sum", "sum", 0),
    *scatter_reduce("max", "amax", 0),
    *scatter_reduce("min", "amin", 0),
    *scatter_reduce("mul", "prod", 1),
    Case("OneHot", [np.int64([[0, -1], [4, -5]]), Known(4), np.float32([2, 3])], {"axis": 1}),
    Case("OneHot", [np.int32([1, 0]), Known(3, np.float32), np.int32([0, 1])]),
    *dynamic_cases([1], [2], [3]),
    *dynamic_cases([2, 0], [2, 3], [1, 1]),
    Case(
        "DynamicUpdate",
        [X, np.array(3, np.uint32), random(5, 3)],
        {"axes": [0], "sizes": [1]},
        lambda x, _, row: np.concatenate([x[:3], row[None]]),
    ),
    sequence_slice(0),
    sequence_slice(1),
    Case("TensorScatter", [X, random(4, 2, 3)]),
    Case("TensorScatter", [X, random(4, 2, 3), np.int64([0, 4, 2, 1])], {"mode": "circular"}),
    Case("ReverseSequence", [X, np.int64([1, 2, 3, 4, 4])], {"batch_axis": 1, "time_axis": 0}),
    Case("ReverseSequence", [X, np.int64([5, 0, 3, 1])], {"batch_axis": 0, "time_axis": 1}),
]
