"""Small models and sessions for the tests of the popart package."""

import numpy as np

import popart


def options(**values):
    return popart.SessionOptions(**values)


def replicated(count, **values):
    return options(enableReplicatedGraphs=True, replicatedGraphCount=count, **values)


def _flow(anchors, steps):
    return anchors if isinstance(anchors, popart.DataFlow) else popart.DataFlow(steps, anchors)


def _proto(model):
    return model.getModelProto() if isinstance(model, popart.Builder) else model


def inference(model, anchors, steps=1, ipus=16, **named):
    device = popart.DeviceManager().acquireAvailableDevice(ipus)
    session = popart.InferenceSession(_proto(model), _flow(anchors, steps), device, **named)
    session.prepareDevice()
    return session


def training(model, anchors, loss, optimizer, steps=1, **named):
    device = popart.DeviceManager().acquireAvailableDevice(16)
    flow = _flow(anchors, steps)
    session = popart.TrainingSession(_proto(model), flow, loss, optimizer, device, **named)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def run(session, **inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weight(session, name):
    info = session.getInfo(name)
    array = np.empty(info.shape(), info.data_type_lcase())
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def scaled(w):
    """y = x * w, with the sum of y as the loss: the gradient of "w" is "x"."""
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(w), "x")
    y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(w, "w")])
    return builder, y, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def with_dropout(width=4):
    """A linear layer on [2, 3] inputs, then dropout. Gives the builder and the loss."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 3], "x")
    b = builder.addInitializedInputTensor(np.ones(1, np.float32), "b")
    w = builder.addInitializedInputTensor(floats(3, width), "w")
    y = builder.aiOnnx.add([builder.aiOnnx.matmul([x, w]), b])
    return builder, builder.aiGraphcore.l1loss(builder.aiOnnx.dropout([y], 1, 0.5), 1.0)
