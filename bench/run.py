"""Time Tremula beside the peers that are installed, and print a Markdown table."""

import argparse
import importlib.util
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import chart
import numpy as np
from runners import OURS, RUNNERS

ROUNDS, SECONDS_A_TURN, TOLERANCE = 3, 0.7, 1e-3
worker: dict[str, Any] = {}


def build(name: str, batch: int) -> tuple[Any, list[Any]]:
    import torch
    from models import CASES, Step

    torch.manual_seed(0)
    case = CASES[name]
    return Step(case.build()).train(bool(case.classes)), [case.sample(batch) for _ in range(3)]


def export(name: str, batch: int, folder: str) -> None:
    import torch

    model, batches = build(name, batch)
    np.save(f"{folder}/x.npy", np.array(batches))
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model, batches[0], f"{folder}/m.onnx", verbose=False, **names)


def new_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",))


def start(title: str, name: str, batch: int, folder: str) -> tuple[Any, float]:
    """Compiles, in a worker. Gives the first results, and the seconds until the very first."""
    _, reads_onnx, runner = RUNNERS[title]
    os.environ["TREMULA_CACHE_DIR"] = f"{folder}/cache"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    if reads_onnx:
        model, batches = f"{folder}/m.onnx", [tuple(x) for x in np.load(f"{folder}/x.npy")]
    else:
        model, batches = build(name, batch)
    before = time.perf_counter()
    worker.update(step=runner(model), batches=batches)
    first, seconds = np.array(worker["step"](*batches[0])), time.perf_counter() - before
    return np.stack([first, *(np.array(worker["step"](*each)) for each in batches[1:])]), seconds


def take_turn() -> list[float]:
    step, times = worker["step"], list[float]()
    end = time.perf_counter() + SECONDS_A_TURN
    while time.perf_counter() < end:
        for batch in worker["batches"]:
            before = time.perf_counter()
            step(*batch)
            times.append(time.perf_counter() - before)
    time.sleep(0.25)  # Spinning threads fall asleep before the next runner's turn.
    return times


def measure(name: str, batch: int, titles: list[str]) -> dict[str, float]:
    """The median step of each runner that works and agrees with the first."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if any(RUNNERS[title][1] for title in titles):
            with new_process() as exporter:
                exporter.submit(export, name, batch, folder).result()
        running, expected = {}, None
        for title in titles:
            first = (own := stack.enter_context(new_process())).submit(
                start, title, name, batch, folder
            )
            if expected is None:
                expected = first.result()[0]
            if first.exception():
                print(f"{title} failed on {name}: {first.exception()}", file=sys.stderr)
            elif np.linalg.norm(first.result()[0] - expected) <= TOLERANCE * np.linalg.norm(
                expected
            ):
                running[title] = own
            else:
                print(f"{title} gave wrong results on {name}", file=sys.stderr)
        times: dict[str, list[float]] = {title: [] for title in running}
        for _ in range(ROUNDS):
            for title, own in running.items():
                times[title] += own.submit(take_turn).result()
    return {title: statistics.median(each) for title, each in times.items()}


def milliseconds(seconds: float) -> str:
    return np.format_float_positional(1e3 * seconds, precision=3, fractional=False, trim="-")


def main() -> None:
    from models import CASES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="on names like 'mlp, batch 1'")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    installed = [title for title, row in RUNNERS.items() if importlib.util.find_spec(row[0])]
    print(
        "| Milliseconds a step |",
        " | ".join([*installed, *(f"Best peer / {t}" for t in OURS)]),
        "|",
    )
    print("| --- |" + " ---: |" * (len(installed) + len(OURS)))
    ratios = {}
    for name, case in CASES.items():
        titles = [title for title in installed if not (case.classes and RUNNERS[title][1])]
        for batch in case.batches:
            if not re.search(arguments.only, label := f"{name}, batch {batch}"):
                continue
            medians = measure(name, batch, titles)
            best = min(seconds for title, seconds in medians.items() if title not in OURS)
            own = {title: best / medians[title] for title in OURS if title in medians}
            ratios[label] = min(own.values(), default=np.nan)
            cells = [milliseconds(medians[t]) if t in medians else "" for t in installed]
            cells += [f"{own[t]:.2f}" if t in own else "" for t in OURS]
            print("|", " | ".join([label, *cells]), "|", flush=True)
    print(f"By the slower front end: mean {statistics.geometric_mean(ratios.values()):.2f}")
    if arguments.chart:
        arguments.chart.write_text(chart.draw(ratios))


if __name__ == "__main__":
    main()
