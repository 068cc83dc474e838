"""The vector forms of the transcendental functions."""

import numpy as np
import pytest
from scipy import special

from harness import run
from tremula._ir import Module

FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Erf": special.erf,
    "Sigmoid": special.expit,
}


@pytest.mark.parametrize("isa", ["", "portable"])
@pytest.mark.parametrize("op", FUNCTIONS)
@np.errstate(all="ignore")
def test_within_three_units_in_the_last_place(op, isa, monkeypatch):
    monkeypatch.setenv("TREMULA_CPU_ISA", isa)
    spread = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    x = np.concatenate([spread, np.float32([0, -0.0, np.inf, -np.inf, 1, 88.72, 88.73, -103.9])])
    module = Module()
    graph = module.main
    graph.set_outputs(graph.add_op(op, [graph.add_input(x.shape, x.dtype)]).outputs)
    (actual,) = run(module, x, device="cpu")
    exact = FUNCTIONS[op](x.astype(float))
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[finite].max() <= 3
    assert (np.signbit(actual) == np.signbit(rounded))[finite].all()
