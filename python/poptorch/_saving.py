"""Saved executables.

A file is a ZIP archive of the format's version and two `torch.save` records: what the model was
compiled for, and the model with its optimizer and options. Loading compiles it again, through the
kernel cache, so a file suits any CPU. Like any pickle, a file can run code: load only trusted ones.
"""

import io
import os
import pickle
import tempfile
import types
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from poptorch import _format_1, stored
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula.torch.tracer import UNREGISTERED

_VERSION_ENTRY, _VERSION, _READABLE = "tremula-poptorch-format", b"2", (b"1", b"2")
_DAMAGE = zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError, EOFError, OSError
FileName = str | os.PathLike[str]


class Program(NamedTuple):
    inputs: dict[str, Any]  # The fields of `ArgsParser.Args`, with meta tensors.
    training: bool
    groups: dict[str, Any]
    batches: int
    random: tuple[int, int] | None
    modes: dict[str, bool]  # Each module's `training`, by its name.
    weights: dict[str, tuple[int, ...]]  # The shapes of those used, as one replica has them.
    graph: _format_1.Graph | None = None  # Only in that format.

    def require_weights_of(self, model: torch.nn.Module) -> None:
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, shape in self.weights.items():
            if name not in own and not name.startswith(UNREGISTERED):
                raise Error(f"the executable needs {name}, which the model does not have")
            if name in own and name not in self.groups and own[name].shape != shape:
                found = list(own[name].shape)
                raise Error(f"{name} has shape {found}, but the executable needs {list(shape)}")


class Model(NamedTuple):
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    options: Options


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type | types.FunctionType):
            path, name = f"{item.__module__}.{item.__name__}", item.__name__.lstrip("_")
            if path.startswith("poptorch.") and "._" in path and stored.named(name) is item:
                return stored.named, (name,)
        return NotImplemented


def _pickle_module(**classes: type) -> Any:
    """`torch.save` and `torch.load` take their classes from a module."""
    return types.SimpleNamespace(**vars(pickle) | classes)


def _resolve(filename: FileName) -> Path:
    path = Path(filename).resolve()
    return path / "model.poptorch" if path.is_dir() else path


def write(filename: FileName, program: Program, model: Model | None) -> None:
    """An earlier file of this name stays whole unless the new one is complete."""
    path = _resolve(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        with open(Path(folder, "partial"), "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_VERSION_ENTRY, _VERSION)
                for name, record in ("program.pt", program), ("model.pt", model):
                    with archive.open(name, "w", force_zip64=True) as entry:
                        torch.save(
                            record and record._asdict(), entry, _pickle_module(Pickler=_Pickler)
                        )
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def read(filename: FileName, with_model: bool) -> tuple[Program, Model | None]:
    names = ["program.pt", "model.pt"] if with_model else ["program.pt"]
    with open(_resolve(filename), "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if (version := archive.read(_VERSION_ENTRY)) not in _READABLE:
                    shown = version[:20].decode(errors="replace")
                    raise Error(f"{filename} is in format {shown}, which needs a newer Tremula")
                records = [io.BytesIO(archive.read(name)) for name in names]
            if not all(record.getvalue() for record in records):  # Zeros pass the CRC.
                raise EOFError("a record is empty")
        except _DAMAGE as error:
            raise Error(
                f"{filename} is damaged, or is not an executable that Tremula saved ({error}). "
                "One made for an IPU cannot be loaded: compile the model again"
            ) from None
    unpickler = _format_1.Unpickler if version == b"1" else pickle.Unpickler
    module = _pickle_module(Unpickler=unpickler)
    program, *model = (torch.load(x, pickle_module=module, weights_only=False) for x in records)
    if graph := program.pop("capture", None):
        program |= {"modes": {}, "weights": graph.shapes, "graph": graph}
    return Program(**program), Model(**model[0]) if model and model[0] else None
