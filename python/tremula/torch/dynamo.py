"""What a graph from Dynamo asks of a back end, besides its ops."""

import operator
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tremula.torch.results import Gradients
from tremula.torch.tracer import current

Function = Callable[..., Any]
_ARITHMETIC = frozenset(
    {operator.add, operator.sub, operator.mul, operator.truediv}
    | {operator.iadd, operator.isub, operator.imul, operator.itruediv}
)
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


def _is_floats(node: Any) -> bool:
    example = _example(node)
    return isinstance(example, Tensor) and example.is_floating_point() and example.dim() > 0


def _may_stay_a_tensor(number: fx.Node) -> bool:
    """Whether each use gives the same result for a float64 scalar tensor as for the number."""
    return all(
        user.target in _ARITHMETIC
        and (
            any(map(_is_floats, user.args))
            or (isinstance(_example(user), torch.SymFloat) and _may_stay_a_tensor(user))
        )
        for user in number.users
    )


def _unwrap_floats(graph: fx.GraphModule) -> list[int]:
    """Dynamo passes a float that has changed as a tensor, and the graph calls `item()` on it.

    Takes those calls out. Arithmetic can use the tensor, so that one executable serves all values.
    The arguments at the positions returned must be given as numbers.
    """
    numbers = []
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        items = list(node.users)
        if items and all(user.op == "call_method" and user.target == "item" for user in items):
            example = _example(node)
            is_float = example.dtype == torch.float64 and not example.dim()
            if not is_float or not all(map(_may_stay_a_tensor, items)):
                numbers.append(position)
            for item in items:
                item.replace_all_uses_with(node)
                graph.graph.erase_node(item)
    return numbers


def _gradients(graph: fx.Graph) -> Gradients:
    """Dynamo has run the graph on fake tensors, under autograd, and guards what that depends on."""
    [output] = graph.find_nodes(op="output")
    results = [y for y in map(_example, output.args[0]) if isinstance(y, Tensor)]
    arguments = map(_example, graph.find_nodes(op="placeholder"))
    return Gradients(
        frozenset(i for i, y in enumerate(results) if y.requires_grad),
        frozenset(i for i, x in enumerate(arguments) if isinstance(x, Tensor) and not x.is_leaf),
    )


def adapt(graph: fx.GraphModule, compiler: Callable[[Function, Gradients], Function]) -> Function:
    """The function for Dynamo to call, around what `compiler` makes of the graph."""
    numbers = _unwrap_floats(graph)
    compiled = compiler(lambda *args: _WithUsersLines(graph).run(*args), _gradients(graph.graph))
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
