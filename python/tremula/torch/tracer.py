"""The state of one capture: the graph so far, and the value that each tensor has in it."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException

import tremula
from tremula import _ir
from tremula._types import Array
from tremula.torch import replay
from tremula.torch.errors import Error
from tremula.torch.tensors import (
    Alias,
    Scope,
    StandIn,
    Storage,
    numpy_dtype,
    to_array,
    torch_dtype,
)

Operand = torch.Tensor | Array | None
_VARYING_OPS = ("Random", "Dropout", "Bernoulli", "Host", "Print", "If", "Repeat")
_thread = threading.local()


def active() -> Tracer | None:
    """The capture that this thread is in."""
    return getattr(_thread, "tracer", None)


def current() -> Tracer:
    return _thread.tracer


@contextlib.contextmanager
def activated(tracer: Tracer | None) -> Iterator[None]:
    outer, _thread.tracer = active(), tracer
    try:
        yield
    finally:
        _thread.tracer = outer


class ShapeDependsOnData(Error, DynamicOutputShapeException):
    """PopTorch's programs know this failure by PyTorch's class."""

    __init__ = Exception.__init__


class BadOperands(Error):
    """An op does not take these operands; the mistake may be one that PyTorch refuses too."""


def error(message: str, kind: type[Error] = Error) -> Error:
    """An error that starts with the user's line."""
    file, line = _ir.user_line()
    return kind(f"{file}:{line}: {message}")


class Tracer:
    def __init__(self, state: dict[str, torch.Tensor], training: bool, narrow: bool) -> None:
        self.module = _ir.Module()
        self.main = self.scope = Scope(self.module.main)
        self.training, self.narrow = training, narrow
        self.names = {id(tensor): name for name, tensor in state.items()}
        self.variables: dict[str, _ir.Tensor] = {}
        # Holding each real tensor keeps its id its own.
        self.real: dict[int, tuple[torch.Tensor, Alias]] = {}
        self.literals: dict[tuple[Any, ...], _ir.Tensor] = {}
        self.evaluated: dict[_ir.Tensor, Array] = {}
        self.losses: dict[_ir.Tensor, tuple[str, bool]] = {}
        self.callbacks: dict[tuple[str, bool], Callable[[int, memoryview], object]] = {}
        # Made with gradients off, so perhaps the results of an autograd.Function.
        self.ungraded: list[StandIn] = []
        self.function_results: dict[tuple[Any, int], StandIn] = {}
        self.line: tuple[str | None, int] | None = None
        self.depth = 0  # Of ops that are being written with other ops.
        self.name_scopes: list[str] = []
        self.before_op: Callable[[], object] | None = None
        self.ipu = self.op_count = 0

    def dtype(self, dtype: torch.dtype) -> np.dtype[Any]:
        return numpy_dtype(dtype, self.narrow)

    def add(
        self, op_type: str, inputs: Sequence[_ir.Tensor | None], outputs: int = 1, /, **attrs: Any
    ) -> list[_ir.Tensor]:
        file, line = self.line or _ir.user_line()
        name = "/".join([*self.name_scopes, op_type]) if self.name_scopes else None
        origin = _ir.Origin(name, file, line, self.ipu)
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

    def alias(self, x: torch.Tensor) -> Alias:
        """A real tensor is a variable if the model registered it, and otherwise a constant."""
        if isinstance(x, StandIn):
            return x.alias
        if id(x) not in self.real:
            name, dtype = self.names.get(id(x)), self.dtype(x.dtype)
            if x.layout != torch.strided:
                raise error("sparse tensors are not supported; call to_dense() outside the model")
            if name is None:
                value = self.main.graph.add_constant(to_array(x, dtype))
            else:
                value = self.variables[name] = self.main.graph.add_variable(x.shape, dtype, name)
            trained = self.training and name is not None and x.requires_grad
            self.real[id(x)] = x, Alias(Storage(value, self.main, name is None, trained))
        return self.real[id(x)][1]

    def _bring(self, storage: Storage, scope: Scope) -> _ir.Tensor:
        if storage.scope is not scope:
            if scope.parent is None:
                raise error(
                    "this tensor was made in the body of a for_loop or cond, or while another "
                    "model was compiled; return it from there to use it here"
                )
            outer = scope.borrowed[storage] = self._bring(storage, scope.parent)
            storage.value, storage.scope = scope.graph.add_input(outer.shape, outer.dtype), scope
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

    def _reshape(self, value: _ir.Tensor, shape: Sequence[int]) -> _ir.Tensor:
        if value.shape == shape:
            return value
        sizes = self.literal(np.array(shape, np.int64))
        return self.add("Reshape", [value, sizes], allowzero=1)[0]

    def read(self, x: torch.Tensor) -> _ir.Tensor:
        alias = self.alias(x)
        value = whole = self._bring(alias.storage, self.scope)
        if alias.last_read and alias.last_read[0] is whole:
            return alias.last_read[1]
        if alias.layout and alias.layout.covers(math.prod(whole.shape)):
            value = self._reshape(whole, alias.layout.shape)
        elif alias.layout:
            [value] = self.add("AsStrided", [whole], **alias.layout._asdict())
        if alias.detached:
            [value] = self.add("Detach", [value])
        alias.last_read = whole, value
        return value

    def needs_gradient(self, x: torch.Tensor) -> bool:
        alias = self.alias(x)
        return alias.storage.needs_gradient and not alias.detached

    def is_known(self, x: torch.Tensor) -> bool:
        storage = self.alias(x).storage
        here = storage.scope is self.scope and storage not in self.scope.borrowed
        return storage.known and here

    def write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """`source` has the shape and the type of `target`."""
        alias, value = self.alias(target), self.read(source)
        storage, layout = alias.storage, alias.layout
        old = self._bring(storage, self.scope)
        recorded = torch.is_grad_enabled() and not alias.detached
        if not layout or layout.covers(math.prod(old.shape)):
            value, known = self._reshape(value, old.shape), True
        else:
            [value], known = self.add("PutStrided", [old, value], **layout._asdict()), storage.known
        # As in PyTorch, a write that autograd does not see leaves the gradient's path as it was.
        if not recorded and storage.needs_gradient:
            passes = self.module.create_graph("unchanged")
            passes.set_outputs([passes.add_input(old.shape, old.dtype)])
            [value], known = self.add("WithGradient", [value, old], graph=passes.id), False
        elif not recorded and self.needs_gradient(source):
            [value] = self.add("Detach", [value])
        storage.value, storage.known = value, known and self.is_known(source)
        if recorded and self.needs_gradient(source):
            self.start_gradient(storage)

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
        if self.before_op:
            self.before_op()
        values = [
            self.read(x) if isinstance(x, torch.Tensor) else None if x is None else self.literal(x)
            for x in operands
        ]
        tensors = [x for x in operands if isinstance(x, torch.Tensor)]
        known = not op_type.startswith(_VARYING_OPS) and all(map(self.is_known, tensors))
        graded = self.training and any(map(self.needs_gradient, tensors))
        kinds = {self.dtype(x.dtype): x.dtype for x in reversed(tensors)}
        return [
            self.wrap(y, kinds.get(y.dtype) or torch_dtype(y.dtype), known, graded)
            for y in self.add(op_type, values, outputs, **attrs)
        ]

    def elements(self, x: torch.Tensor, use: str, kind: type[Error] = Error) -> Array:
        """The values of a tensor that the model needs now, while it is being captured."""
        if not isinstance(x, StandIn) and id(x) not in self.names and id(x) not in self.real:
            return to_array(x, numpy_dtype(x.dtype, narrow=False))
        if not self.is_known(x):
            raise error(
                f"{use} needs the values of a tensor while the model is compiled, but they are "
                "known only when it runs. Control flow and shapes cannot depend on data: use "
                "torch.where, poptorch.cond or poptorch.dynamic_slice, or move the step out of "
                "the model.",
                kind,
            )
        value = self.read(x)
        if value not in self.evaluated:
            self.evaluated[value] = replay.evaluate(value)
        return self.evaluated[value]

    def mark_loss(self, loss: torch.Tensor, reduction: str) -> None:
        if self.training and self.scope is self.main:
            self.losses[self.read(loss)] = reduction, self.needs_gradient(loss)
