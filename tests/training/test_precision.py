"""Narrow floats and loss scaling."""

import ml_dtypes
import numpy as np
import pytest

from harness import assert_close, random
from training.driver import Regression, Run, add_up, op, variable
from tremula import Error
from tremula._ir import Module
from tremula._step import Anchor, Group, LossScaling, Method, Optimizer, Reduction, Role


def sgd(weights, rate, scale=1.0, **modes):
    return Optimizer(Method.SGD, [Group(weights, {"learning_rate": rate})], scale, **modes)


class Linear:
    """The gradient of `w`, which starts at zero, is `x` times `gain`."""

    def __init__(self, gain=1.0):
        self.module = Module()
        self.w = variable(self.module, np.zeros(4, np.float16), "w")
        y = op("Mul", self.module.main.add_input((4,), np.float16, "x"), self.w)
        self.loss = op("Mul", add_up(y), self.module.main.add_constant(gain, np.float16))

    def train(self, optimizer, anchors=(), **options):
        return Run(self.module, anchors, optimizer=optimizer, loss=self.loss, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_training_follows_float32(device, dtype):
    x, results = random(6, 4, 3).astype(dtype), []
    for own in dtype, np.float32:
        model = Regression(own)
        group = Group(model.weights, {"learning_rate": 0.1})
        optimizer = Optimizer(Method.ADAM, [group], 8, state_types=[np.float32] * 2)
        run = model.train(optimizer, iterations=3, accumulation=2)
        run(x=x.astype(own))
        results.append(run.read(model.weights[0]))
    assert_close(results[0], results[1].astype(dtype), 0, 4 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (1000.3, -1), (1e9, -1)])
def test_scaling_rescues_small_gradients(scale, expected):
    model = Linear(gain=2**-14)
    run = model.train(sgd([model.w], 2**28, scale))
    run(x=np.full(4, 2**-14, np.float16))
    assert_close(run.read(model.w), np.full(4, expected, np.float16), 0.01, 0)


@pytest.mark.parametrize(
    ("reduction", "accumulator"), [(Reduction.RUNNING_MEAN, None), (Reduction.MEAN, np.float32)]
)
def test_a_mean_of_large_gradients_need_not_overflow(reduction, accumulator):
    model = Linear()
    optimizer = sgd([model.w], 2**-15, accumulator_type=accumulator)
    run = model.train(optimizer, accumulation=4, reduction=reduction)
    run(x=np.full((4, 4), 2**15, np.float16))
    assert_close(run.read(model.w), np.full(4, -1, np.float16), 0, 0)


def scaled(model, scale, period=1, **options):
    roles = Role.LOSS_SCALE, Role.LOSS_SCALE_STATISTICS
    scaling = LossScaling(bin_edge=0.25, threshold=0.3, period=period, tracked=[model.w])
    anchors = [Anchor(role.name, None, role) for role in roles]
    optimizer = sgd([model.w], 2**-12, scale)
    return model.train(optimizer, anchors, automatic_loss_scaling=scaling, **options)


@pytest.mark.parametrize(
    ("period", "expected"), [(1, [4, 8, 16, 8, 16, 8]), (2, [4, 8, 8, 16, 16, 8])]
)
def test_automatic_scale_finds_the_edge(device, period, expected):
    model, x = Linear(), np.float16([0, 1, 1024, 1024])
    run = scaled(model, 4, period, iterations=6)
    out = run(x=x)
    assert out["LOSS_SCALE"].ravel().tolist() == expected
    counts = [[2, 2] if scale == 16 else [4, 0] for scale in expected]
    assert out["LOSS_SCALE_STATISTICS"][:, 0].tolist() == counts
    assert_close(run.read(model.w), x * np.float16(-6 * 2**-12), 0, 0)


def test_automatic_scale_stops_at_the_largest_float16():
    out = scaled(Linear(), 2**14, iterations=3)(x=np.zeros(4, np.float16))
    assert out["LOSS_SCALE"].ravel().tolist() == [2**14, 2**15, 2**15]


def test_an_overflow_on_one_replica_skips_the_update_on_all():
    model, x = Linear(), np.float16([[0, 0, 0, 4096], [1, 0, 0, 0]])
    run = scaled(model, 16, period=5, replicas=2)
    run(x=x)
    assert not run.read(model.w, 0).any()
    assert not run.read(model.w, 1).any()
    assert run(x=x)["LOSS_SCALE"].ravel().tolist() == [8, 8]
    assert_close(run.read(model.w, 1), x.sum(0) * np.float16(-(2**-12)), 0, 0)


def test_checks_cover_the_update(device):
    model = Linear()
    run = model.train(sgd([model.w], 1e3), check=True)
    with pytest.raises(Error, match=r"Update 'w'.*overflow at element \[2\]"):
        run(x=np.float16([1, 1, 100, 1]))
    assert not run.read(model.w).any()
