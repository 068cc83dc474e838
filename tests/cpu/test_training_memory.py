"""What a training step keeps for its backward pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import assert_close, random, step
from training.driver import op, variable
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer, Role, Step


@pytest.fixture(autouse=True)
def _cpu(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "2")


def planned_bytes(build, judge, values, **options):
    """Checks the gradient of the sum of `build`'s result by its first operand."""
    module = Module()
    weights = [variable(module, value) for value in values]
    optimizer = Optimizer(Method.SGD, [Group(weights, {"learning_rate": 0.1})])
    anchors = [Anchor("slope", weights[0], Role.GRADIENT)]
    session = Session(
        Step(module, anchors, optimizer=optimizer, loss=build(*weights)).module, **options
    )
    first, *rest = (torch.tensor(value, requires_grad=True) for value in values)
    judge(first, *rest).sum().backward()
    assert_close(step(session)[0], first.grad.numpy(), atol=1e-4 * np.abs(first.grad.numpy()).max())
    return session.working_bytes


@pytest.mark.parametrize(
    ("name", "judge", "saves"), [("Gelu", F.gelu, True), ("Relu", F.relu, False)]
)
def test_a_slope_is_advanced_only_if_that_saves_memory(name, judge, saves):
    def layers(multiply, activate):
        def build(x, *weights):
            for w in weights:
                x = activate(multiply(x, w))
            return x

        return build

    ours, theirs = (
        layers(lambda x, w: op("MatMul", x, w), lambda x: op(name, x)),
        layers(torch.matmul, judge),
    )
    values = random(1024, 32), *(random(32, 32, seed=i) / 4 for i in range(40))
    on, off = (
        planned_bytes(ours, theirs, values, disabled_passes=left) for left in ([], ["advance"])
    )
    assert on < 0.8 * off if saves else on == off


def test_attention_never_holds_all_its_scores():
    heads, length = 32, 512
    values = random(1, heads, length, 16), *(random(16, 16, seed=i) / 4 for i in range(3))
    planned = planned_bytes(
        lambda x, *weights: op("ScaledDotProductAttention", *(op("MatMul", x, w) for w in weights)),
        lambda x, *weights: F.scaled_dot_product_attention(*(x @ w for w in weights)),
        values,
    )
    assert planned < heads * length * length * 4 / 2
