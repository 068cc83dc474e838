"""Fake quantisation. The gradient passes straight through, where the value is not clipped."""

import torch
from torch import Tensor

from tremula.torch.rules.table import Value, cast, rule, wide
from tremula.torch.tracer import error


@rule("fake_quantize_per_tensor_affine")
def _per_tensor(x: Tensor, scale: Value, zero: Value, least: int, most: int) -> Tensor:
    scale, zero = (cast(each, torch.float32).detach() for each in (scale, zero))
    scale, zero = (each.reshape(()) if each.numel() == 1 else each for each in (scale, zero))
    value = cast(x, wide(x.dtype))
    codes = (value.detach() * scale.reciprocal()).round() + zero
    passed = value.where((codes >= least) & (codes <= most), 0)
    rounded = (codes.nan_to_num(least).clamp(least, most) - zero) * scale
    return cast(rounded + (passed - passed.detach()), x.dtype)


@rule("fake_quantize_per_channel_affine")
def _per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, least: int, most: int
) -> Tensor:
    if zero.is_floating_point():
        raise error("fake quantisation with fractional zero points is not supported")
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    return _per_tensor(x, scale.reshape(shape), zero.reshape(shape), least, most)
