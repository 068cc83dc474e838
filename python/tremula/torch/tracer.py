"""The state of one capture: the graph so far, and the value that each tensor has in it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException

import tremula
from tremula import _ir
from tremula._types import Array
from tremula.torch import dialect, memory, walks
from tremula.torch.errors import Error
from tremula.torch.layouts import Layout, address_of
from tremula.torch.symbols import Symbols, are_identical, is_symbolic, raw
from tremula.torch.tensors import (
    Alias,
    Neighbours,
    Place,
    Scope,
    StandIn,
    Storage,
    numpy_dtype,
    saturates,
    to_array,
    torch_dtype,
)

Operand = torch.Tensor | Array | _ir.Tensor | None  # The last but one holds symbolic sizes.
UNREGISTERED = "tensor/"  # Starts the name of a variable that is no parameter or buffer.
_VARYING_OPS = ("Random", "Dropout", "Bernoulli", "Host", "Print", "If", "Repeat")


class _Thread(threading.local):
    tracer: Any = None


_thread = _Thread()


def active() -> Tracer | None:
    """The capture that this thread is in."""
    tracer: Tracer | None = _thread.tracer
    return tracer


def current() -> Tracer:
    tracer: Tracer = _thread.tracer
    return tracer


@contextlib.contextmanager
def activated(tracer: Tracer | None) -> Iterator[None]:
    outer, _thread.tracer = active(), tracer
    try:
        yield
    finally:
        _thread.tracer = outer


class Loss(NamedTuple):
    needs_gradient: bool
    is_declared: bool  # By the user, and not just the result of one of PyTorch's losses.


class ShapeDependsOnData(Error, DynamicOutputShapeException):
    """Programs know this failure by PyTorch's class."""

    __init__ = Exception.__init__


class BadOperands(Error):
    """An op does not take these operands; the mistake may be one that PyTorch refuses too."""


def error(message: str, kind: type[Error] = Error) -> Error:
    """An error that starts with the user's line."""
    tracer = active()
    file, line = (tracer and tracer.line) or _ir.user_line()
    return kind(f"{file}:{line}: {message}")


def _require_dense(x: torch.Tensor) -> None:
    if x.layout != torch.strided:
        raise error("sparse tensors are not supported; call to_dense() outside the model")


class Tracer:
    def __init__(
        self,
        state: Mapping[str, torch.Tensor],
        training: bool,
        narrow: bool,
        symbols: Symbols | None = None,
    ) -> None:
        self.symbols = symbols
        self.module = symbols.module if symbols else _ir.Module()
        self.main = self.scope = Scope(self.module.main)
        self.training, self.narrow = training, narrow
        self.names = {id(tensor): name for name, tensor in state.items()}
        self.variables: dict[str, _ir.Tensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # The real one of each variable.
        # Real tensors whose values the model has looked at, so that the graph depends on them.
        self.inspected: dict[int, torch.Tensor] = {}
        # Holding each real tensor keeps its id its own.
        self.real: dict[int, tuple[torch.Tensor, Alias]] = {}
        self.literals: dict[tuple[Any, ...], _ir.Tensor] = {}
        self.evaluated: dict[_ir.Tensor, Array] = {}
        self.losses: dict[_ir.Tensor, Loss] = {}
        self.callbacks: dict[tuple[str, bool], Callable[[int, memoryview], object]] = {}
        # Made with gradients off, so perhaps the results of an autograd.Function.
        self.ungraded: list[StandIn] = []
        self.function_results: dict[tuple[Any, int], StandIn] = {}
        self.line: tuple[str | None, int] | None = None
        self.depth = 0  # Of ops that are being written with other ops.
        self.located = Neighbours()  # The storages of real tensors, which may share memory.
        self.follows_strides = True  # Not within a rule, whose steps are not PyTorch's.
        self.probed: dict[str, list[Layout]] = {}  # What PyTorch said of results' strides.
        # Whether other strides, or another offset of these storages, could give other values.
        self.strides_matter = False
        self.offsets_used: set[Storage] = set()
        self.name_scopes: list[str] = []
        self.device = 0  # The logical one, on which ops are placed.
        self.op_count = 0
        self.seed: int | None = None  # What the model gave `torch.manual_seed`.

    def dtype(self, dtype: torch.dtype) -> np.dtype[Any]:
        return numpy_dtype(dtype, self.narrow)

    def add(
        self, op_type: str, inputs: Sequence[_ir.Tensor | None], outputs: int = 1, /, **attrs: Any
    ) -> list[_ir.Tensor]:
        file, line = self.line or _ir.user_line()
        name = "/".join([*self.name_scopes, op_type]) if self.name_scopes else None
        origin = _ir.Origin(name, file, line, self.device)
        if op_type == "Cast" and not saturates(np.dtype(attrs["to"])):
            attrs["saturate"] = 0
        if self.symbols:
            attrs = {key: raw(value) for key, value in attrs.items()}
        try:
            op = self.scope.graph.add_op(op_type, inputs, attrs, outputs=outputs, origin=origin)
        except tremula.Error as failure:
            if f"{file}:{line}" in str(failure):
                raise BadOperands(str(failure)) from None
            raise error(str(failure), BadOperands) from None
        self.op_count += 1
        return op.outputs

    def literal(self, data: Array) -> _ir.Tensor:
        key = self.scope, data.dtype, data.shape, data.tobytes()
        if key not in self.literals:
            self.literals[key] = self.scope.graph.add_constant(data)
        return self.literals[key]

    def sizes(self, values: Sequence[int]) -> _ir.Tensor:
        """An int64 vector."""
        if not (self.symbols and is_symbolic(values)):
            return self.literal(np.array(values, np.int64))
        sizes, most = raw(values), _ir.MOST_SIZES
        parts = [
            self.scope.graph.add_sizes(sizes[i : i + most]) for i in range(0, len(sizes), most)
        ]
        return self.add("Concat", parts, axis=0)[0] if parts[1:] else parts[0]

    def alias(self, x: torch.Tensor) -> Alias:
        """A real tensor is a variable. The model may look at one that it did not register."""
        if isinstance(x, StandIn):
            return x.alias
        if id(x) not in self.real:
            _require_dense(x)
            if x.is_complex():  # One that the model made knows its line.
                refusal = "a complex tensor cannot enter or leave a model; use torch.view_as_real"
                if line := getattr(x, "line", None):
                    raise Error("{}:{}: {}".format(*line, refusal))
                raise error(refusal)
            name = self.names.get(id(x), f"{UNREGISTERED}{len(self.variables)}")
            is_trained = self.training and x.requires_grad
            if is_trained and not x.is_leaf:
                raise error(
                    "this tensor was computed from a parameter before the call, so its gradient "
                    "cannot be followed: compute it in forward(), or detach() it"
                )
            value = self.main.graph.add_variable(x.shape, self.dtype(x.dtype), name)
            self.variables[name], self.tensors[name] = value, x
            is_known = id(x) not in self.names and not is_trained
            alias = self.laid_out(value, Layout.of(x), self.main, is_known, is_trained)
            self.real[id(x)] = x, alias
            self.locate(alias.storage, x)
            self._catch_up(alias.storage)
        return self.real[id(x)][1]

    def constant(self, x: torch.Tensor) -> StandIn:
        """For a real tensor that the model has just made from Python's or NumPy's data."""
        _require_dense(x)
        value = self.scope.graph.add_constant(to_array(x, self.dtype(x.dtype)))
        return self.wrap(value, x.dtype, known=True)

    def laid_out(
        self,
        value: _ir.Tensor,
        layout: Layout,
        scope: Scope,
        known: bool = False,
        graded: bool = False,
    ) -> Alias:
        """A new tensor with these strides and this offset, which may be any.

        The storage's value is, and after any write remains, dense and in the tensor's own shape.
        """
        home = None if are_identical(layout, Layout.row_major(value.shape)) else layout
        return Alias(Storage(value, scope, known, graded, home=home))

    def locate(self, storage: Storage, x: torch.Tensor) -> None:
        """Says that `storage` stands for the real `x`. Writes show in located ones that overlap."""
        with torch._C.DisableTorchFunction():
            address = address_of(x) - Layout.of(x).offset * x.itemsize
            sharers = Neighbours() if x.is_meta else self.located
        storage.place = Place(sharers, x.dtype, address)
        sharers.add(storage)

    def _bring(self, storage: Storage, scope: Scope) -> _ir.Tensor:
        if storage.scope is not scope:
            if scope.parent is None:
                raise error(
                    "this tensor was made in the body of a for_loop or cond, or while another "
                    "model was compiled; return it from there to use it here"
                )
            outer = scope.borrowed[storage] = self._bring(storage, scope.parent)
            storage.value, storage.scope = (
                scope.graph.add_input(raw(outer.shape), outer.dtype),
                scope,
            )
        return storage.value

    @contextlib.contextmanager
    def subgraph(self, name: str) -> Iterator[Scope]:
        """Ops go to a new graph. What they write to outer tensors is undone afterwards."""
        outer = self.scope
        scope = self.scope = Scope(self.module.create_graph(name), outer)
        try:
            yield scope
        finally:
            self.scope = outer
            for storage, value in scope.borrowed.items():
                storage.value, storage.scope = value, outer

    def read(self, x: torch.Tensor) -> _ir.Tensor:
        alias = self.alias(x)
        value = whole = self._bring(alias.storage, self.scope)
        if alias.last_read and alias.last_read[0] is whole:
            return alias.last_read[1]
        if alias.layout:
            value = memory.read(self, whole, alias.storage.home, alias.layout)
        if alias.detached:
            [value] = self.add("Detach", [value])
        alias.last_read = whole, value
        return value

    def needs_gradient(self, x: torch.Tensor) -> bool:
        alias = self.alias(x)
        return alias.storage.needs_gradient and not alias.detached

    def is_known(self, x: torch.Tensor) -> bool:
        alias = self.alias(x)
        storage = alias.storage
        here = storage.scope is self.scope and storage not in self.scope.borrowed
        return storage.known and here and not (self.symbols and is_symbolic(alias.placed))

    def write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """`source` has the shape and the type of `target`."""
        alias, value = self.alias(target), self.read(source)
        storage, layout = alias.storage, alias.placed
        recorded = torch.is_grad_enabled() and not alias.detached
        known = self.is_known(source) and not (self.symbols and is_symbolic(layout))
        graded = self.needs_gradient(source)
        if storage.false_view:
            raise error(
                "this write would not reach a tensor that should share the memory: view() was "
                "called where the strides allow only reshape(), or resize_() outgrew the storage"
            )
        self.strides_matter |= storage.incidental
        for sharer in self._sharers(storage):
            self._repeat_write(storage, layout, value, sharer, known, graded, recorded)
        new = memory.write(self, self._bring(storage, self.scope), storage.home, value, layout)
        whole = layout.size == storage.placed.size and not layout.may_repeat()
        self._store(storage, new, known and (whole or storage.known), graded, recorded)

    def mark_incidental(self, *items: Any) -> None:
        """Whether these tensors share a storage was decided by strides."""
        for x in items:
            if isinstance(x, StandIn):
                x.alias.storage.incidental = True

    def _store(
        self, storage: Storage, value: _ir.Tensor, known: bool, graded: bool, recorded: bool
    ) -> None:
        old = storage.value
        # As in PyTorch, a write that autograd does not see leaves the gradient's path as it was.
        if not recorded and storage.needs_gradient:
            passes = self.module.create_graph("unchanged")
            passes.set_outputs([passes.add_input(raw(old.shape), old.dtype)])
            [value], known = self.add("WithGradient", [value, old], graph=passes.id), False
        elif not recorded and graded:
            [value] = self.add("Detach", [value])
        storage.value, storage.known, storage.written = value, known, True
        if recorded and graded:
            self.start_gradient(storage)
        storage.has_graded_write |= recorded and storage.needs_gradient

    def _sharers(self, storage: Storage) -> list[Storage]:
        """The others in its memory that reach into its extent, but those of a finished subgraph."""
        if not storage.place:
            return []
        scopes = [self.scope]
        while scopes[-1].parent:
            scopes.append(scopes[-1].parent)
        near = storage.place.sharers.overlapping(storage)
        return [other for other in near if other is not storage and other.scope in scopes]

    def _repeat_write(
        self,
        storage: Storage,
        layout: Layout,
        value: _ir.Tensor,
        sharer: Storage,
        known: bool,
        graded: bool,
        recorded: bool,
    ) -> None:
        """Gives `sharer` its part of a write of `value` at `layout` in `storage`."""
        assert storage.place
        assert sharer.place
        ours, theirs = storage.place.dtype, sharer.place.dtype
        distance = storage.place.address - sharer.place.address
        old, home = self._bring(sharer, self.scope), sharer.placed
        if ours != theirs:
            self._require_bits(ours, theirs)
        if ours.itemsize == theirs.itemsize and not distance % ours.itemsize:
            value = memory.retype(self, value, old.dtype, value.shape)
            new = memory.write(self, old, home, value, layout.moved(distance // ours.itemsize))
        else:
            home, layout = home.in_bytes(theirs.itemsize), layout.in_bytes(ours.itemsize)
            value = memory.retype(self, value, memory.BYTE, layout.shape)
            before = memory.retype(self, old, memory.BYTE, home.shape)
            after = memory.write(self, before, home, value, layout.moved(distance))
            new = memory.retype(self, after, old.dtype, old.shape)
        self._store(sharer, new, known and sharer.known, graded, recorded and ours == theirs)

    def _require_bits(self, *dtypes: torch.dtype) -> None:
        for dtype in dtypes:
            if self.dtype(dtype).itemsize != dtype.itemsize:
                raise error(f"{dtype} is held in 32 bits, and cannot share them with another type")

    def retyped(self, x: torch.Tensor, dtype: torch.dtype, layout: Layout) -> Alias:
        """The bytes of `x`, as elements of another type that lie at `layout`."""
        self._require_bits(x.dtype, dtype)
        base = self.alias(x).storage
        if not base.place:
            base.place = Place(Neighbours(), x.dtype, 0)
            base.place.sharers.add(base)
        place = base.place._replace(dtype=dtype)
        for other in self._sharers(base):
            if other.root is base.root and other.place == place and other.placed == layout:
                return Alias(other)
        value = memory.retype(self, self.read(x), self.dtype(dtype), layout.shape)
        alias = self.laid_out(value, layout, self.scope, self.is_known(x))
        alias.storage.place, alias.storage.base = place, base
        place.sharers.add(alias.storage)
        return alias

    def reaching(self, storage: Storage, layout: Layout) -> Storage:
        """`storage`, or another in its memory if `layout` has elements that it lacks."""
        if layout.is_inside(storage.placed):
            return storage
        if not storage.widen or self.scope is not self.main:
            raise error(
                "as_strided reaches outside its tensor's own elements, which works only for an "
                "input, and not in a for_loop or cond"
            )
        wider = storage.widen(layout)
        self._catch_up(wider)
        return wider

    def _catch_up(self, storage: Storage) -> None:
        """Gives a storage that has just been located the writes to its memory so far."""
        for other in self._sharers(storage):
            if other.written:
                if self.scope is not self.main:
                    raise error(
                        "this tensor shares memory with one that the model has changed; use it "
                        "once before the for_loop or cond"
                    )
                flags = False, other.needs_gradient, True
                self._repeat_write(other, other.placed, other.value, storage, *flags)

    def start_gradient(self, storage: Storage) -> None:
        if not storage.needs_gradient and np.dtype(storage.value.dtype).kind not in "biu":
            storage.needs_gradient = True
            for x in storage.stand_ins:
                x.requires_grad = True

    def stand_in(self, alias: Alias, dtype: torch.dtype) -> StandIn:
        x = StandIn.of(alias, dtype)
        if self.training and not torch.is_grad_enabled():
            self.ungraded.append(x)
        return x

    def wrap(
        self, value: _ir.Tensor, dtype: torch.dtype, known: bool = False, graded: bool = False
    ) -> StandIn:
        """A new tensor. `graded` says that the value depends on one that needs a gradient."""
        if value.dtype != self.dtype(dtype):
            [value] = self.add("Cast", [value], to=self.dtype(dtype))
        graded = graded and dtype.is_floating_point
        if graded and not torch.is_grad_enabled():
            [value], graded = self.add("Detach", [value]), False
        return self.stand_in(Alias(Storage(value, self.scope, known, graded)), dtype)

    def copy(self, x: torch.Tensor, dtype: torch.dtype) -> StandIn:
        return self.wrap(self.read(x), dtype, self.is_known(x), self.needs_gradient(x))

    def ops(
        self, op_type: str, operands: Sequence[Operand], outputs: int, attrs: dict[str, Any]
    ) -> list[torch.Tensor]:
        """A result has the PyTorch type of the first operand that the graph holds as it does."""
        values = [
            self.read(x)
            if isinstance(x, torch.Tensor)
            else self.literal(x)
            if isinstance(x, np.ndarray | np.generic)
            else x
            for x in operands
        ]
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        known = not op_type.startswith(_VARYING_OPS) and all(map(self.is_known, tensors))
        if known and self.symbols:
            holds_sizes = any(isinstance(x, _ir.Tensor) for x in operands)
            known = not holds_sizes and not is_symbolic(list(attrs.values()))
        graded = self.training and any(map(self.needs_gradient, tensors))
        kinds = {self.dtype(x.dtype): x.dtype for x in reversed(tensors)}
        return [
            self.wrap(y, kinds.get(y.dtype) or torch_dtype(y.dtype), known, graded)
            for y in self.add(op_type, values, outputs, **attrs)
        ]

    def elements(self, x: torch.Tensor, use: str, kind: type[Error] = Error) -> Array:
        """The values of a tensor that the model needs now, while it is being captured."""
        if not isinstance(x, StandIn) and id(x) not in self.names and id(x) not in self.real:
            self.inspected[id(x)] = x
            return to_array(x, numpy_dtype(x.dtype, narrow=False))
        if not self.is_known(x):
            raise error(
                f"{use} needs the values of a tensor while the model is compiled, but they are "
                "known only when it runs. Control flow and shapes cannot depend on data: use "
                f"{dialect.current().for_data_dependence}, or move the step out of the model.",
                kind,
            )
        value = self.read(x)
        if value not in self.evaluated:
            self.evaluated[value] = walks.evaluate(value, self._inspect)
        return self.evaluated[value]

    def _inspect(self, variable: _ir.Tensor) -> Array:
        x = self.tensors[variable.name]
        self.inspected[id(x)] = x
        return to_array(x, variable.dtype)

    def mark_loss(self, loss: torch.Tensor, *, is_declared: bool) -> None:
        if self.training and self.scope is self.main:
            self.losses[self.read(loss)] = Loss(self.needs_gradient(loss), is_declared)
