"""Captures one call of a model: its inputs, outputs, changes of state and loss."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tremula import _ir
from tremula.torch import gradients, modes, walks
from tremula.torch.effects import Arguments, Effects
from tremula.torch.inputs import InputLayouts, Inputs
from tremula.torch.layouts import Layout
from tremula.torch.loss import find_loss
from tremula.torch.reads import Reads
from tremula.torch.sharing import Sharing, Spans
from tremula.torch.structure import flatten, unflatten
from tremula.torch.symbols import Symbols
from tremula.torch.tracer import Tracer


@dataclass
class Capture:
    """The forward pass, in the main graph of `module`."""

    module: _ir.Module
    inputs: list[_ir.Tensor]
    variables: dict[str, _ir.Tensor]  # The real tensors that the call used, by name.
    tensors: dict[str, Tensor]  # Those tensors.
    updated: list[str]  # Those that it changes; the graph ends by assigning to them.
    inspected: list[Tensor]  # Real tensors whose values went into the making of the graph.
    outputs: list[_ir.Tensor]
    structure: Any
    changed_inputs: dict[int, _ir.Tensor]
    graded_changes: frozenset[int]  # Those of them that autograd must see.
    effects: Effects
    loss: _ir.Tensor | None
    callbacks: dict[tuple[str, bool], Callable[[int, memoryview], object]]
    seed: int | None  # Each call starts with `torch.manual_seed` of this.
    layouts: InputLayouts
    sharing: Sharing | None  # None if it does not matter, as nothing is written.

    @functools.cached_property
    def digest(self) -> bytes:
        """Equal for captures that one session can run."""
        stored = [x.value for x in self.effects.stored]
        results = [self.outputs, self.changed_inputs.values(), stored, [self.loss]]
        return walks.digest(self.module, [y for part in results for y in (*part, None)])


def capture(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    state: Mapping[str, Tensor],
    reads: Reads | None = None,
    training: bool = False,
    narrow: bool = True,
    in_memory_order: bool = False,
    symbols: Symbols | None = None,
    layouts: Sequence[Layout] | None = None,
    graded: Collection[int] = (),
) -> Capture:
    """No element of the arguments' tensors is read, and none of `state`, which names the weights.

    With `reads`, Python's state is left as it was, and the capture has the changes as effects.
    With `symbols`, the arguments' tensors may have other `layouts`, whose numbers are symbolic.
    Those that are `graded` need gradients, which come from the caller, so that there is no loss.
    """
    tracer, effects = Tracer(state, training or bool(graded), narrow, symbols), Effects()
    examples, form = flatten((args, kwargs))
    inputs = Inputs(tracer, examples, layouts, in_memory_order=in_memory_order, graded=graded)
    with modes.intercepting(tracer):
        copies = unflatten(form, inputs.stand_ins)
        if training:
            gradients.adopt_hooks(tracer, model)
        hooked = {name: tracer.alias(x).storage.value for name, x in tracer.tensors.items()}
        with reads or contextlib.nullcontext():
            if reads:
                arguments = Arguments(copies, (args, kwargs), reads)
                reads.follow(model, type(model).__name__)
            returned = model(*copies[0], **copies[1])
            gradients.attach_functions(tracer)
        results, structure = flatten(returned)
        outputs = [tracer.read(y) for y in results]
        if reads:
            effects.record(tracer, reads, arguments)

    loss = find_loss(tracer, outputs) if training else None
    finals = {name: tracer.alias(x).storage.value for name, x in tracer.tensors.items()}
    updated = [name for name, first in (tracer.variables | hooked).items() if finals[name] != first]
    changed = inputs.changed()
    stale = {tracer.variables[name] for name in updated}

    @functools.cache
    def kept(x: _ir.Tensor) -> _ir.Tensor:
        """A value that is a variable itself would show the assignments below."""
        return tracer.add("Identity", [x])[0] if x in stale else x

    outputs = list(map(kept, outputs))
    changed = {index: kept(x) for index, x in changed.items()}
    effects.stored = [x._replace(value=kept(x.value)) for x in effects.stored]
    for name, final in [(name, kept(finals[name])) for name in updated]:
        tracer.main.graph.add_op("Assign", [tracer.variables[name], final], in_place=True)
    assumed, sharing = inputs.layouts(), None
    if training or updated or changed:
        sharing = Spans(tracer.tensors).sharing(assumed.for_graph(examples))
    return Capture(
        module=tracer.module,
        inputs=inputs.values,
        variables=tracer.variables,
        tensors=tracer.tensors,
        updated=updated,
        inspected=list(tracer.inspected.values()),
        outputs=outputs,
        structure=structure,
        changed_inputs=changed,
        graded_changes=inputs.changed_with_gradients(),
        effects=effects,
        loss=loss,
        callbacks=tracer.callbacks,
        seed=tracer.seed,
        layouts=assumed,
        sharing=sharing,
    )
