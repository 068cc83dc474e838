"""Ops that reach outside the graph: streams, remote buffers, printing and aborting."""

import numpy as np
import pytest

from harness import assert_close, random, run, step
from ops.table import Case, module_of
from tremula import Error
from tremula._errors import Code
from tremula._ir import Module
from tremula._session import Session


def test_each_transfer_moves_along_its_stream(device):
    module = Module()
    for _ in range(3):
        x = module.main.add_op("HostLoad", [], {"stream": "in", "shape": [2]}).outputs
        y = module.main.add_op("Neg", x).outputs
        module.main.add_op("HostStore", y, {"stream": "out"}, outputs=0)
    given, found = random(3, 2), np.empty((3, 2), np.float32)
    Session(module).run((given, found))
    assert_close(found, -given)


def exchange(shape=(2,)):
    """A session that puts a new entry into a remote buffer of three, and gives the old one."""
    module = Module()
    graph = module.main
    buffer = graph.add_variable((3, 2), np.float32, data=random(3, 2))
    offset, entry = graph.add_input((), np.int32), graph.add_input(shape, np.float32)
    load = graph.add_op("RemoteLoad", [offset], {"buffer": buffer.id, "shape": shape})
    graph.add_op("RemoteStore", [offset, entry], {"buffer": buffer.id}, outputs=0)
    graph.set_outputs(load.outputs)
    return Session(module), buffer


def test_remote_buffers_persist(device):
    session, buffer = exchange()
    expected = random(3, 2)
    for seed, offset in enumerate([2, 0, 2]):
        entry = random(2, seed=seed)
        assert_close(step(session, np.int32(offset), entry)[0], expected[offset])
        expected[offset] = entry
    assert_close(session.read_variable(buffer), expected)


@pytest.mark.parametrize(
    ("offset", "size", "message"),
    [
        (3, 2, "offset 3 is out of range"),
        (-1, 2, "offset -1 is out of range"),
        (0, 5, "buffer holds"),
    ],
)
def test_remote_access_is_checked(offset, size, message):
    with pytest.raises(Error, match=message):
        step(exchange((size,))[0], np.int32(offset), random(size))


def test_abort(device):
    session = Session(module_of([Case("Abort", [np.int32([0, 0])], outputs=0)]))
    with pytest.raises(Error) as caught:
        step(session, np.int32([0, 5]))
    assert caught.value.code == Code.ABORTED
    step(session, np.int32([0, 0]))
    with pytest.raises(Error, match="aborted"):
        run(module_of([Case("Abort", [], outputs=0)]))


@pytest.mark.parametrize(
    ("x", "attrs", "text"),
    [
        (np.int32([1, -20]), {"title": "100%s"}, "100%s: [  1 -20]"),
        (np.array(True), {}, "true"),
        (np.float32([0.5, 12]), {"digits": 4}, "[ 0.50 12.00]"),
        (np.float32([1e-6, np.nan]), {"digits": 2}, "[1.0e-06     nan]"),
        (np.int8([[1, 2], [3, 4]]), {"separator": ","}, "[\n [1,2],\n [3,4]\n]"),
        (np.arange(9), {"summarise_threshold": 5, "edge_items": 2}, "[0 1 ... 7 8]"),
        (np.arange(6), {"max_line_width": 8}, "[0 1 2\n 3 4 5]"),
        (np.zeros(0), {"open_bracket": "(", "close_bracket": ")"}, "()"),
    ],
)
def test_print(x, attrs, text, capfd):
    assert_close(run(module_of([Case("PrintTensor", [x], attrs)]), x)[0], x)
    assert capfd.readouterr().err == text + "\n"
