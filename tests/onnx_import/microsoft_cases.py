"""One node of com.microsoft for each op and each way of using it. ONNX Runtime judges them."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np

RANDOM = np.random.default_rng(13)


@dataclasses.dataclass
class Case:
    op: str
    inputs: list  # Those in `fed` are inputs of the model, and the others are stored in it.
    attrs: dict = dataclasses.field(default_factory=dict)
    outputs: tuple = (0,)
    fed: tuple = (0,)
    tolerance: float = 2e-5  # Of the largest result. Quantised ones may be one step off.
    domain: str = "com.microsoft"


def floats(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def codes(*shape, dtype=np.uint8, low=None, high=None):
    limits = ml_dtypes.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return RANDOM.integers(low, high, shape, endpoint=True).astype(dtype)


def weights(*shape):
    """Of seven bits, since ONNX Runtime saturates on eight where there is no VNNI."""
    return codes(*shape, dtype=np.int8, low=-64, high=63)


def scales(*shape, around=0.02):
    return np.asarray(RANDOM.uniform(0.5, 1.5, shape) * around, np.float32)


def quantised(*shape, dtype=np.uint8):
    return [codes(*shape, dtype=dtype), scales(), np.asarray(codes(dtype=dtype) // 2)]


def fused_cases():
    x, bias = floats(2, 5, 8), floats(8)
    yield from (Case(op, [x]) for op in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (Case(op, [x, bias]) for op in ("BiasGelu", "FastGelu"))
    yield Case("QuickGelu", [x], {"alpha": 1.0})
    names = "transA", "transB", "transBatchA", "transBatchB"
    for flags in itertools.product([0, 1], repeat=4):
        attrs = dict(zip(names, flags, strict=True), alpha=0.5)
        yield Case("FusedMatMul", [floats(3, 3, 3, 3), floats(3, 3, 3, 3)], attrs)
    yield Case("FusedMatMul", [bias, floats(4, 8)], {"transB": 1})
    yield Case("TransposeMatMul", [x, floats(4, 8)], {"transB": 1})
    gemm = [floats(5, 8), floats(4, 8), floats(4)]
    for attrs in (
        {"activation": "Relu", "alpha": 2.0, "beta": 0.5},
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 1.1},
    ):
        yield Case("FusedGemm", gemm, attrs | {"transB": 1})
    conv = [floats(2, 4, 6, 6), floats(6, 2, 3, 3), floats(6), floats(2, 6, 6, 6)]
    for count, attrs in (
        (2, {"activation": "Relu"}),
        (3, {"activation": "Clip", "activation_params": [0.0, 6.0]}),
        (3, {"activation": "LeakyRelu", "activation_params": [0.2]}),
        (4, {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
        (4, {"activation": "Tanh"}),
    ):
        yield Case("FusedConv", conv[:count], attrs | {"group": 2, "pads": [1] * 4})


def norm_cases():
    x, gamma, beta, bias = floats(2, 5, 8), floats(8), floats(8), floats(8)
    yield Case("SimplifiedLayerNormalization", [x, gamma], {"epsilon": 0.1}, domain="")
    for skip in (floats(2, 5, 8), floats(1, 5, 8), floats(5, 8)):
        yield Case("SkipLayerNormalization", [x, skip, gamma, beta, bias], outputs=(0, 3))
    yield Case("SkipLayerNormalization", [x, x, gamma], {"epsilon": 0.1})
    yield Case("SkipSimplifiedLayerNormalization", [x, x, gamma, bias], outputs=(0, 3))
    halves = [each.astype(np.float16) for each in (x, x, gamma)]
    yield Case("SkipSimplifiedLayerNormalization", halves, tolerance=2e-3)
    ids, segments = (codes(2, 5, dtype=np.int32, low=0, high=high) for high in (9, 1))
    mask = np.int32([[1, 1, 1, 0, 0], [1] * 5])
    tables = [floats(10, 8), floats(12, 8), floats(2, 8), gamma, beta]
    yield Case("EmbedLayerNormalization", [ids, segments, *tables, mask], outputs=(0, 1, 2))
    plain = [ids, None, *tables[:2], None, gamma, beta, None, ids[::-1]]
    yield Case("EmbedLayerNormalization", plain, outputs=(0, 1))
    stored = [quantised(*table.shape) for table in tables]
    tables, table_scales, zeros = zip(*stored, strict=True)
    inputs = [ids, segments, *tables, mask, *table_scales, *zeros]
    yield Case("QEmbedLayerNormalization", inputs, outputs=(0, 1))


def attention_cases():
    x, w, bias, heads = floats(2, 5, 8), floats(8, 24) / 3, floats(24), {"num_heads": 2}
    masks = [
        None,
        np.int32([3, 5]),
        np.int32([4, 5, 1, 0]),
        np.int32([[1, 0, 1, 1, 0], [1] * 5]),
        np.int32(np.tril(np.ones((2, 5, 5)))),
    ]
    for mask in masks:
        yield Case("Attention", [x, w, bias, mask], heads, fed=(0, 3))
    soft = heads | {"mask_filter_value": -2.0, "scale": 0.3}
    yield Case("Attention", [x, w, bias, masks[3], None, floats(1, 2, 5, 5)], soft)
    yield Case("Attention", [x, w, bias], heads | {"qkv_hidden_sizes": [6, 6, 12]})
    causal, past = heads | {"unidirectional": 1}, floats(2, 2, 2, 3, 4)
    yield Case("Attention", [x, w, bias, None, past], causal, (0, 1), (0, 4))
    left, left_scale, zero = quantised(2, 5, 8)
    small = [left, weights(8, 24), bias, left_scale]
    yield Case("QAttention", [*small, scales(), masks[3], zero, np.array(3, np.int8)], heads)
    yield Case("QAttention", [*small, scales(24), None, zero, None, past], causal, (0, 1))

    k, v, in_heads = floats(2, 7, 8), floats(2, 7, 12), floats(2, 2, 7, 4)
    padding = np.int32([[1] * 4 + [0] * 3, [1] * 7])
    yield Case("MultiHeadAttention", [x, k, v, floats(28), padding], heads, fed=(0, 1, 2, 4))
    yield Case("MultiHeadAttention", [x, k, v, None, np.int32([4, 7]), floats(2, 1, 5, 7)], soft)
    yield Case("MultiHeadAttention", [x, in_heads, -in_heads, bias], heads)
    yield Case("MultiHeadAttention", [x, x, -x], causal)
    for step in (x, x[:, :1]):
        inputs = [step, step, -step, bias, None, None, *past]
        yield Case("MultiHeadAttention", inputs, causal, (0, 1, 2), (0, 6, 7))

    caches, positions = [floats(16, 2), floats(16, 2)], codes(2, 5, dtype=np.int64, low=0, high=15)
    for interleaved in (0, 1):
        attrs = {"interleaved": interleaved}
        yield Case("RotaryEmbedding", [x, positions, *caches], attrs, fed=(0, 1))
        yield Case("RotaryEmbedding", [floats(2, 3, 5, 4), np.int64([7]), *caches], attrs)
        attrs |= {"num_heads": 1, "rotary_embedding_dim": 4}
        yield Case("RotaryEmbedding", [x, positions, *caches], attrs)


def decoder_step(tokens, lengths, capacity, *, packed=False, extra=(), **attrs):
    """`lengths` count the new tokens too. The past has `capacity` positions."""
    batch, attrs = len(lengths), attrs | {"num_heads": 4, "kv_num_heads": 2}
    new = [floats(batch, tokens, 16 * heads) for heads in (4, 2, 2)]
    new = [np.concatenate(new, -1), None, None] if packed else new
    past = [floats(batch, 2, capacity, 16) for _ in range(2)]
    totals = [np.int32(lengths) - 1, np.array(max(lengths), np.int32)]
    caches = [floats(32, 8), floats(32, 8)] if attrs.get("do_rotary") else [None, None]
    inputs = [*new, *past, *totals, *caches, *extra]
    return Case("GroupQueryAttention", inputs, attrs, (0, 1, 2), tuple(range(7)))


def decoder_cases():
    for tokens, lengths, capacity in ((5, [5, 5], 0), (1, [8, 4], 7), (3, [9], 6), (1, [8, 4], 12)):
        yield decoder_step(tokens, lengths, capacity)
        yield decoder_step(tokens, lengths, capacity, packed=True, do_rotary=1, scale=0.2)
        yield decoder_step(tokens, lengths, capacity, local_window_size=3, softcap=2.0)
    yield decoder_step(5, [5], 0, do_rotary=1, rotary_interleaved=1)
    yield decoder_step(3, [9], 6, causal=0)
    yield decoder_step(3, [9], 6, smooth_softmax=1)
    yield decoder_step(3, [9], 6, do_rotary=1, extra=[np.int64([[4, 20, 9]])])
    yield decoder_step(3, [9], 6, extra=[None, floats(1, 4, 3, 9), floats(4)])


def product_cases():
    a, a_scale, a_zero = quantised(2, 5, 24)
    w, bias = weights(24, 10), floats(10)
    for shape in ((), (10,)):
        parameters = [scales(*shape), np.asarray(weights(*shape) // 8)]
        yield Case("DynamicQuantizeMatMul", [floats(2, 5, 24), w, *parameters, bias])
        inputs = [a, w, a_scale, parameters[0], a_zero, parameters[1], bias]
        yield Case("MatMulIntegerToFloat", inputs)
        gemm = [
            a[0],
            a_scale,
            a_zero,
            w.T,
            *parameters,
            codes(10, dtype=np.int32, low=-999, high=999),
        ]
        yield Case("QGemm", gemm, {"transB": 1, "alpha": 0.5})
        yield Case("QGemm", [a[0].T, *gemm[1:3], w, *gemm[4:], *quantised()[1:]], {"transA": 1})
    yield Case("DynamicQuantizeMatMul", [floats(5, 24), codes(24, 10), scales()])
    yield Case("MatMulIntegerToFloat", [a.view(np.int8), w, a_scale, scales()])
    for direction, count, shape in (("forward", 1, (1,)), ("bidirectional", 2, (2, 16))):
        parameters = 2 * [scales(*shape, around=0.005), np.zeros(shape, np.int8)]
        inputs = [floats(6, 2, 8), weights(count, 8, 16), weights(count, 4, 16), floats(count, 32)]
        attrs = {"hidden_size": 4, "direction": direction}
        # ONNX Runtime also rounds the inputs and the states to bytes.
        yield Case(
            "DynamicQuantizeLSTM",
            [*inputs, *[None] * 4, *parameters],
            attrs,
            (0, 1, 2),
            tolerance=0.02,
        )


def qlinear_cases():
    for dtype in (np.uint8, np.int8):
        x, y, (_, *result) = (quantised(2, 3, 4, 6, dtype=dtype) for _ in range(3))
        row = quantised(6, dtype=dtype)
        yield Case("QLinearAdd", [*x, *row, *result])
        yield Case("QLinearMul", [*x, *y, *result])
        yield Case("QLinearLeakyRelu", [*x, *result], {"alpha": 0.2})
        yield Case("QLinearSigmoid", [*x, *result])
        yield Case("QLinearConcat", [*result, *x, *y], {"axis": 1}, fed=(2, 5))
        yield Case("QLinearWhere", [floats(2, 3, 4, 6) > 0, *x, *y, *result])
        for opset in (11, 13):
            inputs = [*x, np.array(1 / 256, np.float32), np.array(np.iinfo(dtype).min, dtype)]
            yield Case("QLinearSoftmax", inputs, {"axis": 2, "opset": opset})
        for last in (0, 1):
            window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "channels_last": last}
            yield Case("QLinearAveragePool", [*x, *result], window | {"count_include_pad": last})
            yield Case("QLinearGlobalAveragePool", [*x, *result], {"channels_last": last})
        w = [weights(4, 6, 2, 2), scales(4, around=0.002), np.zeros(4, np.int8)]
        yield Case("QLinearConv", [*x, *w, *result], {"channels_last": 1, "pads": [1] * 4})
        yield Case("NhwcMaxPool", x[:1], {"kernel_shape": [2, 2], "strides": [1, 2]})
        yield Case("DequantizeLinear", x)
        yield Case("QuantizeLinear", [floats(2, 3), *result])
    yield Case("DequantizeLinear", [codes(2, 3, dtype=np.uint16), scales(3)], {"axis": 1})


def block_product(rows, depth, block, bits=4, zeros=None, dtype=np.float32, extra=(), **attrs):
    columns, blocks = 72, -(-depth // block)
    zeros = {
        None: None,
        "packed": codes(columns, -(-blocks * bits // 8)),
        "float": floats(columns, blocks) + 8,
    }[zeros]
    stored = [
        codes(columns, blocks, block * bits // 8),
        scales(columns, blocks).astype(dtype),
        zeros,
    ]
    attrs |= {"K": depth, "N": columns, "block_size": block, "bits": bits}
    is_exact = dtype == np.float32 and not attrs.get("accuracy_level")
    inputs = [floats(1, rows, depth, dtype=dtype), *stored, *extra]
    return Case("MatMulNBits", inputs, attrs, tolerance=2e-5 if is_exact else 1e-2)


def block_cases():
    for rows, bits in itertools.product([1, 9], [2, 4, 8]):
        yield block_product(rows, 96, 32, bits)
        yield block_product(rows, 100, 16, bits, "packed")
    for block in (16, 32, 128):
        yield block_product(1, 256, block, accuracy_level=4)
        yield block_product(9, 200, block, zeros="packed", accuracy_level=4)
    yield block_product(3, 96, 32, zeros="float", extra=[None, floats(72)])
    yield block_product(3, 96, 32, extra=[np.int32(np.arange(96) % 3)])
    yield block_product(3, 96, 32, dtype=np.float16)

    indices, attrs = np.int64([[3, -1], [0, 3]]), {"block_size": 16}
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        table = [codes(40, 40, dtype=dtype), indices, scales(40, 3), codes(40, 3, dtype=dtype)]
        yield Case("GatherBlockQuantized", table, attrs, fed=(1,))
        yield Case("GatherBlockQuantized", table[:3], attrs | {"gather_axis": 1}, fed=(1,))
    for bits in (4, 8):
        table = [codes(50, 6 * bits), indices, scales(50, 3), codes(50, -(-3 * bits // 8))]
        for count in (3, 4):
            yield Case("GatherBlockQuantized", table[:count], attrs | {"bits": bits}, fed=(1,))


CASES = [
    *fused_cases(),
    *norm_cases(),
    *attention_cases(),
    *decoder_cases(),
    *product_cases(),
    *qlinear_cases(),
    *block_cases(),
]
