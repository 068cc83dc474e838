"""What Python learns from the core: constants, element types and the traits of ops."""

import sys

import numpy as np
import onnx
import pytest

from tremula import Error, _core
from tremula._ir import Module, Trait, known_ops, traits_of
from tremula._types import NAMES, dtype_of


def test_element_types_have_the_numbers_of_onnx():
    assert len(NAMES) >= 15
    for code in NAMES:
        assert dtype_of(code) == onnx.helper.tensor_dtype_to_np_dtype(code)


@pytest.mark.parametrize(
    ("op_type", "traits"),
    [
        ("PrintTensor", Trait.EFFECT),
        ("Squeeze", Trait.VIEW),
        ("Detach", Trait.VIEW | Trait.STOPS_GRADIENT),
        ("Dropout", Trait.RANDOM),
        ("Relu", Trait.ELEMENTWISE),
        ("If", Trait.SUBGRAPHS),
        ("MatMul", Trait(0)),
    ],
)
def test_traits(op_type, traits):
    assert traits_of(op_type) == traits


def test_a_misspelt_op_is_an_error():
    with pytest.raises(Error, match="no op called 'Print'"):
        known_ops("Abort", "Print")


def test_the_binding_returns_its_own_reference_to_none():
    x = Module().main.add_input((1,), np.float32)
    before = sys.getrefcount(None)
    results = [(x.data, _core.dtype_name(0)) for _ in range(1000)]
    del results
    assert sys.getrefcount(None) > before - 1000
