"""Stochastic rounding."""

import ml_dtypes
import numpy as np
import pytest

from harness import step
from training.driver import Run, op, variable
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Group, Method, Optimizer

COUNT = 4096


def caster(rows, dtype):
    module = Module()
    module.main.set_outputs([op("Cast", module.main.add_input((rows, COUNT), "f4"), to=dtype)])
    return Session(module, stochastic_rounding=True)


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)])
def test_picks_a_neighbour_by_its_nearness(device, dtype):
    info = ml_dtypes.finfo(dtype)
    eps, tiny = float(info.eps), float(info.smallest_subnormal)
    pairs = np.array([[1, 1 + eps], [-2, -2 + eps], [0, tiny], [-6 * tiny, -5 * tiny]])
    between = pairs @ [0.75, 0.25]
    exact = [0.0, -0.0, 1.5, float(info.max), np.inf, -np.inf, np.nan]
    x = np.float32([*between, *exact])[:, None].repeat(COUNT, 1)
    (y,) = step(caster(len(x), dtype), x)
    y = y.astype(np.float32)
    for row, (low, high) in zip(y, pairs, strict=False):
        assert set(row.tolist()) == {low, high}
        assert (row == high).mean() == pytest.approx(0.25, abs=0.03)
    assert y[len(pairs) :].tobytes() == x[len(pairs) :].tobytes()


def test_follows_the_random_state():
    session, x = caster(1, np.dtype(np.float16)), np.full((1, COUNT), 0.1, np.float32)
    first, second = step(session, x), step(session, x)
    assert not np.array_equal(first, second)
    session.random_state = 0, 0
    np.testing.assert_array_equal(step(session, x), first)


@pytest.mark.parametrize("rounding", [False, True])
def test_small_updates_add_up_alike_on_all_replicas(device, rounding):
    module = Module()
    w = variable(module, np.full(COUNT, 1.5, np.float16))
    optimizer = Optimizer(Method.SGD, [Group([w], {"learning_rate": 5e-5})])
    run = Run(module, [], rounding=rounding, optimizer=optimizer, loss=w, iterations=50, replicas=2)
    run()
    np.testing.assert_array_equal(run.read(w, 0), run.read(w, 1))
    fall = 1.5 - run.read(w).astype(float)
    assert fall.mean() == pytest.approx(0.005 * rounding, abs=2e-4)
    assert fall.max() < 0.025  # Each iteration draws anew.
