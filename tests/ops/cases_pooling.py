import numpy as np
import torch.nn.functional as F

from harness import random
from ops.table import Case, Known
from ops.torch_judge import by_torch

IMAGE = random(2, 2, 7, 6)
BOXES = np.float32([[0.4, 1.2, 4.6, 5.3], [-9.1, -7.3, 30.2, 3.1], [2.2, 2.3, 2.6, 2.9]])


def window(size, stride, pad, ceil):
    return {
        "kernel_shape": [size] * 2,
        "strides": [stride] * 2,
        "pads": [pad] * 4,
        "ceil_mode": ceil,
    }


def max_pool(x, size, stride, pad, dilation=1, ceil=False, **options):
    attrs = {**window(size, stride, pad, ceil), "dilations": [dilation] * 2, "indices_per_plane": 1}
    expected = by_torch(F.max_pool2d, size, stride, pad, dilation, ceil, True)
    return Case("MaxPool", [x], attrs, expected, outputs=2, **options)


def average_pool(size, stride, pad, ceil, counts_padding, divisor=None):
    attrs = {**window(size, stride, pad, ceil), "count_include_pad": counts_padding}
    expected = by_torch(F.avg_pool2d, size, stride, pad, ceil, counts_padding, divisor)
    return Case("AveragePool", [IMAGE], attrs | ({"divisor": divisor} if divisor else {}), expected)


def roi_align(**attrs):
    attrs |= {"output_height": 2, "output_width": 3}
    return Case("RoiAlign", [IMAGE, Known(BOXES), np.array([1, 0, 1])], attrs, atol=1e-5)


def quadrants(x, _):
    """The region is rows 1 to 4 and columns 0 to 5 of the second image."""
    return F.adaptive_max_pool2d(x[1:, :, 1:5, 0:6], 2)


CASES = [
    max_pool(IMAGE, 2, 2, 0),
    max_pool(IMAGE, 3, 2, 1),
    max_pool(IMAGE, 2, 3, 1, ceil=True),
    max_pool(IMAGE, 3, 1, 1, dilation=2),
    max_pool(np.round(IMAGE), 3, 2, 1, ceil=True, no_gradient="maxima tie"),
    Case(
        "MaxPool",
        [random(1, 2, 9)],
        {"kernel_shape": [2], "auto_pad": "SAME_UPPER"},
        by_torch(lambda x: F.max_pool1d(F.pad(x, (0, 1), value=-9), 2, 1)),
    ),
    Case("MaxPool", [random(1, 1, 4, 4, 3)], {"kernel_shape": [2, 3, 2], "strides": [2, 1, 1]}),
    *(
        Case("MaxPool", [IMAGE], {**window(2, 2, 0, 0), "storage_order": order}, outputs=2)
        for order in (0, 1)
    ),
    average_pool(2, 2, 0, False, False),
    *(average_pool(3, 2, 1, ceil, counts) for ceil in (False, True) for counts in (False, True)),
    average_pool(3, 2, 1, False, True, divisor=5),
    Case("LpPool", [IMAGE], {"kernel_shape": [2, 3], "p": 3}),
    Case("LpPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [2, 2]}),
    Case("GlobalAveragePool", [IMAGE]),
    Case("GlobalMaxPool", [IMAGE]),
    Case("GlobalLpPool", [IMAGE], {}, by_torch(F.lp_pool2d, 2, (7, 6))),
    *(
        case
        for shape in ([1, 3], [3, 4], [9, 5])
        for case in (
            Case(
                "AdaptiveAveragePool",
                [IMAGE],
                {"output_shape": shape},
                by_torch(F.adaptive_avg_pool2d, shape),
            ),
            Case(
                "AdaptiveMaxPool",
                [IMAGE],
                {"output_shape": shape, "indices_per_plane": 1},
                by_torch(F.adaptive_max_pool2d, shape, True),
                outputs=2,
            ),
        )
    ),
    Case(
        "MaxUnpool",
        [random(1, 2, 2), np.array([[[1, 2], [4, 7]]])],
        {"kernel_shape": [2], "strides": [2]},
    ),
    Case(
        "MaxUnpool",
        [random(1, 2, 2), np.array([[[1, 2], [0, 4]]]), Known([1, 2, 5])],
        {"kernel_shape": [2], "strides": [2], "indices_per_plane": 1},
        by_torch(lambda x, at, _: F.max_unpool1d(x, at, 2, output_size=[5])),
    ),
    roi_align(),
    roi_align(sampling_ratio=2, spatial_scale=0.5),
    roi_align(mode="max", coordinate_transformation_mode="output_half_pixel"),
    Case(
        "MaxRoiPool",
        [IMAGE, Known([[1, 0, 2, 10, 8]], np.float32)],
        {"pooled_shape": [2, 2], "spatial_scale": 0.5},
        by_torch(quadrants),
    ),
]
