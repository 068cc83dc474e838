"""Turning the host's data into arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popart._errors import translated
from popxl import dtypes
from popxl.fp8_utils import _as_array, host_pow2scale_cast_to_fp8
from tremula._types import Array, dense, require_fit

downcast_np_dtypes = {
    np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("int", "uint", "float")
}


def _check_memmap(x: Array, dtype: dtypes.dtype | None) -> None:
    if x.dtype in downcast_np_dtypes or (dtype is not None and dtype._host != x.dtype):
        raise ValueError(
            f"a memory-mapped array is used as it is, so it cannot be converted from {x.dtype}; "
            "store it in the variable's type, of at most 32 bits"
        )
    if not (x.flags.c_contiguous and x.flags.aligned):
        raise ValueError("a memory-mapped array must be aligned and in row-major order")


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    with translated():
        require_fit(array, dtype, "the data")
    return dense(array, dtype)


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Array:
    """A number, list, array or PyTorch tensor as a row-major array.

    With no `dtype`, 64-bit types narrow to 32 bits if `downcast`. An integer that does not fit is
    an error. The last two arguments are `host_pow2scale_cast_to_fp8`'s, for an 8-bit float `dtype`.
    """
    if dtype not in dtypes._FLOAT8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError("log2_scale and nan_on_overflow apply only to 8-bit float types")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return x.copy() if copy else x
    array = given = _as_array(x)
    if dtype is None:
        array = dense(given)
        if downcast and array.dtype in downcast_np_dtypes:
            array = _converted(array, downcast_np_dtypes[array.dtype])
    elif dtype not in dtypes._FLOAT8 or given.dtype == dtype._host:
        if given.dtype.kind in "OSU":
            raise ValueError(f"{x!r} is not numeric data")
        array = _converted(given, dtype._host)
    elif given.dtype.kind == "f":
        array = host_pow2scale_cast_to_fp8(
            given, dtype, log2_scale or 0, nan_on_overflow is not False
        )
    else:
        raise TypeError(f"{given.dtype} data cannot be converted to {dtype}; give it as floats")
    return array.copy() if copy and np.may_share_memory(array, given) else array


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Rows as lines, with their columns aligned."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = [delimiter.join(map(str.ljust, map(str, row), widths)) + "\n" for row in rows]
    if header and len(lines) > 1:
        lines.insert(1, "-" * len(lines[0]) + "\n")
    return "".join(lines)
