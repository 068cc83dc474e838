import pytest

from random_graphs.check import check


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_on_the_reference_back_end(first):
    reports = check(range(first, first + 50), ["reference"], all_passes=True)
    assert not reports, "\n".join(reports)


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_on_the_cpu(first):
    reports = check(range(first, first + 25), ["cpu"])
    assert not reports, "\n".join(reports)
