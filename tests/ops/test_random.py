"""Distributions and seeds. The seeds are fixed, so no test here passes or fails by chance."""

import numpy as np
import pytest
from scipy import special, stats

from harness import assert_close, run, step
from ops.cases_dropout import threefry
from ops.table import Case, module_of
from tremula._session import Session

N = 4000
SEED = np.uint32([1, 2])
LIKE = np.zeros(N, np.float32)
UNLIKELY = 1e-3


def draw(op, inputs=(), outputs=1, seed=SEED, **attrs):
    case = Case(op, [*inputs, seed], attrs, outputs=outputs)
    results = run(module_of([case]), *case.feeds)
    return results if outputs > 1 else results[0]


def test_the_bits_are_threefry(device):
    assert threefry(np.uint32([0, 0]), 1)[0] == 0x9D1C5EC6  # Random123's known answer.
    assert_close(
        draw("RandomUniform", shape=[99]), np.float32(threefry(SEED, 99) >> 8) / 2**24, 0, 0
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("op", "attrs", "distribution"),
    [
        ("RandomUniform", {"low": -1.0, "high": 3.0}, stats.uniform(-1, 4)),
        ("RandomNormal", {"mean": 2.0, "scale": 0.5}, stats.norm(2, 0.5)),
    ],
)
def test_real_distributions(op, attrs, distribution, dtype, device):
    x = draw(op, shape=[N], dtype=np.dtype(dtype), **attrs)
    assert stats.kstest(x.astype(float), distribution.cdf).pvalue > UNLIKELY
    assert stats.pearsonr(x[1:].astype(float), x[:-1].astype(float)).pvalue > UNLIKELY
    like = {"RandomUniform": "RandomUniformLike", "RandomNormal": "RandomNormalLike"}[op]
    assert_close(draw(like, [LIKE.astype(dtype)], **attrs), x, 0, 0)


@pytest.mark.parametrize("low", [0.0, 1.0, 100.0])
def test_rounding_does_not_reach_the_upper_limit(low):
    x = draw("RandomUniform", shape=[20000], dtype=np.dtype(np.float16), low=low, high=low + 1)
    assert x.min() >= low
    assert x.max() < low + 1


def test_integers(device):
    x = draw("RandomInt", shape=[N], low=-3, high=4)
    assert stats.chisquare(np.bincount(x + 3, minlength=7)).pvalue > UNLIKELY
    assert x.max() == 3


def test_permutation(device):
    x = draw("RandomPermutation", size=N)
    assert sorted(x) == list(range(N))
    assert stats.spearmanr(x, np.arange(N)).pvalue > UNLIKELY


def test_bernoulli(device):
    x = draw("Bernoulli", [np.float32([[0], [0.3], [1]]) + LIKE])
    assert not x[0].any()
    assert stats.binomtest(int(x[1].sum()), N, 0.3).pvalue > UNLIKELY
    assert x[2].all()


def test_multinomial(device):
    logits = np.float32([[-np.inf, 0, 1, -1, -np.inf], [-np.inf, 1002, 1000, 1001, -np.inf]])
    for x, row in zip(draw("Multinomial", [logits], sample_size=N), logits, strict=True):
        counts = np.bincount(x, minlength=5)
        assert counts[0] == counts[4] == 0
        expected = N * special.softmax(row[1:4].astype(float))
        assert stats.chisquare(counts[1:4], expected).pvalue > UNLIKELY


def test_split_seeds_and_streams_are_unrelated():
    rows = [draw("RandomUniform", shape=[N], seed=x) for x in (SEED, *draw("SplitSeed", outputs=3))]
    case = Case("RandomUniform", [SEED], {"shape": [N], "seed": 1.0})
    rows += run(module_of([case]), SEED)
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4 / N**0.5


def test_without_a_seed_each_op_and_run_draws_anew(device):
    session = Session(module_of([Case("RandomUniform", [], {"shape": [8]})] * 2))
    state = session.random_state
    first, second = step(session), step(session)
    assert np.unique(first + second).size == 32
    session.random_state = state
    np.testing.assert_array_equal(step(session), first)
