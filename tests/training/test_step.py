import numpy as np
import pytest

from harness import assert_close, random
from training.driver import Run, op, variable
from tremula import Error
from tremula._ir import Module
from tremula._step import Anchor, Returns, Step


@pytest.mark.parametrize(("iterations", "accumulation"), [(1, 1), (4, 1), (1, 3), (4, 3)])
def test_anchors_and_state(iterations, accumulation):
    module = Module()
    total = variable(module, np.zeros(2, np.float32))
    op("Add", total, module.main.add_input((2,), np.float32, "x"), in_place=True)
    period = min(iterations * accumulation, 2)
    anchors = [Anchor(r.name, total, returns=r) for r in Returns if r != Returns.EVERY_N]
    anchors.append(Anchor("EVERY_N", total, returns=Returns.EVERY_N, period=period))
    run = Run(module, anchors, iterations=iterations, accumulation=accumulation)
    x = random(iterations * accumulation, 1, 2)
    out, expected = run(x=x), x.cumsum(0)
    assert_close(out["ALL"], expected)
    assert_close(out["FINAL"], expected[-1:])
    assert_close(out["SUM"], expected.sum(0, keepdims=True))
    assert_close(out["EVERY_N"], expected[period - 1 :: period])
    assert_close(run.read(total), expected[-1, 0])
    assert ("Repeat" in str(run.step.module)) == (len(x) > 1)


def test_variables_can_swap():
    module = Module()
    a, b = variable(module, 1.0), variable(module, 2.0)
    old = op("Identity", a)
    op("Assign", a, b, in_place=True)
    op("Assign", b, old, in_place=True)
    run = Run(module, [])
    run()
    assert (run.read(a), run.read(b)) == (2, 1)


def test_streams_need_their_own_names():
    module = Module()
    x = module.main.add_input((), np.float32, "x")
    with pytest.raises(Error, match="two anchors are named 'y'"):
        Step(module, [Anchor("y", x), Anchor("y", x)])
    module.main.add_input((), np.float32, "x")
    with pytest.raises(Error, match="two inputs are named 'x'"):
        Step(module, [])
