"""Preparing and reading 8-bit float data on the host."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from popxl import dtypes
from tremula._types import Array

_WIDE = (dtypes.float16, dtypes.float32, dtypes.float64)
_SCALES = np.arange(-31, 32)


def _as_array(data: Any) -> Array:
    torch = sys.modules.get("torch")
    return np.asarray(data.detach() if torch and isinstance(data, torch.Tensor) else data)


def _wide_values(src: Any, target: dtypes.dtype | None) -> tuple[Array, dtypes.dtype]:
    values = _as_array(src)
    if target not in dtypes._FLOAT8:
        raise RuntimeError(f"dtype must be popxl.float8_143 or popxl.float8_152, not {target}")
    if values.dtype.kind != "f":
        raise RuntimeError(f"the data must be float16, float32 or float64, not {values.dtype}")
    return values.astype(np.float64), dtypes.dtype.as_dtype(target)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Array:
    """`src * 2**log2_scale` in 8 bits. A value too large becomes NaN, or else the largest one."""
    values, dtype = _wide_values(src, dtype)
    values = np.ldexp(values, log2_scale)
    if not nan_on_overflow:
        largest = float(ml_dtypes.finfo(dtype._core).max)
        values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype._core, order="C").view(dtype._host)


def host_pow2scale_cast_from_fp8(
    src: Array, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> Array:
    """`src * 2**log2_scale`, as a wider float."""
    source = dtypes._NP_TO_POPXL.get(src.dtype)
    if source is None or source not in dtypes._FLOAT8:
        raise RuntimeError(f"the data must be of an 8-bit float type, not {src.dtype}")
    if dtype is None or dtype not in _WIDE:
        raise RuntimeError(f"dtype must be popxl.float16, float32 or float64, not {dtype}")
    values = np.asarray(src).view(source._core).astype(np.float64)
    with np.errstate(over="ignore"):
        return np.asarray(np.ldexp(values, log2_scale), dtype._host)


def _squared_errors(sizes: Array, dtype: dtypes.dtype) -> tuple[Array, Array]:
    """For values of these sizes: that of rounding, and for each scale the excess over it.

    Rounding is the same at every scale, and would swamp the loss of the smallest values.
    """
    limits = ml_dtypes.finfo(dtype._core)
    smallest = np.ldexp(float(limits.smallest_subnormal), -_SCALES)[:, None]
    largest = np.ldexp(float(limits.max), -_SCALES)[:, None]
    rounding = sizes * float(limits.eps) / 2
    lost = np.where(sizes < smallest, sizes, np.where(sizes > largest, 2 * sizes - largest, 0))
    return rounding**2, np.maximum(lost**2 - rounding**2, 0)


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """An estimate of the least mean squared error of a cast, and the `log2_scale` that gives it.

    Of equally good scales it takes the middle one, which leaves room on both sides.
    """
    values, dtype = _wide_values(src, dtype or dtypes.float8_143)
    exponents = np.frexp(values[np.isfinite(values) & (values != 0)])[1] - 1
    exponents, counts = np.unique(exponents, return_counts=True)
    rounding, excess = (
        (x * counts).sum(axis=-1) for x in _squared_errors(np.ldexp(1.0, exponents), dtype)
    )
    best = _SCALES[excess == excess.min()]
    return float((excess.min() + rounding) / max(values.size, 1)), int(best[(len(best) - 1) // 2])


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """The scale alone, of `host_fp8_mse_scale`."""
    return host_fp8_mse_scale(*_wide_values(src, dtype))[1]
