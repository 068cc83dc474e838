"""Time whole jobs on ONNX files, whose sizes keep changing, beside ONNX Runtime."""

import argparse
import functools
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from run import new_process

RUNTIMES = {"ONNX Runtime": "onnxruntime", "Tremula": "tremula"}
WARM_TURNS, HEAD_SIZE = 3, 64
worker: dict[str, Any] = {}


def minilm(name: str, folder: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def smollm2(precision: str, folder: str) -> str:
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    options = {"-i": source, "-o": folder, "-c": folder, "-p": precision, "-e": "cpu"}
    options["--extra_options"] = "hf_token=false"
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run(
        [*command, *(word for pair in options.items() for word in pair)],
        check=True,
        capture_output=True,
    )
    return f"{folder}/model.onnx"


def embed(session: Any, random: np.random.Generator) -> Iterator[Any]:
    """100 batches of 1 to 8 texts, of 8 to 128 tokens."""
    for _ in range(100):
        ids = random.integers(1000, 29000, (random.choice([1, 1, 2, 8]), random.integers(8, 129)))
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        yield session.run(None, feeds)[0][:, 0]


def decode(session: Any, random: np.random.Generator) -> Iterator[Any]:
    """A prompt of 50 to 100 tokens, then 200 given ones, one at a time."""
    caches = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    wanted = ["logits", *(x.name.replace("past_key_values", "present") for x in caches)]
    past, length = [np.zeros((1, x.shape[1], 0, HEAD_SIZE), np.float32) for x in caches], 0
    for count in [int(random.integers(50, 101)), *[1] * 200]:
        length += count
        feeds = {x.name: value for x, value in zip(caches, past, strict=True)}
        feeds["input_ids"] = random.integers(200, 9000, (1, count))
        logits, *past = session.run(wanted, feeds | {"attention_mask": np.ones((1, length), int)})
        yield logits[0, -1, :100].copy()


class Job(NamedTuple):
    make: Callable[[str], str]
    work: Callable[[Any, np.random.Generator], Iterator[Any]]
    tolerance: float  # Rounded activations make the smallest difference grow.


JOBS = {
    "MiniLM, float32": Job(functools.partial(minilm, "model"), embed, 1e-3),
    "MiniLM, int8": Job(functools.partial(minilm, "model_quantized"), embed, 0.1),
    "SmolLM2, float32": Job(functools.partial(smollm2, "fp32"), decode, 1e-3),
    "SmolLM2, 4 bits": Job(functools.partial(smollm2, "int4"), decode, 0.1),
}


def take_turn(runtime: str, job: str, path: str, cache: str, seed: int) -> tuple[float, int, Any]:
    """In a worker: seconds, the process's peak in MiB, and the results. The first turn loads."""
    start = time.perf_counter()
    if not worker:
        os.environ["TREMULA_CACHE_DIR"] = cache
        module = importlib.import_module(runtime)
        options = module.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        worker["session"] = module.InferenceSession(path, options)
    results = [y.flatten() for y in JOBS[job].work(worker["session"], np.random.default_rng(seed))]
    seconds = time.perf_counter() - start
    time.sleep(0.25)  # Spinning threads fall asleep before the other's turn.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    return seconds, peak, np.concatenate(results)


def measure(job: str) -> list[tuple[float, float, float]]:
    """For each runtime: the first turn, the mean of the others, and the peak."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        path = JOBS[job].make(folder)
        workers = {name: stack.enter_context(new_process()) for name in RUNTIMES.values()}
        turns = [
            [
                own.submit(take_turn, name, job, path, f"{folder}/cache", seed).result()
                for name, own in workers.items()
            ]
            for seed in range(1 + WARM_TURNS)
        ]
    for (*_, expected), (*_, actual) in turns:
        if not np.linalg.norm(actual - expected) <= JOBS[job].tolerance * np.linalg.norm(expected):
            sys.exit(f"The results of '{job}' differ.")
    return [
        (first[0], statistics.mean(turn[0] for turn in later), later[-1][1])
        for first, *later in zip(*turns, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="on names like 'MiniLM, int8'")
    arguments = parser.parse_args()
    print(f"| {' / '.join(RUNTIMES)} | Cold, seconds | Warm, seconds | Peak, MiB |")
    print("| --- | ---: | ---: | ---: |")
    for job in filter(re.compile(arguments.only).search, JOBS):
        cells = [f"{theirs:.3g} / {ours:.3g}" for theirs, ours in zip(*measure(job), strict=True)]
        print("|", " | ".join([job, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
