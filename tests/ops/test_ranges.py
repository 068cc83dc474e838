"""An index, label or count out of range is an error that gives the op and the value."""

import numpy as np
import pytest

from harness import assert_close, random, run, step
from ops.table import Case, Known, module_of
from tremula import Error
from tremula._ir import Module, Origin
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer, Step

X, ONE = random(4, 5, 3), np.int64([1, 1, 1])
FRAMES, LABELS, RUN = random(5, 3, 3), np.ones((3, 2), np.int64), np.int64([1])
WINDOW, CORNER = {"axes": [1], "sizes": [2]}, np.int32([1])
CELL = [random(4, 3, 2), random(1, 2, 2), random(1, 2, 2), None, ONE.astype(np.int32)]

# A valid case, the input to spoil, and the nearest values below and above its range.
CHECKED = [
    (Case("Gather", [X, ONE], {"axis": 1}), 1, (-6, 5)),
    (Case("GatherElements", [X, np.ones((1, 1, 3), np.int32)]), 1, (-5, 4)),
    (Case("GatherND", [X, np.int64([[1, 1]])]), 1, (-6, 5)),
    (Case("ScatterElements", [X, np.ones((1, 1, 3), np.int64), random(1, 1, 3)]), 1, (-5, 4)),
    (Case("ScatterND", [X, np.int64([[1, 1]]), random(1, 3)]), 1, (-6, 5)),
    (
        Case("ScatterReduce", [X, np.ones((1, 5, 1), np.int64)], {"axis": 1, "axis_size": 6}),
        1,
        (-1, 6),
    ),
    (Case("DynamicSlice", [X, CORNER], WINDOW), 1, (-1, 4)),
    (Case("DynamicUpdate", [X, CORNER, random(4, 2, 3)], WINDOW), 1, (-1, 4)),
    (Case("SequenceSlice", [random(5, 2), random(6, 2), RUN, RUN, RUN]), 2, (-1, 6)),
    (Case("TensorScatter", [X, random(4, 2, 3), np.int64([0, 1, 2, 3])]), 2, (-1, 4)),
    (Case("ReverseSequence", [random(4, 3), ONE]), 1, (-1, 5)),
    (Case("NegativeLogLikelihoodLoss", [random(3, 4), ONE]), 1, (-1, 4)),
    (Case("SoftmaxCrossEntropyLoss", [random(3, 4), ONE], {"ignore_index": -100}), 1, (-1, 4)),
    (Case("Ctc", [FRAMES, LABELS, 5 * ONE, 2 * ONE]), 1, (-1, 3)),
    (Case("Ctc", [FRAMES, LABELS, 5 * ONE, 2 * ONE]), 2, (-1, 6)),
    (Case("Ctc", [FRAMES, LABELS, 5 * ONE, 2 * ONE]), 3, (-1, 3)),
    (Case("RNN", CELL, {"hidden_size": 2}), 4, (-1, 5)),
    (Case("RoiAlign", [random(2, 1, 4, 4), np.float32([[0, 0, 2, 2]]), RUN]), 2, (-1, 2)),
    (Case("Div", [ONE, ONE]), 1, (0,)),
    (Case("Mod", [ONE, ONE]), 1, (0,)),
    (Case("Bernoulli", [np.float32([0.5, 1])]), 0, (-0.5, 1.5)),
]


@pytest.mark.parametrize(("case", "index", "values"), CHECKED, ids=[x[0].op for x in CHECKED])
def test_a_value_out_of_range_is_named_and_the_session_goes_on(case, index, values, device):
    session = Session(module_of([case]))
    position = sum(x is not None for x in case.inputs[:index])
    for value in values:
        feeds = [x.copy() for x in case.feeds]
        feeds[position].flat[-1] = value
        with pytest.raises(Error, match=rf"{case.op}.* {value} is out of range"):
            step(session, *feeds)
        step(session, *case.feeds)


def test_a_constant_out_of_range_is_refused_before_any_run():
    with pytest.raises(Error, match=r"Gather.* 4 is out of range"):
        Session(module_of([Case("Gather", [X, Known([0, 4])])]))


def test_the_element_is_found_in_a_long_tensor(device):
    module, x = Module(), np.zeros((300, 1000), np.int32)
    operands = [module.main.add_input(x.shape, x.dtype)]
    module.main.add_op("CheckRange", operands, {"low": 0, "high": 9, "role": "digit"}, outputs=0)
    run(module, x)
    x[271, 828] = x[299, 0] = 10
    with pytest.raises(Error, match=r"digit 10 is out of range.*\[271,828\]"):
        run(module, x)


def test_a_step_with_a_bad_label_changes_no_weight(device):
    module, first = Module(), random(3, 4)
    w = module.main.add_variable(first.shape, first.dtype, "w")
    labels = module.main.add_input((3,), np.int64, "labels")
    place = Origin("loss", "model.py", 12)
    [loss] = module.main.add_op("SoftmaxCrossEntropyLoss", [w, labels], origin=place).outputs
    optimizer = Optimizer(Method.ADAM, [Group([w], {"learning_rate": 0.1})])
    training = Step(module, [Anchor("loss", loss)], optimizer=optimizer, loss=loss)
    session = Session(training.module)
    session.write_variable(training.variable(w), first)
    with pytest.raises(Error, match=r"model\.py:12.*label 4 is out of range"):
        step(session, np.int64([0, 4, 1]))
    assert_close(session.read_variable(training.variable(w)), first, 0, 0)


@pytest.mark.parametrize(
    ("source", "target", "value"),
    [
        (np.int64, np.int32, 2**31),
        (np.int64, np.int32, -(2**31) - 1),
        (np.int64, np.uint64, -1),
        (np.uint64, np.int64, 2**63),
        (np.int16, np.uint8, 256),
    ],
)
def test_a_checked_cast_does_not_wrap(source, target, value, device):
    limits = np.iinfo(source), np.iinfo(target)
    x = np.array([max(n.min for n in limits), min(n.max for n in limits)], source)
    module = module_of([Case("Cast", [x], {"to": np.dtype(target), "checked": 1})])
    assert_close(run(module, x)[0], x.astype(target))
    with pytest.raises(Error, match=rf"Cast.* {value} is out of range .*element \[1\]"):
        run(module, np.array([0, value], source))
