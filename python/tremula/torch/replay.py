"""Rebuilds graphs in another module: to store them, and to compute a constant."""

from typing import Any

import numpy as np

from tremula import _ir
from tremula._session import Session
from tremula._types import Array, dtype_code, dtype_of


def _tensor_record(x: _ir.Tensor) -> tuple[Any, ...]:
    data = x.data if x.kind == _ir.Kind.CONSTANT else None
    raw = b"" if data is None else data.tobytes()
    return x.id, x.graph.id, int(x.kind), x.name, x.shape, dtype_code(x.dtype), raw


def _op_record(op: _ir.Op) -> tuple[Any, ...]:
    attrs = {k: v.id if isinstance(v, _ir.Graph) else v for k, v in op.attrs.items()}
    inputs, outputs = [x and x.id for x in op.inputs], [y.id for y in op.outputs]
    return op.graph.id, op.type, inputs, outputs, attrs, op.in_place, tuple(op.origin)


def _graph_record(graph: _ir.Graph) -> tuple[Any, ...]:
    return graph.name, [y.id for y in graph.outputs]


def record(module: _ir.Module) -> tuple[list[Any], ...]:
    """The module as plain data, without the values of its variables."""
    graphs = module.graphs
    sources = [x for graph in graphs for x in graph.tensors if x.kind != _ir.Kind.RESULT]
    ops = sorted((op for graph in graphs for op in graph.ops), key=lambda op: op.id)
    return [*map(_graph_record, graphs)], [*map(_tensor_record, sources)], [*map(_op_record, ops)]


def replay(
    graphs: list[Any], sources: list[Any], ops: list[Any]
) -> tuple[_ir.Module, dict[int, _ir.Tensor]]:
    """A module built from `record`'s lists, and its tensors by their recorded ids."""
    module = _ir.Module()
    made = [module.main, *(module.create_graph(name) for name, _ in graphs[1:])]
    tensors: dict[int, _ir.Tensor] = {}
    for key, graph, kind, name, shape, code, raw in sources:
        if kind == _ir.Kind.CONSTANT:
            data = np.frombuffer(raw, dtype_of(code)).reshape(shape)
            tensors[key] = made[graph].add_constant(data, name=name)
        else:
            add = made[graph].add_input if kind == _ir.Kind.INPUT else made[graph].add_variable
            tensors[key] = add(shape, dtype_of(code), name)

    def finish(graph: int) -> _ir.Graph:
        made[graph].set_outputs([tensors[key] for key in graphs[graph][1]])
        return made[graph]

    for graph, op_type, inputs, outputs, attrs, in_place, origin in ops:
        op = made[graph].add_op(
            op_type,
            [None if key is None else tensors[key] for key in inputs],
            {k: finish(v) if isinstance(v, int) else v for k, v in attrs.items()},
            outputs=len(outputs),
            in_place=in_place,
            origin=_ir.Origin(*origin),
        )
        tensors.update(zip(outputs, op.outputs, strict=True))
    for graph in range(len(graphs)):
        finish(graph)
    return module, tensors


def ancestors(tensors: list[_ir.Tensor]) -> set[_ir.Tensor]:
    """The tensors, and all that they are computed from."""
    found, pending = set(tensors), list(tensors)
    while pending:
        producer = pending.pop().producer
        fresh = {x for x in producer.inputs if x} - found if producer else set()
        found |= fresh
        pending += fresh
    return found


def evaluate(value: _ir.Tensor) -> Array:
    """The elements of a tensor that is made of constants alone."""
    folded = value.data
    if folded is not None:
        return folded
    cone = ancestors([value])
    sources = [(x.id, 0, *_tensor_record(x)[2:]) for x in cone if not x.producer]
    ops = sorted(filter(None, {x.producer for x in cone}), key=lambda op: op.id)
    module, _ = replay([("", [value.id])], sources, [(0, *_op_record(op)[1:]) for op in ops])
    result = np.empty(value.shape, value.dtype)
    Session(module, device="reference").run((result,))
    return result
