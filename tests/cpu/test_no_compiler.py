"""With no C compiler, kernels are interpreted."""

from collections import Counter

import pytest

from harness import assert_close, run
from networks import Network
from ops.table import cases_by_family, module_of
from random_graphs import resizing
from random_graphs.check import check

pytestmark = pytest.mark.usefixtures("no_compiler")


@pytest.mark.parametrize("isa", ["", "portable"])
@pytest.mark.parametrize("family", cases_by_family())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of means of nothing.
def test_the_op_tables(family, isa, monkeypatch):
    monkeypatch.setenv("TREMULA_CPU_ISA", isa)
    cases = cases_by_family()[family]
    results = iter(run(module_of(cases), *(x for case in cases for x in case.feeds)))
    for case in cases:
        for expected in case.judge():
            assert_close(next(results), expected, case.rtol, case.atol)


@pytest.mark.parametrize("first", range(300, 400, 25))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_graphs(first):
    seeds = range(first, first + 25)
    reports = check(seeds, "cpu") + resizing.check(seeds, "cpu", Counter())
    assert not reports, "\n".join(reports)


@pytest.mark.parametrize("seed", range(8))
def test_networks_and_their_gradients(seed):
    network = Network(seed)
    network.check(network.grow(4))


def test_rows_that_are_longer_than_a_block():
    network = Network(0)
    y = network.op("Softmax", lambda x: x.softmax(-1), network.leaf(5, 2500))
    network.check(network.op("MatMul", lambda x, y: x @ y, y, network.leaf(2500, 1100)))
