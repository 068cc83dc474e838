"""Train a convolutional network on scikit-learn's handwritten digits, with popart."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import popart

BATCH, HELD_OUT, EPOCHS, LEARNING_RATE = 32, 357, 20, 0.005
LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}


def first_weights(random):
    weights = {}
    for name, shape in LAYERS.items():
        weights[name] = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        weights[f"{name}_bias"] = np.zeros(shape[0], np.float32)
    return weights


def network(weights, batch):
    """A builder with the input "image", and the name of the log-probabilities."""
    builder = popart.Builder()
    onnx = builder.aiOnnx
    x = builder.addInputTensor("FLOAT", [batch, 1, 8, 8], "image")
    for name, value in weights.items():
        builder.addInitializedInputTensor(value, name)
    for name in ("conv1", "conv2"):
        x = onnx.relu([onnx.conv([x, name, f"{name}_bias"], pads=[1, 1, 1, 1])])
    (x,) = onnx.maxpool([x], 1, kernel_shape=[2, 2], strides=[2, 2])
    (x,) = onnx.dropout([onnx.flatten([x])], 1, ratio=0.25)
    scores = onnx.logsoftmax([onnx.gemm([x, "dense", "dense_bias"], transB=1)])
    builder.addOutputTensor(scores)
    return builder, scores


def adam(epoch):
    return popart.Adam({"defaultLearningRate": (LEARNING_RATE * (1 - epoch / EPOCHS), False)})


def training_session(weights, steps, device):
    """The session, and the name of its loss."""
    builder, scores = network(weights, BATCH)
    label = builder.addInputTensor("INT32", [BATCH], "label")
    loss = builder.aiGraphcore.nllloss([scores, label], inputIsLogProbability=True)
    flow = popart.DataFlow(steps, [loss])
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, adam(0), device)
    session.prepareDevice()
    session.setRandomSeed(0)
    session.weightsFromHost()
    return session, loss


def inference_session(weights, batch, device):
    """The session, and the name of its log-probabilities."""
    builder, scores = network(weights, batch)
    flow, options = popart.DataFlow(1, [scores]), popart.SessionOptions()
    options.constantWeights = False  # So that an exported one can take trained weights.
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    return session, scores


def train(weights, images, labels, device, random):
    """Updates `weights`. Each call of `run` is a whole epoch."""
    session, loss = training_session(weights, len(images) // BATCH, device)
    anchors = session.initAnchorArrays()
    for epoch in (progress := trange(EPOCHS, desc="Training", unit="epoch")):
        order = random.permutation(len(images))
        session.updateOptimizerFromHost(adam(epoch))
        session.run(popart.PyStepIO({"image": images[order], "label": labels[order]}, anchors))
        progress.set_postfix(loss=f"{anchors[loss].mean():.4f}")
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights))


def classify(weights, images, device):
    session, scores = inference_session(weights, len(images), device)
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"image": images}, anchors))
    return anchors[scores].argmax(axis=1)


def shuffled_digits(random):
    digits = load_digits()
    order = random.permutation(len(digits.images))
    return (digits.images[order, None] / 16).astype(np.float32), digits.target[order].astype(
        np.int32
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for digits.onnx and digit.npy")
    folder = parser.parse_args().save

    random = np.random.default_rng(0)
    images, labels = shuffled_digits(random)
    device = popart.DeviceManager().acquireAvailableDevice(1)
    weights = first_weights(random)
    train(weights, images[HELD_OUT:], labels[HELD_OUT:], device, random)
    accuracy = np.mean(classify(weights, images[:HELD_OUT], device) == labels[:HELD_OUT])
    print(f"Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")

    if folder:
        network(weights, 1)[0].saveModelProto(folder / "digits.onnx")
        np.save(folder / "digit.npy", images[:1])
        print(f"Saved {folder / 'digits.onnx'}, and a {labels[0]} as {folder / 'digit.npy'}")
    return 0 if accuracy >= 0.97 else "Expected at least 97%."


if __name__ == "__main__":
    raise SystemExit(main())
