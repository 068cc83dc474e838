import ml_dtypes
import numpy as np

from harness import random
from ops.operands import SPECIAL, edge, whole
from ops.table import Case, Known

X = random(2, 5, 3, low=-90, high=90)
E4M3 = ml_dtypes.float8_e4m3fnuz
HALF, SCALES, BLOCKS = np.array(0.5, np.float32), random(5, low=0.1), random(2, 3, 3, low=0.1)

CASES = [
    *(edge("Cast", [X], {"to": to}) for to in (3, 6, 7, 9, 10, 11, 16)),
    *(Case("Cast", [whole(9, low=-300, high=300)], {"to": to}) for to in (1, 2, 9, 10, 13)),
    edge("Cast", [SPECIAL], {"to": 18}, lambda x: np.clip(x, -240, 240).astype(E4M3)),
    edge("Cast", [SPECIAL], {"to": 18, "saturate": 0}, lambda x: x.astype(E4M3)),
    Case("Cast", [X], {"to": 11}),
    Case("CastLike", [X, np.float64([1])]),
    edge("CastLike", [X, np.float16([1])]),
    edge("BitCast", [SPECIAL], {"to": 6}, lambda x: x.view(np.int32)),
    edge(
        "Pow2ScaleThenCast",
        [X, np.array(2, np.int32)],
        {"to": 18},
        lambda x, _: (4 * x).astype(E4M3),
    ),
    edge(
        "CastThenPow2Scale",
        [X.astype(E4M3), np.array(-3, np.int32)],
        {"to": 10},
        lambda x, _: x.astype(np.float16) / 8,
    ),
    Case("QuantizeLinear", [np.float32([-1, 0.25, 0.75, 1.25, 500]), HALF]),
    Case("QuantizeLinear", [X, SCALES, whole(5, dtype=np.int8)]),
    Case("QuantizeLinear", [X, BLOCKS], {"block_size": 2, "output_dtype": 5}),
    Case("DequantizeLinear", [whole(2, 5, 3, dtype=np.uint8), SCALES, whole(5, dtype=np.uint8)]),
    Case("DequantizeLinear", [whole(2, 5, 3, dtype=np.int8), BLOCKS], {"block_size": 2}),
    Case(
        "DequantizeLinear",
        [whole(4), Known(0.5, np.float16)],
        {},
        lambda x, s: x.astype(s.dtype) * s,
    ),
    *(edge("DynamicQuantizeLinear", [x], outputs=3) for x in (X, np.abs(X), 0 * X)),
]
