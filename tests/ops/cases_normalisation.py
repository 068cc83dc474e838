import numpy as np
import torch
import torch.nn.functional as F

from harness import random
from ops.table import Case
from ops.torch_judge import by_torch

X = random(3, 4, 2, 3)
SCALE, BIAS, MEAN = (random(4, seed=i) for i in range(3))
VARIANCE = random(4, low=0.5)


def batch_norm(x, scale, bias, mean, variance):
    y, *statistics = torch.native_batch_norm(x, scale, bias, mean, variance, True, 0.25, 1e-5)
    return y, mean, variance, *statistics


def saving_variance(x, *rest):
    return *batch_norm(x, *rest)[:4], x.var((0, 2, 3))


def group_norm(x, scale, bias):
    y, mean, inverse = torch.native_group_norm(x, scale, bias, 3, 4, 6, 2, 1e-5)
    return y, mean.flatten(), inverse.flatten()


def strided_group_norm(x, scale, bias):
    order = [0, 2, 1, 3]
    return F.group_norm(x[:, order], 2, scale[order], bias[order])[:, order]


def half_layer_norm(x, scale):
    return F.layer_norm(x.float(), [3], scale).half()


CASES = [
    Case("BatchNormalization", [X, SCALE, BIAS, MEAN, VARIANCE], atol=1e-5),
    Case(
        "BatchNormalization",
        [random(5, 4), SCALE, BIAS, MEAN, VARIANCE],
        {"training_mode": 1},
        outputs=3,
    ),
    Case(
        "BatchNormalization",
        [X, SCALE, BIAS, MEAN, VARIANCE],
        {"training_mode": 1, "unbiased": 1, "momentum": 0.75},
        by_torch(batch_norm),
        outputs=5,
    ),
    Case(
        "BatchNormalization",
        [X, SCALE, BIAS, MEAN, VARIANCE],
        {"training_mode": 1, "unbiased": 1, "momentum": 0.75, "saves_variance": 1},
        by_torch(saving_variance),
        outputs=5,
    ),
    Case("LayerNormalization", [X, random(2, 3), random(2, 3, seed=1)], {"axis": 2}, outputs=3),
    Case("LayerNormalization", [X], {}, by_torch(F.layer_norm, [3]), atol=1e-5),
    Case(
        "LayerNormalization",
        [X.astype(np.float16), random(3)],
        {},
        by_torch(half_layer_norm),
        rtol=1e-3,
        no_gradient="it is in float16",
    ),
    Case("RMSNormalization", [X, random(3)], {"epsilon": 0.1}),
    Case(
        "GroupNormalization", [X, SCALE, BIAS], {"num_groups": 2}, by_torch(group_norm), outputs=3
    ),
    Case(
        "GroupNormalization",
        [X, SCALE, BIAS],
        {"num_groups": 2, "strided": 1},
        by_torch(strided_group_norm),
    ),
    Case("InstanceNormalization", [X, SCALE, BIAS]),
    Case("SafeSoftmax", [X], {"axis": 1}, by_torch(F.softmax, 1)),
    Case("LRN", [X], {"size": 3, "alpha": 0.5}, by_torch(F.local_response_norm, 3, 0.5)),
    *(Case("LpNormalization", [X], {"p": p, "axis": 1}, by_torch(F.normalize, p)) for p in (1, 2)),
    Case(
        "MeanVarianceNormalization",
        [X],
        {},
        by_torch(F.batch_norm, None, None, training=True, eps=1e-12),
    ),
    *(
        Case(op, [X * 4], {"axis": axis})
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in (1, -1)
    ),
    Case(
        "LogSoftmax",
        [np.float32([[0, -18], [4, 4]])],
        {},
        lambda x: -np.logaddexp(0, x[:, ::-1].astype(float) - x).astype(np.float32),
        atol=0,
    ),
    Case("Softmax", [np.float32([[1000, 1001, -1000]])], no_gradient="a step is lost in rounding"),
    Case(
        "SafeSoftmax",
        [np.float32([[-np.inf, -np.inf], [-np.inf, 3]])],
        {},
        lambda _: np.float32([[0, 0], [0, 1]]),
        no_gradient="it is infinite",
    ),
]
