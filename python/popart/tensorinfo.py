"""Tensor types, and the names and source lines that programs attach to tensors."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from popart._arguments import by_type
from popart._enums import DataType
from popart._errors import popart_exception
from tremula._ir import user_line
from tremula._types import dtype_named

_SPELLED_OTHERWISE = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8_143": "float8_e4m3fnuz",
    "FLOAT8_152": "float8_e5m2fnuz",
    "STRING": "object",
}
_NUMPY_NAMES: dict[DataType, str] = {
    kind: _SPELLED_OTHERWISE.get(kind.name, kind.name.lower())
    for kind in DataType
    if kind != DataType.UNDEFINED
}
_DATA_TYPES = {name: kind for kind, name in _NUMPY_NAMES.items()}


def numpy_type(kind: DataType) -> np.dtype[Any]:
    return dtype_named(_NUMPY_NAMES[kind])


def data_type(value: Any) -> DataType:
    """From a DataType, its name, or a NumPy type."""
    try:
        if isinstance(value, str):
            return DataType["FLOAT" if value == "FLOAT32" else value]
        return value if isinstance(value, DataType) else _DATA_TYPES[np.dtype(value).name]
    except KeyError:
        names = ", ".join(DataType.__members__)
        raise popart_exception(f"{value!r} is not an element type; use one of {names}") from None


class TensorInfo:
    """An element type and a shape, given as such or taken from an array."""

    def __init__(
        self, dataType: Any = DataType.UNDEFINED, shape: Any = None, metaShape: Iterable[int] = ()
    ) -> None:
        if isinstance(dataType, np.ndarray | np.generic):
            dataType, shape = dataType.dtype.newbyteorder("="), dataType.shape
        elif shape is None and dataType != DataType.UNDEFINED:
            raise TypeError("TensorInfo takes an array, or an element type and a shape")
        self.set(dataType, () if shape is None else shape, metaShape)

    def set(self, dataType: Any, shape: Any = None, metaShape: Iterable[int] | None = None) -> None:
        self._type = data_type(dataType)
        if isinstance(shape, str):
            shape = map(int, re.findall(r"-?\d+", shape))
        if shape is not None:
            self._shape = [operator.index(size) for size in shape]
        if metaShape is not None:
            self._meta_shape = list(metaShape)

    def shape(self) -> list[int]:
        return list(self._shape)

    def metaShape(self) -> list[int]:
        return list(self._meta_shape)

    def rank(self) -> int:
        return len(self._shape)

    def nelms(self) -> int:
        return math.prod(self._shape)

    def nbytes(self) -> int:
        return self.nelms() * numpy_type(self._type).itemsize

    def dim(self, i: int) -> int:
        if not 0 <= i < self.rank():
            raise popart_exception(f"a tensor of shape {self._shape} has no axis {i}")
        return self._shape[i]

    def strides(self, shape: list[int]) -> list[int]:
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def dataType(self) -> DataType:
        return self._type

    def data_type(self) -> str:
        return self._type.name

    def data_type_lcase(self) -> str:
        spelled = {DataType.FLOAT: "float32", DataType.DOUBLE: "float64"}
        return spelled.get(self._type, self._type.name.lower())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorInfo({self._type.name!r}, {self._shape})"


def getTensorInfo(array: np.ndarray[Any, Any]) -> TensorInfo:
    return TensorInfo(array)


class InputShapeInfo:
    """The types of a model's inputs, where the model leaves them open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, tensorId: str, info: TensorInfo) -> None:
        self._infos[tensorId] = info

    def has(self, tensorId: str) -> bool:
        return tensorId in self._infos

    def get(self, tensorId: str) -> TensorInfo:
        if not self.has(tensorId):
            raise popart_exception(f"no type was given for tensor '{tensorId}'")
        return self._infos[tensorId]


class OperatorIdentifier(NamedTuple):
    domain: str
    type: str
    version: int


class SourceLocation(NamedTuple):
    functionName: str
    fileName: str
    lineNumber: int


class DebugContext:
    """Takes a name, a SourceLocation and a parent DebugInfo, each optional."""

    def __init__(self, *parts: Any, **named: Any) -> None:
        keywords = {"name": str, "loc": SourceLocation, "debugInfo": DebugInfo}
        given = by_type(self, keywords, parts, named)
        file, line = user_line()
        self.name: str = given.get(str, "")
        self.location: SourceLocation = given.get(
            SourceLocation, SourceLocation("", file or "", line)
        )

    def __str__(self) -> str:
        return self.name


class DebugInfo:
    _ids = itertools.count(1)

    def __init__(self, debugContext: DebugContext, layer: str) -> None:
        self._id = next(self._ids)
        self.context, self.values = debugContext, {"layer": layer}

    def setValue(self, name: str, value: Any) -> bool:
        self.values[name] = value
        return True

    def getId(self) -> int:
        return self._id
