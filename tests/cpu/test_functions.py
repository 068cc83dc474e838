"""The vector forms of the elementary functions."""

import numpy as np
import pytest
from scipy import special

from harness import run
from tremula._ir import Module

FUNCTIONS = {
    **{
        name: getattr(np, name.lower())
        for name in ("Exp", "Exp2", "Expm1", "Log", "Log1p", "Log2", "Log10")
    },
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{
        "A" + name: getattr(np, "arc" + name)
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Erfinv": lambda x: np.copysign(special.erfinv(x), x),
    "Lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
    "Sigmoid": special.expit,
}
EDGES = np.float32(
    [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-45, 3e38, -3e38]
)
# The second line has the floats that are nearest to a multiple of a quarter turn.
HARD = np.float32([88.72, 88.73, 89.41, 89.42, -103.9, 1 - 2**-24, 1 + 2**-23, 2**24 + 2,
                   np.pi, 252.89821, 16367173 * 2.0**72, 10741887 * 2.0**11])  # fmt: skip


@pytest.fixture(autouse=True, params=["", "portable"])
def _instruction_set(request, monkeypatch):
    monkeypatch.setenv("TREMULA_CPU_ISA", request.param)


@np.errstate(all="ignore")
def check(op, reference, operands, units, attributes=None):
    module = Module()
    graph = module.main
    inputs = [graph.add_input(x.shape, x.dtype) for x in operands]
    graph.set_outputs(graph.add_op(op, inputs, attributes).outputs)
    (actual,) = run(module, *operands, device="cpu")
    exact = reference(
        *(x.astype(float if x.dtype == np.float32 else np.longdouble) for x in operands)
    )
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    errors = np.where(finite, np.abs(actual - exact) / np.spacing(np.abs(rounded)), 0)
    assert errors.max() <= units, [x[errors.argmax()] for x in operands]
    assert (np.signbit(actual) == np.signbit(rounded))[finite].all()


def any_floats(count, dtype, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_within_four_units_in_the_last_place(op):
    spread = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    check(op, FUNCTIONS[op], [np.concatenate([spread, EDGES, HARD])], 4)


def test_lgamma_near_its_zeros():
    zeros = np.float32([1, 2, -2.4570247, -2.7476826, -3.1435809, -3.9552943]).view(np.int32)
    near = (zeros[:, None] + np.arange(-200, 200, dtype=np.int32)).view(np.float32)
    check("Lgamma", special.gammaln, [near.ravel()], 4)


def test_digamma_on_both_sides_of_zero():
    x = np.random.default_rng(0).uniform(-30, 30, 10**4)
    check("Digamma", special.digamma, [x.astype(np.float32)], 1)


@pytest.mark.parametrize("op", ["Exp", "Log"])
def test_float64_is_within_one_unit(op):
    x = np.concatenate(
        [
            any_floats(10**5, float),
            np.linspace(-750, 750, 10**5),
            np.linspace(0, 2, 10**5),
            EDGES,
            [5e-324, 1e-310],
        ]
    )
    check(op, FUNCTIONS[op], [x], 1.1)


@pytest.mark.parametrize(
    ("op", "attributes", "reference", "units"),
    [("Pow", {}, np.power, 0.51), ("Atan2", {}, np.arctan2, 3), ("Mod", {"fmod": 1}, np.fmod, 0)],
)
def test_functions_of_two_operands(op, attributes, reference, units):
    ordinary = np.random.default_rng(0).normal(0, 9, (2, 10**5)).astype(np.float32)
    ordinary[1, ::2] = ordinary[1, ::2].round()
    wild = any_floats(4 * 10**5, np.float32).reshape(2, -1)
    operands = np.concatenate([ordinary, wild, np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))], 1)
    operands[np.isnan(operands)] = np.nan  # The C library tells signalling ones apart.
    check(op, reference, list(operands), units, attributes)


@pytest.mark.parametrize("exponent", [0.75, -1.5, 5, -4, np.inf, np.nan])
@np.errstate(all="ignore")
def test_a_constant_exponent(exponent):
    module, x = Module(), np.concatenate([any_floats(10**4, np.float32), EDGES])
    x[np.isnan(x)] = np.nan
    graph = module.main
    operands = graph.add_input(x.shape, x.dtype), graph.add_constant(np.float32(exponent))
    graph.set_outputs(graph.add_op("Pow", operands).outputs)
    (actual,) = run(module, x, device="cpu")
    expected = np.power(x.astype(float), exponent).astype(np.float32)
    np.testing.assert_allclose(actual, expected, 1.2e-7, 2e-45)
