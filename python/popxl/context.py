"""The settings that `with` blocks give to the ops made inside them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import popart._internal.ir as views
from tremula._ir import Op, Origin, TileSet, user_line

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir

Hook = Callable[[views.Op], Any]


class Hooks(dict[int, Hook]):
    """Functions to call with each new op, by handle."""

    _handles = itertools.count(1)

    def add(self, fn: Hook) -> int:
        self[handle := next(self._handles)] = fn
        return handle

    def remove(self, handle: int) -> None:
        if self.pop(handle, None) is None:
            raise ValueError(f"there is no hook with handle {handle}")


class Context(threading.local):
    """What the calling thread is building."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._graphs: list[Graph] = []
        self._hooks = Hooks()
        self.ipu_id = 0
        self.io_tile_set = False
        self.name_scopes: list[str] = []
        self.execution_context = views.ExecutionContext.Normal
        self.in_sequence: bool | None = None
        # By graph: the last op that was in sequence, and the unordered ops made since.
        self._sequences: dict[object, tuple[list[Op], list[Op]]] = {}

    def push_graph(self, g: Graph) -> None:
        if self._graphs and self._graphs[0].ir is not g.ir:
            raise RuntimeError(f"cannot enter {g} while a graph of another Ir is being built")
        self._graphs.append(g)

    def pop_graph(self) -> Graph:
        return self._graphs.pop()

    @property
    def graph(self) -> Graph:
        if not self._graphs:
            raise RuntimeError("no graph is being built; do this inside `with ir.main_graph:`")
        return self._graphs[-1]

    @property
    def ir(self) -> Ir:
        return self.graph.ir

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    def push_name_scope(self, name: str) -> None:
        self.name_scopes = [*self.name_scopes, name]

    def pop_name_scope(self) -> str:
        *self.name_scopes, name = self.name_scopes
        return name

    def register_op_created_hook(self, fn: Hook) -> int:
        """Calls `fn` with each op added to any graph, until the handle it returns is removed."""
        return self._hooks.add(fn)

    def remove_op_created_hook(self, handle: int) -> None:
        self._hooks.remove(handle)

    def _get_op_settings(self, name: str) -> Origin:
        """What libraries hand to a binding. Its ops take their settings from this context."""
        return self._origin()

    def _op_created(self, op: object) -> None:
        if not isinstance(op, views.Op):
            return  # The result of a binding, whose ops have each been through here.
        self._add_in_sequence_topocons(op)
        for hook in [*self._hooks.values(), *self.graph._hooks.values()]:
            hook(op)

    def _origin(self) -> Origin:
        scope = "/".join(self.name_scopes) or None
        tiles = TileSet.IO if self.io_tile_set else TileSet.COMPUTE
        return Origin(scope, *user_line(), self.ipu_id or 0, tiles)

    def _add_in_sequence_topocons(self, view: views.Op) -> None:
        if self.in_sequence is None:
            return
        op, graph = view.handle, view.handle.graph
        last, unordered = self._sequences.setdefault(graph, ([], []))
        for earlier in (self.in_sequence and unordered) or last:
            for each in view.ir.in_place_of(earlier):
                op.order_after(each)
        if self.in_sequence:
            self._sequences[graph] = [op], []
        else:
            unordered.append(op)


_CURRENT_CONTEXT = Context()


def get_current_context() -> Context:
    return _CURRENT_CONTEXT


def get_current_graph() -> Graph:
    """The graph of the innermost `with graph:` block."""
    return _CURRENT_CONTEXT.graph


def get_main_graph() -> Graph:
    return _CURRENT_CONTEXT.main_graph


def get_ir() -> Ir:
    return _CURRENT_CONTEXT.ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


@contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(_CURRENT_CONTEXT, name)
    setattr(_CURRENT_CONTEXT, name, value)
    try:
        yield value
    finally:
        setattr(_CURRENT_CONTEXT, name, before)


def ipu(ipu: int) -> AbstractContextManager[int]:
    """Places ops on this logical IPU."""
    return _setting("ipu_id", ipu)


def _execution_context(context: views.ExecutionContext) -> AbstractContextManager[Any]:
    """Runs the block's ops when weights move to or from the host, and not in each run."""
    return _setting("execution_context", context)


def io_tiles() -> AbstractContextManager[bool]:
    """Places ops on the I/O tiles of the current IPU."""
    return _setting("io_tile_set", True)


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Starts the names of tensors and ops with `name/`."""
    with _setting("name_scopes", [*_CURRENT_CONTEXT.name_scopes, name]) as scopes:
        yield list(scopes)


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[bool | None]:
    """Orders each op after the one made before it.

    With False, the block's ops have no order among themselves, but keep their place in an enclosing
    sequence. With "pass", they are not ordered at all.
    """
    if mode not in (True, False, "pass"):
        raise TypeError(f"in_sequence takes True, False or 'pass', not {mode!r}")
    context = _CURRENT_CONTEXT
    starts = context.in_sequence is None
    with (
        _setting("_sequences", {} if starts else context._sequences),
        _setting("in_sequence", None if mode == "pass" else bool(mode)) as value,
    ):
        yield value


def op_debug_context(name: Any) -> Any:
    """A decorator that libraries put on their ops. Ops here find the user's line without it."""
    return name if callable(name) else lambda function: function


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[int]:
    """Accepted for the same reason as `op_debug_context`."""
    yield i
