"""What a graph from Dynamo asks of a back end, besides its ops."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tremula.torch.results import Gradients
from tremula.torch.signatures import Axes, Varying
from tremula.torch.tracer import current

Function = Callable[..., Any]
_FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


class _WithUsersLines(fx.Interpreter):
    """Runs a graph in a capture, and gives each op the line that Dynamo traced it from."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        tracer, frames = current(), _FRAME.findall(node.stack_trace or "")
        own = [(file, int(line)) for file, line in frames if not file.startswith(_PYTORCH)]
        outer, tracer.line = tracer.line, own[-1] if own else tracer.line
        try:
            return super().run_node(node)
        finally:
            tracer.line = outer


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _unwrap_numbers(graph: fx.Graph) -> tuple[list[int], list[int]]:
    """Dynamo passes a float that has changed as a tensor, and the graph calls `item()` on it.

    Takes those calls out. Gives the positions of such floats, and those of numbers of other types.
    """
    floats, others = list[int](), list[int]()
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        items = list(node.users)
        if items and all(user.op == "call_method" and user.target == "item" for user in items):
            example = _example(node)
            is_float = example.dtype == torch.float64 and not example.dim()
            (floats if is_float else others).append(position)
            for item in items:
                item.replace_all_uses_with(node)
                graph.erase_node(item)
    return floats, others


def _symbolic_axes(numbers: Sequence[Any]) -> frozenset[int]:
    """A symbol that Dynamo has since found to be a constant is not one."""
    return frozenset(
        axis
        for axis, n in enumerate(numbers)
        if isinstance(n, torch.SymInt) and not n.node.expr.is_number
    )


def _varying(graph: fx.Graph, floats: list[int]) -> Varying:
    tensors, integers = {}, set()
    for position, x in enumerate(map(_example, graph.find_nodes(op="placeholder"))):
        if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested:
            if any(axes := Axes(_symbolic_axes(x.shape), _symbolic_axes(x.stride()))):
                tensors[position] = axes
        elif _symbolic_axes([x]):
            integers.add(position)
    return Varying(tensors, integers, floats)


def _gradients(graph: fx.Graph) -> Gradients:
    """Dynamo has run the graph on fake tensors, under autograd, and guards what that depends on."""
    [output] = graph.find_nodes(op="output")
    results = [y for y in map(_example, output.args[0]) if isinstance(y, Tensor)]
    arguments = map(_example, graph.find_nodes(op="placeholder"))
    return Gradients(
        frozenset(i for i, y in enumerate(results) if y.requires_grad),
        frozenset(i for i, x in enumerate(arguments) if isinstance(x, Tensor) and not x.is_leaf),
    )


def adapt(
    graph: fx.GraphModule, compiler: Callable[[Function, Gradients, Varying], Function]
) -> Function:
    """The function for Dynamo to call, around what `compiler` makes of the graph."""
    floats, numbers = _unwrap_numbers(graph.graph)
    compiled = compiler(
        lambda *args: _WithUsersLines(graph).run(*args),
        _gradients(graph.graph),
        _varying(graph.graph, floats),
    )
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    last_grad_mode = switches[-1].args[0] if switches else None

    def call(*args: Any) -> Any:
        if numbers:
            args = tuple(x.item() if i in numbers else x for i, x in enumerate(args))
        results = compiled(*args)
        if last_grad_mode is not None:
            torch.set_grad_enabled(last_grad_mode)
        return results

    return call
