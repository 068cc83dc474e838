"""Recomputation lowers the planned memory, and changes no result."""

import numpy as np
import pytest

from harness import assert_close, random
from training.driver import Run, op, variable
from tremula._ir import Module, Origin
from tremula._step import Anchor, Group, Method, Optimizer, Recompute, Role

LAYERS, ROWS, WIDTH = 16, 256, 16


def train(options=lambda module, ends: {}):
    """Gives the planned bytes and the first weight. Four IPUs hold four layers each."""
    module, weights, ends = Module(), [], []
    x = module.main.add_input((ROWS, WIDTH), np.float32, "x")
    for layer in range(LAYERS):
        weights.append(variable(module, random(WIDTH, WIDTH, seed=layer) / 4))
        ratio, is_training = module.main.add_constant(0.1, "f4"), module.main.add_constant(True)
        for op_type, *others in (
            ["MatMul", weights[-1]],
            ["LayerNormalization"],
            ["Tanh"],
            ["Dropout", ratio, is_training],
        ):
            x = module.main.add_op(op_type, [x, *others], origin=Origin(ipu=layer // 4)).outputs[0]
        if layer % 4 == 3:
            ends.append(x)
    optimizer = Optimizer(Method.SGD, [Group(weights, {"learning_rate": 1})])
    loss = op("ReduceMean", op("Mul", x, x))
    run = Run(module, [], optimizer=optimizer, loss=loss, **options(module, ends))
    run(x=random(ROWS, WIDTH))
    return run.session.working_bytes, run.read(weights[0]) - weights[0].data


@pytest.mark.parametrize(
    ("options", "share"),
    [
        (lambda module, ends: {"recompute": Recompute.SEGMENTS}, 0.5),
        (lambda module, ends: {"recompute": Recompute.STAGES}, 0.5),
        (lambda module, ends: {"recompute": Recompute.NORMS}, 0.8),
        (lambda module, ends: {"recomputed": module.main.ops, "checkpoints": ends}, 0.5),
    ],
    ids=["segments", "stages", "norms", "listed"],
)
def test_saves_memory_and_keeps_dropout_masks(device, options, share):
    (plain, expected), (planned, change) = train(), train(options)
    assert planned < share * plain
    assert np.abs(expected).max() > 1e-3
    assert_close(change, expected, 1e-3, 1e-6)


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [("MaxPool", {"kernel_shape": [4]}), ("GlobalMaxPool", {}), ("ReduceMax", {}), ("CumMax", {})],
)
def test_maxima_pass_their_gradient_when_operands_round_anew(op_type, attrs):
    module = Module()
    w = variable(module, random(1, 64, 4, dtype=np.float16))
    x = op("Mul", module.main.add_input(w.shape, w.dtype, "x"), w)
    y = op(op_type, x, **attrs)
    options = {"optimizer": Optimizer(Method.SGD, [Group([w], {})]), "loss": y}
    anchors = [Anchor("dx", x, Role.GRADIENT)]
    run = Run(module, anchors, rounding=True, recomputed=[x.producer], **options)
    for _ in range(8):
        dx = run(x=random(*w.shape, dtype=np.float16, seed=1))["dx"]
        assert dx.sum(dtype=float) == np.prod(y.shape)
