"""Time an exported ONNX file from a C program, beside a session and ONNX Runtime's first result."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tremula

STEPS, TURNS = 10, 5
# Prints the seconds to its first result, and then those of each step. Arrays are files.
PROGRAM = r"""
#include <fcntl.h>
#include <model.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static void *array(const char *path) {
  int file = open(path, O_RDWR);
  return mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

int main(int count, char **words) {
  void *arrays[count];
  for (int i = 1; i < count; i++) arrays[i] = array(words[i]);
  model_model *model;
  double start = now();
  int failed = model_open("model/model.safetensors", 0, &model);
  for (int i = 0; i <= STEPS && !failed; i++, start = now()) {
    failed = model_run(model, ARRAYS);
    printf("%g\n", now() - start);
  }
  fputs(model_error(), stderr);
  return failed;
}
"""
PEER = """
import os, sys, time, numpy as np, onnxruntime
feeds, options, start = dict(np.load(sys.argv[2])), onnxruntime.SessionOptions(), time.monotonic()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
onnxruntime.InferenceSession(sys.argv[1], options).run(None, feeds)
print(time.monotonic() - start)
"""


def output_of(folder: Path, *command: Any) -> list[str]:
    return subprocess.check_output(command, cwd=folder, text=True).split()


def build(folder: Path, model: Path, arrays: int) -> None:
    output_of(folder, "tremula", "export", model, "-o", "model")
    output_of(folder, "cmake", "-S", "model", "-B", "build")
    output_of(folder, "cmake", "--build", "build", "--parallel", "2")
    names = ", ".join(f"arrays[{i + 1}]" for i in range(arrays))
    (folder / "main.c").write_text(PROGRAM.replace("ARRAYS", names).replace("STEPS", str(STEPS)))
    output_of(folder, "cc", "main.c", "-Imodel/include", "-Lbuild", "-lmodel", "-Wl,-rpath,build")


def measure(folder: Path, model: Path, session: Any, sizes: list[int]) -> list[float]:
    random, named, feeds = np.random.default_rng(0), {}, {}
    for x in session.get_inputs():
        for name in x.shape:
            if isinstance(name, str) and name not in named:
                named[name] = sizes[len(named)]
        values = random.random([named.get(n, n) for n in x.shape], np.float32)
        feeds[x.name] = np.int64(2 * values) if x.type == "tensor(int64)" else values
    expected = session.run(None, feeds)
    arrays = [np.int64(sizes)] * bool(sizes) + [*feeds.values(), *map(np.zeros_like, expected)]
    paths = [folder / f"array{i}" for i in range(len(arrays))]
    for array, path in zip(arrays, paths, strict=True):
        array.tofile(path)
    np.savez(folder / "feeds.npz", **feeds)
    if not (folder / "a.out").exists():
        build(folder, model, len(arrays))
    ours, sessions, first, peers_first = [], [], [], []
    for _ in range(TURNS):
        seconds = [float(x) for x in output_of(folder, "./a.out", *paths)]
        first, ours = first + seconds[:1], ours + seconds[1:]
        peers_first += map(float, output_of(folder, sys.executable, "-c", PEER, model, "feeds.npz"))
        for _ in range(STEPS):
            start = time.perf_counter()
            session.run(None, feeds)
            sessions.append(time.perf_counter() - start)
    actual = np.fromfile(paths[-1], expected[-1].dtype)
    error = np.abs(actual - expected[-1].ravel()).max() / np.abs(expected[-1]).max()
    return [*(1e3 * statistics.median(x) for x in (ours, sessions, first, peers_first)), error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("sizes", nargs="*", default=[""], help="open ones in order, like 1,128")
    arguments = parser.parse_args()
    model = arguments.model.absolute()
    session = tremula.InferenceSession(model)
    print("Sizes | Step, ms | A session's | First result, ms | ONNX Runtime's | Difference")
    with tempfile.TemporaryDirectory() as folder:
        for sizes in arguments.sizes:
            row = measure(Path(folder), model, session, [int(n) for n in sizes.split(",") if n])
            print(sizes, *(f"{x:.3g}" for x in row), sep=" | ")
        print(f"The library has {Path(folder, 'build/libmodel.so').stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
