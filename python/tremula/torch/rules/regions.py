"""torchvision's ops on boxes."""

import torch
from torch import Tensor

from tremula.torch.rules.table import op, rule
from tremula.torch.tracer import error


@rule("torchvision::roi_align")
def _roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    if samples <= 0:
        # A graph would take as many for each box as the largest could need.
        raise error("roi_align is not supported without a positive sampling_ratio")
    return op(
        "RoiAlign",
        x,
        rois.detach()[:, 1:],
        rois[:, 0].to(torch.int64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=int(height),
        output_width=int(width),
        sampling_ratio=samples,
        spatial_scale=float(scale),
    )
