"""Backward functions that the user wrote, captured as graphs for the core's autodiff to call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from tremula.torch.layouts import Layout
from tremula.torch.tensors import Alias, StandIn
from tremula.torch.tracer import Tracer, error


def with_backward(
    tracer: Tracer,
    results: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    backward: Callable[..., Sequence[torch.Tensor | None]],
) -> list[Alias]:
    """`results`, with gradients that `backward` turns into those of `inputs`."""
    values = [tracer.read(x) for x in (*results, *inputs)]
    with tracer.subgraph("backward") as scope, torch.no_grad():
        given = [
            tracer.wrap(scope.graph.add_input(y.shape, tracer.dtype(y.dtype)), y.dtype)
            for y in results
        ]
        gradients = [
            x.new_zeros(x.shape) if dx is None else dx.sum_to_size(x.shape).to(x.dtype)
            for x, dx in zip(inputs, backward(*given), strict=True)
        ]
        scope.graph.set_outputs([tracer.read(dx) for dx in gradients])
    tracer.ungraded.clear()
    values += scope.borrowed.values()
    outputs = tracer.add("WithGradient", values, len(results), graph=scope.graph.id)
    return [
        tracer.laid_out(value, Layout.of(y), tracer.scope, graded=True)
        for value, y in zip(outputs, results, strict=True)
    ]


def add_hooks(tracer: Tracer, x: torch.Tensor, hooks: Sequence[Callable[..., Any]]) -> None:
    """The gradient from the later uses of `x` passes through each hook in turn."""

    def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
        for hook in hooks:
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        return [gradient]

    attach_functions(tracer)
    if tracer.needs_gradient(x):
        [alias] = with_backward(tracer, [x], [x], backward)
        with torch.enable_grad():
            tracer.write(x, tracer.stand_in(alias, x.dtype))


def adopt_hooks(tracer: Tracer, model: torch.nn.Module) -> None:
    """Takes over the hooks that were registered before the capture."""
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise error(
                f"the backward hook of module '{name}' cannot be compiled; call register_hook on "
                "a tensor in forward(), or write a torch.autograd.Function"
            )
    for name, weight in model.named_parameters():
        if weight._post_accumulate_grad_hooks:
            raise error(f"the post-accumulate hook of '{name}' cannot be compiled")
        if weight._backward_hooks:
            add_hooks(tracer, weight, list(weight._backward_hooks.values()))


def _rerun_checkpoint(tracer: Tracer, node: Any, results: list[StandIn]) -> list[Alias]:
    """Its backward would call PyTorch's autograd, so the function is captured again."""
    inputs = list(node.inputs)
    for position, edge in zip(node.tensor_indices, node.saved_tensors, strict=True):
        inputs[position] = edge
    again = node.run_function(*inputs)
    again = again if isinstance(again, tuple | list) else [again]
    return [tracer.alias(again[y.output_nr]) for y in results]


def _attach(tracer: Tracer, node: Any, results: list[StandIn]) -> list[Alias]:
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    inputs = [tracer.function_results.get(edge) for edge in edges]
    inputs = [getattr(edge[0], "variable", x) for edge, x in zip(edges, inputs, strict=True)]
    reached = [x is not None for x in inputs]

    def backward(*given: torch.Tensor) -> list[torch.Tensor | None]:
        gradients = [torch.zeros(like.shape, dtype=like.dtype) for like in node._input_metadata]
        for y, gradient in zip(results, given, strict=True):
            gradients[y.output_nr] = gradient
        returned = node.apply(*gradients)
        returned = returned if isinstance(returned, tuple) else (returned,)
        if len(returned) < len(node.needs_input_grad):
            raise error(f"{node.name()} must return a gradient, or None, for each input")
        wanted = [dx for dx, needed in zip(returned, node.needs_input_grad, strict=False) if needed]
        return [dx for dx, keep in zip(wanted, reached, strict=True) if keep]

    return with_backward(tracer, results, [x for x in inputs if x is not None], backward)


def attach_functions(tracer: Tracer) -> None:
    """Gives their backward to the results of each autograd.Function that has just returned.

    No op records itself for autograd during a capture, so only such a result has a `grad_fn`.
    """
    if not tracer.ungraded:
        return
    calls: dict[Any, list[StandIn]] = {}
    made, tracer.ungraded = tracer.ungraded, []
    for y in made:
        # A result with no elements has no gradient. PyTorch 2.11's checkpoint makes one, in a
        # function whose backward must never run.
        if y.grad_fn is not None and y.numel():
            calls.setdefault(y.grad_fn, []).append(y)
    for node, results in calls.items():
        with torch.enable_grad():
            attach = _rerun_checkpoint if node._forward_cls is CheckpointFunction else _attach
            for y, alias in zip(results, attach(tracer, node, results), strict=True):
                y.alias = alias
                tracer.function_results[node, y.output_nr] = y
