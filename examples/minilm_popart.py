"""Embed sentences with all-MiniLM-L6-v2, through popart and the tremula command.

Compares both with ONNX Runtime. Needs huggingface_hub, tokenizers and onnxruntime.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import popart

REPOSITORY, OUTPUT = "Xenova/all-MiniLM-L6-v2", "last_hidden_state"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "Interest rates rose again this quarter.",
]


def tokenise(sentences, length):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length)
    encoded = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([x.ids for x in encoded], np.int64),
        "attention_mask": np.array([x.attention_mask for x in encoded], np.int64),
        "token_type_ids": np.array([x.type_ids for x in encoded], np.int64),
    }


def shapes_of(inputs):
    """The model leaves its batch size and sequence length open."""
    shapes = popart.InputShapeInfo()
    for name, array in inputs.items():
        shapes.add(name, popart.TensorInfo(array))
    return shapes


def with_popart(model, inputs):
    device = popart.DeviceManager().acquireAvailableDevice(1)
    flow = popart.DataFlow(1, [OUTPUT])
    session = popart.InferenceSession(model, flow, device, shapes_of(inputs))
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors[OUTPUT]


def with_command(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        command = ["tremula", "run", model, "--output", f"{OUTPUT}={folder}/{OUTPUT}.npy"]
        for name, array in inputs.items():
            np.save(Path(folder, f"{name}.npy"), array)
            command += ["--input", f"{name}={folder}/{name}.npy"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return np.load(Path(folder, f"{OUTPUT}.npy"))


def main():
    import onnxruntime

    model, inputs = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tokenise(SENTENCES, 16)
    (expected,) = onnxruntime.InferenceSession(model).run([OUTPUT], inputs)
    results = {"popart": with_popart(model, inputs), "tremula run": with_command(model, inputs)}
    errors = {k: np.abs(v - expected).max() / np.abs(expected).max() for k, v in results.items()}
    for name, error in errors.items():
        print(f"{name}: relative error against ONNX Runtime {error:.1e}")

    embeddings = (results["popart"] * inputs["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"Similarity to {SENTENCES[0]!r}:")
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
        print(f"  {similarity:5.2f}  {sentence}")
    return 0 if all(error < 1e-4 for error in errors.values()) else "Expected errors under 1e-4."


if __name__ == "__main__":
    raise SystemExit(main())
