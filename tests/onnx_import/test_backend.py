"""tremula.onnx_backend."""

import numpy as np
import onnx
import pytest

from harness import assert_close, random
from onnx_models import parse
from tremula import Error, onnx_backend

RESHAPE = """g (float[N] x, int64[2] s, int64 k) => (float[A,B] y) {
    r = Reshape(x, s)  f = Cast<to=1>(k)  y = Mul(r, f) }"""


def test_compiles_again_only_until_what_changes_is_a_symbol():
    prepared = onnx_backend.prepare(parse(RESHAPE))
    for shape, k, compiled in [
        ((2, 3), 1, 1),
        ((2, 3), 5, 1),
        ((4, 5), 5, 2),
        ((7, 2), 5, 2),
        ((2, 3), 7, 2),
    ]:
        x = random(np.prod(shape), seed=k)
        assert_close(prepared.run([x, np.int64(shape), np.int64(k)])["y"], x.reshape(shape) * k)
        assert prepared.explain().count(" variant ") == compiled


@pytest.mark.parametrize(
    "change", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.repeat(2, 1)[:, ::2]]
)
def test_any_layout_by_name(change):
    prepared = onnx_backend.prepare(parse("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }"))
    assert_close(prepared.run({"x": change(random(2, 3))})[0], -random(2, 3))


def test_outputs_that_are_inputs_or_constants():
    model = parse("g (float[2] x) => (float[2] x, int64 c) <int64 c = {7}> { }")
    x, c = onnx_backend.run_model(model, random(2))
    assert_close(x, random(2))
    assert_close(c, np.int64(7))


@pytest.mark.parametrize(
    "inputs, message",
    [
        ([], "inputs are"),
        ({"z": random(2)}, "inputs are"),
        ([random(3)], r"'x': must be float32\[2\], but is given float32\[3\]"),
        ([np.zeros(2)], "float64"),
    ],
)
def test_bad_feed(inputs, message):
    with pytest.raises(Error, match=message):
        onnx_backend.run_model(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), inputs)


def test_run_node():
    node, x = onnx.helper.make_node("Mul", ["x", "x"], ["y"]), random(3)
    assert_close(onnx_backend.run_node(node, [x, x], opset_version=14)[0], x * x)


def test_devices_and_compatibility():
    assert onnx_backend.is_compatible(parse(RESHAPE))
    assert not onnx_backend.is_compatible(parse("g (float x) => (float y) { y = StringSplit(x) }"))
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(Error, match="CUDA"):
        onnx_backend.prepare(parse(RESHAPE), "CUDA")


def test_unknown_keywords_are_refused():
    with pytest.raises(TypeError, match="threads"):
        onnx_backend.prepare(parse(RESHAPE), threads=2)
