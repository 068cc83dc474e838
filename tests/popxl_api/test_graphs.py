"""Subgraphs, writes in place and their order, and gradients."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import popart
import popart._internal.ir as _ir
import popxl
from harness import random
from popxl import ops
from popxl.transforms import autodiff
from popxl_api.running import assert_same, compute

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def graph_of(fn, *args):
    return popxl.gir().create_graph(fn, *args)


def test_arguments_are_copies_unless_by_reference(device):
    def bump(a: popxl.Tensor, b: popxl.TensorByRef, rest: "list[popxl.TensorByRef]"):
        for x in a, b, *rest:
            x += 1

    def program(a, b, c, d):
        graph = graph_of(bump, a, b, [c])
        assert ops.call(graph, a, b, [c]) == ()
        ops.call_with_info(graph, d, b, c).set_parent_input_modified(d)
        return a, b, c, d

    assert_same(compute(program, 0, 0, 0, 0), [0, 2, 2, 1])


def test_writes_through_views_reach_their_storage(device):
    def program(x, y):
        before = x.T
        ops.add_(ops.slice_(x.T_, 1, 3), popxl.constant(10.0))
        ops.var_updates.accumulator_scale_(ops.concat_([x.flatten_(), y]), 2)
        return before, x, y

    before, x, y = compute(program, X, [1.0])
    assert_same(before, X.T)
    assert_same(x, 2 * (X + np.array([0, 10, 10])))
    assert_same(y, [2])


@pytest.mark.parametrize("count", [0, 1, 5])
def test_repeat_carries_outputs_and_keeps_changes(count, device):
    def body(a, b, steps: popxl.TensorByRef, scratch):
        steps += 1
        scratch += scratch
        return b, a + b + scratch

    def program(a, b, steps, scratch):
        return (
            *ops.repeat(graph_of(body, a, b, steps, scratch), count, a, b, steps, scratch),
            steps,
            scratch,
        )

    a, b = 0, 1
    for index in range(count):
        a, b = b, a + b + 2 ** (index + 1)
    assert_same(compute(program, 0, 1, 0, 1), [a, b, count, 1])


def test_conditional_in_a_loop(device):
    def collatz(n):
        branches = graph_of(lambda n: n / 2, n), graph_of(lambda n, k: k * n + 1, n, n)
        return ops.conditional(ops.equal(n % 2, popxl.constant(0)), *branches, [n], [n, 3])

    assert compute(lambda n: ops.repeat(graph_of(collatz, n), 4, n), 7) == [17]


def add_one(x):
    return ops.add_(x, popxl.constant(1.0))


def bump(x: popxl.TensorByRef):
    add_one(x)


def unordered_in_a_sequence(x):
    with popxl.in_sequence(), popxl.in_sequence(False):
        return add_one(x), -x


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (-x, add_one(x)),
        lambda x: (add_one(x), -x),
        lambda x: (add_one(x), ops.relu_(x)),
        lambda x: (add_one(ops.slice_(x, 0, 1)), ops.slice_(x.T_, 0, 1)),
        lambda x: (add_one(ops.concat_([-x, x])), x),
        lambda x: (*ops.call(graph_of(bump, x), x), x),
        lambda x: ops.call(graph_of(lambda y: (-y, add_one(y)), x), x),
        unordered_in_a_sequence,
    ],
)
def test_writes_with_no_order_are_refused(program):
    with pytest.raises(popart.popart_exception, match=r"ambiguity.*test_graphs.py:\d+"):
        compute(program, X, ordered=False)
    unchecked = compute(program, X, ordered=False, enableInplaceAmbiguityChecking=False)
    if program is not unordered_in_a_sequence:
        for actual, expected in zip(unchecked, compute(program, X), strict=True):
            assert_same(actual, expected)


def nested_sequences(x):
    with popxl.in_sequence():
        add_one(x)
        with popxl.in_sequence(False):
            total = -x + x * 3
        return add_one(x) + total


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: add_one(add_one(x)), X + 2),
        (lambda x: ops.add_(x, x * x), X + X * X),
        (
            lambda x: add_one(ops.slice_(x, 0, 1)) + ops.relu_(ops.slice_(x, 1, 2)),
            X[:1] + 1 + X[1:],
        ),
        (lambda x: add_one(x.T) + x.T, 2 * X.T + 1),
        (lambda x: ops.call(graph_of(add_one, x), x)[0] + x, 2 * X + 1),
        (nested_sequences, 3 * X + 4),
    ],
)
def test_ordered_or_separate_writes_are_accepted(program, expected):
    assert_same(compute(program, X, ordered=False), expected)


def test_views_that_nest_without_end_are_refused():
    def program(x):
        for _ in range(3000):
            x = x.T_
        return add_one(x)

    with pytest.raises(popart.popart_exception, match="views nest"):
        compute(program, X)


def test_an_exception_ends_every_block():
    ir = popxl.Ir()
    with (
        pytest.raises(KeyError),
        ir.main_graph,
        popxl.ipu(3),
        popxl.io_tiles(),
        popxl.name_scope("a"),
    ):
        raise KeyError
    with pytest.raises(RuntimeError, match="no graph"):
        popxl.gcg()
    with ir.main_graph:
        x = popxl.variable(1, name="x")
        assert (x.id, (-x).ipu, (-x).tile_set) == ("x", 0, "compute")


def test_graphs_can_be_inspected_and_edited(tmp_path):
    def program(x):
        with popxl.name_scope('a "scope"'):
            spare, y = ops.exp(x), ops.relu_(-x)
        graph = popxl.gcg()._pb_graph
        assert [op.opType() for op in graph.getOps()] == ["HostLoad", "Exp", "Neg", "ReluInplace"]
        relu = y._pb_tensor.getProducer()
        assert isinstance(relu, _ir.op.ReluInplaceOp) and relu.modifiesIndex(0)
        unused = relu.inTensor(0).getProducer()
        relu.connectInTensor(0, spare.id)
        graph.eraseOp(unused.id)
        popxl.gir().dot_checkpoint("edited", tmp_path)
        return y

    assert_same(compute(program, X), np.exp(X))
    dot = (tmp_path / "edited.dot").read_text()
    assert r"a \"scope\"/exp_out" in dot and "Neg" not in dot


def test_io_tile_exchange_holds_only_independent_transfers():
    with popxl.Ir().main_graph:
        buffer = popxl.remote_buffer((), popxl.float32, 2)
        with popxl.transforms.io_tile_exchange():
            loaded = [ops.remote_load(buffer, offset) for offset in range(2)]
        assert loaded[0].tile_set == "io"
        with pytest.raises(RuntimeError, match="one exchange"), popxl.transforms.io_tile_exchange():
            ops.remote_store(buffer, 1, ops.remote_load(buffer, 0))


def gradients(graph, arguments, seeds, **options):
    site = ops.call_with_info(graph, *arguments)
    info = autodiff(graph, **options)
    backward = ops.call_with_info(info.graph, *seeds, inputs_dict=info.inputs_dict(site))
    return info.fwd_parent_ins_to_grad_parent_outs(site, backward)


def test_gradients_through_calls_and_writes_in_place(device):
    def layer(x, w):
        y = x @ w
        y += x
        return ops.tanh(y)

    def model(x, w):
        graph = graph_of(layer, x, w)
        return ops.exp_(ops.call(graph, ops.call(graph, x, w), w)[0])

    def program(x, w, dy):
        found = gradients(graph_of(model, x, w), (x, w), [dy])
        return found[x], found[w]

    arrays = random(2, 3), random(3, 3), random(2, 3, seed=1)
    x, w, dy = (torch.tensor(a, requires_grad=True) for a in arrays)
    hidden = torch.tanh(x @ w + x)
    expected = torch.autograd.grad(torch.tanh(hidden @ w + hidden).exp(), (x, w), dy)
    for ours, theirs in zip(compute(program, *arrays), expected, strict=True):
        assert_same(ours, theirs, 1e-4, 1e-5)


def test_gradients_of_some_outputs_to_some_inputs():
    def program(x, y, dy):
        graph = graph_of(lambda a, b: (a + b, a * b * b.detach()), x, y)
        wanted = {"grads_provided": graph.outputs[1:], "grads_required": graph.inputs[1:]}
        found = gradients(graph, (x, y), [dy], **wanted)
        assert list(found) == [y]
        return found[y]

    assert compute(program, 2.0, 3.0, 5.0) == 30


def test_a_called_graphs_gradient_is_reused():
    def program(x, dy):
        inner = graph_of(ops.sin, x)
        known = {inner: autodiff(inner)}
        outer = graph_of(lambda a: ops.call(inner, 2 * a), x)
        infos = autodiff(outer, called_graphs_grad_info=known, return_all_grad_graphs=True)
        assert infos[outer].graph.called_graphs == (known[inner].graph,)
        return ops.call(
            infos[outer].graph,
            dy,
            inputs_dict=infos[outer].inputs_dict(ops.call_with_info(outer, x)),
        )

    assert_same(compute(program, 0.5, 3.0), [6 * np.cos(1)])


def test_importing_popxl_leaves_torch_alone():
    code = "import sys, popxl; popxl.utils.to_numpy([1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_hooks_see_new_ops_until_removed():
    context, everywhere, inside = popxl.context.get_current_context(), [], []
    with popxl.Ir().main_graph as main:
        x = popxl.variable(1.0)
        wide = context.register_op_created_hook(lambda op: everywhere.append(op.opType()))
        main.register_op_created_hook(lambda op: inside.append(op.opType()))
        ops.call(graph_of(ops.exp, x), x)
        context.remove_op_created_hook(wide)
        ops.sin(x)
    assert (everywhere, inside) == (["Exp", "Call"], ["Call", "Sin"])
    with pytest.raises(ValueError, match="no hook"):
        context.remove_op_created_hook(wide)


@pytest.mark.parametrize(
    ("fn", "op_type", "class_name"),
    [
        (lambda x: x - x, "Sub", "SubtractOp"),
        (lambda x: x % x, "Fmod", "FmodOp"),
        (ops.gelu, "Gelu", "GeluOp"),
        (ops.geluerf_, "GeluErfInplace", "GeluErfInplaceOp"),
        (add_one, "AddLhsInplace", "AddLhsInplaceOp"),
        (lambda x: ops.var_updates.accumulate_(x, x), "Accumulate", "AccumulateOp"),
        (lambda x: ops.repeat(graph_of(ops.exp, x), 2, x)[0], "Loop", "LoopOp"),
    ],
)
def test_ops_have_poparts_names(fn, op_type, class_name):
    with popxl.Ir().main_graph:
        op = fn(popxl.variable(X))._pb_tensor.getProducer()
    assert op.opType() == op_type and isinstance(op, getattr(_ir.op, class_name))
