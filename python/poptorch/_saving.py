"""Saved executables.

A file is a line that gives the format's version, and then two `torch.save` records: the program,
and the model with its optimizer. The program is the captured graph, which suits any CPU; loading
compiles it, through the kernel cache. Like any pickle, a file can run code: load only trusted ones.
"""

import io
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import torch

from poptorch.poptorch_core import Error

_MAGIC = b"tremula poptorch executable, format "
_VERSION = 1
FileName = str | os.PathLike[str]


def _resolve(filename: FileName) -> Path:
    path = Path(filename).resolve()
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: FileName, program: dict[str, Any], model: dict[str, Any] | None) -> None:
    """An earlier file of this name stays whole unless the new one is complete."""
    path = _resolve(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = io.BytesIO()
    torch.save(program, record)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        with open(Path(folder, "partial"), "wb") as file:
            file.write(b"%s%d\n%d\n%s" % (_MAGIC, _VERSION, record.tell(), record.getvalue()))
            torch.save(model, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def read(filename: FileName, with_model: bool) -> tuple[dict[str, Any], dict[str, Any] | None]:
    with open(_resolve(filename), "rb") as file:
        heading = file.readline(100)
        if not heading.startswith(_MAGIC):
            raise Error(
                f"{filename} is not an executable that Tremula saved. One made for an IPU cannot "
                "be loaded: compile the model again"
            )
        version = heading.removeprefix(_MAGIC).decode(errors="replace").strip()
        if version != str(_VERSION):
            raise Error(f"{filename} is in format {version}, which needs a newer Tremula")
        try:
            size = min(int(file.readline(30)), os.fstat(file.fileno()).st_size)
            program = torch.load(io.BytesIO(file.read(size)), weights_only=False)
            rest = io.BytesIO(file.read()) if with_model else None
            return program, rest and torch.load(rest, weights_only=False)
        except (ValueError, RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise Error(f"{filename} is cut short or damaged: {error}") from error
