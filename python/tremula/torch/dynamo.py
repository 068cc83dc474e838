"""What the nodes of a graph from Dynamo tell a back end, besides their ops."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula.torch.signatures import Axes, Varying, is_weight

_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def example(node: fx.Node) -> Any:
    """What it gave when Dynamo ran the graph on fake tensors, under autograd."""
    return node.meta.get("example_value")


def users_line(node: fx.Node) -> tuple[str, int] | None:
    frames = _FRAME.findall(node.stack_trace or "")
    own = [(file, int(line)) for file, line in frames if not file.startswith(_PYTORCH)]
    return own[-1] if own else None


def name_of(node: fx.Node) -> str:
    is_op = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return str(node.target if is_op else getattr(node.target, "__name__", node.target))


def unwrap_numbers(graph: fx.Graph) -> set[fx.Node]:
    """Dynamo passes a float that has changed as a tensor, and the graph calls `item()` on it.

    Takes those calls out, and gives the placeholders that now stand for numbers.
    """
    numbers = set()
    for node in graph.find_nodes(op="placeholder"):
        items = list(node.users)
        if items and all(user.op == "call_method" and user.target == "item" for user in items):
            numbers.add(node)
            node.meta["example_value"] = example(items[0])
            for item in items:
                item.replace_all_uses_with(node)
                graph.erase_node(item)
    return numbers


def _symbolic_axes(numbers: Sequence[Any]) -> frozenset[int]:
    """A symbol that Dynamo has since found to be a constant is not one."""
    return frozenset(
        axis
        for axis, n in enumerate(numbers)
        if isinstance(n, torch.SymInt) and not n.node.expr.is_number
    )


def varying(nodes: Sequence[fx.Node], values: Sequence[Any], *, trains: bool) -> Varying:
    """Of the nodes' values, which are these in one call."""
    tensors, integers, floats = {}, set(), []
    for position, (x, value) in enumerate(zip(map(example, nodes), values, strict=True)):
        if isinstance(value, float):
            floats.append(position)
        elif isinstance(x, Tensor) and x.dim() == value.dim() and not is_weight(value):
            if any(axes := Axes(_symbolic_axes(x.shape), _symbolic_axes(x.stride()))):
                tensors[position] = axes
        elif _symbolic_axes([x]):
            integers.add(position)
    # Dynamo guards the weights that it passes in, and inference has its own checks for all of them.
    unchecked = [
        position
        for position, (node, value) in enumerate(zip(nodes, values, strict=True))
        if not is_weight(value) or (trains and node.op != "placeholder")
    ]
    return Varying(tensors, integers, floats, unchecked)
