"""A wrapper's executables: finding the one that is right for a call, or making it."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from poptorch._args_parser import ArgsParser
from poptorch._executable import Context, Executable
from poptorch._logging import logger
from poptorch._modes import Modes
from poptorch._optimizer_attributes import plan, structure_of
from poptorch._program import Program
from poptorch._tracing import Tracing
from poptorch.options import Options
from tremula._replicas import Grouping
from tremula.torch.capture import Capture

_MOST_KEPT = 4
_RECAPTURES_BEFORE_WARNING = 10


class Variants:
    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        modes: Modes,
        groupings: Mapping[str, Grouping],
        on_needed: Callable[[], object] | None,
    ) -> None:
        """`on_needed` is for the `Weights` of programs that train. It must not hold the wrapper."""
        self._model, self._options, self._modes = model, options, modes
        self._groupings, self._on_needed = groupings, on_needed
        self.kept: list[Executable] = []  # The last used comes first.
        self.compile_seconds = 0.0
        self._recaptures = 0

    def promote(self, executable: Executable) -> None:
        self.kept = [executable, *(x for x in self.kept if x is not executable)]

    def fetch(self) -> None:
        for executable in self.kept:
            executable.program.weights.fetch()

    def add(self, inputs: ArgsParser.Args, context: Context, optimizer: Any) -> Executable:
        """Captures the model. A program that is there for the same graph is taken over."""
        started, trains = time.perf_counter(), context[0]
        self.fetch()
        self._count_recapture()
        tracing = Tracing(self._model, self._options, trains, self._modes.by_id(), self._groupings)
        capture, guards = tracing.trace(inputs)
        inputs = inputs.clone()
        inputs.forEach(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
        settings = self._plan(capture, optimizer if trains else None)
        structure, kept = structure_of(settings), self.kept
        alike = (x for x in kept if structure_of(x.program.optimizer) == structure)
        former = next((x for x in alike if x.program.capture.digest == capture.digest), None)
        self.kept = [x for x in kept if x is not former]
        try:
            program = former.program if former else self._compile(capture, settings)
            executable = Executable(capture, guards, program, inputs, context, self._modes.flags)
        except BaseException:
            if former:
                self.kept = kept
                former.use(former.program)
            raise
        self.kept = [executable, *self.kept[: _MOST_KEPT - 1]]
        self.compile_seconds = time.perf_counter() - started
        return executable

    def recompile(self, executable: Executable, optimizer: Any) -> None:
        """For an optimizer of another kind, or with other parameters."""
        self.fetch()
        executable.use(self._compile(executable.capture, self._plan(executable.capture, optimizer)))

    def _plan(self, capture: Capture, optimizer: Any) -> Any:
        return optimizer and plan(optimizer, capture.variables, capture.tensors, self._groupings)

    def _compile(self, capture: Capture, settings: Any) -> Program:
        program = Program(capture, self._options, settings, self._groupings)
        if settings:
            program.weights.on_needed = self._on_needed
        return program

    def _count_recapture(self) -> None:
        self._recaptures += bool(self.kept)
        if self.kept and self._recaptures == _RECAPTURES_BEFORE_WARNING:
            logger.warning(
                "the model has been captured again %d times, which is slow; this time because %s. "
                "A value that often changes is best kept in a tensor",
                self._recaptures,
                self.kept[0].guards.cause or "the call differs",
            )
