"""Groups of replicas, and values that have a row for each group."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tremula._ir import Module
from tremula._replicas import Grouping, HostValue, fetch, send
from tremula._session import Session


def test_regular_groupings():
    grouping = Grouping.regular(8, stride=2, size=2)
    assert grouping.members == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert (grouping.count, grouping.size, grouping.stride) == (4, 2, 2)
    assert grouping.transposed().members == ((0, 1, 4, 5), (2, 3, 6, 7))
    assert grouping.transposed().stride is None
    assert Grouping.orthogonal(6, 2).members == ((0, 3), (1, 4), (2, 5))
    assert Grouping.regular(3).members == ((0, 1, 2),)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Grouping.regular(6, size=4), "do not divide"),
        (lambda: Grouping.regular(6, stride=0), "stride of 0"),
        (lambda: Grouping.orthogonal(6, 0), "do not divide"),
        (lambda: Grouping((1, 0)), "numbered"),
        (lambda: Grouping((0, 0, 1)), "differ in size"),
    ],
)
def test_bad_groupings(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def session_with(shape):
    module = Module()
    variable = module.main.add_variable(shape, np.float32, "w")
    module.main.set_outputs([module.main.add_op("Neg", [variable]).outputs[0]])
    return Session(module, device="reference", replicas=4), variable


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_each_group_gets_its_row_and_gives_that_of_its_first_replica(shape):
    session, variable = session_with(shape)
    grouping = Grouping.orthogonal(4, 2)
    rows = np.random.default_rng(0).random((2, *shape), np.float32)
    send(session, variable, HostValue(grouping, rows))
    assert_array_equal([session.read_variable(variable, r) for r in range(4)], rows[[0, 1, 0, 1]])
    session.write_variable(variable, np.zeros(shape, np.float32), 3)
    fetch(session, variable, HostValue(grouping, fetched := np.empty_like(rows)))
    assert_array_equal(fetched, rows)


def test_a_window_is_padded_and_leaves_the_rest_alone():
    session, variable = session_with((6,))
    session.write_variable(variable, np.full(6, 9, np.float32))
    halves = Grouping.regular(4, size=2)
    send(session, variable, HostValue(halves, [np.float32([1, 2]), np.float32([3])], slice(2, 4)))
    assert_array_equal(session.read_variable(variable, 1), [9, 9, 1, 2, 9, 9])
    assert_array_equal(session.read_variable(variable, 2), [9, 9, 3, 0, 9, 9])
    rows = [np.empty(2, np.float32), np.empty(1, np.float32)]
    fetch(session, variable, HostValue(halves, rows, slice(2, 4)))
    assert [row.tolist() for row in rows] == [[1, 2], [3]]
