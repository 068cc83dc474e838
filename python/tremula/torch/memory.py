"""The graph's ops for reading and writing a storage through a layout, or as another type.

A storage's value has the shape of the tensor that made it, and `home` says where its elements lie.
Strides thus cost nothing until a view needs them, and a view is then one op wherever it can be.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tremula._ir import Tensor
from tremula._types import Array
from tremula.torch.layouts import Layout
from tremula.torch.symbols import are_identical

BYTE = np.dtype(np.uint8)


class Builder(Protocol):
    def literal(self, data: Array) -> Tensor: ...
    def sizes(self, values: Sequence[int]) -> Tensor: ...
    def add(
        self, op_type: str, inputs: Sequence[Tensor | None], outputs: int = 1, /, **attrs: Any
    ) -> list[Tensor]: ...


def reshape(b: Builder, value: Tensor, shape: Sequence[int]) -> Tensor:
    if are_identical(value.shape, shape):
        return value
    return b.add("Reshape", [value, b.sizes(shape)], allowzero=1)[0]


def _take(b: Builder, value: Tensor, layout: Layout) -> Tensor:
    if layout.covers(math.prod(value.shape)):
        return reshape(b, value, layout.shape)
    return b.add("AsStrided", [value], **layout._asdict())[0]


def _put(b: Builder, old: Tensor, value: Tensor, layout: Layout) -> Tensor:
    if layout.covers(math.prod(old.shape)):
        return reshape(b, value, old.shape)
    return b.add("PutStrided", [old, value], **layout._asdict())[0]


def transpose(b: Builder, value: Tensor, order: Sequence[int]) -> Tensor:
    return _take(b, value, Layout.row_major(value.shape).permuted(order))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def spread(b: Builder, value: Tensor, home: Layout, length: int) -> Tensor:
    """The first `length` positions of a storage that has only zeros besides `value`."""
    zero, size = b.literal(np.zeros((), value.dtype)), b.sizes([length])
    return _put(b, b.add("Expand", [zero, size])[0], value, home)


def read(b: Builder, value: Tensor, home: Layout | None, layout: Layout) -> Tensor:
    """The elements at `layout`, which is inside `home`. No `home` means row-major."""
    if home is None:
        return _take(b, value, layout)
    if are_identical(layout, home):
        return value
    if inner := layout.within(home):
        return _take(b, value, inner)
    if inner := layout.within(home.permuted(home.order)):
        return _take(b, transpose(b, value, home.order), inner)
    whole = spread(b, value, home.moved(-home.offset), home.extent)
    return _take(b, whole, layout.moved(-home.offset))


def write(b: Builder, old: Tensor, home: Layout | None, value: Tensor, layout: Layout) -> Tensor:
    """`old` after `value` is stored at `layout`, which may reach outside `home`."""
    if home is None:
        return _put(b, old, value, layout)
    if not layout.may_repeat() and (outer := home.within(layout)):
        return _take(b, value, outer)
    if not home.may_repeat():
        if inner := layout.within(home):
            return _put(b, old, value, inner)
        if inner := layout.within(home.permuted(home.order)):
            changed = _put(b, transpose(b, old, home.order), value, inner)
            return transpose(b, changed, inverse(home.order))
    start = min(home.offset, layout.offset)
    home, layout = home.moved(-start), layout.moved(-start)
    length = max(home.offset + home.extent, layout.offset + layout.extent)
    return _take(b, _put(b, spread(b, old, home, length), value, layout), home)


def _same_bits(b: Builder, value: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if value.dtype == dtype:
        return value
    if np.dtype(bool) not in (value.dtype, dtype):
        return b.add("BitCast", [value], to=dtype)[0]
    if value.dtype != np.dtype(bool):
        value = _same_bits(b, value, BYTE)
        return b.add("Cast", [value], to=dtype)[0]
    return _same_bits(b, b.add("Cast", [value], to=BYTE)[0], dtype)


def retype(b: Builder, value: Tensor, dtype: np.dtype[Any], shape: Sequence[int]) -> Tensor:
    """The same little-endian bytes, in row-major order, as a tensor of another type and shape."""
    old, new = value.dtype.itemsize, dtype.itemsize
    if old != new:
        small, large = (np.dtype(f"u{size}") for size in sorted((old, new)))
        parts = large.itemsize // small.itemsize
        shifts = b.literal((np.arange(parts) * small.itemsize * 8).astype(large))
        if old > new:
            value = reshape(b, _same_bits(b, value, large), (math.prod(value.shape), 1))
            [value] = b.add("BitShift", [value, shifts], direction="RIGHT")
            [value] = b.add("Cast", [value], to=small)
        else:
            value = reshape(b, _same_bits(b, value, small), (math.prod(shape), parts))
            [value] = b.add("Cast", [value], to=large)
            [value] = b.add("BitShift", [value, shifts], direction="LEFT")
            [value] = b.add("ReduceSum", [value, b.literal(np.array([1], np.int64))])
    return reshape(b, _same_bits(b, value, dtype), shape)
