"""Captures one call of a model: its inputs, outputs, changes of state and loss."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tremula import _ir
from tremula.torch import gradients, modes, replay
from tremula.torch.errors import Error
from tremula.torch.inputs import InputLayouts, Inputs
from tremula.torch.rules.table import assign
from tremula.torch.structure import flatten, unflatten
from tremula.torch.tensors import StandIn, torch_dtype
from tremula.torch.tracer import Tracer


@dataclass
class Capture:
    """The forward pass, in the main graph of `module`. It pickles without any weights."""

    module: _ir.Module
    inputs: list[_ir.Tensor]
    variables: dict[str, _ir.Tensor]  # The parameters and buffers that the call used.
    updated: list[str]  # Those that it changes; the graph ends by assigning to them.
    outputs: list[_ir.Tensor]
    output_dtypes: list[torch.dtype]
    structure: Any
    changed_inputs: dict[int, _ir.Tensor]
    loss: _ir.Tensor | None
    loss_reduction: str
    callbacks: dict[tuple[str, bool], Callable[[int, memoryview], object]]
    layouts: InputLayouts = InputLayouts()  # noqa: RUF009

    def _with_tensors(self, change: Callable[[Any], Any]) -> dict[str, Any]:
        return vars(self) | {
            "inputs": [change(x) for x in self.inputs],
            "outputs": [change(x) for x in self.outputs],
            "variables": {name: change(x) for name, x in self.variables.items()},
            "changed_inputs": {index: change(x) for index, x in self.changed_inputs.items()},
            "loss": None if self.loss is None else change(self.loss),
        }

    def __getstate__(self) -> dict[str, Any]:
        return self._with_tensors(lambda x: x.id) | {"module": replay.record(self.module)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, tensors = replay.replay(*state["module"])
        vars(self).update(state, module=module)
        vars(self).update(self._with_tensors(tensors.__getitem__))


@contextlib.contextmanager
def _attributes_kept(model: torch.nn.Module) -> Iterator[list[tuple[torch.Tensor, StandIn]]]:
    """Takes stand-ins back out of the model, and then lists the buffers that they replaced."""
    tables: list[tuple[dict[str, Any], dict[str, Any], bool]] = []
    for module in model.modules():
        tables += [(t, dict(t), t is module._buffers) for t in (vars(module), module._buffers)]
    replaced: list[tuple[torch.Tensor, StandIn]] = []
    try:
        yield replaced
    finally:
        for table, before, holds_buffers in tables:
            for name in [name for name, item in table.items() if type(item) is StandIn]:
                if holds_buffers and before.get(name) is not None:
                    replaced.append((before[name], table[name]))
                if name in before:
                    table[name] = before[name]
                else:
                    del table[name]


def _final_loss(tracer: Tracer, outputs: list[_ir.Tensor]) -> _ir.Tensor:
    losses = list(tracer.losses)
    if not losses:
        raise Error(
            "a training model must compute a loss: call one of torch.nn's losses in forward(), "
            "or mark your own with poptorch.identity_loss"
        )
    losses = [loss for loss in losses if tracer.losses[loss][1]] or losses
    if len(losses) > 1:
        producers = filter(None, (loss.producer for loss in losses))
        inner = replay.ancestors([x for op in producers for x in op.inputs if x])
        losses = [loss for loss in losses if loss not in inner]
    if len(losses) > 1:
        returned = replay.ancestors(outputs)
        losses = [loss for loss in losses if loss in returned] or losses
    if len(losses) > 1:
        origins = [loss.producer.origin for loss in losses if loss.producer]
        raise Error(
            f"the model has {len(losses)} unrelated losses "
            f"({', '.join(f'{origin.file}:{origin.line}' for origin in origins)}); combine them, "
            "and pass the result to poptorch.identity_loss"
        )
    return losses[0]


def capture(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    training: bool = False,
    narrow: bool = True,
    in_memory_order: bool = False,
    before_op: Callable[[], object] | None = None,
) -> Capture:
    """No element of the arguments' tensors is read, and none of the weights."""
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    tracer = Tracer(state, training, narrow)
    graph = tracer.module.main
    examples, arguments = flatten((args, kwargs))
    inputs = Inputs(tracer, examples, in_memory_order=in_memory_order)
    with modes.intercepting(tracer):
        args, kwargs = unflatten(arguments, inputs.stand_ins)
        if training:
            gradients.adopt_hooks(tracer, model)
        hooked = {name: tracer.alias(state[name]).storage.value for name in tracer.variables}
        with _attributes_kept(model) as replaced:
            tracer.before_op = before_op
            results, structure = flatten(model(*args, **kwargs))
        tracer.before_op = None
        gradients.attach_functions(tracer)
        outputs = [tracer.read(y) for y in results]
        for buffer, value in [(b, tracer.copy(v, b.dtype)) for b, v in replaced]:
            if buffer.shape == value.shape:
                assign(buffer, value)

    finals = {name: tracer.alias(state[name]).storage.value for name in tracer.variables}
    updated = [name for name, first in (tracer.variables | hooked).items() if finals[name] != first]
    changed = inputs.changed()
    # A value that is a variable itself would show the assignments below.
    stale = {tracer.variables[name] for name in updated}
    copies = {
        x: tracer.add("Identity", [x])[0]
        for x in stale & {*outputs, *finals.values(), *changed.values()}
    }
    for name in updated:
        final = copies.get(finals[name], finals[name])
        graph.add_op("Assign", [tracer.variables[name], final], in_place=True)
    loss = _final_loss(tracer, outputs) if training else None
    return Capture(
        tracer.module,
        inputs.values,
        tracer.variables,
        updated,
        [copies.get(y, y) for y in outputs],
        [torch_dtype(y.dtype) for y in outputs],
        structure,
        {index: copies.get(x, x) for index, x in changed.items()},
        loss,
        tracer.losses[loss][0] if loss else "none",
        tracer.callbacks,
        inputs.layouts(),
    )
