"""Running a module once, for tests of the core."""

import numpy as np

from tremula._session import Session


def run(module, *inputs, **options):
    """The main graph's outputs for these inputs. `options` go to the Session."""
    return step(Session(module, **options), *inputs)


def step(session, *inputs):
    outputs = [np.empty(s.shape, s.dtype) for s in session.streams if s.is_output]
    session.run((*(np.asarray(x, order="C") for x in inputs), *outputs))
    return outputs


def random(*shape, dtype=np.float32, low=-2.0, high=2.0, seed=0):
    """The same values for the same arguments."""
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(dtype)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)


def assert_near(actual, expected, what):
    """Judges errors by the largest element, as suits long sums."""
    assert actual.shape == expected.shape, what
    assert np.abs(actual - expected).max() <= 3e-5 * np.abs(expected).max(), what
