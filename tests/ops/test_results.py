import functools
from pathlib import Path

import pytest

from harness import assert_close, run
from ops.table import cases_by_family, cases_by_op, module_of
from tremula._ir import op_types


@functools.cache
def results_of(family, device):
    """The outputs of each case. A family compiles as one module, which halves the time."""
    cases = cases_by_family()[family]
    feeds = [x for case in cases for x in case.feeds]
    results = iter(run(module_of(cases), *feeds, device=device))
    return [[next(results) for _ in range(case.outputs)] for case in cases]


@pytest.mark.parametrize(
    ("family", "op"),
    sorted({(family, case.op) for family, cases in cases_by_family().items() for case in cases}),
)
def test_results(family, op, device):
    for case, results in zip(cases_by_family()[family], results_of(family, device), strict=True):
        if case.op == op:
            for actual, expected in zip(results, case.judge(), strict=True):
                assert_close(actual, expected, case.rtol, case.atol)


# Ops whose results are not a function of their inputs alone, and the files that test them.
ELSEWHERE = {
    "ops/test_random.py": """Bernoulli Multinomial RandomInt RandomNormal RandomNormalLike
        RandomPermutation RandomUniform RandomUniformLike SplitSeed""",
    "ops/test_collectives.py": """ReplicaIndex ReplicatedAllGather ReplicatedAllReduce
        ReplicatedAllToAll ReplicatedReduceScatter ReplicatedSlice""",
    "ops/test_effects.py": "Abort HostLoad HostStore PrintTensor RemoteLoad RemoteStore",
    "ops/test_ranges.py": "CheckRange",
    "training/test_autodiff.py": "Call If Repeat WithGradient",
}


def test_every_op_has_cases():
    tested = set(cases_by_op())
    for path, ops in ELSEWHERE.items():
        source = (Path(__file__).parents[1] / path).read_text()
        tested |= {op for op in ops.split() if f'"{op}"' in source}
    assert tested == set(op_types())
