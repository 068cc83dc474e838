"""Random convolutions at changing sizes through torch.compile, against PyTorch in float64."""

import copy
import math
import random

import torch
from torch import nn

from harness import assert_near

MOST_MULTIPLICATIONS = 3e8


def draw(pick):
    """A layer and the shape of an input, which may be too small for it."""
    rank, groups = pick([1, 2, 2, 2, 3]), pick([1, 1, 1, 1, 2, 6])
    inputs, outputs = pick([1, 3, 16, 32, 48, 70]), pick([1, 2, 3, 16, 32, 48, 70])

    def per_axis(values):
        return [pick(values) for _ in range(rank)] if pick([0, 0, 1]) else [pick(values)] * rank

    taps, dilations = per_axis([1, 2, 3, 3, 3, 3, 4, 7]), per_axis([1, 1, 1, 1, 2, 3, 9])
    strides = per_axis([1, 1, 1, 2, 3])
    share = pick([0, 0.5, 0.5, 1])
    padding = [int(share * (t - 1) * d) for t, d in zip(taps, dilations, strict=True)]
    kind = getattr(nn, f"Conv{pick(['', '', 'Transpose'])}{rank}d")
    layer = kind(
        groups * inputs, groups * outputs, taps, strides, padding, dilation=dilations, groups=groups
    )
    return layer, [pick([1, 2, 5]), groups * inputs, *per_axis([1, 2, 5, 12, 17, 40])]


def fits(layer, shape):
    try:
        result = copy.deepcopy(layer).to("meta")(torch.empty(shape, device="meta"))
    except RuntimeError:
        return False
    pixels = max(math.prod(result.shape[2:]), math.prod(shape[2:]))
    return result.numel() and shape[0] * pixels * layer.weight.numel() < MOST_MULTIPLICATIONS


def check(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    layer, shape = draw(pick)
    while not fits(layer, shape):
        layer, shape = draw(pick)
    exact, trains = copy.deepcopy(layer).double(), pick([True, False])
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x), backend="tremula")
    for growth in 0, 1, 6:
        x = torch.randn(shape[0] + growth % 2, shape[1], *(n + growth for n in shape[2:]))
        wide = x.double().requires_grad_()
        expected = [exact(wide)]
        with torch.set_grad_enabled(trains):
            actual = [compiled(x.requires_grad_(trains))]
        if trains:
            dy = torch.randn_like(actual[0])
            actual += torch.autograd.grad(actual[0], [x, layer.weight], dy)
            expected += torch.autograd.grad(expected[0], [wide, exact.weight], dy.double())
        for ours, theirs in zip(actual, expected, strict=True):
            assert_near(ours.detach().numpy(), theirs.detach().numpy(), (seed, layer, x.shape))
