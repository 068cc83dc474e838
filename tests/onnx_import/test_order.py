"""Nodes that are not in the order of their dependencies."""

import numpy as np
import onnx
import pytest

from harness import assert_close, random
from onnx_models import parse, run
from tremula import Error

X = random(3)


def test_a_long_chain_in_reverse():
    model = parse("g (float[3] v0) => (float[3] v5001) { }")
    model.graph.node.extend(
        onnx.helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(5001))
    )
    assert_close(run(model, X)[0], -X)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_read_later_nodes_and_are_out_of_order_themselves(condition):
    model = parse("""g (float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = t () => (float[3] p) { p = Neg(q)  q = Add(a, a) },
                   else_branch = f () => (float[3] b) { }>
        b = Exp(x)  a = Relu(x) }""")
    assert_close(run(model, X, condition)[0], -2 * np.maximum(X, 0) if condition else np.exp(X))


def test_a_loop_body_and_a_function():
    model = parse("""g (float[3] x) => (float[3] y) <int64 n = {2}> {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[3] s) => (bool on, float[3] next) {
            next = local.F(t)  t = Add(s, a)  on = Identity(go) }>
        a = Abs(x) }
        <domain: "local", opset_import: ["": 21]> F (u) => (w) { w = Add(v, v)  v = Neg(u) }""")
    assert_close(run(model, X)[0], -2 * (-2 * (X + abs(X)) + abs(X)))


def test_a_name_that_a_branch_defines_is_not_the_later_outer_one():
    model = parse("""g (float[3] x, bool c) => (float[3] t) {
        y = If(c) <then_branch = a () => (float[3] p) { p = Neg(t)  t = Exp(x) },
                   else_branch = b () => (float[3] q) { q = Identity(x) }>
        t = Add(y, y) }""")
    assert_close(run(model, X, True)[0], -2 * np.exp(X))


@pytest.mark.parametrize(
    "nodes, message",
    [
        ("y = Neg(a)  a = Add(x, b)  b = Exp(a)", "Exp 'b' feeds Add 'a' feeds Exp 'b'"),
        ("y = Neg(y)", "Neg 'y' feeds Neg 'y'"),
        (
            """y = If(c) <then_branch = t () => (float p) { p = Neg(a) },
                          else_branch = f () => (float x) { }>  a = Exp(y)""",
            "Exp 'a' feeds If 'y' feeds Exp 'a'",
        ),
    ],
)
def test_a_cycle_is_named(nodes, message):
    with pytest.raises(Error, match=f"form a cycle: {message}$"):
        run(parse(f"g (float x, bool c) => (float y) {{ {nodes} }}"), np.float32(1), True)
