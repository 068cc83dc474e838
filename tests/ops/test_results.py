from pathlib import Path

import pytest

from harness import assert_close, run
from ops.table import cases_by_op, module_of
from tremula._ir import op_types


@pytest.mark.parametrize("op", cases_by_op())
def test_results(op, device):
    cases = cases_by_op()[op]
    results = iter(run(module_of(cases), *(x for case in cases for x in case.feeds)))
    for case in cases:
        for expected in case.judge():
            assert_close(next(results), expected, case.rtol, case.atol)
    assert next(results, None) is None


# Ops whose results are not a function of their inputs alone, and the files that test them.
ELSEWHERE = {
    "ops/test_random.py": """Bernoulli Multinomial RandomInt RandomNormal RandomNormalLike
        RandomPermutation RandomUniform RandomUniformLike SplitSeed""",
    "ops/test_collectives.py": """ReplicaIndex ReplicatedAllGather ReplicatedAllReduce
        ReplicatedAllToAll ReplicatedReduceScatter ReplicatedSlice""",
    "ops/test_effects.py": "Abort HostLoad HostStore PrintTensor RemoteLoad RemoteStore",
    "training/test_autodiff.py": "Call If Repeat WithGradient",
}


def test_every_op_has_cases():
    tested = set(cases_by_op())
    for path, ops in ELSEWHERE.items():
        source = (Path(__file__).parents[1] / path).read_text()
        tested |= {op for op in ops.split() if f'"{op}"' in source}
    assert tested == set(op_types())
