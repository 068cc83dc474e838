import pytest

from random_graphs.check import check


@pytest.mark.parametrize("first", range(0, 150, 25))
def test_a_batch(first, device):
    first += 150 * (device == "reference")
    reports = check(range(first, first + 25), device)
    assert not reports, "\n".join(reports)
