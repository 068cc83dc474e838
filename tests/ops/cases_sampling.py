import numpy as np
import torch.nn.functional as F
from scipy.interpolate import BSpline

from harness import random
from ops.table import Case, Known
from ops.torch_judge import by_torch

IMAGE = random(1, 2, 5, 6)
TRANSFORMATIONS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}


def resize(scales=None, sizes=None, roi=None, expected=None, **attrs):
    inputs = [
        IMAGE,
        roi and Known(roi, np.float32),
        scales and Known([1, 1, *scales], np.float32),
        sizes and Known(sizes),
    ]
    return Case("Resize", inputs, attrs, expected, atol=1e-5)


def grid_sample(x, grid, mode, padding, aligned):
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    expected = by_torch(F.grid_sample, TORCH_MODES[mode], padding, aligned)
    return Case("GridSample", [x, grid], attrs, expected, atol=1e-5)


def affine_grid(size, aligned):
    theta = random(size[0], len(size) - 2, len(size) - 1)
    expected = by_torch(lambda theta, _: F.affine_grid(theta, size, aligned))
    return Case("AffineGrid", [theta, Known(size)], {"align_corners": aligned}, expected)


def spline_basis(degree):
    def expected(pseudo, sizes, is_open):
        at = pseudo * (sizes - degree * is_open)
        steps = np.arange(degree + 1)
        bump = BSpline.basis_element(np.arange(degree + 2))
        u, v = bump(at.T[..., None] % 1 + degree - steps)
        i, j = (at.T[..., None].astype(int) + steps) % sizes[:, None, None]
        basis, index = u[:, None] * v[..., None], i[:, None] + sizes[0] * j[..., None]
        return basis.reshape(3, -1).astype(np.float32), index.reshape(3, -1).astype(np.int32)

    inputs = [random(3, 2, low=0, high=1), np.int32([5, 4]), np.uint8([1, 0])]
    return Case("SplineBasis", inputs, {"degree": degree}, expected, outputs=2)


def nearest(x, y, x_batch, y_batch):
    distances = np.linalg.norm(x[:, None] - y, axis=2)
    return np.where(x_batch[:, None] == y_batch, distances, np.inf).argmin(1).astype(np.int32)


CASES = [
    *(
        resize([1.71, 0.73], mode=mode, coordinate_transformation_mode=how)
        for mode in TORCH_MODES
        for how in TRANSFORMATIONS.split()
    ),
    *(resize([2, 0.5], nearest_mode=mode) for mode in ("round_prefer_ceil", "floor", "ceil")),
    resize(
        [2.3, 0.7],
        nearest_mode="pytorch",
        expected=by_torch(lambda x, *_: F.interpolate(x, scale_factor=(2.3, 0.7))),
    ),
    resize([0.4, 0.7], mode="linear", antialias=1),
    resize([0.4, 1.5], mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5),
    resize(sizes=[4, 3], axes=[3, 2], keep_aspect_ratio_policy="not_smaller", mode="linear"),
    resize(sizes=[4, 3], axes=[3, 2], keep_aspect_ratio_policy="stretch", mode="linear"),
    resize(
        sizes=[3, 4],
        axes=[2, 3],
        roi=[0.2, -0.3, 0.9, 1.1],
        mode="linear",
        extrapolation_value=7.0,
        coordinate_transformation_mode="tf_crop_and_resize",
    ),
    *(
        grid_sample(IMAGE, random(1, 2, 3, 2, low=-1.7, high=1.7), mode, padding, aligned)
        for mode in TORCH_MODES
        for padding in ("zeros", "border", "reflection")
        for aligned in (False, True)
    ),
    grid_sample(
        random(2, 1, 3, 2, 3), random(2, 2, 1, 2, 3, low=-1, high=1), "linear", "zeros", False
    ),
    affine_grid([2, 1, 3, 4], False),
    affine_grid([1, 1, 2, 3, 2], True),
    Case(
        "DeformConv",
        [
            random(1, 4, 3, 4),
            random(2, 2, 2, 2),
            random(1, 16, 2, 3),
            random(2),
            random(1, 8, 2, 3),
        ],
        {"group": 2, "offset_group": 2},
        atol=1e-5,
    ),
    *(spline_basis(degree) for degree in (1, 2, 3)),
    Case(
        "SplineWeighting",
        [random(3, 2), random(4, 2, 5), random(3, 2, seed=1), np.int32([[0, 3], [2, 1], [3, 3]])],
        {},
        lambda x, w, basis, at: np.einsum("ei,esio,es->eo", x, w[at], basis),
    ),
    Case(
        "Nearest",
        [random(5, 2), random(4, 2), np.int32([0, 0, 1, 1, 1]), np.int32([0, 0, 1, 1])],
        {},
        nearest,
    ),
]
