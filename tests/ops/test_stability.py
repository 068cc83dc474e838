"""The neural-network ops on values that break their textbook formulas, with the checks on."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import random, run
from networks import Network
from ops.table import Case, module_of
from tremula import Error

INF = np.inf
LOGITS = np.float32([[1000, 1001, -1000], [-INF, 3, 4], [-1e30, 0, 1e30]])


def softmax(n):
    return n.op("Softmax", lambda x: F.softmax(x, 1), n.leaf_of(LOGITS))


def log_softmax(n):
    return n.op("LogSoftmax", lambda x: F.log_softmax(x, 1), n.leaf_of(LOGITS[:1]))


def cross_entropy(n):
    return n.op(
        "SoftmaxCrossEntropyLoss",
        lambda *x: F.cross_entropy(*x, ignore_index=0),
        *(n.leaf_of(LOGITS), n.constant(np.array([2, 0, 2]))),
        ignore_index=0,
    )


def attention_with_an_empty_row(n):
    mask = n.constant(np.array([[True, False, True], [False] * 3]))
    operands = n.leaf(1, 2, 4, scale=5), n.leaf(1, 3, 4), n.leaf(1, 3, 4), mask
    return n.op("ScaledDotProductAttention", F.scaled_dot_product_attention, *operands)


def layer_norm_far_from_zero(n):
    x = n.leaf_of(random(2, 64) + 300)
    return n.op("LayerNormalization", lambda x: F.layer_norm(x, [64]), x)


def instance_norm_of_a_constant(n):
    return n.op("InstanceNormalization", F.instance_norm, n.leaf_of(np.full((1, 2, 4), 3)))


def lp_pool_of_zeros(n):
    x = n.leaf_of([[[0, 0], [3, 4]]])
    return n.op("GlobalLpPool", lambda x: x.norm(dim=2, keepdim=True), x)


def max_pool_of_ties(n):
    x = n.leaf_of([[[1, 1, 1, 0, 0, -INF]]])
    return n.op("MaxPool", lambda x: F.max_pool1d(x, 2, 1), x, kernel_shape=[2])


def long_and_impossible_alignments(n):
    scores = n.op("LogSoftmax", lambda x: F.log_softmax(x, 2), n.leaf(200, 2, 5, scale=3))
    labels = n.rng.integers(1, 5, (2, 30)), np.array([200, 20]), np.array([30, 30])
    operands = scores, *map(n.constant, labels)
    return n.op("Ctc", lambda *x: F.ctc_loss(*x, zero_infinity=True), *operands, zeroInfinity=1)


def saturated_gates(n):
    def judge(x, w, r):
        w, r = (v[0][[0, 2, 3, 1]] for v in (w, r))
        states = [torch.zeros(1, 2, 1).double()] * 2
        return torch.lstm(x, states, [w, r], False, 1, 0.0, True, False, False)[0][:, None]

    x = n.leaf_of(random(6, 2, 3) * [[[1], [1000]]])
    return n.op("LSTM", judge, x, n.leaf(1, 4, 3), n.leaf(1, 4, 1))


@pytest.mark.parametrize(
    "build",
    [
        softmax,
        log_softmax,
        cross_entropy,
        attention_with_an_empty_row,
        layer_norm_far_from_zero,
        instance_norm_of_a_constant,
        lp_pool_of_zeros,
        max_pool_of_ties,
        long_and_impossible_alignments,
        saturated_gates,
    ],
)
def test_results_and_gradients_follow_float64(build, device):
    network = Network(0)
    network.check(build(network), check_floating_point=True)


BIG, ONES = np.full((1, 2, 2), 200, np.float16), np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("overflow", Case("MatMul", [BIG, BIG])),
        ("overflow", Case("Conv", [BIG, BIG])),
        ("invalid operation", Case("Softmax", [np.float32([-INF, -INF])])),
        ("invalid operation", Case("LayerNormalization", [ONES], {"epsilon": 0.0})),
        ("invalid operation", Case("BatchNormalization", [BIG, ONES, ONES, ONES, -ONES])),
    ],
)
def test_faults_are_named(fault, case):
    with pytest.raises(Error, match=f"{case.op}.*{fault}"):
        run(module_of([case]), *case.feeds, check_floating_point=True, device="reference")


def test_a_fault_after_the_loop_of_a_recurrent_gradient_is_named():
    n = Network(0)
    x, w, r = n.leaf_of(np.full((64, 1, 1), 3e38)), n.leaf_of([[[0]]]), n.leaf_of([[[1]]])
    y = n.op("RNN", lambda x, w, r: (x * w * r)[:, None], x, w, r)
    with pytest.raises(Error, match=r"gradient of RNN.*floating-point"):
        n.check(y, check_floating_point=True, device="reference")


@pytest.mark.parametrize(
    "case",
    [
        Case("MaxPool", [BIG], {"kernel_shape": [1], "pads": [1, 0]}),
        Case(
            "CtcBeamSearchDecoder",
            [np.zeros((1, 1, 2), np.float32), np.array([1])],
            {"top_paths": 3},
            outputs=3,
        ),
    ],
    ids=lambda case: case.op,
)
def test_an_infinity_that_stands_for_nothing_is_no_fault(case):
    results = run(module_of([case]), *case.feeds, check_floating_point=True, device="reference")
    assert any((y == -INF).any() for y in results)
