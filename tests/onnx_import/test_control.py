"""Subgraphs and functions."""

import numpy as np
import pytest

from harness import assert_close, random
from onnx_models import assert_like_onnxruntime, parse, run
from tremula import Error
from tremula._onnx import Model

X = random(3, 4)


def main_ops(model):
    return [op.type for op in Model(model.SerializeToString()).to_module().main.ops]


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_nested_ifs_read_outer_values(device, outer, inner):
    model = parse("""g (bool a, bool b, float[3,4] x) => (float[4,3] y) <int64[2] s = {4,3}> {
        e = Exp(x)
        y = If(a) <then_branch = t () => (float[4,3] r) {
            r = If(b) <then_branch = tt () => (float[4,3] p) { p = Reshape(e, s) },
                       else_branch = te () => (float[4,3] q) { m = Mul(x, e) q = Transpose(m) }> },
            else_branch = f () => (float[4,3] u) { u = Transpose(x) }> }""")
    assert_like_onnxruntime(model, outer, inner, X)


def test_branch_that_shapes_rule_out_is_not_imported():
    model = parse("""g (float[3,4] x) => (float[3,4] y) <int64[1] one = {1}> {
        n = Shape<start=1>(x)  c = Equal(n, one)
        y = If(c) <then_branch = t () => (float[3] p) { p = Squeeze(x, one) },
                   else_branch = f () => (float[3,4] q) { q = Identity(x) }> }""")
    assert "If" not in main_ops(model)
    assert_close(run(model, X)[0], X)


COUNTED = """g (float[3,4] x) => (float[3,4] y, float[N,3,4] all) <int64 n = {%d}, bool go = {1}> {
    y, all = Loop(n, go, x) <body = b (int64 i, bool c, float[3,4] v)
                                   => (bool d, float[3,4] w, float[3,4] each) {
        d = Identity(c)  f = Cast<to=1>(i)  p = Mul(x, f)  w = Add(v, p)  each = Neg(w) }> }"""


def test_counted_loop_stays_rolled_and_stacks_outputs(device):
    assert "Repeat" in main_ops(parse(COUNTED % 5))
    assert_like_onnxruntime(parse(COUNTED % 5), X)


def test_loop_of_no_iterations():
    y, stacked = run(parse(COUNTED % 0), X)
    assert_close(y, X)
    assert stacked.shape == (0, 3, 4)


@pytest.mark.parametrize("limit, starts", [(100, True), (2, True), (0, True), (100, False)])
def test_loop_ends_on_its_condition_or_its_limit(device, limit, starts):
    model = parse("""g (int64 n, bool go, float x) => (float y) <float top = {50}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            w = Add(v, v)  d = Less(w, top) }> }""")
    assert "Repeat" in main_ops(model)
    assert_like_onnxruntime(model, np.int64(limit), starts, np.float32(1.5))


def test_loop_whose_value_grows_is_unrolled():
    model = parse("""g (float[3,4] x) => (float[N,4] y) <int64 n = {3}, bool go = {1}> {
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[M,4] v) => (bool d, float[K,4] w) {
            d = Identity(c)  w = Concat<axis=0>(v, x) }> }""")
    assert_like_onnxruntime(model, X)


def test_stack_whose_length_depends_on_data_is_refused():
    model = parse("""g (float x) => (float y, float[N] all) <float top = {50}, bool go = {1}> {
        y, all = Loop("", go, x) <body = b (int64 i, bool c, float v) => (d, w, e) {
            w = Add(v, v)  d = Less(w, top)  e = Identity(w) }> }""")
    with pytest.raises(Error, match=r"Loop.*depends on data"):
        main_ops(model)


@pytest.mark.parametrize(
    "options",
    [
        "",
        ", scan_input_directions=[1]",
        ", scan_input_axes=[2], scan_output_axes=[-1], scan_output_directions=[1]",
    ],
)
def test_scan(options):
    model = parse(f"""g (float[3,3] s, float[3,3,3] x) => (float[3,3] y, float[3,3,3] all) {{
        y, all = Scan(s, x) <num_scan_inputs=1 {options},
            body = b (float[3,3] v, float[3,3] row) => (float[3,3] w, float[3,3] e) {{
                p = Mul(v, s)  w = Add(p, row)  e = Neg(w) }}> }}""")
    assert_like_onnxruntime(model, random(3, 3), random(3, 3, 3))


def test_batched_scan_of_opset_8():
    text = """g (float[2,4] s, float[2,3,4] x) => (float[2,4] y, float[2,3,4] all) {
        y, all = Scan("", s, x) <num_scan_inputs=1, directions=[1],
            body = b (float[4] v, float[4] row) => (float[4] w, float[4] e) {
                w = Add(v, row)  e = Neg(w) }> }"""
    assert_like_onnxruntime(parse(text, 8), random(2, 4), random(2, 3, 4))


FUNCTION = '<domain: "local", opset_import: ["": %d, "local": 1]>'


def test_functions_take_attributes_defaults_and_optional_inputs():
    model = parse(f"""g (float[3,4] x) => (float[3,4] y, float[3,4] z) <float top = {{0.5}}> {{
            y = local.outer<slope=0.25>(x)  z = local.inner(x, top) }}
        {FUNCTION % 21} outer <slope> (x) => (y) {{ y = local.inner<a: float = @slope>(x) }}
        {FUNCTION % 21} inner <a: float = 2.0> (x, high) => (y) {{
            t = LeakyRelu<alpha: float = @a>(x)  y = Clip(t, "", high) }}""")
    y, z = run(model, X)
    assert_close(y, np.where(X < 0, X / 4, X))
    assert_close(z, np.where(X < 0, X * 2, X).clip(max=0.5))


def test_function_follows_its_own_opset():
    model = parse(f"""g (float[1,2,4] x) => (float[1,2,4] y) {{ y = local.f(x) }}
        {FUNCTION % 11} f (x) => (y) {{ y = Softmax(x) }}""")
    assert_close(run(model, random(1, 2, 4) * 0)[0], np.full((1, 2, 4), 0.125, np.float32))


def test_recursive_function_is_refused():
    model = parse(f"""g (float x) => (float y) {{ y = local.f(x) }}
        {FUNCTION % 21} f (x) => (y) {{ y = local.f(x) }}""")
    with pytest.raises(Error, match="deeper than the limit"):
        main_ops(model)


def test_functions_that_multiply_hit_the_node_limit():
    levels = "".join(
        f"{FUNCTION % 21} f{i} () => () {{ = local.f{i + 1}() = local.f{i + 1}() }}"
        for i in range(28)
    )
    model = parse(f"g () => () {{ = local.f0() }} {levels} {FUNCTION % 21} f28 () => () {{ }}")
    with pytest.raises(Error, match=r"over the limit of \d+ nodes"):
        main_ops(model)


def test_graphcore_call():
    model = parse("""g (float[3,4] x) => (float[3,4] y) {
        e = Exp(x)
        y = ai.graphcore.Call(e) <callee = f (a) => (r) { r = Sub(a, x) }> }""")
    assert_close(run(model, X)[0], np.exp(X) - X)
