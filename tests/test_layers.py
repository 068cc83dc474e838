"""C includes point one way. import-linter checks the same of the Python packages."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "src"
LAYERS = [
    "base",
    "runtime",
    "ir",
    "ops",
    "transform",
    "onnx",
    "compile",
    "backend",
    "api",
    "export",
]


def test_no_folder_includes_one_above_it():
    upward = [
        f"{path.relative_to(SOURCES)} includes {folder}/"
        for path in SOURCES.rglob("*.[ch]")
        for folder in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
        if LAYERS.index(folder) > LAYERS.index(path.relative_to(SOURCES).parts[0])
    ]
    assert upward == []
