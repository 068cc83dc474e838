"""Changing element types. An 8-bit float comes with a scale that is a power of two."""

import numpy as np

from popxl import dtypes
from popxl.context import name_scope
from popxl.ops.utils import add_op, emit
from popxl.tensor import Tensor


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    if data_type in dtypes._FLOAT8:
        raise TypeError(f"cast to {data_type} with pow2scale_cast_to_fp8, which takes a scale")
    return emit("Cast", t, to=data_type._core)


def require_float8(*tensors: Tensor) -> None:
    for t in tensors:
        if t.dtype not in dtypes._FLOAT8:
            raise TypeError(f"{t} must be of type float8_143 or float8_152")


def checked_scale(log2_scale: Tensor) -> Tensor:
    """Also adds the check at run time that `throwIfLog2ScaleTensorNotInRange` switches."""
    if log2_scale.rank:
        raise ValueError(f"log2_scale must be a scalar, not {log2_scale}")
    if log2_scale.dtype is not dtypes.int32:
        raise TypeError(f"log2_scale must be of type int32, not {log2_scale}")
    known = log2_scale._handle.data
    if known is None or not -32 <= known < 32:
        low, high = np.array(-32, np.int32), np.array(31, np.int32)
        outside = emit("Not", emit("Equal", log2_scale, emit("Clip", log2_scale, low, high)))
        with name_scope("log2_scale is outside -32 to 31"):
            add_op("Abort", [outside], {}, notes={"is_scale_check": True})
    return log2_scale


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t * 2**log2_scale`, as an 8-bit float."""
    if data_type not in dtypes._FLOAT8:
        raise TypeError(f"data_type must be float8_143 or float8_152, not {data_type}")
    return emit("Pow2ScaleThenCast", t, checked_scale(log2_scale), to=data_type._core)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """The 8-bit float `t`, times `2**log2_scale`."""
    if data_type not in (dtypes.float16, dtypes.float32):
        raise TypeError(f"data_type must be float16 or float32, not {data_type}")
    return emit("CastThenPow2Scale", t, checked_scale(log2_scale), to=data_type._core)
