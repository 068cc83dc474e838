"""Runs a graph from Dynamo as compiled parts, and in PyTorch whatever lies between them.

The graph starts as one part. When a part cannot be compiled, the node at fault is left to PyTorch,
and the call goes on from the part's start, since nothing of it has run.
"""

import logging
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from tremula.torch import dynamo, placement
from tremula.torch.compiled import Compiled
from tremula.torch.errors import NotCompiled
from tremula.torch.executables import Options
from tremula.torch.suppression import compile_nms
from tremula.torch.tracer import current

_log = logging.getLogger("tremula")
Values = dict[fx.Node, Any]


def _evaluate(
    graph: fx.GraphModule, node: Any, values: Values, function: Callable[..., Any] | None = None
) -> Any:
    """With its own function, unless given another."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if node.op == "call_module":
        return graph.get_submodule(node.target)(*args, **kwargs)
    return (function or node.target)(*args, **kwargs)


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _agree_on_gradient(result: Any, example: Any) -> None:
    """PyTorch also says that a result needs a gradient where that can only be zero."""
    if isinstance(example, Tensor) and not example.is_leaf:
        storage = current().alias(result).storage
        if not storage.place:
            current().start_gradient(storage)


class _Part:
    """A run of nodes, as one compiled function."""

    def __init__(self, owner: "Parts", nodes: Sequence[fx.Node], values: Values) -> None:
        self._graph, self.nodes, inside = owner.graph, nodes, set(nodes)
        used = {x: None for node in nodes for x in node.all_input_nodes if x not in inside}
        self._submodules = {x: values[x] for x in used if isinstance(values[x], torch.nn.Module)}
        self.inputs = [x for x in used if x not in self._submodules]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        for x in self.inputs:
            if not placement.can_be_passed(values[x]):
                user = next(node for node in nodes if x in node.all_input_nodes)
                kind = (
                    values[x].type() if isinstance(values[x], Tensor) else type(values[x]).__name__
                )
                raise NotCompiled(f"it takes a {kind}", user)
        for node, reason in placement.left_at_the_ends(nodes, self.inputs, self.outputs):
            raise NotCompiled(reason, node)
        # These cross as pairs of real numbers.
        self._complex_inputs = [i for i, x in enumerate(self.inputs) if _is_complex(values[x])]
        self._complex_outputs = [y for y in self.outputs if _is_complex(dynamo.example(y))]
        switches = [node for node in nodes if node.target is placement.SET_GRAD_ENABLED]
        self._last_grad_mode: Any = switches[-1].args[0] if switches else None
        is_differentiable = any(map(placement.needs_gradient, nodes))
        args = [values[x] for x in self.inputs]
        varying = dynamo.varying(self.inputs, args, trains=is_differentiable)
        self._floats = varying.floats
        self._compiled = Compiled(
            self._trace, varying, owner.options, is_differentiable=is_differentiable
        )

    def _trace(self, *args: Any) -> tuple[Any, ...]:
        tracer, values = current(), dict(zip(self.inputs, args, strict=True)) | self._submodules
        for position in self._complex_inputs:
            values[self.inputs[position]] = torch.view_as_complex(args[position])
        contexts: list[fx.Node] = []
        try:
            for node in self.nodes:
                tracer.line = dynamo.users_line(node)
                values[node] = _evaluate(self._graph, node, values)
                if node.target in placement.CONTEXTS:
                    contexts.append(node)
                elif node.target in placement.CONTEXTS.values():
                    contexts.pop()
        except Exception as failure:
            for opened in reversed(contexts):
                placement.CONTEXTS[opened.target](values[opened])
            raise NotCompiled(str(failure), node) from None
        finally:
            tracer.line = None
        for node in self._complex_outputs:
            values[node] = torch.view_as_real(values[node])
        for node in self.outputs if tracer.training else ():
            _agree_on_gradient(values[node], dynamo.example(node))
        return tuple(values[node] for node in self.outputs)

    def run(self, values: Values) -> None:
        args = list(map(values.__getitem__, self.inputs))
        for position in self._floats:
            args[position] = torch.tensor(args[position], dtype=torch.float64, device="cpu")
        for position in self._complex_inputs:
            with torch.enable_grad():
                args[position] = torch.view_as_real(args[position])
        values.update(zip(self.outputs, self._compiled(*args), strict=True))
        for node in self._complex_outputs:
            with torch.enable_grad():
                values[node] = torch.view_as_complex(values[node])
        if self._last_grad_mode is not None:
            torch.set_grad_enabled(self._last_grad_mode)


class Parts:
    """The function for Dynamo to call."""

    def __init__(self, graph: fx.GraphModule, options: Options) -> None:
        self.graph, self.options = graph, options
        self._numbers = dynamo.unwrap_numbers(graph.graph)
        self._placeholders = graph.graph.find_nodes(op="placeholder")
        [self._output] = graph.graph.find_nodes(op="output")
        attributes = graph.graph.find_nodes(op="get_attr")
        self._attributes = {node: operator.attrgetter(node.target)(graph) for node in attributes}
        self._nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
        self._dying: list[list[fx.Node]] = [[] for _ in self._nodes]  # After each position.
        last_uses = {x: i for i, node in enumerate(self._nodes) for x in node.all_input_nodes}
        for x, position in last_uses.items():
            if x.op.startswith("call") and self._output not in x.users:
                self._dying[position].append(x)
        self._lock = threading.RLock()
        self._parts: dict[int, _Part] = {}  # By their first positions.
        self._cuts: set[int] = set()  # Where parts end while a node at fault is sought.
        self._left: dict[fx.Node, Callable[..., Any] | None] = {}  # Each with its stand-in, if any.
        if placement.transforms_functions(self._nodes):
            for node in self._nodes:
                self._leave(node, "its graph has a transform from torch.func")
        for node, reason in placement.left_at_sight(self._nodes):
            self._leave(node, reason)
        for node in self._nodes:
            if dynamo.name_of(node) == "tag_activation_checkpoint":
                self._left[node] = self._checkpointed(node)
            elif dynamo.name_of(node).removesuffix(".default") == "torchvision.nms":
                self._left[node] = compile_nms(options)

    def _checkpointed(self, node: fx.Node) -> Callable[..., Any]:
        """The body is compiled on its own, so that its values are dropped until they are needed."""
        body = Parts(self.graph.get_submodule(node.args[0].target), self.options)  # type: ignore[union-attr,arg-type]
        return lambda _, *args, **settings: checkpoint(body, *args, use_reentrant=False)

    def _leave(self, node: fx.Node, reason: str) -> None:
        if node not in self._left and node.target is not operator.getitem:
            file, line = dynamo.users_line(node) or ("", 0)
            place, name = f"{file}:{line}: ", dynamo.name_of(node)
            if any(map(placement.holds_tensors, [node, *node.all_input_nodes])):
                cause = reason.removeprefix(place).partition(". ")[0]  # What follows is advice.
                _log.info("%s%s runs in PyTorch: %s", place if line else "", name, cause)
        self._left.setdefault(node, None)

    def _nodes_from(self, start: int) -> list[fx.Node]:
        end = start + 1
        while (
            end < len(self._nodes) and end not in self._cuts and self._nodes[end] not in self._left
        ):
            end += 1
        return self._nodes[start:end]

    def _split(self, start: int, failure: NotCompiled) -> None:
        nodes = self._nodes_from(start)
        self._parts.pop(start, None)
        if isinstance(failure.culprit, fx.Node):
            self._leave(failure.culprit, str(failure))
        elif len(nodes) > 1:
            self._cuts.add(start + len(nodes) // 2)
        else:
            Compiled(torch.neg, options=self.options)(
                torch.ones(1, device="cpu")
            )  # Or nothing can be.
            self._leave(nodes[0], str(failure))
            self._cuts.clear()
            self._parts = {i: x for i, x in self._parts.items() if x.nodes == self._nodes_from(i)}

    def _part_at(self, start: int, values: Values) -> _Part | None:
        with self._lock:
            if self._nodes[start] not in self._left and start not in self._parts:
                nodes = self._nodes_from(start)
                if any(map(placement.computes_tensors, nodes)):
                    self._parts[start] = _Part(self, nodes, values)
                else:
                    self._left.update(dict.fromkeys(nodes))
            return self._parts.get(start)

    def _run_from(self, start: int, values: Values) -> int:
        """Runs a part or a node, and gives the position after it."""
        node = self._nodes[start]
        try:
            if part := self._parts.get(start) or self._part_at(start, values):
                part.run(values)
                return start + len(part.nodes)
        except NotCompiled as failure:
            with self._lock:
                self._split(start, failure)
            return start
        values[node] = _evaluate(self.graph, node, values, self._left[node])
        return start + 1

    def __call__(self, *args: Any) -> Any:
        values = self._attributes.copy()
        values.update(zip(self._placeholders, args, strict=True))
        for node in self._numbers:
            values[node] = values[node].item()
        position = 0
        while position < len(self._nodes):
            end = self._run_from(position, values)
            for dying in self._dying[position:end] if end < len(self._nodes) else ():
                for node in dying:
                    values.pop(node, None)
            position = end
        return fx.node.map_arg(self._output.args[0], values.__getitem__)
