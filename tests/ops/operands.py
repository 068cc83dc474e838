"""Operands and judges that several tables of cases share."""

import numpy as np
import torch

from harness import random
from ops.table import Case, Known

SPECIAL = np.array([np.nan, -np.inf, -1e30, -3, -1, -0.0, 0, 1e-30, 1, 3, 1e30, np.inf], np.float32)
INTEGER_TYPES = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def ints(*values):
    return Known(values, np.int64)


def whole(*shape, dtype=np.int32, low=-9, high=9, seed=0):
    """Integers from `low` up to, but without, `high`; wrapped if the type is unsigned."""
    return np.floor(random(*shape, low=low, high=high, seed=seed)).astype(np.int64).astype(dtype)


def by_torch(function):
    """A judge that works in float64, and rounds once to the type of the first operand."""

    def judge(*operands):
        wide = [x.astype(np.float64) if x.dtype.kind not in "biu" else x for x in operands]
        result = function(*map(torch.tensor, wide))
        return [
            y.numpy().astype(operands[0].dtype) if y.is_floating_point() else y.numpy()
            for y in (result if isinstance(result, tuple) else [result])
        ]

    return judge


def edge(op, inputs, attrs=None, expected=None, **rest):
    """A case whose operands lie at kinks, ties or poles, or are not finite."""
    return Case(op, inputs, attrs or {}, expected, no_gradient="the operands are special", **rest)
