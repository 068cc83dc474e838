"""Writing a model as a C library, and reading the weights that such a library saves."""

import json
import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tremula import _core
from tremula._errors import Code, Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Step
from tremula._types import Array, dtype_named

_VERSION = "1"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
}
_LENGTH = struct.Struct("<Q")


class Exportable(NamedTuple):
    """What a front end's `_for_export` gives. The session has its latest weights."""

    module: Module
    session: Session
    transfers: Sequence[int]  # By stream, in one run.
    step: Step | None = None


def export(model: Any, folder: str | os.PathLike[str], name: str = "model") -> None:
    """Writes a compiled `popart` or `popxl` session, or `poptorch` model, as a C library."""
    if not hasattr(model, "_for_export"):
        raise TypeError(
            f"a {type(model).__name__} is no popart or popxl session, and no poptorch model; for "
            "an ONNX file, run `tremula export`"
        )
    module, session, transfers, step = model._for_export()
    _core.module_export(
        module.handle,
        session.handle,
        step and step._handle,
        os.fsencode(folder),
        name,
        np.array(transfers, np.int64).tobytes(),
        session.compiled_with,
    )


def load_weights(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The weights and optimizer state in an exported library's file, by name."""

    def refusal(why: str) -> Error:
        return Error(f"'{path}' {why}", Code.INVALID)

    file = memoryview(Path(path).read_bytes())
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(file)[0]
        text = bytes(file[_LENGTH.size : end])
        header = json.loads(text)
        facts = header.pop("__metadata__")
        if facts["format"] != "tremula weights":
            raise KeyError("format")
        if facts["version"] != _VERSION:
            raise refusal(f"has format version {facts['version']}, which needs a newer Tremula")
        stored = f'"checksum":"{facts["checksum"]}"'.encode()
        blank = text.replace(stored, b'"checksum":"%016x"' % 0, 1)
        arrays, checksum = {}, _core.weights_checksum(0, blank)
        for name, entry in header.items():
            dtype = dtype_named(_DTYPES[entry["dtype"]])
            start, end = end, end + math.prod(entry["shape"]) * dtype.itemsize
            checksum = _core.weights_checksum(checksum, file[start:end])
            if not name.startswith("constant/"):
                arrays[name] = np.frombuffer(file[start:end], dtype).reshape(entry["shape"]).copy()
        if end != len(file) or f"{checksum:016x}" != facts["checksum"]:
            raise refusal("is damaged")
    except (
        struct.error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise refusal("is damaged, or is no weights file of Tremula's") from error
    return arrays
