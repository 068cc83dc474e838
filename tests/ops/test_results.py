import pytest

from harness import assert_close, run
from ops.table import cases_by_op, module_of


@pytest.mark.parametrize("op", cases_by_op())
def test_results(op, device):
    cases = cases_by_op()[op]
    results = iter(run(module_of(cases), *(x for case in cases for x in case.feeds)))
    for case in cases:
        for expected in case.judge():
            assert_close(next(results), expected, case.rtol, case.atol)
    assert next(results, None) is None
