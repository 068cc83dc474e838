"""An index, label or count out of range is an error that gives the op and the value."""

import numpy as np
import pytest

from harness import assert_close, run
from ops.table import Case, module_of
from tremula import Error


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
