"""Where PopART's ops differ from ONNX's and PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popart
from popart_models import floats, inference, run, training

X = floats(3, 4)


def constant(builder, value, dtype=np.float32):
    return builder.aiOnnx.constant(np.array(value, dtype))


def second_row(builder, x):
    operands = [x, constant(builder, [1], np.uint32), constant(builder, np.zeros(4))]
    return builder.aiGraphcore.dynamicslice(operands, axes=[0], sizes=[1])


@pytest.mark.parametrize(
    "build, expected",
    [
        (lambda b, x: b.aiGraphcore.reshape(x, [0, 2, -1]), X.reshape(3, 2, 2)),
        (lambda b, x: b.aiGraphcore.reducemedian([x], axes=[])[0], X),
        (lambda b, x: b.aiGraphcore.shapeddropout([x], [3, 1], 0.9), X),
        (second_row, X[1]),
    ],
)
def test_inference(build, expected):
    builder = popart.Builder()
    y = build(builder, builder.addInputTensor(popart.TensorInfo(X), "x"))
    assert_array_equal(run(inference(builder, [y]), x=X)[y], expected, strict=True)


@pytest.mark.parametrize(
    "build, expected",
    [
        (lambda b, x: b.aiOnnx.reducemax([x]), [0, 0, 1, 1]),
        (lambda b, x: b.aiOnnx.max([x, constant(b, 1)]), [0, 1, 1, 1]),
        (lambda b, x: b.aiOnnx.min([x, constant(b, 1)]), [1, 1, 0, 0]),
        (lambda b, x: b.aiOnnx.clip([x], min=0.0, max=2.0), [0, 1, 0, 0]),
    ],
)
def test_gradients_at_ties_and_limits(build, expected):
    builder = popart.Builder()
    y = build(builder, builder.addInitializedInputTensor(np.float32([0, 1, 2, 2]), "w"))
    loss = builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    gradient = popart.reservedGradientPrefix() + "w"
    session = training(builder, [gradient], loss, popart.ConstSGD(0.1))
    assert_array_equal(run(session)[gradient], expected)
