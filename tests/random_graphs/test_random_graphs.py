from collections import Counter

import pytest

from random_graphs import resizing
from random_graphs.check import check


@pytest.mark.parametrize("first", range(0, 150, 25))
def test_a_batch(first, device):
    first += 150 * (device == "reference")
    reports = check(range(first, first + 25), device)
    assert not reports, "\n".join(reports)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of means of nothing.
@pytest.mark.parametrize("first", range(0, 150, 25))
def test_a_batch_at_several_sizes(first, device):
    first, tally = first + 150 * (device == "reference"), Counter()
    reports = resizing.check(range(first, first + 25), device, tally)
    assert not reports, "\n".join(reports)
    if device != "cuda":  # Sizes 0 and 1 take a variant each, and most others must not.
        assert tally["compiled"] < 0.6 * tally["runs"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_strided_window_that_fits_once_at_a_symbolic_size():
    assert not resizing.check([403, 10259, 10471], "cpu", Counter())
