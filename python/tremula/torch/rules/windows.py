"""Convolution, pooling and resampling."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.torch.rules.table import RULES, cast, family, ints, like, op, ops, rule, spread
from tremula.torch.symbols import hint, is_symbolic
from tremula.torch.tracer import current, error

Sizes = Sequence[int]


@rule("convolution _convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *tuning: bool,
) -> Tensor:
    rank = weight.dim() - 2
    return op(
        "ConvTranspose" if transposed else "Conv",
        x,
        like(weight, x),
        like(bias, x),
        strides=spread(stride, rank),
        pads=spread(padding, rank) * 2,
        dilations=spread(dilation, rank),
        group=groups,
        output_padding=spread(output_padding, rank) if transposed else None,
    )


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    """PyTorch's own step from here to `convolution` refuses a bias of another type."""
    if x.dim() < weight.dim():
        return _conv(x[None], weight, bias, stride, padding, dilation, groups)[0]
    return _convolution(x, weight, bias, stride, padding, dilation, False, (), groups)


rule("conv1d.default conv2d.default conv3d.default")(_conv)


@rule("im2col")
def _patches(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    """As views, where PyTorch's own decomposition would index every element."""
    if x.dim() not in (3, 4) or min(*kernel, *dilation, *stride) < 1 or min(padding) < 0:
        raise ValueError("unfold takes images, positive windows and padding that is not negative")
    rows, columns = padding
    x = torch.constant_pad_nd(x, [columns, columns, rows, rows])
    for size, gap, step in zip(kernel, dilation, stride, strict=True):
        x = x.unfold(-2, (size - 1) * gap + 1, step)[..., ::gap]
    x = x.movedim((-2, -1), (-4, -3)).clone(memory_format=torch.contiguous_format)
    return x.flatten(-2).flatten(-4, -2)


def _for_each_rank(names: str, function: Callable[..., Any]) -> None:
    """The rule gets the number of spatial axes, and an input that has a batch axis."""

    def batched(rank: int, x: Tensor, *args: Any) -> Any:
        if x.dim() == rank + 2:
            return function(rank, x, *args)
        result = function(rank, x[None], *args)
        return result[0] if isinstance(result, Tensor) else tuple(y[0] for y in result)

    family(batched, {names.replace("#", str(rank)): rank for rank in (1, 2, 3)})


def _window(
    rank: int,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> dict[str, Any]:
    return {
        "kernel_shape": spread(kernel, rank),
        "strides": spread(stride or kernel, rank),
        "pads": spread(padding, rank) * 2,
        "dilations": spread(dilation, rank),
        "ceil_mode": ceil_mode,
    }


def _average_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window = _window(rank, kernel, stride, padding, ceil_mode=ceil_mode)
    return op("AveragePool", x, **window, count_include_pad=count_padding, divisor=divisor)


def _max_pool_with_indices(rank: int, x: Tensor, *window: Any) -> tuple[Tensor, ...]:
    return tuple(ops(2, "MaxPool", x, **_window(rank, *window), indices_per_plane=1))


def _adaptive_max_pool(rank: int, x: Tensor, size: Sizes) -> tuple[Tensor, ...]:
    return tuple(ops(2, "AdaptiveMaxPool", x, output_shape=spread(size, rank), indices_per_plane=1))


_for_each_rank("avg_pool#d", _average_pool)
_for_each_rank("max_pool#d", lambda rank, x, *args: op("MaxPool", x, **_window(rank, *args)))
_for_each_rank("max_pool#d_with_indices", _max_pool_with_indices)
_for_each_rank("adaptive_max_pool#d", _adaptive_max_pool)
_for_each_rank(
    "adaptive_avg_pool#d _adaptive_avg_pool#d",
    lambda rank, x, size: op("AdaptiveAveragePool", x, output_shape=spread(size, rank)),
)


def _is_by_pixel(x: Tensor, size: Sizes) -> bool:
    """Whether PyTorch takes its kernel that ignores the scale of an axis that stays or doubles."""
    if len(size) == 2 and sum(size) <= 128:
        return True
    current().strides_matter = True
    return len(size) > 1 and x.shape[1] > 3 and x.movedim(1, -1).is_contiguous()


def _nearest(exact: bool, x: Tensor, size: Sizes, *scales: float | None) -> Tensor:
    """PyTorch finds each source position in float32, from the scale if it was given one."""
    given = x
    for axis, (old, new) in enumerate(zip(x.shape[2:], size, strict=True)):
        scale = scales[axis] if axis < len(scales) else None
        times = hint(new) // hint(old)
        if times.bit_count() == 1 and scale in (None, times) and new == old * times:
            x = x.repeat_interleave(times, axis + 2)  # Positions are exact for a power of two.
            continue
        if (
            new in (old, 2 * old)
            and scale not in (None, 1, 2)
            and not exact
            and _is_by_pixel(given, size)
        ):
            scale = None
        if is_symbolic((old, new)):
            ratio = 1 / scale if scale else cast(old, torch.float32) / cast(new, torch.float32)
            places = (torch.arange(new, dtype=torch.float32) + exact / 2) * ratio
            x = op("Gather", x, places.long().clamp_max(old - 1), axis=axis + 2)
            continue
        step = np.float32(1 / scale) if scale else np.float32(old) / np.float32(new)
        positions = (np.arange(new, dtype=np.float32) + np.float32(exact / 2)) * step
        sources = np.minimum(positions.astype(np.int64), old - 1)
        if new % old or not np.array_equal(sources, np.arange(new) // (new // old)):
            x = op("Gather", x, ints(sources), axis=axis + 2)
        else:
            x = x.repeat_interleave(new // old, axis + 2)
    return x


family(_nearest, {f"upsample_nearest{n}d.default": False for n in (1, 2, 3)})
family(_nearest, {f"_upsample_nearest_exact{n}d.default": True for n in (1, 2, 3)})


def _interpolate(
    attrs: dict[str, Any], x: Tensor, size: Sizes, align_corners: bool, *scales: float | None
) -> Tensor:
    corners = "pytorch_antialias_corners" if "antialias" in attrs else "align_corners"
    attrs = attrs | {"coordinate_transformation_mode": corners if align_corners else "half_pixel"}
    if align_corners or len(scales) < len(size) or not all(scales):
        return op("Resize", x, None, None, ints([*x.shape[:2], *size]), **attrs)
    if attrs["mode"] == "linear" or "antialias" in attrs:  # These skip an axis whose size stays.
        scales = tuple(
            1 if a == b else s for s, a, b in zip(scales, x.shape[2:], size, strict=True)
        )
    y = op("Resize", x, None, np.array([1, 1, *scales], np.float64), **attrs)
    for axis, wanted in enumerate(size, 2):  # The scales only place the samples.
        if hint(y.shape[axis]) < hint(wanted):
            raise error(f"an output of size {list(size)} is larger than its scales give")
        if hint(y.shape[axis]) > hint(wanted):
            y = y.narrow(axis, 0, wanted)
    return y


_SMOOTHED = {"antialias": 1, "exclude_outside": 1}
family(
    _interpolate,
    {
        "upsample_linear1d.default upsample_bilinear2d.default": {"mode": "linear"},
        "upsample_trilinear3d.default": {"mode": "linear"},
        "upsample_bicubic2d.default": {"mode": "cubic"},
        "_upsample_bilinear2d_aa.default": {"mode": "linear", **_SMOOTHED},
        "_upsample_bicubic2d_aa.default": {"mode": "cubic", "cubic_coeff_a": -0.5, **_SMOOTHED},
    },
)


def _by_size_or_scales(name: str, x: Tensor, size: Sizes | None, *rest: Any) -> Any:
    """PyTorch's own step from here to the op with both would fix symbolic sizes."""
    *corners, scales = rest
    if (size is None) == (scales is None) or len(size or scales) != x.dim() - 2:
        raise ValueError("give a size or a scale, not both, for each axis after the second")
    size = size or [torch.sym_int(n * s) for n, s in zip(x.shape[2:], scales, strict=True)]
    return getattr(torch.ops.aten, name).default(x, size, *corners, *scales or ())


_UPSAMPLING = [name.partition(".")[0] for name in RULES if "upsample" in name]
family(_by_size_or_scales, {f"{name}.vec": name for name in _UPSAMPLING})


@rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return op(
        "GridSample",
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=align_corners,
    )
