"""Writing to part of a view that holds some elements of its base more than once."""

import numpy as np
import pytest

from harness import assert_close, random, run
from training.driver import op
from tremula._ir import Module

VIEWS = {
    "Expand": (1, [[3, 4]], {}, lambda x: np.broadcast_to(x, (3, 4))),
    "Tile": (1, [[3]], {}, lambda x: np.tile(x, 3)),
    "Concat": (3, [], {"axis": 0}, lambda x: np.tile(x, 3)),
}


@pytest.mark.parametrize("start", [0, 3, 6, 9])
@pytest.mark.parametrize("name", VIEWS)
def test_the_copy_that_is_written_wins(device, name, start):
    copies, settings, attrs, by_numpy = VIEWS[name]
    module, given = Module(), random(4)

    def constants(*values):
        return [module.main.add_constant(np.array(each)) for each in values]

    x = op("Neg", module.main.add_input((4,), np.float32))
    repeated = op(name, *[x] * copies, *constants(*settings), **attrs, in_place=True)
    flat = op("Reshape", repeated, *constants([-1]), in_place=True)
    part = op("Slice", flat, *constants([start], [start + 3]), in_place=True)
    op("Exp", part, in_place=True)
    module.main.set_outputs([x, repeated])
    expected, written = -given, by_numpy(np.arange(4)).ravel()[start : start + 3]
    expected[written] = np.exp(expected[written])
    for actual, wanted in zip(run(module, given), [expected, by_numpy(expected)], strict=True):
        assert_close(actual, wanted)
