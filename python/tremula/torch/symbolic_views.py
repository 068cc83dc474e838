"""The layouts of the usual views, for sizes that are symbols. PyTorch's kernels need numbers.

PyTorch has checked the arguments for the call at hand. Each function asks the questions that must
have the same answers in other calls, and gives None where it has no layout.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tremula.torch.layouts import Layout

_TO_THE_END = 2**62  # A slice with no stop has the largest integer for one.


def _axis(x: Layout, dim: int, extra: int = 0) -> int:
    return dim % max(len(x.shape) + extra, 1)


def _replaced(x: Layout, axis: int, size: int, step: int, start: int) -> Layout:
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = size, strides[axis] * step
    return Layout(tuple(shape), tuple(strides), x.offset + start * x.strides[axis])


def _without(x: Layout, axes: Sequence[int]) -> Layout:
    return x.permuted([axis for axis in range(len(x.shape)) if axis not in axes])


def _slice(
    x: Layout, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Layout | None:
    size = x.shape[dim]

    def position(index: int | None, default: int) -> int:
        if index is None or (isinstance(index, int) and index >= _TO_THE_END):
            return default if index is None else size
        return max(index + size, 0) if index < 0 else min(index, size)

    first = position(start, 0)
    length = max(position(stop, size) - first, 0)
    return _replaced(x, dim, (length + step - 1) // step, step, first) if step > 0 else None


def _select(x: Layout, dim: int, index: int) -> Layout | None:
    index = index + x.shape[dim] if index < 0 else index
    is_inside = 0 <= index < x.shape[dim]
    return _without(_replaced(x, dim, 1, 1, index), [_axis(x, dim)]) if is_inside else None


def _transpose(x: Layout, first: int = 0, second: int = -1) -> Layout:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permuted(order)


def _unsqueeze(x: Layout, dim: int) -> Layout:
    axis = _axis(x, dim, 1)
    stride = x.shape[axis] * x.strides[axis] if axis < len(x.shape) else 1
    shape, strides = x.shape, x.strides
    return Layout(
        (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]), x.offset
    )


def _squeeze(x: Layout, dim: int | Sequence[int] | None = None) -> Layout:
    dims = range(len(x.shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    return _without(x, [_axis(x, axis) for axis in dims if x.shape and x.shape[axis] == 1])


def _expand(x: Layout, sizes: Sequence[int], implicit: bool = False) -> Layout | None:
    shape, strides = list(sizes), [0] * len(sizes)
    for axis in range(-1, -len(sizes) - 1, -1):
        if -axis <= len(x.shape):
            size, stride = x.shape[axis], x.strides[axis]
        else:
            size, stride = 1, shape[axis + 1] * strides[axis + 1] if x.shape else 0
        if shape[axis] == -1 or shape[axis] == size:
            shape[axis], strides[axis] = size, stride
        elif size != 1 or shape[axis] < 0:
            return None
    return Layout(tuple(shape), tuple(strides), x.offset)


def _split_with_sizes(x: Layout, sizes: Sequence[int], dim: int = 0) -> list[Layout] | None:
    if sum(sizes) != x.shape[dim] or any(size < 0 for size in sizes):
        return None
    starts = itertools.accumulate(sizes, initial=0)
    return [_replaced(x, dim, size, 1, start) for size, start in zip(sizes, starts, strict=False)]


def _split(x: Layout, size: int, dim: int = 0) -> list[Layout] | None:
    if size <= 0:
        return None
    whole = int((x.shape[dim] - 1) // size)
    return _split_with_sizes(x, [*[size] * whole, x.shape[dim] - whole * size], dim)


def _unbind(x: Layout, dim: int = 0) -> list[Layout | None]:
    return [_select(x, dim, index) for index in range(x.shape[dim])]


def _unfold(x: Layout, dim: int, size: int, step: int) -> Layout | None:
    if not x.shape or size > x.shape[dim]:
        return None
    starts = _replaced(x, dim, (x.shape[dim] - size) // step + 1, step, 0)
    return Layout((*starts.shape, size), (*starts.strides, x.strides[dim]), x.offset)


def _diagonal(x: Layout, above: int = 0, first: int = 0, second: int = 1) -> Layout | None:
    starts = {_axis(x, first): max(-above, 0), _axis(x, second): max(above, 0)}
    size = min(x.shape[axis] - start for axis, start in starts.items())
    shape, strides, offset = _without(x, list(starts))
    offset += sum(x.strides[axis] * start for axis, start in starts.items())
    stride = x.strides[first] + x.strides[second]
    return Layout((*shape, size), (*strides, stride), offset) if size > 0 else None


def _reshaped_sizes(x: Layout, sizes: Sequence[int]) -> tuple[int, ...] | None:
    """With no -1 among them."""
    if not x.size:
        return None
    known = math.prod(size for size in sizes if size != -1)
    shape = tuple(x.size // known if size == -1 else size for size in sizes)
    return shape if math.prod(shape) == x.size and all(size > 0 for size in shape) else None


def _view(x: Layout, sizes: Sequence[int], *strides: Any) -> Layout | None:
    """Each run of axes that could be joined into one is split among the new axes."""
    if (shape := _reshaped_sizes(x, sizes)) is None:
        return None
    new, runs = [1] * len(shape), list[tuple[int, int]]()  # Each run's stride and size.
    for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
        if runs and (size == 1 or stride == math.prod(runs[-1])):
            runs[-1] = runs[-1][0], runs[-1][1] * size
        else:
            runs.append((stride, size))
    axis = len(shape) - 1
    for stride, size in runs:
        taken = 1
        while axis >= 0 and (taken < size or shape[axis] == 1):
            new[axis], taken, axis = taken * stride, taken * shape[axis], axis - 1
        if taken != size:
            return None
    return Layout(shape, tuple(new), x.offset)


def _as_strided(
    x: Layout, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Layout | None:
    layout = Layout(tuple(shape), tuple(strides), x.offset if offset is None else offset)
    return layout if all(n >= 0 for n in (*shape, *strides, layout.offset)) else None


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "alias detach": lambda x: x,
    "as_strided": _as_strided,
    "diagonal": _diagonal,
    "expand": _expand,
    "permute": lambda x, order: x.permuted(order),
    "select": _select,
    "slice": _slice,
    "split unsafe_split": _split,
    "split_with_sizes unsafe_split_with_sizes": _split_with_sizes,
    "squeeze": _squeeze,
    "t transpose": _transpose,
    "unbind": _unbind,
    "unfold": _unfold,
    "unsqueeze": _unsqueeze,
    "view _unsafe_view _reshape_alias": _view,
}
VIEWS = {name: function for names, function in _FUNCTIONS.items() for name in names.split()}
