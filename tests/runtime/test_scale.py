"""Large programs."""

import numpy as np

from harness import run, step
from training.driver import op
from tremula._ir import Module
from tremula._session import Session


def test_a_graph_of_100_000_ops():
    module = Module()
    x = y = module.main.add_input((8,), np.uint32)
    expected = given = np.arange(8, dtype=np.uint32) * 2 + 1
    for _ in range(50_000):
        y = op("Add", op("Mul", y, x), x)
        expected = expected * given + given
    module.main.set_outputs([y])
    np.testing.assert_array_equal(run(module, given)[0], expected)


def test_a_weight_of_over_2_gb():
    rows, columns = 2**19 + 2**10, 1024
    module = Module()
    table = module.main.add_variable((rows, columns), np.float32)
    picked = op("Gather", table, module.main.add_input((2,), np.int64))
    scale = module.main.add_input((columns,), np.float32)
    module.main.set_outputs([picked, op("ReduceMax", op("Mul", table, scale), keepdims=0)])
    session = Session(module)
    data = np.zeros((rows, columns), np.float32)
    data[-1], data[3] = 7, 2
    session.write_variable(table, data)
    picked, largest = step(session, np.array([rows - 1, 3]), np.full(columns, 2, np.float32))
    np.testing.assert_array_equal(picked, data[[-1, 3]])
    assert largest == 14
