"""Each case of the table, spoilt in one place, is refused by the op's name or still runs."""

import dataclasses

import numpy as np
import pytest

from harness import run
from ops.table import Known, cases_by_op, module_of
from tremula import Error
from tremula._errors import Code

LARGEST = np.iinfo(np.int64).max
# A valid result of more elements than this is not computed.
MODEST = 10_000


def spoilt_operands(x):
    yield None
    if x is None:
        return
    value = x.value if isinstance(x, Known) else x
    variants = [np.ones((), value.dtype), np.ones((0, *value.shape[1:]), value.dtype), value[None]]
    variants += [np.ones((*value.shape[:-1], size), value.dtype) for size in (0, 7)]
    variants += [np.ones(value.shape, dtype) for dtype in (bool, np.int32, np.float16)]
    if value.dtype.kind == "i":
        variants += [np.full(value.shape, n) for n in (-9, 0, 9, LARGEST, -LARGEST - 1)]
    yield from map(Known, variants) if isinstance(x, Known) else variants


def spoilt_attributes(value):
    yield from (None, "nonsense", [])
    if isinstance(value, list):
        yield from (value[1:], value * 5)
    for number in (-9, -1, 0, 9, LARGEST, -LARGEST - 1, np.nan):
        yield [number] * len(value) if isinstance(value, list) else number


def spoilt(case):
    for i, operand in enumerate(case.inputs):
        for x in spoilt_operands(operand):
            yield dataclasses.replace(case, inputs=[*case.inputs[:i], x, *case.inputs[i + 1 :]])
    for name, value in case.attrs.items():
        for x in spoilt_attributes(value):
            yield dataclasses.replace(case, attrs=case.attrs | {name: x})
    for outputs in (0, case.outputs + 1):
        yield dataclasses.replace(case, outputs=outputs)


def samples(op):
    """A case for each set of inputs and attributes."""
    return {(len(case.inputs), *case.attrs): case for case in cases_by_op()[op]}.values()


@pytest.mark.parametrize("op", cases_by_op())
def test_spoilt_cases(op, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
    for case in (variant for sample in samples(op) for variant in spoilt(sample)):
        try:
            module = module_of([case])
        except Error as error:
            assert error.code in (Code.INVALID, Code.UNSUPPORTED), (case, error)
            assert op in str(error), (case, error)
            continue
        results = module.main.outputs
        if all(np.prod(np.maximum(y.shape, 1), dtype=float) <= MODEST for y in results):
            try:
                assert [y.shape for y in run(module, *case.feeds)] == [y.shape for y in results]
            except Error as error:
                assert op in str(error) and "out of range" in str(error), (case, error)
