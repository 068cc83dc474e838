"""A function of tensors and numbers, with a bounded number of executables."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tremula
from tremula._errors import Code
from tremula._session import Call, new_tape, new_variants
from tremula.torch.autograd import CompiledFunction, hooks_saved_tensors, preserved
from tremula.torch.errors import Error, NotCompiled
from tremula.torch.executables import Executable, Inference, Options, Passes, Request, Training
from tremula.torch.recycling import Recycler
from tremula.torch.seeds import draw_seed
from tremula.torch.signatures import Signature, Varying

_log = logging.getLogger("tremula")
_MOST_SPARE_TAPES = 2
_LACKING = Code.UNSUPPORTED, Code.INVALID, Code.INTERNAL  # Not the machine's failures.


class Compiled:
    def __init__(
        self,
        function: Callable[..., Any],
        varying: Varying | None = None,
        options: Options | None = None,
        *,
        is_differentiable: bool = False,
    ) -> None:
        self.function, self._is_differentiable = function, is_differentiable
        self._varying, self._options = varying or Varying(), options or Options()
        self._variants = new_variants()
        self._executables: dict[int, Executable] = {}  # By their numbers as variants.
        self._kinds: dict[tuple[Any, ...], bytes] = {}  # A short name for each key that they have.
        self._takes_symbols = True
        self.compilations = 0
        self.lock = threading.RLock()
        self.provided: frozenset[int] | None = None  # As in the last backward pass.
        self.spare_tapes: list[object] = []
        self.recycler = Recycler()

    def __call__(self, *args: Any) -> Any:
        training = self._training(args) if self._is_differentiable else None
        try:
            with self.lock:
                executable, inputs = self.find(args, training)
                if isinstance(executable, Inference):
                    return executable.run(args, inputs)
                assert training
                return _Step(self, training, executable).forward(args, inputs)
        except tremula.Error as failure:
            raise Error(str(failure)) from None

    def _training(self, args: Sequence[Any]) -> Training | None:
        graded = [i for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
        if not graded or torch.is_inference_mode_enabled():
            return None
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return Training(frozenset(graded), torch.is_grad_enabled(), autocast, self.provided)

    def find(self, args: Sequence[Any], training: Training | None) -> tuple[Any, list[Tensor]]:
        """The call's executable, which has its sizes while the lock is held, and its inputs."""
        signature = Signature(args, self._varying)
        kind = self._kinds.get((signature.key, training)) or str(self.compilations).encode()
        call, number = Call(self._variants, kind, signature.given), 0
        while number := call.find(number):
            executable = self._executables.get(number)
            if executable and (inputs := executable.prepare(args, signature.floats)) is not None:
                return executable, inputs
        executable = self._compile(
            Request(self.function, args, signature, call, self._options, training)
        )
        inputs = executable.prepare(args, signature.floats)
        assert inputs is not None
        return executable, inputs

    def _compile(self, request: Request) -> Executable:
        self.compilations += 1
        make = Passes if request.training else Inference
        executable: Executable | None = None
        reason = None
        if self._takes_symbols and (request.signature.given or request.signature.floats):
            try:
                executable = make(request, varies=True)
            except NotCompiled:
                raise
            except Exception as failure:
                reason = str(failure)
        try:
            executable = executable or make(request, varies=False)
        except (Error, tremula.Error) as failure:
            is_lacking = getattr(failure, "code", Code.UNSUPPORTED) in _LACKING
            if not is_lacking or isinstance(failure, NotCompiled):
                raise
            raise NotCompiled(str(failure)) from None
        if reason is not None:
            self._takes_symbols = False
            _log.info("a graph is compiled again for each size and float, since: %s", reason)
        _log.debug("executable %d of a graph:\n%s", self.compilations, executable.session.guards)
        self._executables[executable.session.number] = executable
        self._executables.pop(executable.session.dropped, None)
        self._kinds = {each.key: each.kind for each in self._executables.values()}
        return executable


class _Step:
    """One call that needs gradients, from its forward pass until autograd lets go of it."""

    def __init__(self, owner: Compiled, training: Training, passes: Passes) -> None:
        self._owner, self._training, self._passes = owner, training, passes
        self._seed = draw_seed() if passes.session.is_random else 0
        self._tape: object = None

    def __del__(self) -> None:
        self._give_tape_back()

    def _take_tape(self) -> None:
        spares = self._owner.spare_tapes
        if self._passes.session.device != "cuda" and self._tape is None:
            self._tape = spares.pop() if spares else new_tape()

    def _give_tape_back(self) -> None:
        tape, self._tape = self._tape, None
        if tape is not None and len(self._owner.spare_tapes) < _MOST_SPARE_TAPES:
            self._owner.spare_tapes.append(tape)

    def forward(self, args: Sequence[Any], inputs: list[Tensor]) -> Any:
        passes = self._passes
        self._take_tape()
        results = passes.forward(inputs, self._seed, self._tape)
        if hooks_saved_tensors():
            self._give_tape_back()
        with torch.enable_grad():
            if passes.graded:
                held = (
                    [results[i] for i in passes.graded],
                    preserved(args, passes.layouts, passes.changed),
                    self._backward,
                )
                inputs = passes.inputs_of(args)
                _, *graded = CompiledFunction.apply(held, *(inputs[i] for i in passes.required))
                for position, y in zip(passes.graded, graded, strict=True):
                    results[position] = y
            return passes.finish(args, inputs, results)

    def _backward(self, args: list[Any], given: Sequence[Tensor | None]) -> list[Tensor | None]:
        owner, first, training = self._owner, self._passes, self._training
        pairs = zip(first.graded, given, strict=True)
        cotangents = {position: dy for position, dy in pairs if dy is not None}
        if not cotangents:
            return [None] * len(first.required)
        if (provided := frozenset(cotangents)) != first.provided:
            training = training._replace(provided=None if provided == first.guess else provided)
        try:
            with owner.lock:
                passes, inputs = owner.find(args, training)
                owner.provided = training.provided
                if passes is not first or self._tape is None:
                    self._take_tape()
                    passes.forward(inputs, self._seed, self._tape)
                gradients: list[Tensor | None] = passes.backward(
                    inputs, cotangents, self._tape, owner.recycler
                )
                return gradients
        except tremula.Error as failure:
            raise Error(str(failure)) from None
        finally:
            self._give_tape_back()
