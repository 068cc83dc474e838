"""One prepared model on inputs of many sizes, against ONNX Runtime."""

import numpy as np
import pytest

from harness import assert_close, random
from onnx_models import assert_calls_like_onnxruntime, parse
from tremula import Error, _core, onnx_backend

ATTENTION = """g (float[B,T,8] x, float[8,24] w) => (float[B,T,8] y)
    <int64[4] heads = {0, 0, 2, 4}, int64 zero = {0}, int64 one = {1}, float low = {-1e9},
     int64[1] first = {0}, int64[1] second = {1}> {
    p = MatMul(x, w)  q0, k0, v0 = Split<axis=2, num_outputs=3>(p)
    q1 = Reshape(q0, heads)  k1 = Reshape(k0, heads)  v1 = Reshape(v0, heads)
    q = Transpose<perm=[0,2,1,3]>(q1)  k = Transpose<perm=[0,2,3,1]>(k1)
    v = Transpose<perm=[0,2,1,3]>(v1)
    shape = Shape(x)  length = Gather(shape, one)  places = Range(zero, length, one)
    rows = Unsqueeze(places, second)  columns = Unsqueeze(places, first)
    seen = LessOrEqual(columns, rows)
    scores = MatMul(q, k)  masked = Where(seen, scores, low)  weights = Softmax(masked)
    mixed = MatMul(weights, v)  joined = Transpose<perm=[0,2,1,3]>(mixed)
    y = Reshape(joined, shape) }"""
IMAGES = """g (float[N,3,H,W] x, float[16,3,3,3] w, float[16,2,2,2] u) => (float[N,2,A,B] y)
    <float[4] twice = {1, 1, 2, 2}> {
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  r = Relu(c)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(r)
    big = Resize<mode="linear">(p, "", twice)  mean = GlobalAveragePool(big)  s = Mul(big, mean)
    y = ConvTranspose<strides=[2,2]>(s, u) }"""
RECURRENT = """g (float[T,B,3] x, float[2,16,3] w, float[2,16,4] r) => (float[T,2,B,4] y) {
    y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }"""
CACHE = """g (float[1,P,4] past, float[1,T,4] new) => (float[1,S,4] present, float[1,T,4] y) {
    present = Concat<axis=1>(past, new)  keys = Transpose<perm=[0,2,1]>(present)
    scores = MatMul(new, keys)  weights = Softmax(scores)  y = MatMul(weights, present) }"""


def variants(prepared):
    return prepared.explain().count(" variant ")


def test_attention_needs_one_executable_for_all_later_sizes():
    sizes = [(2, 5), (3, 7), (2, 2), (5, 31), (4, 64), (2, 67), (9, 3)]
    calls = [(random(*size, 8), random(8, 24) / 4) for size in sizes]
    assert variants(assert_calls_like_onnxruntime(parse(ATTENTION), calls)) == 2


def test_sizes_of_one_and_none():
    calls = [(random(*size, 8), random(8, 24)) for size in [(2, 5), (1, 7), (3, 1), (1, 1), (4, 4)]]
    prepared = assert_calls_like_onnxruntime(parse(ATTENTION), calls)
    assert prepared.run([random(0, 6, 8), random(8, 24)])[0].shape == (0, 6, 8)


def test_convolutions():
    sizes = [(2, 20, 24), (3, 31, 17), (2, 47, 53), (5, 18, 64), (3, 33, 33)]
    calls = [
        (random(n, 3, h, w), random(16, 3, 3, 3) / 8, random(16, 2, 2, 2)) for n, h, w in sizes
    ]
    assert variants(assert_calls_like_onnxruntime(parse(IMAGES), calls)) < len(sizes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("attrs", ["ceil_mode=0", "ceil_mode=1", 'auto_pad="SAME_UPPER"'])
@pytest.mark.parametrize("kernel", [2, 3])
def test_pooling_takes_no_variant_for_odd_sizes(op, attrs, kernel):
    pool = f"{op}<kernel_shape=[{kernel}], strides=[2], {attrs}>"
    model = parse(f"g (float[1,2,N] x) => (y) {{ a = {pool}(x)  y = {pool}(a) }}")
    calls = [(random(1, 2, n),) for n in range(20, 29)]
    assert variants(assert_calls_like_onnxruntime(model, calls)) == 2


def test_a_recurrent_layer():
    sizes = [(4, 2), (7, 3), (2, 5), (19, 2), (3, 11)]
    calls = [(random(*size, 3), random(2, 16, 3), random(2, 16, 4)) for size in sizes]
    assert variants(assert_calls_like_onnxruntime(parse(RECURRENT), calls)) == 2


def test_a_cache_that_grows():
    calls = [(random(1, 0, 4), random(1, 5, 4))]
    calls += [(random(1, n, 4), random(1, 1, 4, seed=n)) for n in range(5, 80)]
    assert variants(assert_calls_like_onnxruntime(parse(CACHE), calls)) <= 3


def test_executables_are_bounded_and_say_what_forced_them():
    prepared = onnx_backend.prepare(parse("g (float[N,N] x) => (float y) { y = Det(x) }"))
    for n in [*range(2, _core.TRM_MOST_VARIANTS + 6), 2]:
        assert_close(prepared.run([np.eye(n, dtype=np.float32) * 2])[0], np.float32(2**n))
    assert variants(prepared) == _core.TRM_MOST_VARIANTS
    assert "for Det" in prepared.explain()


def test_sizes_that_do_not_fit_name_the_inputs_and_lose_nothing():
    prepared = onnx_backend.prepare(
        parse("g (float[A] a, float[B] b) => (float[A] y) { y = Add(a, b) }")
    )
    for n in (3, 4):
        prepared.run([random(n), random(n)])
    with pytest.raises(Error, match=r"'a' is float32\[5\], 'b' is float32\[6\]"):
        prepared.run([random(5), random(6)])
    assert_close(prepared.run([random(7), random(7)])[0], 2 * random(7))
    assert variants(prepared) == 2


@pytest.mark.parametrize("size", [2**20, 2**21 - 1])
def test_sizes_that_do_not_fit_in_memory(size):
    prepared = onnx_backend.prepare(
        parse(
            """g (float[N,1] a, float[1,N] b) => (float[N,1] y) <int64[1] k = {1}> {
            s = Add(a, b)  y, at = TopK(s, k) }"""
        )
    )
    for n in (3, 4):
        prepared.run([random(n, 1), random(1, n)])
    with pytest.raises(Error, match=rf"allocate.*'a' is float32\[{size},1\]"):
        prepared.run([random(size, 1), random(1, size)])
    a, b = random(5, 1), random(1, 5)
    assert_close(prepared.run([a, b])[0], a + b.max())
