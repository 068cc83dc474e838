"""What compiling, checks and threads cost: each figure beside the one that it is judged by."""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from run import export, new_process, start, take_turn, worker

CHECKS = {"POPTORCH_DEFAULT_OPTIONS": '{"Precision.enableFloatingPointExceptions": true}'}
RUNS_FOR_A_PREDICTION = 22
Row = tuple[str, str]


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def first_result(title: str, name: str, folder: str) -> tuple[float, int]:
    """Seconds from before the runner's import, and the process's peak in MiB."""
    _, seconds = start(title, name, 1, folder)
    return seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def starting(name: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        alone(export, name, 1, folder)
        yield (
            "torch.compile, empty cache",
            f"{alone(first_result, 'torch.compile', name, folder)[0]:.1f} s",
        )
        yield "popart, empty cache", f"{alone(first_result, 'popart', name, folder)[0]:.2f} s"
        for title in "ONNX Runtime", "popart":
            seconds, peak = sorted(alone(first_result, title, name, folder) for _ in range(3))[1]
            yield title, f"{seconds:.2f} s, {peak} MiB"


def compile_seconds(layers: int, cache: str) -> float:
    import torch
    import transformers

    import poptorch

    os.environ["TREMULA_CACHE_DIR"] = cache
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": layers}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    before = time.perf_counter()
    poptorch.inferenceModel(model).compile(torch.ones(1, 128, dtype=torch.long))
    return time.perf_counter() - before


def depth() -> Iterator[Row]:
    for layers in 12, 120:
        with tempfile.TemporaryDirectory() as cache:
            yield f"{layers} layers", f"{alone(compile_seconds, layers, cache):.2f} s"


def start_with(environment: dict[str, str], name: str, batch: int, folder: str) -> None:
    os.environ.update(environment)
    start("poptorch", name, batch, folder)


def steps(name: str, batch: int, settings: dict[str, dict[str, str]]) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        times: dict[ProcessPoolExecutor, list[float]] = {}
        for environment in settings.values():
            times[process := stack.enter_context(new_process())] = []
            process.submit(start_with, environment, name, batch, folder).result()
        for process in [*times] * 8:
            times[process] += process.submit(take_turn).result()
    for title, each in zip(settings, times.values(), strict=True):
        yield title, f"{1e3 * statistics.median(each):.0f} ms"


def profile(name: str, batch: int, folder: str) -> None:
    start_with({"TREMULA_NUM_THREADS": "16", "TREMULA_PROFILE": folder}, name, batch, folder)
    for _ in range(RUNS_FOR_A_PREDICTION - len(worker["batches"])):
        worker["step"](*worker["batches"][0])


def predictions(name: str, batch: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        alone(profile, name, batch, folder)
        (page,) = Path(folder).glob("*.html")
        report = json.JSONDecoder().raw_decode(page.read_text().partition("const data = ")[2])[0]
    for i, cores in enumerate(report["rehearsed"]):
        serial, parallel = (
            sum(k[key][i] for k in report["kernels"]) for key in ("serial", "predicted")
        )
        yield f"{cores} cores", f"{serial / parallel:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="on the headings")
    only = parser.parse_args().only
    threads = {"one thread": {"TREMULA_NUM_THREADS": "1"}, "two": {"TREMULA_NUM_THREADS": "2"}}
    checks = {"without": {}, "with": CHECKS}
    for heading, rows in {
        "First result, resnet50": starting("resnet50"),
        "First result, bert-base": starting("bert-base"),
        "Compiling a narrow BERT": depth(),
        "Threads, bert-base": steps("bert-base", 1, threads),
        "Predicted, resnet18-train": predictions("resnet18-train", 8),
        "Predicted, bert-base": predictions("bert-base", 4),
        "Checks, resnet18-train": steps("resnet18-train", 8, checks),
        "Checks, minilm-train": steps("minilm-train", 8, checks),
    }.items():
        if re.search(only, heading):
            print(f"{heading}:", "; ".join(map(" ".join, rows)), flush=True)


if __name__ == "__main__":
    main()
