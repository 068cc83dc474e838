"""Each pass acts where it should and nowhere else, and leaves the results as PyTorch has them."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from harness import assert_close, random, step
from networks import Network
from training.driver import op
from tremula._ir import Module
from tremula._session import Session


@pytest.fixture(autouse=True)
def _cpu(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "2")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")


def on_and_off(name, build, expected, *feeds):
    """The session with the pass and without, each with its last program as `text`.

    Attention stays written out, as an example of a wide value between two products.
    """
    module = Module()
    module.main.set_outputs([build(*(module.main.add_input(x.shape, x.dtype) for x in feeds))])
    wanted = expected(*map(torch.from_numpy, feeds)).numpy()
    sessions = []
    for disabled in (["attend"], ["attend", name]):
        texts = {}
        session = Session(module, disabled_passes=disabled, on_program=texts.__setitem__)
        session.text = list(texts.values())[-1]
        assert_close(step(session, *feeds)[0], wanted, atol=3e-5 * np.abs(wanted).max())
        sessions.append(session)
    return sessions


def kernels(session):
    return session.text.count("Kernel")


def test_simplify_merges_equal_work():
    on, off = on_and_off(
        "simplify",
        lambda x: op("Add", op("Exp", x), op("Exp", x)),
        lambda x: 2 * x.exp(),
        random(99),
    )
    assert (on.text.count("exp"), off.text.count("exp")) == (1, 2)


def test_simplify_keeps_a_zero_that_changes_a_sign():
    on, _ = on_and_off(
        "simplify",
        lambda x: op("Add", x, x.graph.add_constant(0.0, np.float32)),
        lambda x: x + 0,
        random(99),
    )
    assert not np.signbit(step(on, np.full(99, -0.0, np.float32))[0]).any()


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (0, 1), (1, 2)])
def test_simplify_rejoins_parts_that_lie_as_they_would_in_the_result(order):
    def build(x):
        parts = x.graph.add_op("Split", [x], {"axis": 1, "num_outputs": 3}, outputs=3).outputs
        return op("Exp", op("Concat", *(parts[i] for i in order), axis=1))

    def expected(x):
        return torch.cat([x.chunk(3, 1)[i] for i in order], 1).exp()

    on, off = on_and_off("simplify", build, expected, random(50, 60))
    assert (on.launch_count < off.launch_count) == (order == (0, 1, 2))


def test_fuse_makes_one_kernel_of_a_softmax():
    on, off = on_and_off("fuse", lambda x: op("Softmax", x), lambda x: x.softmax(-1), random(9, 70))
    assert kernels(on) == 1 < kernels(off)


def test_fuse_waits_for_a_value_that_is_read_across():
    def build(x):
        y = op("Exp", x)
        return op("Add", y, op("Transpose", y))

    on, _ = on_and_off("fuse", build, lambda x: x.exp() + x.exp().T, random(40, 40))
    assert kernels(on) == 2


@pytest.mark.parametrize("rows", [3, 100])
def test_fuse_repeats_the_sums_of_columns_in_every_row(rows):
    def build(x):
        sums = op("ReduceSum", x, x.graph.add_constant(np.int64([0])))
        return op("Expand", sums, x.graph.add_constant(np.int64(x.shape)))

    on_and_off("fuse", build, lambda x: x.sum(0).expand(x.shape), random(rows, 40))


def test_reuse_writes_over_a_dead_operand():
    def build(x):
        return op("MatMul", op("Softmax", op("MatMul", x, op("Transpose", x))), x)

    on, off = on_and_off("reuse", build, lambda x: (x @ x.T).softmax(-1) @ x, random(200, 4))
    assert on.working_bytes < 0.6 * off.working_bytes


@pytest.mark.parametrize("is_constant", [True, False])
def test_hoist_packs_only_constant_weights_ahead(is_constant):
    w = random(300, 64)

    def build(x, fed):
        return op("MatMul", x, x.graph.add_constant(w) if is_constant else fed)

    on, off = on_and_off("hoist", build, lambda x, fed: x @ fed, random(900, 300), w)
    assert off.launch_count - on.launch_count == is_constant


def convolving(stride):
    def build(x, w):
        for _ in range(2):
            x = op("Relu", op("Conv", x, w, pads=(1,) * 4, strides=(stride,) * 2))
        return x

    def expected(x, w):
        return F.conv2d(F.conv2d(x, w, None, stride, 1).relu(), w, None, stride, 1).relu()

    return build, expected, random(2, 32, 20, 20), random(32, 32, 3, 3)


def test_layout_keeps_channels_last_between_convolutions():
    on, off = on_and_off("layout", *convolving(2))
    assert kernels(on) <= kernels(off)
    assert on.text != off.text


def test_layout_leaves_plain_operands_alone():
    on, off = on_and_off("layout", lambda x: op("Exp", x), torch.exp, random(8, 9))
    assert on.text == off.text


@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_takes_only_stride_1(stride):
    on, off = on_and_off("winograd", *convolving(stride))
    assert (" winograd" in on.text, " winograd" in off.text) == (stride == 1, False)


@pytest.mark.parametrize("heads, tokens", [(64, 197), (2, 1024), (1, 8192)])
def test_chain_keeps_attention_scores_out_of_memory(heads, tokens, monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", "2")  # Each takes a share of its own cache.
    feeds = [random(1, heads, tokens, 16, seed=i) for i in range(3)]
    on, off = on_and_off(
        "chain",
        lambda q, k, v: op(
            "MatMul", op("Softmax", op("MatMul", q, op("Transpose", k, perm=[0, 1, 3, 2]))), v
        ),
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        *feeds,
    )
    scores = heads * tokens * tokens * 4
    assert re.search("Chain.*product.*exp.*product", on.text)
    assert on.working_bytes - 5 * feeds[0].nbytes < scores / 4
    assert off.working_bytes >= scores


@pytest.mark.parametrize(
    ("images", "side", "stride", "threads"), [(1, 75, 1, 1), (3, 60, 2, 2), (2, 56, 1, 3)]
)
def test_chain_takes_halos_through_an_inverted_residual(images, side, stride, threads, monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", str(threads))
    weights = [random(192, 16, 1, 1), random(192, 1, 3, 3), random(16, 192, 1, 1)]

    def build(x):
        expand, depthwise, project = map(x.graph.add_constant, weights)
        wide = op("Relu", op("Conv", op("Transpose", x, perm=[0, 3, 1, 2]), expand))
        wide = op("Conv", wide, depthwise, group=192, pads=[1] * 4, strides=[stride] * 2)
        return op("Transpose", op("Conv", op("Relu", wide), project), perm=[0, 2, 3, 1])

    def expected(x):
        expand, depthwise, project = map(torch.from_numpy, weights)
        wide = F.conv2d(
            F.conv2d(x.permute(0, 3, 1, 2), expand).relu(), depthwise, None, stride, 1, 1, 192
        )
        return F.conv2d(wide.relu(), project).permute(0, 2, 3, 1)

    on, off = on_and_off("chain", build, expected, random(images, side, side, 16))
    assert re.search("Chain.*product.*place.*reduce-add.*product", on.text)
    assert on.working_bytes < off.working_bytes / 2


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("texts", [3, 4])
def test_chain_keeps_what_a_row_made_for_later_heads(texts, threads, monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", str(threads))
    heads, tokens, size = 8, 196, 16
    weight = random(32, heads * 3 * size) / 8

    def build(x):
        shape = x.graph.add_constant(np.array([texts, tokens, heads, 3 * size]))
        y = op("Reshape", op("MatMul", x, x.graph.add_constant(weight)), shape)
        q, k, v = x.graph.add_op("Split", [y], {"axis": 3}, outputs=3).outputs
        q, v = (op("Transpose", part, perm=[0, 2, 1, 3]) for part in (q, v))
        scores = op("MatMul", q, op("Transpose", k, perm=[0, 2, 3, 1]))
        return op("MatMul", op("Softmax", scores), v)

    def expected(x):
        q, k, v = (x @ torch.from_numpy(weight)).unflatten(2, (heads, -1)).movedim(2, 1).chunk(3, 3)
        return (q @ k.mT).softmax(-1) @ v

    on, _ = on_and_off("chain", build, expected, random(texts, tokens, 32))
    assert re.search("Chain.*product.*exp.*product", on.text)


def test_chain_does_not_split_a_value_that_is_read_across():
    def build(x):
        return op("MatMul", op("Transpose", op("Exp", x)), x)

    on, _ = on_and_off("chain", build, lambda x: x.exp().T @ x, random(4096, 128))
    assert "Chain" not in on.text


def test_a_kernel_may_have_many_loops():
    """No loop's counter may hide the name of a type."""
    x = np.arange(-16, 16, dtype=np.int8).reshape([2] * 5)
    repeats = np.full(5, 2)
    module = Module()
    tiled = op("Tile", module.main.add_input(x.shape, x.dtype), module.main.add_constant(repeats))
    module.main.set_outputs([tiled])
    assert_close(step(Session(module), x)[0], np.tile(x, repeats))


def test_a_scatter_reads_through_any_view():
    """gcc 12 gives wrong masks to the AVX2 gathers that it would use here."""
    x, rows = random(16, 3), np.array([[1], [0]])
    module = Module()
    data, indices, source = (
        module.main.add_input(v.shape, v.dtype) for v in (x.reshape(2, 24), rows, x)
    )
    updates = op("Reshape", op("Transpose", source), module.main.add_constant(np.array([2, 24])))
    module.main.set_outputs([op("ScatterND", data, indices, updates)])
    assert_close(step(Session(module), x.reshape(2, 24), rows, x)[0], x.T.reshape(2, 24)[::-1])


def test_simplify_runs_a_recurrence_once_forwards():
    network, programs = Network(0), {}

    def recur(x, w, r):
        states = [torch.zeros(2, 8, dtype=x.dtype)]
        for item in x:
            states.append((item @ w[0].T + states[-1] @ r[0].T).tanh())
        return torch.stack(states[1:])[:, None]

    operands = network.leaf(5, 2, 8), network.leaf(1, 8, 8), network.leaf(1, 8, 8, scale=0.3)
    network.check(network.op("RNN", recur, *operands), on_program=programs.__setitem__)
    assert programs["simplify"].count("Repeat") == 2


def test_simplify_drops_what_a_loop_carries_for_nothing():
    module, programs = Module(), {}
    shapes = (5, 2, 8), (1, 32, 8), (1, 32, 8)
    module.main.set_outputs([op("LSTM", *(module.main.add_input(s, np.float32) for s in shapes))])
    Session(module, on_program=programs.__setitem__)
    assert (programs["lower"].count("Scatter"), programs["simplify"].count("Scatter")) == (4, 1)


def test_a_long_sum_is_divided_where_its_windows_are():
    network, sources = Network(0), []
    y = network.convolve(network.leaf(4, 16, 112, 112), 16, 3, pad=1, groups=16)
    network.check(y, on_source=sources.append)
    assert not re.search(r"p\d+\[[^]]*%", sources[0])
