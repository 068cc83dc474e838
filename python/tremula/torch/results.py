"""How results leave `torch.compile`: with PyTorch's strides, aliasing and `requires_grad`.

Code after a graph break can tell a view from a copy. So the graph returns each storage once, whole
and in memory order, and the results are views of those storages or of the arguments.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula.torch import memory
from tremula.torch.layouts import Layout
from tremula.torch.structure import flatten, unflatten
from tremula.torch.symbols import fixed, is_symbolic, raw
from tremula.torch.tensors import Storage
from tremula.torch.tracer import current


class _View(NamedTuple):
    home: int  # Among the arguments, and then the computed storages.
    dtype: torch.dtype
    layout: Layout | None  # None for the home itself. Its offset is in bytes from the home's.
    is_graded: bool
    is_symbolic: bool  # Then the layout has positions among a run's sizes, in place of numbers.

    def of(self, home: Tensor, sizes: Sequence[int]) -> Tensor:
        if self.layout is None:
            return home
        shape, strides, distance = self.layout
        if self.is_symbolic:
            shape, strides = (tuple(sizes[i] for i in each) for each in (shape, strides))
            distance = sizes[distance]
        offset = (home.storage_offset() * home.itemsize + distance) // self.dtype.itemsize
        if self.dtype == home.dtype:
            return home.as_strided(shape, strides, offset)
        return home.new_empty(0, dtype=self.dtype).set_(
            home.untyped_storage(), offset, shape, strides
        )


def _in_memory_order(storage: Storage, dtype: torch.dtype) -> Tensor:
    tracer, value, home = current(), storage.value, storage.home
    if home and home.is_dense():
        value = memory.transpose(tracer, value, home.order)
    elif home:
        value = memory.spread(tracer, value, home.moved(-home.offset), home.extent)
    return tracer.wrap(value, dtype)


class Results:
    """Made during a capture, from a function's arguments and what it returned."""

    def __init__(self, args: Sequence[Any], returned: Any) -> None:
        tracer = current()
        self._sizes: dict[int, int] = {}  # Those that a run must work out, and their positions.
        self._integers: dict[int, int] = {}  # The results that are such sizes.
        if tracer.symbols and isinstance(returned, tuple):
            for index, y in enumerate(returned):
                if isinstance(y, torch.SymInt):
                    self._integers[index] = self._position(y)
            returned = tuple(
                None if i in self._integers else fixed(y) for i, y in enumerate(returned)
            )
        tensors, self._structure = flatten(returned)
        self._views: list[_View] = []
        self._computed: list[Tensor] = []
        homes = {tracer.alias(x).storage: i for i, x in enumerate(args) if isinstance(x, Tensor)}
        given = [Layout.of(x) if isinstance(x, Tensor) else None for x in args]
        for y in tensors:
            alias = tracer.alias(y)
            root = alias.storage.root
            dtype = root.place.dtype if root.place else y.dtype
            if root not in homes:
                homes[root] = len(given)
                self._computed.append(_in_memory_order(root, dtype))
                given.append(Layout.of(self._computed[-1]))
            distance = alias.placed.offset * y.itemsize - root.placed.offset * dtype.itemsize
            layout, home = alias.placed._replace(offset=distance), homes[root]
            if home < len(args):
                same = y is args[home] and alias.placed == root.placed
            else:
                same = y.dtype == dtype and layout == given[home]
                same = same and not any(v.home == home and not v.layout for v in self._views)
            if varies := not same and is_symbolic(layout):
                shape, strides = (tuple(map(self._position, each)) for each in layout[:2])
                layout = Layout(shape, strides, self._position(layout.offset))
            self._views.append(
                _View(home, y.dtype, None if same else layout, tracer.needs_gradient(y), varies)
            )
        # Among the computed storages.
        self.graded = {
            view.home - len(args)
            for view in self._views
            if view.is_graded and view.home >= len(args)
        }
        self._detached = [
            index
            for index, view in enumerate(self._views)
            if not view.is_graded and (view.layout or view.home - len(args) in self.graded)
        ]
        if tracer.symbols and self._sizes:
            sizes = tracer.sizes([tracer.symbols.wrap(size) for size in self._sizes])
            self._computed.append(tracer.wrap(sizes, torch.int64))

    def _position(self, size: Any) -> int:
        return self._sizes.setdefault(raw(size), len(self._sizes))

    def take_computed(self) -> list[Tensor]:
        """The stand-ins that the graph must return."""
        computed, self._computed = self._computed, []
        return computed

    def build(self, args: Sequence[Any], computed: Sequence[Tensor]) -> Any:
        """What the function returns, from what one run computed."""
        homes = [*args, *computed]
        sizes = homes.pop().tolist() if self._sizes else ()
        tensors = [
            view.of(homes[view.home], sizes) if view.layout else homes[view.home]
            for view in self._views
        ]
        for index in self._detached:
            tensors[index] = tensors[index].detach()
        returned = unflatten(self._structure, tensors)
        if not self._integers:
            return returned
        return tuple(
            sizes[self._integers[i]] if i in self._integers else y for i, y in enumerate(returned)
        )
