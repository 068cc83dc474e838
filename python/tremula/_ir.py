"""Handles on the core's graphs, for the front ends. `tremula/graph.h` documents the calls."""

from __future__ import annotations

import enum
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tremula import _core
from tremula._types import Array, Shape, dense, dtype_code, dtype_of

NONE: int = _core.TRM_NONE  # The id of no tensor and of no op.
LEAST_SYMBOL: int = _core.TRM_LEAST_SYMBOL
MOST_SIZES: int = _core.TRM_MOST_SIZES
_INTS, _FLOATS = _core.TRM_ATTR_INTS, _core.TRM_ATTR_FLOATS
_STRINGS, _GRAPH = _core.TRM_ATTR_STRINGS, _core.TRM_ATTR_GRAPH


class Kind(enum.IntEnum):
    RESULT = _core.TRM_TENSOR_RESULT
    INPUT = _core.TRM_TENSOR_INPUT
    CONSTANT = _core.TRM_TENSOR_CONSTANT
    VARIABLE = _core.TRM_TENSOR_VARIABLE


class _List(enum.IntEnum):
    GRAPH_INPUTS = _core.TRM_GRAPH_INPUTS
    GRAPH_OUTPUTS = _core.TRM_GRAPH_OUTPUTS
    GRAPH_TENSORS = _core.TRM_GRAPH_TENSORS
    GRAPH_OPS = _core.TRM_GRAPH_OPS
    GRAPH_SCHEDULE = _core.TRM_GRAPH_SCHEDULE
    OP_INPUTS = _core.TRM_OP_INPUTS
    OP_OUTPUTS = _core.TRM_OP_OUTPUTS
    OP_ORDERED_AFTER = _core.TRM_OP_ORDERED_AFTER
    TENSOR_CONSUMERS = _core.TRM_TENSOR_CONSUMERS


class TileSet(enum.IntEnum):
    COMPUTE = _core.TRM_TILES_COMPUTE
    IO = _core.TRM_TILES_IO


class Trait(enum.IntFlag):
    """What all ops of one type have in common."""

    VIEW = _core.TRM_TRAIT_VIEW
    ELEMENTWISE = _core.TRM_TRAIT_ELEMENTWISE
    EFFECT = _core.TRM_TRAIT_EFFECT
    RANDOM = _core.TRM_TRAIT_RANDOM
    STOPS_GRADIENT = _core.TRM_TRAIT_STOPS_GRADIENT
    SUBGRAPHS = _core.TRM_TRAIT_SUBGRAPHS


class SizeFn(enum.IntEnum):
    ADD = _core.TRM_SIZE_ADD
    MUL = _core.TRM_SIZE_MUL
    DIV = _core.TRM_SIZE_DIV
    HINT = _core.TRM_SIZE_HINT
    EQ = _core.TRM_SIZE_EQ
    LE = _core.TRM_SIZE_LE
    FIX = _core.TRM_SIZE_FIX


class Origin(NamedTuple):
    name: str | None = None
    file: str | None = None
    line: int = 0
    ipu: int = 0
    tile_set: int = TileSet.COMPUTE


_NOWHERE = Origin()
_LIBRARIES = frozenset({"tremula", "popart", "popxl", "poptorch", "popdist", "torch", "contextlib"})


def user_line() -> tuple[str | None, int]:
    """The innermost line of the call stack that is the user's own."""
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if not frame:
        return None, 0
    return frame.f_code.co_filename.encode(errors="replace").decode(), frame.f_lineno


@functools.cache
def op_types() -> tuple[str, ...]:
    """The names in the op table."""
    return tuple(itertools.takewhile(bool, map(_core.op_type_name, itertools.count())))


@functools.cache
def traits_of(op_type: str) -> Trait:
    """Raises if the op table has no such type."""
    return Trait(_core.op_type_traits(op_type))


def known_ops(*names: str) -> frozenset[str]:
    """For a set of op types that no trait describes. Raises if the op table lacks one."""
    for name in names:
        traits_of(name)
    return frozenset(names)


def _attribute(name: str, value: Any) -> tuple[str, int, tuple[Any, ...]]:
    if isinstance(value, Graph):
        return name, _GRAPH, (value.id,)
    if isinstance(value, np.dtype):
        return name, _INTS, (dtype_code(value),)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    values = (value,) if isinstance(value, str | numbers.Number) else tuple(value)
    if all(isinstance(item, numbers.Integral) for item in values):
        return name, _INTS, values
    return name, _STRINGS if isinstance(values[0], str) else _FLOATS, values


class Module:
    def __init__(self, handle: object = None) -> None:
        self.handle = handle or _core.module_create()
        # Makes an object of a size that may be an expression, for tensors' shapes.
        self.wrap_size: Callable[[int], Any] | None = None

    @property
    def main(self) -> Graph:
        return Graph(self, _core.TRM_MAIN_GRAPH)

    @property
    def graphs(self) -> list[Graph]:
        return [Graph(self, index) for index in range(_core.graph_count(self.handle))]

    def create_graph(self, name: str) -> Graph:
        return Graph(self, _core.graph_create(self.handle, name))

    def give_size(self, slot: int, value: int, varies: bool, name: str) -> int:
        return int(_core.give_size(self.handle, slot, value, varies, name))

    def apply_size(self, fn: SizeFn, a: int, b: int) -> int:
        return int(_core.size_apply(self.handle, fn, a, b))

    def is_expression(self, size: int) -> bool:
        return bool(_core.size_is_expression(self.handle, size))

    def verify(self) -> None:
        _core.module_verify(self.handle)

    def __str__(self) -> str:
        return str(_core.module_print(self.handle))


@dataclass(frozen=True)
class _Handle:
    module: Module
    id: int

    def _ids(self, which: _List) -> Iterable[int]:
        return tuple(_core.list_ids(self.module.handle, which, self.id))

    def _tensors(self, which: _List) -> list[Tensor]:
        return [Tensor(self.module, index) for index in self._ids(which)]

    def _ops(self, which: _List) -> list[Op]:
        return [Op(self.module, index) for index in self._ids(which)]


class Tensor(_Handle):
    def _describe(self) -> Any:
        return _core.describe_tensor(self.module.handle, self.id)

    @functools.cached_property
    def shape(self) -> Shape:
        sizes, wrap = self._describe()[1][1], self.module.wrap_size
        return tuple(map(wrap, sizes) if wrap else sizes)

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._describe()[1][0])

    @property
    def name(self) -> str:
        return str(self._describe()[0])

    def rename(self, name: str) -> None:
        _core.set_tensor_name(self.module.handle, self.id, name)

    @property
    def kind(self) -> Kind:
        return Kind(self._describe()[2])

    @property
    def graph(self) -> Graph:
        return Graph(self.module, self._describe()[3])

    @property
    def producer(self) -> Op | None:
        index = self._describe()[4]
        return None if index == NONE else Op(self.module, index)

    @property
    def consumers(self) -> list[Op]:
        return self._ops(_List.TENSOR_CONSUMERS)

    @property
    def data(self) -> Array | None:
        """A copy of a constant's value, a variable's first value or a small folded result."""
        raw = _core.tensor_data(self.module.handle, self.id)
        return None if raw is None else np.frombuffer(raw, self.dtype).reshape(self.shape)


class Op(_Handle):
    def _describe(self) -> Any:
        return _core.describe_op(self.module.handle, self.id)

    @property
    def type(self) -> str:
        return str(self._describe()[0])

    @property
    def traits(self) -> Trait:
        return traits_of(self.type)

    @property
    def graph(self) -> Graph:
        return Graph(self.module, self._describe()[1])

    @property
    def attrs(self) -> dict[str, Any]:
        """Each value is a Graph or a tuple."""
        return {
            name: Graph(self.module, values[0]) if kind == _GRAPH else values
            for name, kind, values in self._describe()[2]
        }

    @property
    def in_place(self) -> bool:
        return bool(self._describe()[3])

    @property
    def origin(self) -> Origin:
        return Origin(*self._describe()[4])

    @property
    def inputs(self) -> list[Tensor | None]:
        return [None if x.id == NONE else x for x in self._tensors(_List.OP_INPUTS)]

    @property
    def outputs(self) -> list[Tensor]:
        return self._tensors(_List.OP_OUTPUTS)

    @property
    def ordered_after(self) -> list[Op]:
        return self._ops(_List.OP_ORDERED_AFTER)

    def order_after(self, earlier: Op) -> None:
        _core.add_ordering(self.module.handle, earlier.id, self.id)

    def set_input(self, index: int, tensor: Tensor) -> None:
        _core.set_input(self.module.handle, self.id, index, tensor.id)

    def set_attr(self, name: str, value: Any) -> None:
        _core.set_attr(self.module.handle, self.id, _attribute(name, value))

    def reconnect(self, inputs: Sequence[Tensor | None]) -> None:
        _core.reconnect(self.module.handle, self.id, self.graph._own_ids(inputs))

    def withdraw(self) -> None:
        _core.withdraw_op(self.module.handle, self.id)

    def erase(self) -> None:
        _core.erase_op(self.module.handle, self.id)


class Graph(_Handle):
    @property
    def name(self) -> str:
        return str(_core.graph_name(self.module.handle, self.id))

    @property
    def inputs(self) -> list[Tensor]:
        return self._tensors(_List.GRAPH_INPUTS)

    @property
    def outputs(self) -> list[Tensor]:
        return self._tensors(_List.GRAPH_OUTPUTS)

    @property
    def tensors(self) -> list[Tensor]:
        return self._tensors(_List.GRAPH_TENSORS)

    @property
    def ops(self) -> list[Op]:
        return self._ops(_List.GRAPH_OPS)

    @property
    def schedule(self) -> list[Op]:
        return self._ops(_List.GRAPH_SCHEDULE)

    def _add(
        self, kind: Kind, name: str, shape: Iterable[int], dtype: DTypeLike, data: Array | None
    ) -> Tensor:
        spec = dtype_code(dtype), tuple(shape)
        return Tensor(
            self.module, _core.add_tensor(self.module.handle, self.id, kind, name, spec, data)
        )

    def add_input(self, shape: Iterable[int], dtype: DTypeLike, name: str = "") -> Tensor:
        return self._add(Kind.INPUT, name, shape, dtype, None)

    def add_constant(
        self, data: ArrayLike, dtype: DTypeLike | None = None, name: str = ""
    ) -> Tensor:
        array = dense(data, dtype)
        return self._add(Kind.CONSTANT, name, array.shape, array.dtype, array)

    def add_sizes(self, sizes: Iterable[int]) -> Tensor:
        """An int64 vector of at most MOST_SIZES, which may be expressions."""
        return Tensor(self.module, _core.add_sizes(self.module.handle, self.id, tuple(sizes)))

    def add_variable(
        self, shape: Iterable[int], dtype: DTypeLike, name: str = "", data: ArrayLike | None = None
    ) -> Tensor:
        """With no data it starts as zeros, and the module holds no copy of it."""
        return self._add(
            Kind.VARIABLE, name, shape, dtype, None if data is None else dense(data, dtype)
        )

    def _own_ids(self, tensors: Iterable[Tensor | None]) -> tuple[int, ...]:
        if any(x is not None and x.module is not self.module for x in tensors):
            raise ValueError("a tensor belongs to another module")
        return tuple(NONE if x is None else x.id for x in tensors)

    def move_input(self, x: Tensor, position: int) -> None:
        _core.move_input(self.module.handle, x.id, position)

    def set_outputs(self, tensors: Sequence[Tensor]) -> None:
        _core.set_outputs(self.module.handle, self.id, self._own_ids(tensors))

    def add_op(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None] = (),
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int = 1,
        in_place: bool = False,
        origin: Origin = _NOWHERE,
    ) -> Op:
        """Attributes are numbers, strings, lists of them, dtypes or Graphs; None is left out."""
        given = tuple(_attribute(k, v) for k, v in (attrs or {}).items() if v is not None)
        ids = self._own_ids(inputs)
        index = _core.add_op(
            self.module.handle, self.id, op_type, ids, given, outputs, in_place, origin
        )
        return Op(self.module, index)
