"""Saved executables.

A file is a ZIP archive of the format's version and two `torch.save` records: the program, and the
model with its optimizer. The program is the captured graph, which suits any CPU; loading compiles
it, through the kernel cache. Like any pickle, a file can run code: load only trusted ones.
"""

import io
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from poptorch.poptorch_core import Error

_VERSION_ENTRY, _VERSION = "tremula-poptorch-format", b"1"
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError
FileName = str | os.PathLike[str]


def _resolve(filename: FileName) -> Path:
    path = Path(filename).resolve()
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: FileName, program: dict[str, Any], model: dict[str, Any] | None) -> None:
    """An earlier file of this name stays whole unless the new one is complete."""
    path = _resolve(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        with open(Path(folder, "partial"), "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_VERSION_ENTRY, _VERSION)
                for name, record in ("program.pt", program), ("model.pt", model):
                    with archive.open(name, "w", force_zip64=True) as entry:
                        torch.save(record, entry)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def read(filename: FileName, with_model: bool) -> tuple[dict[str, Any], dict[str, Any] | None]:
    names = ["program.pt", "model.pt"] if with_model else ["program.pt"]
    with open(_resolve(filename), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (version := archive.read(_VERSION_ENTRY)) != _VERSION:
                    shown = version[:20].decode(errors="replace")
                    raise Error(f"{filename} is in format {shown}, which needs a newer Tremula")
                records = [io.BytesIO(archive.read(name)) for name in names]
        except _DAMAGE as error:
            raise Error(
                f"{filename} is damaged, or is not an executable that Tremula saved ({error}). "
                "One made for an IPU cannot be loaded: compile the model again"
            ) from None
    program, *model = (torch.load(record, weights_only=False) for record in records)
    return program, model[0] if model else None
