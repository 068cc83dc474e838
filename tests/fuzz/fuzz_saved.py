"""Damages saved files at random: `fuzz_saved.py SECONDS`. Each must be refused, or read as before.

A poptorch executable holds pickles, which can run code, so these are accidents and not attacks.
"""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import poptorch
import tremula
from poptorch import _saving

TESTS = Path(__file__).parents[1]


def read_executable(path):
    program, saved = _saving.read(path, with_model=True)
    return program.weights, {name: x.tolist() for name, x in saved.model.state_dict().items()}


def read_weights(path):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tremula.load_weights(path).items()}


def damage(data, rng):
    """Half of the changes are near an end, where the tables are."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.choice([rng.randint(0, len(data)), rng.randint(-300, 100)])
        length = rng.choice([1, 1, 1, 2, 4, 8, 500])
        new = rng.choice([b"", bytes(length), b"\xff" * length, rng.randbytes(length)])
        data[at : at + length * rng.choice([0, 1, 1, 1])] = new
    return data


def fuzz(seconds, path):
    poptorch.inferenceModel(torch.nn.Linear(4, 3)).compileAndExport(path, torch.ones(2, 4))
    samples = [
        (read_executable, path),
        (read_executable, TESTS / "poptorch_api/executable_1.poptorch"),
        (read_weights, TESTS / "export/weights_1.safetensors"),
    ]
    cases = [(read, sample.read_bytes(), read(sample)) for read, sample in samples]
    rng, tally, end = random.Random(), Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        read, whole, expected = rng.choice(cases)
        path.write_bytes(damage(whole, rng))
        try:
            assert read(path) == expected
            tally["read"] += 1
        except (poptorch.Error, tremula.Error):
            tally["refused"] += 1
    print(dict(tally))


if __name__ == "__main__":
    # A failing file stays there.
    fuzz(float(sys.argv[1]), Path(tempfile.mkdtemp(prefix="fuzz-saved-"), "file"))
