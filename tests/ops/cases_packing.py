import numpy as np
import onnx

from ops.table import Case, Known

UINT32, FLOAT16 = onnx.TensorProto.UINT32, onnx.TensorProto.FLOAT16
RANDOM = np.random.default_rng(0)


def both_ways(shape, output_type=onnx.TensorProto.UINT8, **attrs):
    codes = RANDOM.integers(attrs.get("radix") or 2 ** attrs["bits"], size=shape, dtype=np.uint8)
    pack = Case("Pack", [codes], {"output_type": output_type, **attrs})
    count = Known(shape[attrs.get("axis", -1)], np.int64)
    return pack, Case("Unpack", [*pack.judge(), count], attrs, lambda *_: codes)


def dequantize(name, elements, size, float_tops, rows=3, **attrs):
    """`float_tops` are the bytes that hold exponents; one bit less keeps the results finite."""
    blocks = RANDOM.integers(256, size=(rows, size), dtype=np.uint8)
    blocks[:, float_tops] &= 0xBF
    attrs |= {"format": f"gguf:{name}", "shape": [rows, elements]}
    return Case("DequantizePacked", [blocks.ravel()], attrs, rtol=1e-6, atol=0)


CASES = [
    *both_ways((2, 11), bits=3),
    *both_ways((2, 9, 3), UINT32, bits=5, axis=1),
    *both_ways((7, 2), radix=3, group_size=5, axis=0),
    *both_ways((50,), UINT32, radix=3, group_size=39),
    *both_ways((3, 0), bits=8),
    dequantize("q1_0", 128, 18, [1]),
    dequantize("q2_0", 64, 18, [1]),
    dequantize("q4_0", 32, 18, [1]),
    dequantize("q4_1", 32, 20, [1, 3]),
    dequantize("q5_0", 32, 22, [1]),
    dequantize("q5_1", 32, 24, [1, 3]),
    dequantize("q8_0", 32, 34, [1], output_dtype=FLOAT16),
    dequantize("q8_1", 32, 36, [1]),
    dequantize("q2_k", 256, 84, [81, 83]),
    dequantize("q3_k", 256, 110, [109]),
    dequantize("q4_k", 256, 144, [1, 3]),
    dequantize("q4_k", 256, 144, [], rows=0),
    dequantize("q5_k", 256, 176, [1, 3]),
    dequantize("q6_k", 256, 210, [209]),
    dequantize("q8_k", 256, 292, [3]),
    dequantize("iq4_nl", 32, 18, [1]),
    dequantize("iq4_xs", 256, 136, [1]),
    dequantize("tq1_0", 256, 54, [53]),
    dequantize("tq2_0", 256, 66, [65]),
    dequantize("mxfp4", 32, 17, [0]),
    dequantize("nvfp4", 64, 36, [], rows=40),
]
