"""Each form that an op had in an older opset."""

import numpy as np
import pytest

from harness import assert_close, random
from onnx_models import assert_like_onnxruntime, parse, run
from tremula import Error

X = random(2, 4, 3, 5)
CHANNELS = "<float[4] s = {1,2,3,4}, float[4] b = {0,1,0,1}, float[4] m = {1,0,-1,0}>"


def on_x(opset, body, outputs="y"):
    declared = ", ".join(f"{kind}[?] {name}" for kind, name in map(_typed, outputs.split()))
    model = parse(f"g (float[2,4,3,5] x) => ({declared}) {body}", opset)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def _typed(name):
    return ("int64" if name == "i" else "float"), name


REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
OLD_FORMS = [
    *((11, f"{{ y = Reduce{r}<axes=[1,-1], keepdims=0>(x) }}") for r in REDUCTIONS),
    *((11, f"{{ y = {op}(x) }}") for op in ("Softmax", "LogSoftmax", "Hardmax")),
    (17, "{ a = Abs(x) y = ReduceLogSum<axes=[0]>(a) }"),
    (17, "{ y = ReduceMean(x) }"),
    (11, "{ y = Softmax<axis=0>(x) }"),
    (11, "{ y = Softmax<axis=-1>(x) }"),
    (13, "{ y = Softmax<axis=1>(x) }"),
    (7, "{ y = Clip<min=-0.5, max=1.0>(x) }"),
    (7, "{ y = Clip<max=1.0>(x) }"),
    (7, "{ y = Pad<pads=[0,0,1,2,0,0,2,1], value=3.0>(x) }"),
    (7, '{ y = Pad<pads=[0,0,1,2,0,0,2,1], mode="reflect">(x) }'),
    (9, "{ y = Slice<starts=[1,-3], ends=[1000,-1], axes=[1,3]>(x) }"),
    (9, "{ y = Slice<starts=[1], ends=[2]>(x) }"),
    (9, "{ y, i = TopK<k=2, axis=1>(x) }", "y i"),
    (11, "{ y, z = Split<axis=1, split=[1,3]>(x) }", "y z"),
    (13, "{ y, z = Split<axis=1>(x) }", "y z"),
    (11, "{ u = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[0]>(u) }"),
    (9, "{ y = Dropout<ratio=0.5>(x) }"),
    (7, "{ y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x) }"),
    (9, '<float[4] s = {1,1,2,2}> { y = Upsample<mode="linear">(x, s) }'),
    (10, "<float[4] s = {1,1,3,2}> { y = Resize(x, s) }"),
    (10, "<float[4] s = {1,1,1.5,0.6}> { y = Resize(x, s) }"),
    (
        11,
        '<float[0] e = {}, float[4] s = {1,1,1.5,0.6}> { y = Resize<nearest_mode = "floor",'
        'coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, e, s) }',
    ),
    (11, "<float[0] e = {}, int64[4] s = {2,4,5,2}> { y = Resize(x, e, e, s) }"),
    (9, "<int64[1,1,1,2] i = {1,0}, float[1,1,1,2] u = {7,8}> { y = Scatter<axis=1>(x, i, u) }"),
    (7, CHANNELS + "{ y = BatchNormalization<spatial=1>(x, s, b, m, s) }"),
    (10, "<float[1,4] r = {0,0,3,2}, int64[1] n = {1}> { y = RoiAlign(x, r, n) }"),
    (16, '<float[2,1,1,2] g = {0.1,0.2,-0.7,0.4}> { y = GridSample<mode="bicubic">(x, g) }'),
    (17, "<int64[4] s = {6,4,5,1}> { r = Reshape(x, s) y = DFT(r) }"),
    (17, "<int64 n = {5}> { w = HammingWindow(n) y = Mul(x, w) }"),
    (13, "{ c = Constant<value_floats=[2.0]>() y = Mul(x, c) }"),
    (13, "{ i = Constant<value_int=3>() }", "i"),
    (13, "{ i = Constant<value_ints=[3]>() }", "i"),
    (
        9,
        "{ s = Shape(x) i = ConstantOfShape<value=int64[1] {7}>(s) y = ConstantOfShape(s) }",
        "i y",
    ),
]


@pytest.mark.parametrize("case", OLD_FORMS, ids=lambda case: f"{case[0]} {case[1]}")
def test_old_form_agrees_with_onnxruntime(case):
    assert_like_onnxruntime(on_x(*case), X)


PER_CHANNEL = np.float32([1, 2, 3, 4]).reshape(4, 1, 1)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("{ y = Sub<broadcast=1, axis=1>(x, s) }", X - PER_CHANNEL),
        ("{ y = PRelu(x, s) }", np.where(X < 0, X * PER_CHANNEL, X)),
        ("{ y = Dropout<is_test=1>(x) }", X),
        ("{ y = Upsample<height_scale=2.0, width_scale=1.0>(x) }", X.repeat(2, axis=2)),
        ("{ y = BatchNormalization<is_test=1, epsilon=0.0>(x, s, s, s, s) }",
         (X - PER_CHANNEL) * np.sqrt(PER_CHANNEL) + PER_CHANNEL),
    ],
)  # fmt: skip
def test_opset_6(body, expected):
    assert_close(run(on_x(6, CHANNELS + body), X)[0], expected)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Neg<consumed_inputs=[0]>(x)", -X),
        ("y = Reshape<shape=[0,-1]>(x)", X.reshape(2, -1)),
        ("y = Concat(x, x)", np.concatenate([X, X], 1)),
        ("y = Selu(x)", 1.0507 * np.where(X < 0, 1.6732 * np.expm1(X), X)),
    ],
)
def test_opset_1(body, expected):
    assert_close(run(on_x(1, f"{{ {body} }}"), X)[0], expected)


def test_batch_norm_with_statistics_for_each_position():
    x, p = random(4, 2, 3), random(2, 3, low=0.5)
    text = """g (float[4,2,3] x, float[2,3] p) => (float[4,2,3] y) {
        y = BatchNormalization<spatial=0, epsilon=0.0>(x, p, p, p, p) }"""
    assert_close(run(parse(text, 7), x, p)[0], (x - p) * np.sqrt(p) + p)


def test_group_norm_with_a_scale_for_each_group():
    body = """<float[2] s = {2,3}, float[2] b = {1,-1}> {
        y = GroupNormalization<num_groups=2, epsilon=0.0>(x, s, b) }"""
    groups = X.reshape(2, 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)
    expected = normal * np.float32([[2], [3]]) + np.float32([[1], [-1]])
    assert_close(run(on_x(18, body), X)[0], expected.reshape(X.shape))


def test_graphcore_gelu_is_the_tanh_approximation():
    expected = 0.5 * X * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (X + 0.044715 * X**3)))
    assert_close(run(on_x(10, "{ y = ai.graphcore.Gelu(x) }"), X)[0], expected)


@pytest.mark.parametrize("opset", [30, 1000])
def test_opset_out_of_range_is_refused(opset):
    with pytest.raises(Error, match=f"opset {opset} is not supported"):
        run(on_x(opset, "{ y = Relu(x) }"), X)


def test_unknown_attribute_is_not_ignored():
    with pytest.raises(Error, match=r"Relu 'y'.*'leak'"):
        run(on_x(13, "{ y = Relu<leak=0.5>(x) }"), X)
