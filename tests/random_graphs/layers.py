"""The neural-network ops of random graphs."""

import functools
import itertools
import math

import numpy as np

from random_graphs.model import Node, is_float
from random_graphs.steps import no_rounding, own_size
from random_graphs.values import HUGE, Values


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def windows(x, kernel, strides, dilations, pads, fill):
    """[n, c, positions..., offsets...]"""
    rank = len(kernel)
    x = np.pad(
        x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill
    )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    x = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    return x[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def convolve(x, w, group, **window):
    patches = windows(x, w.shape[2:], fill=0, **window)
    summed = [1, *range(x.ndim, patches.ndim)], range(1, w.ndim)
    pairs = zip(np.split(patches, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(*pair, summed) for pair in pairs], -1), -1, 1)


def convolve_transposed(x, w, group, strides, dilations, pads):
    rank, kernel = x.ndim - 2, w.shape[2:]
    spans = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], strides, strict=True)]
    sizes = [span + (k - 1) * d for span, k, d in zip(spans, kernel, dilations, strict=True)]
    y = np.zeros((len(x), group, w.shape[1], *sizes))
    x, w = x.reshape(len(x), group, -1, *x.shape[2:]), w.reshape(group, -1, *w.shape[1:])
    for tap in itertools.product(*map(range, kernel)):
        starts = np.multiply(tap, dilations)
        part = np.einsum("ngc...,gcm->ngm...", x, w[(..., *tap)], optimize=x.size > 2000)
        y[(..., *map(slice, starts, starts + spans, strides))] += part
    y = y[(..., *map(slice, pads[:rank], np.subtract(sizes, pads[rank:])))]
    return y.reshape(len(y), -1, *y.shape[3:])


def product_error(product):
    def error(y, a, b):
        """Whether padding meets an infinity, and how far a NaN spreads, is left open."""
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            return -np.ones(y.shape)
        return np.full(y.shape, 2 * product(abs(a), abs(b)).max())

    return error


class Layers(Values):
    def along_softmax(self, x, axis):
        def error(y, a):
            largest = np.where(np.isfinite(a), abs(a), 0).max(axis, keepdims=True)
            return own_size(y) * (4 + largest + a.shape[axis] ** 0.5 / 4)

        if is_float(x.dtype):
            self.add(Node("Softmax", [x], lambda a: softmax(a, axis), {"axis": axis}, error=error))

    def step_norm(self, x):
        def spread(a):
            return np.sqrt(a.var(-1, keepdims=True) + 0.125)

        def normalise(a, w):
            return (a - a.mean(-1, keepdims=True)) / spread(a) * w

        def error(y, a, w):
            reach = abs(a).max(-1, keepdims=True) / spread(a)
            size = reach * (abs(w) + abs(y)) * (2 + a.shape[-1] ** 0.5 / 4)
            return np.where(abs(a).max(-1, keepdims=True) > 1e15, -1, size)  # Squares overflow.

        if is_float(x.dtype) and x.shape and x.cells.size:
            operands = [x, self.like(x.shape[-1:], x.dtype)]
            self.add(
                Node("LayerNormalization", operands, normalise, {"epsilon": 0.125}, error=error)
            )

    def step_matmul(self, x):
        if not x.shape or not (is_float(x.dtype) or x.dtype.itemsize >= 4):
            return
        batch, columns = self.pick([(), x.shape[:-2]]), self.pick(self.sizes)
        if (
            max(x.cells.size / 100, math.prod(batch) * x.shape[-1], math.prod(x.shape[:-1]))
            * columns
            > 4 * self.most
        ):
            return
        other = self.like((*batch, x.shape[-1], columns), x.dtype)

        def error(y, a, b):
            sizes = [np.nan_to_num(own_size(x), posinf=0) for x in (a, b)]
            may_overflow = sizes[0] @ sizes[1] > np.finfo(np.float32).max
            return np.where(
                may_overflow, np.nan, 2 * np.where(np.isfinite(y), sizes[0] @ sizes[1], 0)
            )

        self.add(Node("MatMul", [x, other], np.matmul, error=error))

    def image(self, x):
        if 3 <= len(x.shape) <= 5 and x.cells.size and x.shape[1] <= 70:
            return x
        if self.sizes[: len(HUGE)] == HUGE:
            sizes = self.pick([32, 48, 64, 136]), self.between(4, 15), self.between(4, 15)
        else:
            short = [size for size in self.sizes if 0 < size < 20]
            sizes = [self.pick(short) for _ in range(self.pick([2, 3, 3, 3, 4]))]
        return self.like([self.between(1, 2), *sizes], x.dtype)

    def window(self, x):
        """A kernel and attributes; the kernel is None if it does not fit."""
        rank = len(x.shape) - 2

        def each(*options):
            is_square = self.chance(0.6)
            return (
                [self.pick(options)] * rank
                if is_square
                else [self.pick(options) for _ in range(rank)]
            )

        kernel, window = (
            each(1, 2, 3, 3, 3),
            {"strides": each(1, 1, 1, 2, 3), "dilations": each(1, 1, 1, 2)},
        )
        window["pads"] = [self.between(0, k - 1) for k in kernel * 2]
        spans = np.subtract(kernel, 1) * window["dilations"] + 1
        fits = all(x.shape[2 + i] + sum(window["pads"][i::rank]) >= spans[i] for i in range(rank))
        return kernel if fits else None, window

    def step_pool(self, x):
        if not is_float(x.dtype):
            return
        x = self.image(x)
        kernel, window = self.window(x)
        if not kernel or max(window["dilations"]) > 1:
            return
        axes, attrs = tuple(range(-len(kernel), 0)), window | {"kernel_shape": kernel}

        def largest(a):
            return windows(a, kernel, fill=-np.inf, **window).max(axes)

        def mean(a):
            total, count = (
                windows(b, kernel, fill=0, **window).sum(axes) for b in (a, np.ones(a.shape))
            )
            return total / np.maximum(count, 1)  # An empty image leaves windows of padding alone.

        if self.chance(0.5):
            self.add(Node("MaxPool", [x], largest, attrs, error=no_rounding))
        else:
            self.add(
                Node("AveragePool", [x], mean, attrs, error=lambda y, a: 2 * mean(own_size(a)))
            )

    def step_convolve(self, x):
        if not is_float(x.dtype):
            return
        x = self.image(x)
        (kernel, window), channels = self.window(x), x.shape[1]
        group = window["group"] = self.pick([1, 1, 1, channels, math.gcd(channels, 2)])
        maps = self.pick([1, 2, 5, 16, 32, 40] if group <= 2 else [1, 1, 2])
        if not kernel or x.cells.size // channels * group * maps > 4 * self.most:
            return
        op, product, shape = "Conv", convolve, [group * maps, channels // group, *kernel]
        if self.chance(0.25) and min(x.shape[2:]) > 2:
            op, product, shape = "ConvTranspose", convolve_transposed, [channels, maps, *kernel]
        product = functools.partial(product, **window)
        self.add(
            Node(op, [x, self.like(shape, x.dtype)], product, window, error=product_error(product))
        )
