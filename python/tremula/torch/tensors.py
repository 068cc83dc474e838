"""The stand-ins on which a model runs while it is captured, and their element types."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tremula import _ir
from tremula._types import NAMES, Array, dtype_named
from tremula.torch.errors import Error
from tremula.torch.layouts import Layout
from tremula.torch.symbols import hint

# PyTorch has names for 4-bit integers, but no tensors of them.
_NAMES = {getattr(torch, name): name for name in NAMES.values() if not name.endswith("int4")}
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_supported(dtype: torch.dtype) -> bool:
    return dtype in _NAMES


def numpy_dtype(dtype: torch.dtype, narrow: bool = True) -> np.dtype[Any]:
    """The type in which the graph holds a tensor. `narrow` rounds float64 to float32."""
    if dtype not in _NAMES:
        raise Error(f"tensors of type {dtype} are not supported")
    return dtype_named(_NAMES[torch.float32 if narrow and dtype == torch.float64 else dtype])


@functools.cache
def saturates(dtype: np.dtype[Any]) -> bool:
    """Whether a cast gives the largest value for what is too large. Releases differ in that."""
    if not dtype.name.startswith("float8"):
        return True
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        huge = torch.tensor(torch.finfo(torch.float32).max)
        return bool(huge.to(torch_dtype(dtype)).float().isfinite())


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    kind: torch.dtype = getattr(torch, dtype.name)
    return kind


def to_array(x: torch.Tensor, dtype: np.dtype[Any]) -> Array:
    """The elements of a real tensor, in row-major order."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        x = x.detach().to("cpu", torch_dtype(dtype)).contiguous()
        if not x.numel():
            return np.empty(x.shape, dtype)
        return x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().view(dtype).reshape(x.shape)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For real tensors of one shape and type. A NaN equals itself, and -0 differs from 0."""
    bits = _INTEGERS_BY_SIZE[first.itemsize]
    return torch.equal(first.detach().view(bits), second.detach().view(bits))


def are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a graph that was captured for one is right for the other."""
    return (
        (first.dtype, first.layout) == (second.dtype, second.layout)
        and first.layout == torch.strided
        and (first.shape, first.stride()) == (second.shape, second.stride())
    )


@dataclass(eq=False)
class Scope:
    """A graph being built. `borrowed` has the outer value of each storage that it takes in."""

    graph: _ir.Graph
    parent: Scope | None = None
    borrowed: dict[Storage, _ir.Tensor] = field(default_factory=dict)


class Neighbours:
    """The storages in one memory, in runs that overlap no other run."""

    def __init__(self) -> None:
        self._runs: list[tuple[int, int, list[Storage]]] = []  # By their first address.

    def _reaching(self, start: int, end: int) -> slice:
        first = bisect.bisect_right(self._runs, start, key=operator.itemgetter(1))
        return slice(
            first, max(first, bisect.bisect_left(self._runs, end, key=operator.itemgetter(0)))
        )

    def add(self, storage: Storage) -> None:
        start, end = storage.span
        if start < end:
            joined = self._runs[where := self._reaching(start, end)]
            if joined:
                start, end = min(start, joined[0][0]), max(end, joined[-1][1])
            self._runs[where] = [(start, end, [*(x for run in joined for x in run[2]), storage])]

    def overlapping(self, storage: Storage) -> list[Storage]:
        start, end = storage.span
        near = (x for run in self._runs[self._reaching(start, end)] for x in run[2])
        return [x for x in near if max(start, x.span[0]) < min(end, x.span[1])]


class Place(NamedTuple):
    """Where a storage is in a memory that others may share."""

    sharers: Neighbours
    dtype: torch.dtype
    address: int  # Of the position from which offsets count.


@dataclass(eq=False, slots=True)
class Storage:
    """What a tensor and its views share. A write gives it a new value, so the graph stays pure."""

    value: _ir.Tensor
    scope: Scope
    known: bool = False  # Made of constants alone.
    needs_gradient: bool = False
    stand_ins: list[StandIn] = field(default_factory=list)
    home: Layout | None = None  # Where the value's elements lie, unless in row-major order from 0.
    place: Place | None = None
    base: Storage | None = None  # The one whose memory this is another type or part of.
    widen: Callable[[Layout], Storage] | None = None  # Gives one that has elements outside `home`.
    # With other strides, PyTorch would have made a copy in place of a view of it, or the reverse.
    incidental: bool = False
    false_view: bool = False  # A copy stands for a view of it, or it for one: no write is right.
    written: bool = False
    has_graded_write: bool = False  # One that changes where its gradient goes.

    @property
    def placed(self) -> Layout:
        return self.home or Layout.row_major(self.value.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The addresses of its first byte, and of the one after its last, in the call at hand."""
        assert self.place
        layout, itemsize = Layout(*hint(self.placed)), self.place.dtype.itemsize
        start = self.place.address + layout.offset * itemsize
        return start, start + layout.extent * itemsize

    @property
    def root(self) -> Storage:
        return self.base.root if self.base else self


@dataclass(eq=False, slots=True)
class Alias:
    """How one tensor reads its storage: through a layout, or with none as it is."""

    storage: Storage
    layout: Layout | None = None
    detached: bool = False
    last_read: tuple[_ir.Tensor, _ir.Tensor] | None = None  # The storage's value, and the result.

    @property
    def placed(self) -> Layout:
        return self.layout or self.storage.placed


class StandIn(torch.Tensor):
    """A fake tensor: it has a shape, strides and a type, but no elements."""

    alias: Alias
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, alias: Alias, dtype: torch.dtype) -> StandIn:
        layout = alias.layout or alias.storage.home
        shape, strides, offset = layout or (alias.storage.value.shape, None, None)
        needs_gradient = alias.storage.needs_gradient and not alias.detached
        x = torch.Tensor._make_wrapper_subclass(
            cls,
            shape,
            strides,
            offset,
            dtype=dtype,
            device=torch.device("cpu"),
            requires_grad=needs_gradient,
        )
        x.alias = alias
        alias.storage.stand_ins.append(x)
        return x

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return True
        raise Error(
            f"{func} was given a tensor that the model kept while it was being compiled, and which "
            "has no values. Return the tensor from forward() to read it."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)
