"""Where PopART's layers differ from ONNX's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import popart
from popart_models import floats, inference, options, run, training


@pytest.mark.parametrize(("opset", "lost_degrees"), [("aiOnnx", 0), ("aiGraphcore", 1)])
def test_batch_norm_gives_variances_that_only_graphcores_corrects(opset, lost_degrees):
    builder, data = popart.Builder(), floats(3, 2, 2)
    x = builder.addInputTensor(popart.TensorInfo(data), "x")
    ones = [builder.addInitializedInputTensor(np.ones(2, np.float32)) for _ in range(4)]
    _, _, running, _, saved = getattr(builder, opset).batchnormalization([x, *ones], 5)
    result = run(inference(builder, [running, saved]), x=data)
    variance = data.var((0, 2), ddof=lost_degrees)
    assert_allclose(result[saved], variance, rtol=1e-5)
    assert_allclose(result[running], 0.9 + 0.1 * variance, rtol=1e-5)


@pytest.mark.parametrize(
    ("mode", "expected"), [("nearest", [0, 0, 4, 4]), ("linear", [0, 1, 3, 4])]
)
def test_resize_of_opset_10_follows_pytorch(mode, expected):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2], "x")
    y = builder.aiOnnx.resize([x, builder.aiOnnx.constant(np.float32([2]))], mode)
    assert_array_equal(run(inference(builder, [y]), x=np.float32([0, 4]))[y], expected)


@pytest.mark.parametrize(("dtype", "floor"), [(np.float32, 1e-7), (np.float16, 2**-14)])
def test_a_confidently_wrong_softmax_keeps_its_gradient(dtype, floor, device):
    builder = popart.Builder()
    scores = np.array([[150, 0, -150], [8, 0, 1], [1, 2, 3]], dtype)
    w = builder.addInitializedInputTensor(scores, "w")
    labels = builder.addInputTensor("INT32", [3], "labels")
    loss = builder.aiGraphcore.nllloss(
        [builder.aiOnnx.softmax([w]), labels], popart.ReductionType.Sum, ignoreIndex=0
    )
    gradient = popart.reservedGradientPrefix() + w
    optimizer = popart.ConstSGD(0.1, loss_scaling=1024)
    checked = options(enableFloatingPointChecks=True)
    session = training(builder, [loss, gradient], loss, optimizer, userOptions=checked)
    result = run(session, labels=np.int32([2, 1, 0]))
    probabilities = softmax(scores.astype(float), 1)
    assert_allclose(result[loss], -np.log(floor * probabilities[1, 1]), rtol=1e-3)
    errors = (probabilities - np.eye(3)[[2, 1, 0]]) * [[1], [1], [0]]
    assert_allclose(result[gradient], 1024 * errors, rtol=2e-3, atol=1e-6)
