"""Products, normalisation and resampling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl.context import get_ir
from popxl.ops.conv import scaled_product
from popxl.ops.utils import add_op, cast_if_needed, choice, emit
from popxl.tensor import Tensor

_NEAREST = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
_COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """NumPy's `matmul`. Sums are kept in float32, whatever `partials_type` allows."""
    if choice("partials_type", partials_type, (None, dtypes.float16, dtypes.float32)) is None:
        default = get_ir()._pb_ir.getSessionOptions().partialsTypeMatMuls
        choice("partialsTypeMatMuls", default.lower(), ("", "half", "float"))
    if output_type is dtypes.float32:
        lhs, rhs = cast_if_needed(lhs, output_type), cast_if_needed(rhs, output_type)
    product = emit("MatMul", lhs, rhs)
    return cast_if_needed(product, output_type or product.dtype)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """`matmul` of 8-bit floats, times `2**log2_scale`, as float16."""
    return scaled_product(matmul, lhs, rhs, log2_scale)


def softmax(t: Tensor, axis: int) -> Tensor:
    return emit("Softmax", t, axis=axis)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Normalises axis 1 by the given statistics. It updates none, so `momentum` plays no part."""
    return emit("BatchNormalization", t, scale, bias, mean, var, epsilon=float(epsilon))


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalises each sample in `num_groups` groups of the channels, which are axis 1."""
    strided = get_ir()._pb_ir.getSessionOptions().groupNormStridedChannelGrouping
    attrs: dict[str, Any] = {"num_groups": num_groups, "epsilon": float(eps), "strided": strided}
    return add_op("GroupNormalization", [t, weight, bias], attrs, ["out", "mean", "inv_std_dev"])[
        1
    ][0]


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """`group_norm` with one group: for a matrix, it normalises each row."""
    return group_norm(t, weight, bias, 1, eps)


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """ONNX's Resize, with a scale for each axis."""
    attrs: dict[str, Any] = {
        "mode": choice("mode", mode, ("nearest", "linear", "cubic")),
        "nearest_mode": choice("nearest_mode", nearest_mode, _NEAREST),
        "coordinate_transformation_mode": choice(
            "coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES
        ),
    }
    return emit("Resize", t, None, np.array(scale_factor, np.float32), **attrs)


def roi_align(
    t: Tensor,
    rois: Tensor,
    batch_index: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Average pooling over regions [x1, y1, x2, y2], as torchvision's with `aligned=False`."""
    attrs: dict[str, Any] = dict(zip(("output_height", "output_width"), output_size, strict=True))
    attrs |= {"spatial_scale": float(spatial_scale), "sampling_ratio": max(sampling_ratio, 0)}
    attrs["coordinate_transformation_mode"] = "output_half_pixel"
    return emit("RoiAlign", t, rois, batch_index, **attrs)
