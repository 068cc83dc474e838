"""How a call's tensors enter a capture, and how the model's changes to them get back.

Each input is one input of the graph, and its stand-in has the caller's strides and offset. Inputs
that share memory stay apart: the tracer repeats a write to one in the others.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tremula import _ir
from tremula._types import Shape
from tremula.torch import memory
from tremula.torch.errors import Error
from tremula.torch.layouts import Layout
from tremula.torch.symbols import fixed, raw
from tremula.torch.tensors import Alias, Storage
from tremula.torch.tracer import Tracer

Overlap = tuple[int, int, int]  # Two inputs, and the bytes from the first's start to the second's.


class Window(NamedTuple):
    """Memory around an input that `as_strided` reaches. It is a further input of the graph."""

    input: int
    start: int  # From the input's first element.
    length: int


def overlaps(tensors: Sequence[Tensor], changed: Sequence[int]) -> tuple[Overlap, ...]:
    """Which of the tensors reach into the memory of those that are changed."""
    if not changed or len(tensors) < 2:
        return ()
    spans = [(x.data_ptr(), x.data_ptr() + Layout.of(x).extent * x.itemsize) for x in tensors]
    return tuple(
        (first, second, start - spans[first][0])
        for first in changed
        for second, (start, end) in enumerate(spans)
        if second != first and start and max(start, spans[first][0]) < min(end, spans[first][1])
    )


class InputLayouts(NamedTuple):
    """What a capture assumes of its inputs, besides shapes and types. Plain data."""

    strides: tuple[Shape, ...] = ()  # Of all inputs; of none, if the values computed are the same.
    offsets: tuple[tuple[int, int], ...] = ()  # An input and its offset, where the model used that.
    changed: tuple[int, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    windows: tuple[Window, ...] = ()
    orders: tuple[tuple[int, Shape], ...] = ()  # An input that the graph takes permuted, and how.

    def for_graph(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Views of a call's tensors, one for each input of the graph."""
        views = list(tensors)
        for index, order in self.orders:
            views[index] = tensors[index].permute(order)
        for index, start, length in self.windows:
            x = tensors[index]
            views.append(x.as_strided([length], [1], x.storage_offset() + start))
        return views

    def fit(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the capture is right for these tensors, which have its shapes and types."""
        return (
            all(x.stride() == strides for x, strides in zip(tensors, self.strides, strict=False))
            and all(tensors[index].storage_offset() == offset for index, offset in self.offsets)
            and (
                not self.changed or overlaps(self.for_graph(tensors), self.changed) == self.overlaps
            )
        )


def write_back(target: Tensor, value: Tensor) -> None:
    """Gives a tensor the value that the model left in it, even if it is an expanded one."""
    if 0 in target.stride():
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target, value = target[once], value[once]
    if value.requires_grad:
        with torch.enable_grad():
            target.copy_(value)
    else:
        target.detach().copy_(value)


class Inputs:
    """The inputs of a capture in progress. No element of the examples is read."""

    def __init__(
        self,
        tracer: Tracer,
        examples: Sequence[Tensor],
        layouts: Sequence[Layout] | None,
        *,
        in_memory_order: bool,
        graded: Collection[int],
    ):
        """`in_memory_order` spares a permuted input its copy, and ties the graph to its strides."""
        self._tracer, self._examples, self._graded = tracer, examples, graded
        self._orders: dict[int, Shape] = {}
        self._windows: list[Window] = []
        self._storages: list[Storage] = []
        self._first_values: list[_ir.Tensor] = []
        self.values: list[_ir.Tensor] = []  # The graph's inputs. The model may add to them.
        self.stand_ins: list[Tensor] = []
        for index, x in enumerate(examples):
            if x.layout != torch.strided or x.is_nested:
                raise Error(f"input {index} is sparse or nested, which is not supported")
            layout = layouts[index] if layouts else Layout.of(x)
            if in_memory_order and not x.is_contiguous() and layout.is_dense():
                self._orders[index] = layout.order
            self.stand_ins.append(tracer.stand_in(self._add(x, layout, index), x.dtype))

    def _add(self, x: Tensor, layout: Layout, owner: int) -> Alias:
        tracer, order = self._tracer, self._orders.get(len(self.values))
        shape = layout.permuted(order).shape if order else layout.shape
        value = tracer.main.graph.add_input(
            raw(shape), tracer.dtype(x.dtype), f"input/{len(self.values)}"
        )
        self.values.append(value)
        if order:
            value = memory.transpose(tracer, value, memory.inverse(order))
        alias = tracer.laid_out(value, layout, tracer.main, graded=owner in self._graded)
        tracer.locate(alias.storage, x)
        alias.storage.widen = lambda wanted: self._window(owner, wanted)
        self._storages.append(alias.storage)
        self._first_values.append(value)
        return alias

    def _window(self, index: int, layout: Layout) -> Storage:
        x, layout = self._examples[index], Layout(*fixed(layout))
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            view = x.as_strided([layout.extent], [1], layout.offset)
            self._windows.append(Window(index, layout.offset - Layout.of(x).offset, layout.extent))
            storage = self._add(view, Layout.of(view), index).storage
        storage.base = self._storages[index]
        return storage

    def changed(self) -> dict[int, _ir.Tensor]:
        """The last value of each of the graph's inputs that the model wrote to."""
        values = {index: self._storages[index].value for index in self._written()}
        for index in values.keys() & self._orders:
            values[index] = memory.transpose(self._tracer, values[index], self._orders[index])
        return values

    def changed_with_gradients(self) -> frozenset[int]:
        """Those that autograd saw it write to."""
        return frozenset(i for i in self._written() if self._storages[i].has_graded_write)

    def _written(self) -> tuple[int, ...]:
        pairs = zip(self._storages, self._first_values, strict=True)
        return tuple(i for i, (storage, first) in enumerate(pairs) if storage.value != first)

    def layouts(self) -> InputLayouts:
        tracer, changed = self._tracer, self._written()
        matter = tracer.strides_matter or changed or self._orders
        placed = {storage.root for storage in tracer.offsets_used}
        layouts = InputLayouts(
            strides=tuple(x.stride() for x in self._examples) if matter else (),
            offsets=tuple(
                (index, Layout.of(x).offset)
                for index, x in enumerate(self._examples)
                if self._storages[index] in placed
            ),
            changed=changed,
            windows=tuple(self._windows),
            orders=tuple(self._orders.items()),
        )
        return layouts._replace(overlaps=overlaps(layouts.for_graph(self._examples), changed))
