"""Transforms that tune a program for IPUs. They change no result, so here they only check."""

from collections.abc import Iterator
from contextlib import contextmanager

from popxl.context import get_current_graph, in_sequence, io_tiles
from popxl.graph import Graph
from tremula._ir import Op, known_ops

_TRANSFERS = known_ops("HostLoad", "HostStore", "RemoteLoad", "RemoteStore")


def decompose_sum(graph: Graph) -> Graph:
    """Sums are always additions of two tensors here, so the graph is given back as it is."""
    return graph


@contextmanager
def merge_exchange() -> Iterator[None]:
    """On an IPU, the block's transfers would share one synchronisation."""
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Places the block's transfers on I/O tiles, with no order among them.

    With `verify_overlap`, raises if they could not be one exchange.
    """
    graph = get_current_graph()
    added: list[Op] = []
    hook = graph.register_op_created_hook(lambda op: added.append(op.handle))
    try:
        with io_tiles(), in_sequence(False):
            yield
    finally:
        graph.remove_op_created_hook(hook)
    ops = [op for op in added if op.type != "Init" and not (op.type == "Assign" and op.in_place)]
    for op in ops if verify_overlap and len(ops) > 1 else ():
        if op.type not in _TRANSFERS or any(x and x.producer in ops for x in op.inputs):
            raise RuntimeError(
                f"the {op.type} at {op.origin.file}:{op.origin.line} cannot join one exchange: "
                "the block may hold only transfers, and none that needs another's result"
            )
