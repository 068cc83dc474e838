"""Loops and branches that stay in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula import _ir
from tremula.torch import gradients
from tremula.torch.symbols import raw
from tremula.torch.tracer import Tracer, active, current, error

Body = Callable[..., Any]


def as_list(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _require_tensors(role: str, items: Any) -> None:
    if not isinstance(items, list) or not all(isinstance(x, Tensor) for x in items):
        raise ValueError(f"{role} must be a list of tensors")


def _call(tracer: Tracer, body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = as_list(body(*inputs))
    if not all(isinstance(y, Tensor) for y in results):
        raise error("the body of a for_loop or cond must return tensors only")
    gradients.attach_functions(tracer)
    return results


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Runs `body` `count` times, each time on what it last returned. It is compiled once."""
    _require_tensors("for_loop's inputs", inputs)
    tracer = active()
    if not tracer:
        inputs = [x.clone() for x in inputs]
        for _ in range(count):
            inputs = as_list(body(*inputs))
        return inputs
    return _repeat(tracer, count, body, inputs)


def while_loop(
    goes_on: Body, body: Body, carried: Sequence[Tensor], others: Sequence[Any]
) -> tuple[Tensor, ...]:
    """PyTorch's. Both functions take the carried tensors, and then the others."""

    def step(_: Tensor, *state: Tensor) -> list[Tensor]:
        results = as_list(body(*state, *others))
        return [goes_on(*results, *others).reshape(()), *results]

    if not all(isinstance(x, Tensor) for x in carried):
        raise error("a while_loop that carries numbers is not supported")
    first = goes_on(*carried, *others).reshape(())
    return tuple(_repeat(current(), None, step, [first, *carried])[1:])


def _repeat(tracer: Tracer, count: int | None, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """With no count, it goes on while the first tensor is true."""
    gradients.attach_functions(tracer)
    values = [tracer.read(x) for x in inputs]
    with tracer.subgraph("for_loop") as scope:
        # Any of them may come to need a gradient in a later iteration.
        carried = [
            tracer.wrap(
                scope.graph.add_input(raw(v.shape), v.dtype), x.dtype, graded=tracer.training
            )
            for v, x in zip(values, inputs, strict=True)
        ]
        results = _call(tracer, body, carried)
        if [y.shape for y in results] != [x.shape for x in inputs]:
            raise error(
                f"the body of a for_loop is given shapes {[tuple(x.shape) for x in inputs]} and "
                f"must return the same, not {[tuple(y.shape) for y in results]}"
            )
        outputs = [tracer.read(y.to(x.dtype)) for x, y in zip(inputs, results, strict=True)]
        # Outer tensors that the body changes are carried too, with those borrowed before them.
        parameters = scope.graph.inputs[len(inputs) :]
        changed = [s.value != x for s, x in zip(scope.borrowed, parameters, strict=True)]
        persisting = list(scope.borrowed)[: len(changed) - [*changed[::-1], True].index(True)]
        outputs += [storage.value for storage in persisting]
        scope.graph.set_outputs(outputs)
    values += scope.borrowed.values()
    finals = tracer.add("Repeat", values, len(outputs), body=scope.graph, count=count)
    for storage, value, written in zip(persisting, finals[len(inputs) :], changed, strict=False):
        if written:
            storage.value, storage.known = value, False
    graded = any(map(tracer.needs_gradient, results))
    return [tracer.wrap(y, x.dtype, graded=graded) for x, y in zip(inputs, finals, strict=False)]


def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    """Runs one of two functions, which work on copies and return tensors of the same shapes."""
    _require_tensors("cond's then_inps", then_inps)
    _require_tensors("cond's else_inps", else_inps)
    tracer = active()
    if not tracer:
        body, inputs = (then_body, then_inps) if condition else (else_body, else_inps)
        return as_list(body(*(x.clone() for x in inputs)))
    gradients.attach_functions(tracer)
    values = [tracer.read(torch.as_tensor(condition).bool())]
    branches: dict[str, _ir.Graph] = {}
    graded = False
    for name, body, inputs in ("then", then_body, then_inps), ("else", else_body, else_inps):
        with tracer.subgraph(name) as scope:
            results = _call(tracer, body, inputs)
            scope.graph.set_outputs([tracer.read(y) for y in results])
            copies = {tracer.alias(x).storage for x in inputs}
            for storage, first in zip(scope.borrowed, scope.graph.inputs, strict=True):
                if storage.value != first and storage not in copies:
                    raise error(
                        "a branch of cond cannot change a tensor from outside it, such as a "
                        "buffer: return the new value, and assign it afterwards"
                    )
        values += scope.borrowed.values()
        branches[f"{name}_branch"] = scope.graph
        graded = graded or any(map(tracer.needs_gradient, results))
    outputs = tracer.add("If", values, len(results), **branches)
    return [tracer.wrap(v, y.dtype, graded=graded) for v, y in zip(outputs, results, strict=True)]
