"""Reading and writing whole models with the onnx package. A failed write leaves the old file."""

import contextlib
import filecmp
import glob
import math
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from popart._errors import popart_exception, translated
from popart._names import FILE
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


def keep(entries: Any, wanted: Iterable[bool]) -> None:
    """Deletes the other entries of a repeated field."""
    for index, is_wanted in reversed(list(enumerate(wanted))):
        if not is_wanted:
            del entries[index]


def graphs(root: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and all that are nested in it."""
    yield root
    for item in _attributes([root]):
        if item.HasField("g"):
            yield from graphs(item.g)


def _attributes(bodies: Iterable[Any]) -> list[onnx.AttributeProto]:
    return [item for body in bodies for node in body.node for item in node.attribute]


def _bodies(model: onnx.ModelProto) -> list[Any]:
    """Every graph and function."""
    roots = [model.graph, *(x.g for x in _attributes(model.functions) if x.HasField("g"))]
    return [*model.functions, *(graph for root in roots for graph in graphs(root))]


def parse(source: ModelSource) -> onnx.ModelProto:
    """External data stays where it is."""
    model = onnx.ModelProto.FromString(bytes(source.model.content()))
    for item in _attributes(_bodies(model)):
        if item.name == FILE:
            item.s = os.path.basename(item.s)
    return model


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
    elif data.data_type == onnx.TensorProto.FLOAT16:  # Two in each entry, unlike ONNX.
        data.int32_data.extend(np.pad(array.ravel(), (0, array.size % 2)).view("<i4").tolist())
        data.ClearField("raw_data")
    return data


def array_of(data: onnx.TensorProto) -> Array:
    """Also reads float16 as PopART packs it."""
    size = math.prod(data.dims)
    if data.data_type == onnx.TensorProto.FLOAT16 and 0 < len(data.int32_data) == (size + 1) // 2:
        return np.array(data.int32_data, "<i4").view("<f2")[:size].reshape(data.dims)
    return numpy_helper.to_array(data)


def location(data: onnx.TensorProto) -> str:
    return next((x.value for x in data.external_data if x.key == "location"), "")


def load(source: ModelSource, model: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """The model, holding all of its data."""
    model = model or parse(source)
    bodies = _bodies(model)
    stored = [data for body in bodies for data in getattr(body, "initializer", ())]
    for data in filter(location, [*stored, *(x.t for x in _attributes(bodies))]):
        entries = {entry.key: entry.value for entry in data.external_data}
        size = math.prod(data.dims) * helper.tensor_dtype_to_np_dtype(data.data_type).itemsize
        start, size = int(entries.get("offset", 0)), int(entries.get("length", size))
        with translated():
            data.raw_data = bytes(source.model.content(location(data))[start : start + size])
        if len(data.raw_data) != size:
            raise popart_exception(f"'{location(data)}' is too short to hold '{data.name}'")
        data.ClearField("external_data")
        data.ClearField("data_location")
    return model


def _write_data(file: BinaryIO, tensors: Iterable[onnx.TensorProto]) -> list[tuple[int, int]]:
    """Gives the offset and length of each."""
    return [
        (file.tell(), file.write(data.raw_data or array_of(data).tobytes())) for data in tensors
    ]


def _refer(tensors: list[onnx.TensorProto], path: str, places: list[tuple[int, int]]) -> None:
    """Replaces the tensors' data by its place in a file."""
    for data, (offset, length) in zip(tensors, places, strict=True):
        moved = onnx.TensorProto(name=data.name, data_type=data.data_type, dims=data.dims)
        moved.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", path), ("length", length), ("offset", offset)):
            moved.external_data.add(key=key, value=str(value))
        data.CopyFrom(moved)


def require_new(filename: Path) -> None:
    if os.path.lexists(filename):
        raise popart_exception(f"'{filename}' exists already, and may hold another model's weights")


def move_out(graph: onnx.GraphProto, ids: Iterable[str], filename: Path) -> None:
    """Appends these initializers to a file that is new, or that earlier calls wrote."""
    known = {data.name: data for data in graph.initializer}
    path, ids = os.path.realpath(filename), list(dict.fromkeys(ids))
    for name in ids:
        if name not in known or location(known[name]):
            raise popart_exception(f"'{name}' is not an initializer that the model itself holds")
    if is_new := path not in map(location, known.values()):
        require_new(filename)
    tensors = [known[name] for name in ids]
    try:
        with replacing(path) if is_new else open(path, "r+b") as file:
            file.seek(0, os.SEEK_END)
            places = _write_data(file, tensors)
    except OSError as error:
        raise popart_exception(f"cannot write '{filename}': {error.strerror}") from error
    _refer(tensors, path, places)
    weight_files.add(path)


def _is_too_large(model: onnx.ModelProto) -> bool:
    return sum(data.ByteSize() for data in model.graph.initializer) > _LARGEST_MESSAGE


def serialised(model: onnx.ModelProto) -> bytes:
    if _is_too_large(model):
        raise popart_exception("the model is over 2 GB; call saveInitializersExternally first")
    return bytes(model.SerializeToString())


def _spilled_only_by(target: str) -> list[str]:
    """The files that `save` made for the model at `target`, unless a copy beside it needs them."""
    found = glob.glob(f"{glob.escape(target)}.{'[0-9a-f]' * 8}.data")
    if not found or not os.path.isfile(target):
        return []
    try:
        others = (x for x in pathlib.Path(target).parent.iterdir() if x.is_file())
        if any(str(x) != target and filecmp.cmp(x, target, shallow=False) for x in others):
            return []
        content = pathlib.Path(target).read_bytes()
    except OSError:
        return []
    return [path for path in found if os.fsencode(os.path.basename(path)) in content]


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _folder_of(filename: Path) -> str:
    return os.path.dirname(os.path.realpath(filename))


def save(model: onnx.ModelProto, filename: Path, homes: Mapping[str, str] | None = None) -> None:
    """Uses up the model. Data that it does not hold must lie under the file's folder.

    `homes` names the files of some initializers. A model reads only what is under its folder, so
    it keeps its own copy of any others. Over 2 GB, initializers go to a new file beside it.
    """
    target, folder, homes = os.path.realpath(filename), _folder_of(filename), homes or {}
    initializers, written = model.graph.initializer, []

    def write_out(path: str, tensors: list[onnx.TensorProto]) -> None:
        is_new = not os.path.lexists(path)
        with replacing(path) as file:
            places = _write_data(file, tensors)
        written.extend([path] if is_new else [])
        if pathlib.Path(path).is_relative_to(folder):
            _refer(tensors, path, places)

    try:
        for path in dict.fromkeys(homes.values()):
            write_out(path, [data for data in initializers if homes.get(data.name) == path])
        if _is_too_large(model):
            large = [data for data in initializers if data.ByteSize() > _SPILLED_ABOVE]
            write_out(f"{target}.{secrets.token_hex(4)}.data", large)
        for entry in (x for data in initializers for x in data.external_data):
            if entry.key == "location":
                if entry.value == target:
                    raise popart_exception(f"'{filename}' cannot hold both weights and their model")
                entry.value = os.path.relpath(entry.value, folder)
        content, replaced = serialised(model), _spilled_only_by(target)
        with replacing(filename) as file:
            file.write(content)
    except popart_exception:
        _remove(written)
        raise
    _remove(replaced)


def save_copy(model: onnx.ModelProto, filename: Path) -> None:
    """Saves a builder's model, taking in its external data if that is not under the folder."""
    paths = map(pathlib.Path, filter(None, map(location, model.graph.initializer)))
    if all(path.is_relative_to(_folder_of(filename)) for path in paths):
        saved = onnx.ModelProto()
        saved.CopyFrom(model)
    else:
        saved = load(ModelSource(serialised(model)))
    save(saved, filename)
