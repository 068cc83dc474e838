"""Walks over a captured graph: its ancestors, its digest, and the value of a known tensor."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from tremula import _ir
from tremula._session import Session
from tremula._types import Array

_MOST_INTERPRETED = 2**20  # Elements. Beyond that, compiling takes less time.


def ancestors(
    tensors: Iterable[_ir.Tensor], passes: Callable[[_ir.Tensor], bool] = lambda x: True
) -> set[_ir.Tensor]:
    """The tensors, and all that they are computed from. Only a tensor that `passes` is opened."""
    found = set(tensors)
    pending = list(found)
    while pending:
        y = pending.pop()
        if (producer := y.producer) and passes(y):
            fresh = {x for x in producer.inputs if x} - found
            found |= fresh
            pending += fresh
    return found


_MOST_INTERPRETED = 2**20  # Elements. Beyond that, compiling takes less time.


def digest(module: _ir.Module, marked: Iterable[_ir.Tensor | None]) -> bytes:
    """Equal for modules that were built alike, and in which the same tensors are marked."""
    summary = hashlib.blake2b()

    def note(*facts: object) -> None:
        for fact in facts:
            if isinstance(fact, np.ndarray):
                note(fact.dtype, fact.shape)
                summary.update(fact.tobytes())
            else:
                summary.update(f"{fact!r};".encode())

    def ids(tensors: Iterable[_ir.Tensor | None]) -> list[int | None]:
        return [None if x is None else x.id for x in tensors]

    for graph in module.graphs:
        for x in graph.tensors:
            if x.kind != _ir.Kind.RESULT:
                note(x.id, x.kind, x.name, x.shape, x.dtype, x.data)
        for op in graph.ops:
            note(op.type, ids(op.inputs), ids(op.outputs), op.in_place, op.origin)
            for name, value in op.attrs.items():
                note(name, value.id if isinstance(value, _ir.Graph) else value)
        note(ids(graph.outputs))
    note(ids(marked))
    return summary.digest()


def evaluate(value: _ir.Tensor, read: Callable[[_ir.Tensor], Array]) -> Array:
    """The elements of a tensor that is made of constants, and of variables that `read` gives."""
    if (folded := value.data) is not None:
        return folded
    if not value.producer:
        return read(value)
    cone, module = ancestors([value]), _ir.Module()
    copies = {
        x: module.main.add_constant(read(x) if (data := x.data) is None else data)
        for x in cone
        if not x.producer
    }
    for op in sorted(filter(None, {x.producer for x in cone}), key=lambda op: op.id):
        inputs = [x and copies[x] for x in op.inputs]
        copy = module.main.add_op(
            op.type, inputs, op.attrs, outputs=len(op.outputs), origin=op.origin
        )
        copies.update(zip(op.outputs, copy.outputs, strict=True))
    module.main.set_outputs([copies[value]])
    result = np.empty(value.shape, value.dtype)
    Session(module, device="cpu" if result.size > _MOST_INTERPRETED else "reference").run((result,))
    return result
