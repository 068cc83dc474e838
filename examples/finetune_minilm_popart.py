"""Fine-tune all of all-MiniLM-L6-v2 to tell questions from statements, with popart.

The ONNX model gets a classifier and a loss from the builder. Needs huggingface_hub and tokenizers.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from minilm_popart import OUTPUT, REPOSITORY, shapes_of, tokenise

import popart

STEPS, WIDTH = 12, 384
QUESTIONS = ["where is the station", "who wrote this", "is it raining", "how old is the bridge"]
STATEMENTS = ["the station is near", "she wrote this", "it is raining", "the bridge is old"]


def main():
    inputs = tokenise(QUESTIONS + STATEMENTS, 8)
    labels = np.array([1] * len(QUESTIONS) + [0] * len(STATEMENTS), np.int32)

    builder = popart.Builder(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    onnx = builder.aiOnnx
    head = np.random.default_rng(0).normal(0, 0.02, (WIDTH, 2)).astype(np.float32)
    head = builder.addInitializedInputTensor(head, "head")
    label = builder.addInputTensor(popart.TensorInfo(labels), "label")
    pooled = onnx.reducemean([OUTPUT], axes=[1], keepdims=0)
    scores = onnx.logsoftmax([onnx.matmul([pooled, head])])
    loss = builder.aiGraphcore.nllloss([scores, label], inputIsLogProbability=True)

    optimizer = popart.Adam({"defaultLearningRate": (5e-5, True)})
    optimizer.insertSpecific(head, {"learningRate": (1e-3, True)})
    session = popart.TrainingSession(
        builder.getModelProto(),
        popart.DataFlow(1, [loss]),
        loss,
        optimizer,
        popart.DeviceManager().acquireAvailableDevice(1),
        shapes_of(inputs),
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    stepio, losses = popart.PyStepIO({**inputs, label: labels}, anchors), []
    for step in range(STEPS):
        session.run(stepio)
        losses.append(float(anchors[loss]))
        print(f"step {step:2}  loss {losses[-1]:.4f}")
    return 0 if losses[-1] < losses[0] / 2 else "Expected the loss to halve."


if __name__ == "__main__":
    raise SystemExit(main())
