"""Reading and writing whole models with the onnx package. A failed write leaves the old file."""

import contextlib
import glob
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import onnx
from onnx import external_data_helper, numpy_helper

from popart._errors import popart_exception
from popart._source import ModelSource, Path, weight_files
from tremula._types import Array

_LARGEST_MESSAGE = 2**31 - 2**24
_SPILLED_ABOVE = 1024
_FLOAT_DATA_TAG = b"\x22"


@contextlib.contextmanager
def replacing(filename: Path) -> Iterator[BinaryIO]:
    target = os.path.realpath(filename)
    partial = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.partial")
    try:
        if os.path.exists(filename) and not os.path.isfile(filename):
            # A pipe or a device must stay what it is.
            with open(filename, "wb") as file:
                yield file
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(partial, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise popart_exception(f"cannot write '{filename}': {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def parse(source: ModelSource) -> onnx.ModelProto:
    """External data stays where it is."""
    return onnx.ModelProto.FromString(bytes(source.content))


def initializer(array: Array, name: str, typed: bool = True) -> onnx.TensorProto:
    """Programs read PopART's weights from `float_data` and `int32_data`, not from `raw_data`."""
    data = numpy_helper.from_array(array, name)
    if not typed or not 0 < array.nbytes < _LARGEST_MESSAGE:
        return data
    if data.data_type == onnx.TensorProto.FLOAT:
        # On the wire the two fields differ only in their tag, and this is far quicker than a list.
        field = onnx.TensorProto(raw_data=data.raw_data).SerializeToString()
        data.MergeFromString(_FLOAT_DATA_TAG + field[1:])
        data.ClearField("raw_data")
    elif data.data_type == onnx.TensorProto.INT32:
        data.int32_data.extend(array.ravel().tolist())
        data.ClearField("raw_data")
    return data


def location(data: onnx.TensorProto) -> str:
    return next((x.value for x in data.external_data if x.key == "location"), "")


def load(source: ModelSource, model: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """The model, holding all of its data."""
    model = model or parse(source)
    for data in model.graph.initializer:
        if location(data):
            data.CopyFrom(numpy_helper.from_array(source.array(data.name), data.name))
    external_data_helper.load_external_data_for_model(model, source.folder)
    return model


def _write_data(tensors: Iterable[onnx.TensorProto], path: str, mode: str = "") -> None:
    with open(path, mode) if mode else replacing(path) as file:
        for data in tensors:
            raw = data.raw_data or numpy_helper.to_array(data).tobytes()
            moved = onnx.TensorProto(name=data.name, data_type=data.data_type, dims=data.dims)
            moved.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path), ("length", len(raw)), ("offset", file.tell())):
                moved.external_data.add(key=key, value=str(value))
            file.write(raw)
            data.CopyFrom(moved)


def move_out(graph: onnx.GraphProto, ids: Iterable[str], filename: Path) -> None:
    """Appends these initializers to a file that is new, or that earlier calls wrote."""
    known = {data.name: data for data in graph.initializer}
    path, ids = os.path.abspath(filename), list(ids)
    for name in ids:
        if name not in known or location(known[name]):
            raise popart_exception(f"'{name}' is not an initializer that the model itself holds")
    if os.path.exists(path) and path not in map(location, known.values()):
        raise popart_exception(f"'{filename}' exists already, and is not this model's")
    try:
        _write_data((known[name] for name in ids), path, "ab")
    except OSError as error:
        raise popart_exception(f"cannot write '{filename}': {error.strerror}") from error
    weight_files.add(path)


def _is_too_large(model: onnx.ModelProto) -> bool:
    return sum(data.ByteSize() for data in model.graph.initializer) > _LARGEST_MESSAGE


def serialised(model: onnx.ModelProto) -> bytes:
    if _is_too_large(model):
        raise popart_exception("the model is over 2 GB; call saveInitializersExternally first")
    return bytes(model.SerializeToString())


def _spilled_by(target: str) -> list[str]:
    """The files that `save` made for the model that is now at `target`."""
    found = glob.glob(f"{glob.escape(target)}.{'[0-9a-f]' * 8}.data")
    content = pathlib.Path(target).read_bytes() if found and os.path.isfile(target) else b""
    return [path for path in found if os.fsencode(os.path.basename(path)) in content]


def save(model: onnx.ModelProto, filename: Path, homes: dict[str, str] | None = None) -> None:
    """`homes` gives initializers files of their own. Over 2 GB, the rest go beside the model."""
    target, saved = os.path.realpath(filename), onnx.ModelProto()
    folder, initializers = os.path.dirname(target), model.graph.initializer
    for path in set((homes or {}).values()):
        _write_data([x for x in initializers if homes and homes.get(x.name) == path], path)
    if homes is not None and _is_too_large(model):
        # The name is new each time, so that the earlier checkpoint stays whole.
        large = [data for data in initializers if data.ByteSize() > _SPILLED_ABOVE]
        _write_data(large, f"{target}.{secrets.token_hex(4)}.data")
    if any(map(location, initializers)):
        saved.CopyFrom(model)
        model = saved
    for entry in (x for data in model.graph.initializer for x in data.external_data):
        if entry.key == "location" and entry.value.startswith(folder + os.sep):
            entry.value = os.path.relpath(entry.value, folder)
    content, stale = serialised(model), _spilled_by(target)
    with replacing(filename) as file:
        file.write(content)
    for path in stale:
        os.unlink(path)
