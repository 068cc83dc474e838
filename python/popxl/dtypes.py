"""Element types."""

from __future__ import annotations

import builtins
import importlib
from typing import Any

import ml_dtypes
import numpy as np

from popart import DataType

# On the host, 8-bit floats are bytes under a name.
np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_NP_TO_POPXL: dict[np.dtype[Any], dtype] = {}
_FROM_CORE: dict[np.dtype[Any], dtype] = {}
_NOT_IN_TORCH = {"uint16", "uint32", "uint64", "float8_143", "float8_152"}


class dtype:
    """An element type. There is one instance of each, such as `popxl.float32`."""

    name: str
    is_complex: builtins.bool
    is_int: builtins.bool
    is_floating_point: builtins.bool
    is_signed: builtins.bool
    _host: np.dtype[Any]
    _core: np.dtype[Any]
    _pb_dtype: DataType

    def __init__(self) -> None:
        raise TypeError("popxl.dtype cannot be constructed; use one such as popxl.float32")

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if name not in _BY_NAME:
            raise ValueError(f"there is no popxl.dtype called {name!r}")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The type that a name, a Python, NumPy, PyTorch or PopART type, or an array stands for."""
        value = (
            type_value if isinstance(type_value, type) else getattr(type_value, "dtype", type_value)
        )
        if isinstance(value, dtype):
            return value
        if value is builtins.float:
            return float32
        if isinstance(value, DataType):
            value = next((x.name for x in _BY_NAME.values() if x._pb_dtype == value), value.name)
        elif type(value).__module__ == "torch":
            value = str(value).removeprefix("torch.")
        try:
            if isinstance(value, str) and value in _BY_NAME:
                return _BY_NAME[value]
            return _NP_TO_POPXL[np.dtype(value)]
        except (KeyError, TypeError):
            raise ValueError(f"no popxl.dtype corresponds to {type_value!r}") from None

    def as_numpy(self) -> np.dtype[Any]:
        return self._host

    def as_torch(self) -> Any:
        if self.name in _NOT_IN_TORCH:
            raise TypeError(f"{self} has no PyTorch counterpart")
        return getattr(importlib.import_module("torch"), self.name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype.from_name, (self.name,)


def _define(name: str, popart_name: str = "", host: Any = None, core: Any = None) -> dtype:
    made = object.__new__(dtype)
    made.name, made._pb_dtype = name, getattr(DataType, popart_name or name.upper())
    made._host, made._core = np.dtype(host or name), np.dtype(core or name)
    made.is_complex, made.is_int = name.startswith("complex"), "int" in name
    made.is_floating_point = name.startswith("float")
    made.is_signed = not name.startswith(("uint", "bool"))
    _BY_NAME[name] = _NP_TO_POPXL[made._host] = _FROM_CORE[made._core] = made
    return made


bool = _define("bool")
int8, int16, int32, int64 = (_define(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_define(f"uint{bits}") for bits in (8, 16, 32, 64))
float8_143 = _define("float8_143", "", np_dtype_float8_143, ml_dtypes.float8_e4m3fnuz)
float8_152 = _define("float8_152", "", np_dtype_float8_152, ml_dtypes.float8_e5m2fnuz)
half = float16 = _define("float16")
float = float32 = _define("float32", "FLOAT")
double = float64 = _define("float64", "DOUBLE")
complex64, complex128 = _define("complex64"), _define("complex128")

_FLOAT8 = (float8_143, float8_152)


def __getattr__(name: str) -> Any:
    if name == "_PT_TO_POPXL":  # Made on request, since it needs PyTorch.
        return {x.as_torch(): x for x in _BY_NAME.values() if x.name not in _NOT_IN_TORCH}
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
