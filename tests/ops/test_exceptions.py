"""What the floating-point checks make of each op: poles, overflows and intended infinities."""

import numpy as np
import pytest

from harness import run
from ops.operands import ints
from ops.table import Case, Known, cases_by_op, module_of
from tremula import Error

INF, NAN = np.inf, np.nan
FAULTS = {
    "division by zero": [
        *((op, 0) for op in ("Log", "Log2", "Log10", "Reciprocal", "Rsqrt", "ReduceLogSum")),
        *((op, 0) for op in ("Lgamma", "Digamma")),
        *((op, -1) for op in ("Log1p", "Atanh", "Erfinv")),
        ("Lgamma", -3),
        ("ReduceLogSum", [2, -2]),
        ("Div", 2, 0),
        ("FloorDiv", 2, 0),
        ("Pow", 0, -2),
    ],
    "overflow": [
        *((op, 200) for op in ("Exp", "Exp2", "Expm1", "Sinh", "Cosh")),
        *((op, 3e38, 3e38) for op in ("Add", "Mul", "Sum", "Hypot", "Pow", "ScaledAdd")),
        *((op, [3e38, 3e38, 0]) for op in ("ReduceSum", "ReduceL1", "Square")),
        ("Lgamma", 3e38),
        ("Reciprocal", 1e-40),
        ("Div", 3e38, 0.5),
    ],
    "invalid operation": [
        *((op, -2) for op in ("Sqrt", "Rsqrt", "Log", "Log1p", "Asin", "Acosh", "Erfinv")),
        *((op, INF) for op in ("Sin", "Cos", "Tan")),
        *((op, NAN, 1) for op in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")),
        ("Div", 0, 0),
        ("Mod", 1, 0),
        ("Mul", 0, INF),
        ("Sub", INF, INF),
        ("Pow", -2, 0.5),
        ("ReduceSum", [INF, -INF]),
    ],
}
LARGE = [-3e38, -200, 0, 200, 1e38]
HEALTHY = [
    *((op, LARGE) for op in ("Sigmoid", "Tanh", "Erf", "Softplus", "LogSigmoid", "Softsign")),
    *((op, LARGE) for op in ("Elu", "Selu", "Celu", "Gelu", "Swish", "Mish", "HardSwish")),
    *((op, [-INF, INF, NAN]) for op in ("Exp", "Neg", "Relu", "Sigmoid", "IsInf", "ReduceMax")),
    *((op, [-INF, NAN], 1) for op in ("Add", "Max", "Equal", "NotEqual", "Clip")),
    *((op, LARGE, 1e38) for op in ("LogAddExp", "Hypot")),
    *((op, x) for op in ("ReduceLogSumExp", "LogCumSumExp") for x in (LARGE, [-INF, -INF])),
    ("LogAddExp", -INF, -INF),
    ("ReduceMax", []),
]


def checked(cases):
    feeds = [x for case in cases for x in case.feeds]
    return run(module_of(cases), *feeds, check_floating_point=True)


def case_of(op, *operands):
    return Case(op, [np.array(x, np.float32) for x in operands])


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "reference")


@pytest.mark.parametrize(("fault", "call"), [(k, c) for k in FAULTS for c in FAULTS[k]], ids=str)
def test_faults_are_named(fault, call):
    with pytest.raises(Error, match=f"{call[0]}.*{fault}"):
        checked([case_of(*call)])


@pytest.mark.parametrize(
    "case",
    [
        Case("Cast", [np.float32([7e4])], {"to": 10}),
        Case("Assign", [np.float16([0]), np.float32([7e4])]),
        Case("Exp", [np.float16([12])]),
        Case("ReduceSum", [np.float16([6e4, 6e4])]),
        Case("CumSum", [np.float16([6e4, 6e4, -6e4]), Known(0)]),
        Case(
            "ScatterElements", [np.float16([6e4]), ints(0), np.float16([6e4])], {"reduction": "add"}
        ),
    ],
    ids=lambda case: case.op,
)
def test_rounding_to_float16_overflows(case):
    with pytest.raises(Error, match="overflow"):
        checked([case])


@pytest.mark.parametrize("call", HEALTHY, ids=str)
def test_checks_leave_a_healthy_result_alone(call):
    case = case_of(*call)
    np.testing.assert_array_equal(checked([case]), run(module_of([case]), *case.feeds))


@pytest.mark.parametrize("op", cases_by_op())
def test_no_false_alarm_in_the_table(op):
    cases = [case for case in cases_by_op()[op] if not case.no_gradient]
    assert all(np.isfinite(y).all() for y in checked(cases))
