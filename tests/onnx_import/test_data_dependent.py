"""Models whose sizes depend on data, each on several inputs, against ONNX Runtime."""

import numpy as np
import pytest

from harness import assert_close, random
from onnx_models import assert_calls_like_onnxruntime, parse
from tremula import Error, onnx_backend

VECTORS = [(random(n, seed=n),) for n in (6, 9, 1, 17, 2, 30)] + [(-abs(random(4)),)]
CONSTANTS = "float none = {0}, int64 zero = {0}, int64 one = {1}, int64[1] first = {0}"
# `n` counts the positive elements, and `ns` is a vector of that.
COUNT = """positive = Greater(x, none)  ones = Cast<to=7>(positive)
    ns = ReduceSum(ones)  n = Squeeze(ns)"""
ON_A_VECTOR = {
    "NonZero": "at = NonZero(positive)  kept = Gather(x, at)  y = Exp(kept)",
    "Compress": "kept = Compress(x, positive)  y = Neg(kept)",
    "Range": "r = Range(zero, n, one)  y = Cast<to=1>(r)",
    "Expand": "top = ReduceMax(x)  y = Expand(top, ns)",
    "ConstantOfShape": "y = ConstantOfShape(ns)",
    "Slice": "y = Slice(x, first, ns)",
    "Tile": "y = Tile(x, ns)",
    "Pad": "pads = Concat<axis=0>(ns, ns)  y = Pad(x, pads)",
    "TopK": "y, at = TopK(x, ns)",
    "Reshape": """size = Shape(x)  shape = Concat<axis=0>(ns, size)  t = Tile(x, ns)
        y = Reshape<allowzero=1>(t, shape)""",
    "branches of two sizes": """many = Greater(n, one)
        y = If(many) <then_branch = a () => (float[?] t) { t = Concat<axis=0>(x, x) },
                      else_branch = b () => (float[?] e) { e = Neg(x) }>""",
    "a state that grows": """y = Loop(n, "", x)
        <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            d = Identity(c)  m = ReduceMean(v)  w = Concat<axis=0>(v, m) }>""",
    "a loop that ends early": """go = Greater(one, zero)  last, y = Loop("", go, x)
        <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w, float[?] row) {
            d = Less(i, n)  w = Sin(v)  row = Neg(w) }>""",
    "sequences": """empty = SequenceEmpty()  start = SequenceInsert(empty, x)
        all = Loop(n, "", start) <body = b (int64 i, bool c, seq(float[?]) s)
                                  => (bool d, seq(float[?]) t) {
            d = Identity(c)  item = SequenceAt(s, i)  more = Cos(item)
            t = SequenceInsert(s, more) }>
        y = ConcatFromSequence<axis=0>(all)""",
}


@pytest.mark.parametrize("name", ON_A_VECTOR)
def test_on_a_vector(name):
    text = f"g (float[N] x) => (y) <{CONSTANTS}> {{ {COUNT} {ON_A_VECTOR[name]} }}"
    assert_calls_like_onnxruntime(parse(text), VECTORS)


def test_a_computed_length_is_a_symbol():
    text = f"g (float[N] x) => (y) <{CONSTANTS}> {{ {COUNT} {ON_A_VECTOR['NonZero']} }}"
    calls = [(random(n, seed=n),) for n in range(20, 60)]
    assert assert_calls_like_onnxruntime(parse(text), calls).explain().count(" variant ") <= 3


@pytest.mark.parametrize("attrs", ["", "<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(attrs):
    model = parse(f"g (float[A,B] x) => (y, first, at, n) {{ y, first, at, n = Unique{attrs}(x) }}")
    assert_calls_like_onnxruntime(model, [(random(n, 2, seed=n).round(),) for n in (1, 5, 40)])


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred):
    model = parse(
        f"""g (float[B,N,4] boxes, float[B,C,N] scores) => (y)
        <int64[1] most = {{7}}, float[1] overlap = {{0.2}}, float[1] least = {{0.1}}> {{
        y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, least) }}"""
    )
    calls = [(abs(random(2, n, 4, seed=n)), random(2, 3, n, seed=n)) for n in (1, 10, 53)]
    assert_calls_like_onnxruntime(model, calls)


def test_sequences_and_absent_values_pass_in_and_out():
    model = parse(
        """g (seq(float[?]) s, optional(float[?]) o) => (seq(float[?]) t, bool has) {
        t = SequenceMap(s) <body = b (float[?] x) => (float[?] y) { y = Neg(x) }>
        has = OptionalHasElement(o) }"""
    )
    prepared, items = onnx_backend.prepare(model), [random(3), random(0), random(8)]
    negated, has = prepared.run([items, None])
    for actual, x in zip(negated, items, strict=True):
        assert_close(actual, -x)
    assert not has
    assert prepared.run([[], random(2)]) == ([], True)


def test_a_long_loop_whose_state_grows():
    model = parse(
        """g (float[1] x) => (y) <int64 n = {5000}> {
        y = Loop(n, "", x) <body = b (i, c, v) => (d, w) {
            d = Identity(c)  w = Concat<axis=0>(v, x) }> }"""
    )
    prepared = onnx_backend.prepare(model)
    assert_close(prepared.run([np.float32([3])])[0], np.full(5001, 3, np.float32))
    assert prepared.explain().count(" variant ") <= 3


def test_a_bad_computed_size_is_an_error_and_the_model_still_runs():
    prepared = onnx_backend.prepare(
        parse("g (float[N] x, int64[1] k) => (y) { j = Neg(k)  y, at = TopK(x, j) }")
    )
    with pytest.raises(Error, match=r"TopK.*'x' is float32\[3\]"):
        prepared.run([random(3), np.int64([-4])])
    assert_close(prepared.run([random(3), np.int64([-2])])[0], np.sort(random(3))[:0:-1])
