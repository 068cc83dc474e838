"""NumPy's element types, and the numbers by which ONNX and the core know them."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tremula import _core
from tremula._errors import Code, Error

Array = NDArray[Any]
Shape = tuple[int, ...]

_ONNX_CODES = range(256)  # ONNX numbers its types from 1, and has a few dozen.
NAMES: dict[int, str] = {code: name for code in _ONNX_CODES if (name := _core.dtype_name(code))}
_CODES = {name: code for code, name in NAMES.items()}


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Importing ml_dtypes takes longer than most compilations, so it waits until needed."""
    if name.startswith(("bfloat", "float8", "int4", "uint4")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def dtype_of(code: int) -> np.dtype[Any]:
    return dtype_named(NAMES[code])


@functools.cache
def _code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _CODES or not dtype.isnative:
        raise Error(f"element type {dtype} is not supported", Code.UNSUPPORTED)
    return _CODES[dtype.name]


def dtype_code(dtype: DTypeLike) -> int:
    """The core's number for an element type."""
    return _code(np.dtype(dtype))


def require_fit(values: Array, dtype: DTypeLike, what: str) -> None:
    """Raises if `dtype` is an integer type, and converting the values to it would wrap one."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu" or not values.size or np.can_cast(values.dtype, dtype):
        return
    limits = np.iinfo(dtype.name)
    for value in (values.min().item(), values.max().item()):
        # Python compares integers and floats exactly. A conversion drops the fraction.
        if not limits.min - 1 < value < limits.max + 1:
            raise Error(
                f"{what} holds {value}, which is out of range for {dtype}: "
                f"it does not fit in {limits.min} to {limits.max}"
            )


def dense(data: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """The data in row-major order and native byte order, copied only if it must be."""
    array = np.asarray(data, dtype, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
