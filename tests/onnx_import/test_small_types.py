"""4-bit integers and 8-bit floats, in files and in casts. ml_dtypes judges them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tremula
from onnx_models import parse, run

pytestmark = pytest.mark.usefixtures("device")
FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
NIBBLES = [ml_dtypes.int4, ml_dtypes.uint4]


def cast(x, dtype, saturate=1):
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = onnx.helper.make_node("Cast", ["x"], ["y"], to=to, saturate=saturate)
    return tremula.onnx_backend.run_node(node, [x])[0]


@pytest.mark.parametrize("dtype", FLOATS + NIBBLES)
def test_every_code_widens(dtype):
    x = np.arange(16 if dtype in NIBBLES else 256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(cast(x, np.float32), x.astype(np.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_every_float16_rounds(dtype, saturate):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -largest, largest).astype(dtype)
    np.testing.assert_array_equal(
        cast(x, dtype, saturate).astype(np.float32), expected.astype(np.float32)
    )


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_value_that_is_widened_again_at_once_is_still_rounded(name):
    dtype = np.dtype(name)
    # Every upper half, with the lower halves that lie around a tie.
    lows = np.uint32([0, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32).ravel()
    to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    [y] = run(parse(f"g (float[n] x) => (y) {{ h = Cast<to={to}>(x) y = Cast<to=1>(h) }}"), x)
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(y, expected)
    assert (np.signbit(y) == np.signbit(expected))[~np.isnan(x)].all()


@pytest.mark.parametrize("dtype", NIBBLES)
@pytest.mark.parametrize("shape", [(3,), (33, 33)])
@pytest.mark.parametrize("raw", [False, True])
def test_a_file_has_two_integers_in_a_byte(dtype, shape, raw):
    w = np.random.default_rng(0).integers(16, size=shape, dtype=np.uint8).view(dtype)
    model = parse("g (float s) => (y, w2) { y = DequantizeLinear(w, s) w2 = Identity(w) }")
    stored = onnx.numpy_helper.from_array(w, "w")
    if not raw:
        stored.int32_data.extend(stored.raw_data)
        stored.ClearField("raw_data")
    model.graph.initializer.append(stored)
    y, same = run(model, np.float32(0.5))
    np.testing.assert_array_equal(y, w.astype(np.float32) / 2)
    assert (same.dtype, same.tobytes()) == (w.dtype, w.tobytes())


@pytest.mark.parametrize("dtype", NIBBLES)
def test_quantising_to_4_bits_saturates(dtype):
    x, zero = np.float32([-100, -2.5, -0.5, 0.5, 1.5, 6, 100]), np.array(1, dtype)
    node = onnx.helper.make_node("QuantizeLinear", ["x", "s", "z"], ["y"])
    [y] = tremula.onnx_backend.run_node(node, [x, np.array(1, np.float32), zero])
    limits = ml_dtypes.iinfo(dtype)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype(int), np.clip(np.rint(x) + 1, limits.min, limits.max))


def test_nothing_computes_on_4_bits():
    with pytest.raises(tremula.Error, match="add is not defined on int4"):
        run(parse("g (int4[1] x) => (y) { y = Add(x, x) }"), np.ones(1, ml_dtypes.int4))
