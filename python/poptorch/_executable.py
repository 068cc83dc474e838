"""One capture of a model, with the program that runs it and the checks that it is still right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from poptorch._args_parser import ArgsParser
from poptorch._program import Program
from poptorch._transfers import ShortCut, Transfers
from poptorch.poptorch_core import Error
from tremula.torch.capture import Capture
from tremula.torch.guards import Guards
from tremula.torch.sharing import share_elements

# What a call depends on besides its arguments and the model: whether it trains, autocast's type if
# that is on, and PyTorch's default type.
Context = tuple[bool, torch.dtype | None, torch.dtype]


class Executable:
    def __init__(
        self,
        capture: Capture,
        guards: Guards,
        program: Program,
        inputs: ArgsParser.Args,
        context: Context,
        modes: list[bool],
    ) -> None:
        """`inputs` have the shapes of a whole call's. `modes` are the modules' `training`."""
        self.capture, self.guards, self.inputs = capture, guards, inputs
        self.context, self.modes = context, modes
        examples = inputs.asPackedFlatTuple()
        is_plain = not inputs.kwargs and all(isinstance(x, Tensor) for x in inputs.args)
        self.tensor_count = len(examples)
        self.plain_count = len(examples) if is_plain else -1
        self._has_effects = bool(capture.effects)
        self.use(program)

    def use(self, program: Program) -> None:
        _refuse_shared_training(self.capture, program)
        self.transfers = Transfers(
            self.capture,
            self.inputs.asPackedFlatTuple(),
            program.options,
            program.anchors,
            program.weights,
            int(program.settings.syntheticDataMode),
        )
        self.program = program
        self.quickly: ShortCut | None = None
        self._bind(self.capture.tensors)

    def _bind(self, tensors: dict[str, Tensor]) -> None:
        program, sharing = self.program, self.capture.sharing
        apart = sharing.names() if sharing else ()
        self._is_bound = False
        program.weights.bind(program.variables, tensors, program.groupings, apart)
        self._is_bound = tensors is self.capture.tensors

    def follow_model(self) -> bool:
        """False if the model has changed in a way that needs a new capture."""
        self.quickly = None
        replacements = self.guards.check()
        if replacements is None:
            return False
        capture = self.capture
        if replacements:
            self._is_bound = False
            capture.tensors = {k: replacements.get(id(x), x) for k, x in capture.tensors.items()}
            capture.effects.replace(replacements)
        if not self._is_bound:
            if any(x.shape != self._shape(name) for name, x in capture.tensors.items()):
                return False
            self._bind(capture.tensors)
        return self.program.weights.prepare()

    def _shape(self, name: str) -> tuple[int, ...]:
        shape, grouping = self.capture.variables[name].shape, self.program.groupings.get(name)
        return (grouping.count, *shape) if grouping else shape

    def short_cut(self) -> ShortCut | None:
        """For plain inference. It does nothing, and gives None, if anything has changed."""
        holds, (_, autocast, dtype) = self.guards.as_one_test(), self.context
        if not holds or self.plain_count < 0 or autocast or self._has_effects:
            return None
        return self.transfers.short_cut(
            (holds, True),
            (torch.get_default_dtype, dtype),
            (torch._C._is_any_autocast_enabled, False),
            (self.program.weights.prepare, True),
        )

    def run(self, views: Sequence[Tensor], bindings: list[Any], arguments: Any) -> Any:
        """Takes what `transfers.send` gave, and the call's (args, kwargs)."""
        self.guards.is_spent = True
        if not self._has_effects:
            return self.transfers.pack(self.transfers.run(views, bindings))
        capture = self.capture
        with torch.inference_mode(False):
            carried = {
                name: capture.tensors[name].detach().clone() for name in capture.effects.carried
            }
        if carried:
            self._bind(capture.tensors | carried)
            self.program.weights.prepare()
        results = self.transfers.run(views, bindings)
        if carried:
            self.program.weights.fetch()
        capture.effects.apply(self.transfers.take_stored(), carried, arguments)
        return self.transfers.pack(results)


def _refuse_shared_training(capture: Capture, program: Program) -> None:
    """A tensor that is only read can share a trained weight's memory, if a call has one update."""
    written = {*program.trained, *capture.updated}
    for first, second, _ in capture.sharing.weights if capture.sharing else ():
        if first not in program.trained and second not in program.trained:
            continue
        clashes = {first, second} <= written or program.options.device_iterations > 1
        if clashes and share_elements(capture.tensors[first], capture.tensors[second]):
            raise Error(
                f"{first} and {second} share memory, so training one would change the other: tie "
                "weights by using one Parameter in both places, or clone() one of them"
            )
