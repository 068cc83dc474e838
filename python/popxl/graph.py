"""Graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import popart._internal.ir as views
from popxl.context import Hook, Hooks, get_current_context
from popxl.tensor import Constant, Tensor, Variable
from tremula import _ir

if TYPE_CHECKING:
    from popxl.ir import Ir


class Graph:
    """A graph of an `Ir`. Ops made inside `with graph:` are added to it."""

    ir: Ir
    id: str
    name: str
    _handle: _ir.Graph
    _by_ref_inputs: set[Tensor]
    _names: dict[str, int]  # Each tensor id that is taken, and how often it was asked for again.
    _hooks: Hooks

    def __init__(self) -> None:
        raise TypeError("make a graph with Ir.create_graph or Ir.create_empty_graph")

    @classmethod
    def _wrap(cls, ir: Ir, handle: _ir.Graph) -> Graph:
        if handle.id not in ir._graphs:
            graph = ir._graphs[handle.id] = object.__new__(cls)
            graph.ir, graph._handle = ir, handle
            graph.id = graph.name = ir._pb_ir.graph_id(handle)
            graph._by_ref_inputs, graph._names, graph._hooks = set(), {}, Hooks()
        return ir._graphs[handle.id]

    @classmethod
    def _from_pb(cls, pb_graph: views.Graph) -> Graph:
        return cls._wrap(pb_graph.getIr().owner, pb_graph.handle)

    @property
    def _pb_graph(self) -> views.Graph:
        return views.Graph(self.ir._pb_ir, self._handle)

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor._wrap(self, x) for x in self._handle.inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {x.name: x for x in self.inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor._wrap(self, x) for x in self._handle.outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor._wrap(self, x.handle) for x in self._pb_graph.getTensors())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(x for x in self.tensors if isinstance(x, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(x for x in self.tensors if isinstance(x, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(map(Graph._from_pb, self._pb_graph.getCalledGraphs()))

    def get_tensor(self, tensor_id: str) -> Tensor:
        return Tensor._wrap(self, self._pb_graph.getTensor(tensor_id).handle)

    def _create_tensor_id(self, name: str | None = None) -> str:
        scope = [self.name] if self.name else []
        wanted = unique = "/".join([*scope, *get_current_context().name_scopes, name or "t"])
        while unique in self._names:
            unique = f"{wanted}__t{self._names[wanted]}"
            self._names[wanted] += 1
        self._names[unique] = 0
        return unique

    def register_op_created_hook(self, fn: Hook) -> int:
        """Calls `fn` with each op added to this graph, until the handle it returns is removed."""
        return self._hooks.add(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        self._hooks.remove(handle)

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"a graph contains tensors, not {type(value).__name__}")
        return value._graph is self

    def __enter__(self) -> Graph:
        get_current_context().push_graph(self)
        return self

    def __exit__(self, *exc: object) -> None:
        get_current_context().pop_graph()

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.name}]"
