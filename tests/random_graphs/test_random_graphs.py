import pytest

from random_graphs.check import check


@pytest.mark.parametrize("first", range(0, 300, 25))
def test_a_batch(first):
    reports = check(range(first, first + 25), on_cpu=first < 150)
    assert not reports, "\n".join(reports)
