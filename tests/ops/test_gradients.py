"""The gradient of every op, from the table of cases.

Finite differences in float64 judge the reference back end, which then judges float32 on a device.
"""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np
import pytest

from harness import random, run, step
from ops.table import Known, cases_by_op, module_of
from tremula._ir import Module, op_types
from tremula._session import Session
from tremula._step import differentiate

# Results that are float32 whatever the operands are, so that a small step is lost in rounding.
COARSE = {"LayerNormalization", "LinearAttention"}
CHECKED_ELSEWHERE = {
    "ops/test_collectives.py": """ReplicatedAllGather ReplicatedAllReduce ReplicatedAllToAll
        ReplicatedReduceScatter ReplicatedSlice""",
    "training/test_autodiff.py": "Call Detach If PrintTensor Repeat WithGradient",
}
# These give whole numbers, take no floats, quantise, search, draw or reach outside the graph.
WITHOUT_GRADIENT = """
    And ArgMax ArgMin BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor
    Bucketize Equal Greater GreaterOrEqual Histogram IsFinite IsInf IsNaN Less LessOrEqual Nearest
    Not NotEqual Or Shape SignBit Size Xor
    BlackmanWindow ConstantOfShape HammingWindow HannWindow Init MelWeightMatrix Range
    CastThenPow2Scale ConvInteger ConvPow2Scaled DequantizePacked DynamicQuantizeLinear
    MatMulInteger MatMulPow2Scaled Pack Pow2ScaleThenCast QLinearConv QLinearMatMul QuantizeLinear
    Unpack CtcBeamSearchDecoder CheckRange
    Bernoulli Multinomial RandomInt RandomNormal RandomNormalLike RandomPermutation RandomUniform
    RandomUniformLike SplitSeed
    Abort HostLoad HostStore RemoteLoad RemoteStore ReplicaIndex
"""


def is_float(x):
    return x.dtype.kind not in "biu"


def widened(case):
    def widen(x):
        if isinstance(x, Known):
            return Known(widen(x.value))
        return x.astype(np.float64) if x is not None and is_float(x) else x

    return dataclasses.replace(case, inputs=[widen(x) for x in case.inputs])


def is_smooth(case):
    floats = [x for x in case.feeds if is_float(x) and x.size]
    if case.no_gradient or not floats or any(x.itemsize < 4 for x in floats):
        return False
    return any(map(is_float, case.add_to(Module().main)))


@functools.cache
def smooth_cases(op):
    return list(filter(is_smooth, cases_by_op().get(op, ())))


def weights_for(y, index):
    return random(*y.shape, seed=index + 1).astype(y.dtype)


def gradients(cases, device):
    """For each float feed in turn, the gradient of its case's weighted results."""
    module, results, feeds = Module(), [], []
    for case in cases:
        graph = module.create_graph(case.op)
        graph.set_outputs(case.add_to(graph))
        provided = list(filter(is_float, graph.outputs))
        info = differentiate(graph, provided, list(filter(is_float, graph.inputs)))[-1]
        weights = [weights_for(y, i) for i, y in enumerate(provided)]
        inputs = [module.main.add_input(x.shape, x.dtype) for x in case.feeds + weights]
        arguments, seeds = inputs[: len(case.feeds)], inputs[len(case.feeds) :]
        call = module.main.add_op("Call", arguments, {"body": graph}, outputs=len(graph.outputs))
        outside = dict(zip(graph.inputs + graph.outputs, arguments + call.outputs, strict=True))
        operands = seeds + [outside[x] for x in info.saved]
        results += module.main.add_op(
            "Call", operands, {"body": info.gradient}, outputs=len(info.required)
        ).outputs
        feeds += case.feeds + weights
    module.main.set_outputs(results)
    return run(module, *feeds, device=device)


def slope(session, feeds, which, direction, size):
    def weighted(shift):
        moved = [x + shift * direction if i == which else x for i, x in enumerate(feeds)]
        results = filter(is_float, step(session, *moved))
        return sum((y * weights_for(y, i)).sum() for i, y in enumerate(results))

    return (weighted(size) - weighted(-size)) / (2 * size)


SMOOTH_OPS = [op for op in cases_by_op() if smooth_cases(op)]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("op", SMOOTH_OPS)
def test_matches_finite_differences(op):
    size, tolerance = (1e-3, 2e-3) if op in COARSE else (1e-6, 1e-6)
    for number, case in enumerate(map(widened, smooth_cases(op))):
        session, found = Session(module_of([case])), iter(gradients([case], "reference"))
        for which, x in enumerate(case.feeds):
            if not is_float(x):
                continue
            gradient = next(found)
            for seed in range(2):
                direction = random(*x.shape, dtype=float, seed=100 + seed)
                assert (gradient * direction).sum() == pytest.approx(
                    slope(session, case.feeds, which, direction, size), rel=tolerance, abs=tolerance
                ), f"case {number}, feed {which}, {case.attrs}"


# One case of each op, and many ops to a module, since compiling takes most of the time.
@pytest.mark.parametrize("first", range(0, len(SMOOTH_OPS), 12), ids=SMOOTH_OPS.__getitem__)
@pytest.mark.parametrize("device", ["cuda" if os.getenv("TREMULA_DEVICE") == "cuda" else "cpu"])
def test_generated_code_agrees(device, first, monkeypatch):
    monkeypatch.delenv("TREMULA_DEVICE", raising=False)
    cases = [smooth_cases(op)[0] for op in SMOOTH_OPS[first : first + 12]]
    owners = [case.op for case in cases for x in case.feeds if is_float(x)]
    exact = gradients(map(widened, cases), "reference")
    for op, actual, expected in zip(owners, gradients(cases, device), exact, strict=True):
        scale = np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5 * scale, err_msg=op)


def test_no_op_is_left_out():
    others = set(WITHOUT_GRADIENT.split())
    for path, ops in CHECKED_ELSEWHERE.items():
        source = (Path(__file__).parents[1] / path).read_text()
        others |= {op for op in ops.split() if f'"{op}"' in source}
    assert set(op_types()) - set(SMOOTH_OPS) == others
