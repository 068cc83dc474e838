"""Convolutions and pooling, on [batch, channels, ...]. Padding lists all starts, then all ends."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from popxl import dtypes
from popxl.ops.cast import cast, checked_scale, require_float8
from popxl.ops.utils import choice, emit, ints
from popxl.tensor import Tensor

PadType = Literal["not_set", "same_upper", "same_lower", "valid"]
Sizes = Sequence[int] | None


def _given(values: Sizes, neutral: int) -> Any:
    """Defaults are written for two axes, and must serve any number."""
    return None if values is None or (ints(values) == neutral).all() else ints(values)


def _window(stride: Sizes, padding: Sizes, dilation: Sizes, pad_type: PadType) -> dict[str, Any]:
    is_explicit = choice("the pad type", pad_type, get_args(PadType)) == "not_set"
    return {
        "strides": _given(stride, 1),
        "dilations": _given(dilation, 1),
        "pads": _given(padding, 0) if is_explicit else None,
        "auto_pad": None if is_explicit else pad_type.upper(),
    }


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`weight` is [outputs, channels / groups, ...]. The last three arguments tune IPUs alone."""
    return emit("Conv", t, weight, group=groups, **_window(stride, padding, dilation, pad_type))


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    available_memory_proportions: Sequence[float] | None = None,
    partials_types: Sequence[str] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`weight` is [channels, outputs / groups, ...]."""
    attrs = _window(stride, padding, dilation, pad_type)
    attrs["output_padding"] = _given(output_padding, 0)
    attrs["output_shape"] = list(output_shape)[2 - t.rank :] or None
    if output_shape:  # Of an odd amount to crop, PopART takes the larger half at the other end.
        attrs["auto_pad"] = "SAME_LOWER" if pad_type == "same_upper" else "SAME_UPPER"
    return emit("ConvTranspose", t, weight, group=groups, **attrs)


def scaled_product(op: Any, x: Tensor, y: Tensor, log2_scale: Tensor, *args: Any) -> Tensor:
    """`op` of two 8-bit floats, summed in float32, times `2**log2_scale`, as float16."""
    require_float8(x, y)
    scale = checked_scale(log2_scale)
    product = op(cast(x, dtypes.float32), cast(y, dtypes.float32), *args)
    return emit("Pow2ScaleThenCast", product, scale, to=dtypes.float16._core)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv` of 8-bit floats, times `2**log2_scale`, as float16."""
    return scaled_product(conv, t, weight, log2_scale, stride, padding, dilation, groups, pad_type)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0, 0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    available_memory_proportions: Sequence[float] | None = None,
    enable_conv_dithering: Sequence[int] | None = None,
) -> Tensor:
    """`conv_transpose` of 8-bit floats, times `2**log2_scale`, as float16."""
    window = stride, padding, dilation, groups, pad_type, output_padding, output_shape
    return scaled_product(conv_transpose, t, weight, log2_scale, *window)


def _pool(op_type: str, t: Tensor, out_pads: Sizes, in_dilations: Sizes, **attrs: Any) -> Tensor:
    if _given(out_pads, 0) is not None or _given(in_dilations, 1) is not None:
        raise NotImplementedError("pooling with out_pads or in_dilations is not supported")
    return emit(op_type, t, **attrs)


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Padding does not count towards the mean. The stride is 1 by default."""
    window = _window(stride, padding, dilation, auto_pad) | {"kernel_shape": kernel_size}
    return _pool("AveragePool", t, out_pads, in_dilations, ceil_mode=ceil_mode, **window)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """The stride is 1 by default. `storage_order` concerns indices, which are not returned."""
    window = _window(stride, padding, dilation, auto_pad) | {"kernel_shape": kernel_size}
    return _pool("MaxPool", t, out_pads, in_dilations, ceil_mode=ceil_mode, **window)
