"""NumPy's element types, and the numbers by which ONNX and the core know them."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tremula._errors import Code, Error

Array = NDArray[Any]
Shape = tuple[int, ...]

_SCALAR_TYPES: dict[int, Any] = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    4: np.uint16,
    5: np.int16,
    6: np.int32,
    7: np.int64,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
    12: np.uint32,
    13: np.uint64,
    16: ml_dtypes.bfloat16,
    18: ml_dtypes.float8_e4m3fnuz,
    20: ml_dtypes.float8_e5m2fnuz,
}
DTYPES: dict[int, np.dtype[Any]] = {code: np.dtype(kind) for code, kind in _SCALAR_TYPES.items()}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_code(dtype: DTypeLike) -> int:
    """The core's number for an element type."""
    try:
        return _CODES[np.dtype(dtype)]
    except KeyError:
        raise Error(f"element type {np.dtype(dtype)} is not supported", Code.UNSUPPORTED) from None


def dense(data: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """The data in row-major order and native byte order, copied only if it must be."""
    array = np.asarray(data, dtype, order="C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
