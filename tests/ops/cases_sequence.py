import numpy as np
import onnx
import onnxruntime
import torch.nn.functional as F

from harness import random
from ops.table import Case
from ops.torch_judge import by_torch

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = np.int32([4, 2])


def small(*shape, seed=0):
    return random(*shape, low=-0.8, high=0.8, seed=seed)


def by_runtime(op, attrs, outputs):
    """ONNX's own evaluator ignores lengths, clipping and activations."""

    def expected(*inputs):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
        feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
        results = [f"y{i}" for i in range(outputs)]
        make = onnx.helper
        graph = make.make_graph(
            [make.make_node(op, names, results, **attrs)],
            op,
            [
                make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in feeds.items()
            ],
            [make.make_empty_tensor_value_info(name) for name in results],
        )
        model = make.make_model(graph, ir_version=8, opset_imports=[make.make_opsetid("", 14)])
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return session.run(None, feeds)

    return expected


def network(op, inputs, **attrs):
    """A case with the first `inputs` of the op's inputs."""
    n, rows, outputs = (
        1 + (attrs.get("direction") == "bidirectional"),
        3 * GATES[op],
        2 + (op == "LSTM"),
    )
    operands = [
        random(4, 2, 2),
        small(n, rows, 2),
        small(n, rows, 3),
        small(n, 2 * rows),
        LENGTHS,
        small(n, 2, 3),
        small(n, 2, 3, seed=1),
        small(n, 9),
    ]
    attrs["hidden_size"] = 3
    return Case(op, operands[:inputs], attrs, by_runtime(op, attrs, outputs), outputs, atol=1e-5)


def graphcore_lstm(x, weights, biases, state):
    h, c = state
    outputs = []
    for item in x:
        sums = np.concatenate([item, h], 1) @ weights + biases[:, None]
        forget, admit, _, emit = 1 / (1 + np.exp(-sums))
        c = forget * c + admit * np.tanh(sums[2])
        h = emit * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs), c


def attention(q, k, *rest, **attrs):
    return [random(*q), random(*k, seed=1), random(*k, seed=2), *rest], attrs


def dot_product(q, k, *mask, **attrs):
    expected = by_torch(F.scaled_dot_product_attention, enable_gqa=len(q) > 2, **attrs)
    return Case("ScaledDotProductAttention", *attention(q, k, *mask, **attrs), expected)


HEADS = {"q_num_heads": 4, "kv_num_heads": 2}
PAST = random(2, 2, 2, 2), random(2, 2, 2, 2, seed=1)
ALLOWED = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)
TOKENS = [small(2, 3, 8), small(2, 3, 4, seed=1), small(2, 3, 6)]

CASES = [
    *(network(op, 3) for op in GATES),
    *(network(op, 6, direction="bidirectional") for op in GATES),
    network("RNN", 4, direction="reverse", activations=["LeakyRelu"], activation_alpha=[0.25]),
    network("GRU", 6, linear_before_reset=1, clip=0.7),
    network("LSTM", 8),
    network(
        "LSTM",
        7,
        input_forget=1,
        activations=["HardSigmoid", "Softsign", "ScaledTanh"],
        activation_alpha=[0.25, 1.5],
        activation_beta=[0.5, 0.75],
    ),
    Case(
        "LSTM",
        [random(2, 4, 2), small(1, 12, 2), small(1, 12, 3)],
        {"layout": 1, "hidden_size": 3},
        outputs=2,
    ),
    Case(
        "PopartLSTM",
        [random(4, 2, 2), small(4, 5, 3), small(4, 3), small(2, 2, 3)],
        {},
        graphcore_lstm,
        outputs=2,
    ),
    dot_product((3, 2), (4, 2)),
    dot_product((2, 4, 3, 2), (2, 2, 4, 2), is_causal=True, scale=0.5),
    dot_product((2, 2, 3, 2), (2, 2, 4, 2), ALLOWED),
    dot_product((2, 2, 3, 2), (2, 2, 4, 2), random(2, 1, 3, 4)),
    Case("Attention", *attention((2, 3, 8), (2, 4, 4), ALLOWED, softcap=1.5, **HEADS)),
    Case(
        "Attention",
        *attention((2, 2, 3, 2), (2, 2, 3, 2), None, *PAST, is_causal=1, qk_matmul_output_mode=3),
        outputs=4,
    ),
    Case(
        "Attention",
        *attention(
            (2, 2, 2, 2),
            (2, 1, 5, 2),
            None,
            None,
            None,
            np.array([5, 3]),
            left_window_size=1,
            right_window_size=0,
        ),
    ),
    Case("RotaryEmbedding", [random(2, 2, 3, 4), random(2, 3, 2), random(2, 3, 2, seed=1)]),
    Case(
        "RotaryEmbedding",
        [random(1, 3, 12), random(5, 2), random(5, 2, seed=1), np.array([[4, 0, 2]])],
        {"num_heads": 2, "interleaved": 1, "rotary_embedding_dim": 4},
    ),
    Case("LinearAttention", TOKENS, {**HEADS, "update_rule": "linear"}, outputs=2),
    Case(
        "LinearAttention",
        [*TOKENS, small(2, 2, 2, 3), small(2, 3, 4), small(2, 3, 2)],
        HEADS,
        outputs=3,
    ),
    Case("CausalConvWithState", [random(2, 3, 4), random(3, 1, 2)], outputs=2),
    Case(
        "CausalConvWithState",
        [random(2, 3, 2), random(3, 1, 3), random(3), random(2, 3, 4)],
        {"dilation": 2, "activation": "silu"},
        outputs=2,
    ),
]
