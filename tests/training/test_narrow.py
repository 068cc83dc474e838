"""Rows that nothing reads are not computed, and nothing else changes."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import assert_close, random, step
from training.driver import op, variable
from tremula import Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import both_passes

BATCH, TOKENS, WIDTH = 3, 20, 8
X, W = random(BATCH, TOKENS, WIDTH), random(WIDTH, WIDTH)


def ints(x, *values):
    return x.graph.add_constant(np.int64(values))


def last_token(y):
    return op("Slice", y, ints(y, -1), ints(y, TOKENS), ints(y, 1))


def module_of(build, *feeds):
    module = Module()
    module.main.set_outputs(build(*(module.main.add_input(x.shape, x.dtype) for x in feeds)))
    return module


def compiled(module, **options):
    """The session, and how many rows each of its products makes."""
    programs = {}
    session = Session(module, on_program=programs.__setitem__, **options)
    found = re.findall(r"\[(\d+),(\d+),\d+\] = MatMul", programs["lower"])
    return session, [int(batch) * int(rows) for batch, rows in found]


def two_layers(x, w):
    return op("MatMul", op("LayerNormalization", op("Add", x, op("MatMul", x, w))), w)


def two_layers_in_torch():
    x, w = torch.from_numpy(X), torch.from_numpy(W)
    return (F.layer_norm(x + x @ w, [WIDTH]) @ w).numpy()


@pytest.mark.parametrize(("disabled", "rows"), [([], BATCH), (["narrow"], BATCH * TOKENS)])
def test_a_slice_narrows_the_layers_before_it(disabled, rows):
    module = module_of(lambda x, w: [last_token(two_layers(x, w))], X, W)
    session, found = compiled(module, disabled_passes=disabled)
    assert found == [rows, rows]
    assert_close(step(session, X, W)[0], two_layers_in_torch()[:, -1:], atol=1e-5)


def test_the_backward_pass_is_narrow_too():
    module = module_of(lambda x, w: [last_token(two_layers(x, w))], X, W)
    _, found = compiled(both_passes(module, [0], [0, 1]))
    assert max(found) == WIDTH  # The gradient of the weights.


def test_a_gather_narrows_and_still_checks_its_indices():
    picks = np.int64([-1, 4, 4])
    module = module_of(lambda x, w, i: [op("Gather", two_layers(x, w), i, axis=1)], X, W, picks)
    session, found = compiled(module)
    assert found == [BATCH * len(picks)] * 2
    assert_close(step(session, X, W, picks)[0], two_layers_in_torch()[:, picks], atol=1e-5)
    with pytest.raises(Error, match="20 is out of range"):
        step(session, X, W, np.int64([0, TOKENS, 0]))


def test_what_is_also_read_whole_is_computed_once():
    def build(x, w):
        hidden = op("MatMul", x, w)
        return [hidden, last_token(op("MatMul", hidden, w))]

    assert compiled(module_of(build, X, W))[1] == [BATCH * TOKENS, BATCH]


def test_a_table_that_is_made_from_weights_is_still_made_ahead():
    def build(picks):
        module = picks.graph.module
        return [op("Gather", op("MatMul", variable(module, X[0]), variable(module, W)), picks)]

    assert compiled(module_of(build, np.int64([1])))[1] == [TOKENS]


def test_causal_attention_keeps_each_query_at_its_position():
    def build(x):
        heads = op("Unsqueeze", x, ints(x, 1))
        y = op("ScaledDotProductAttention", heads, heads, heads, is_causal=1)
        return [op("Slice", y, ints(x, 5), ints(x, 7), ints(x, 2))]

    session, found = compiled(module_of(build, X))
    assert found == [BATCH * 2] * 2
    heads = torch.from_numpy(X)[:, None]
    wanted = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, :, 5:7]
    assert_close(step(session, X)[0], wanted.numpy(), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dropout_draws_what_it_would_for_all_rows(dtype):
    def build(x, w):
        settings = x.graph.add_constant(np.float32(0.3)), x.graph.add_constant(np.bool_(True))
        return [last_token(op("Dropout", op("MatMul", x, w), *settings))]

    feeds, results = (X.astype(dtype), W.astype(dtype)), {}
    for disabled in ([], ["narrow"]):
        session, [rows] = compiled(module_of(build, *feeds), disabled_passes=disabled)
        session.random_state = 5, 0
        results[rows] = step(session, *feeds)[0]
    assert 0 < np.count_nonzero(results[BATCH]) < BATCH * WIDTH
    assert_close(results[BATCH], results[BATCH * TOKENS], atol=1e-5)


def test_floating_point_checks_see_the_rows_that_nothing_reads():
    module = module_of(lambda x, w: [last_token(op("MatMul", op("Sqrt", x), w))], X, W)
    x = np.abs(X)
    x[0, 0, 0] = -1
    with pytest.raises(Error, match="Sqrt"):
        step(Session(module, check_floating_point=True), x, W)
