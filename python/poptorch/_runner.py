"""A compiled model's calls: each finds or makes its executable, and brings that up to date."""

from collections.abc import Callable
from typing import Any

import torch

from poptorch import optim
from poptorch._args_parser import ArgsParser
from poptorch._executable import Context, Executable
from poptorch._logging import logger
from poptorch._modes import Modes
from poptorch._optimizer_state import OptimizerLink
from poptorch._variants import Variants
from poptorch._wrapping import Watcher
from poptorch.poptorch_core import Error
from tremula._export import Exportable
from tremula.torch.seeds import Stream, draw_seed

_MISFIT: Any = object()  # An executable is not for this call, and has done nothing.


class Training:
    """What a training model has besides, from when it is wrapped."""

    def __init__(self, model: torch.nn.Module, optimizer: Any, watcher: Watcher) -> None:
        self._model, self.watcher = model, watcher
        self.optimizer: Any = optimizer or optim.SGD(model.parameters(), lr=0.01)
        self._default: Any = None if optimizer else self.optimizer
        self.link: OptimizerLink | None = None
        self.has_unfetched_steps = False

    def follow_parameters(self) -> None:
        """The default optimizer is for whatever parameters the model has."""
        if self.optimizer is self._default:
            self.optimizer.param_groups[0]["params"][:] = self._model.parameters()

    def unlink(self) -> None:
        if self.link:
            self.link.release()
            self.link = None

    def mismatch(self, used: dict[str, torch.Tensor]) -> str | None:
        """An optimizer may serve other models too, but then it should have all of this one."""
        held = {id(x): x for group in self.optimizer.param_groups for x in group["params"]}
        own = {*map(id, self._model.parameters()), *map(id, used.values())}
        foreign = [x for key, x in held.items() if key not in own]
        missing = [name for name, x in used.items() if x.requires_grad and id(x) not in held]
        if not foreign or not missing:
            return None
        return (
            f"the optimizer has a tensor of shape {list(foreign[0].shape)} that is no parameter of "
            f"the model, and lacks {missing[0]}: make the optimizer after the model's last change"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"link": None, "watcher": None}


class Runner:
    def __init__(
        self,
        model: torch.nn.Module,
        parser: ArgsParser,
        variants: Variants,
        modes: Modes,
        random: Stream,
        training: Training | None,
        fetch: Callable[[], object],
        inputs: ArgsParser.Args,
    ) -> None:
        """Compiles for `inputs`. `fetch` brings the trained weights home."""
        self._model, self._parser, self.variants = model, parser, variants
        self._modes, self._random, self._training, self._fetch = modes, random, training, fetch
        self._has_joined = False
        self.executable = self._add(inputs, self._context())  # The last one used.

    def call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        last = self.executable
        if last.quickly and not kwargs and (results := last.quickly(args)) is not None:
            return last.transfers.pack(results)
        context = self._context()
        if (result := self._try(last, context, args, kwargs)) is not _MISFIT:
            return result
        self._parser.match(last.inputs, args, kwargs)  # Raises if a shape has changed.
        self.variants.promote(last)
        for executable in self.variants.kept[1:]:
            if (result := self._try(executable, context, args, kwargs)) is not _MISFIT:
                return result
        self.executable = self._add(self._parser(args, kwargs), context)
        if (result := self._try(self.executable, context, args, kwargs)) is _MISFIT:
            cause = self.executable.guards.cause or "its tensors changed"
            raise Error(f"the model could not run, as it changed while it was compiled: {cause}")
        return result

    def for_export(self) -> Exportable:
        """The last executable, with the model's and the optimizer's present values."""
        executable = self.executable
        if executable.modes != self._modes.flags or not executable.follow_model():
            raise Error("the model has changed since it was compiled: call it again first")
        if executable.capture.effects:
            raise Error("a model that changes Python's state as it runs cannot be exported")
        if executable.context[0]:
            self._sync_optimizer(executable).start_fresh_state(is_final=True)
        program = executable.program
        transfers = executable.transfers.by_stream(program.session.streams, program.anchors)
        return Exportable(program.step.module, program.session, transfers, program.step)

    def forget_mode(self) -> None:
        """Call it when the wrapper is given another."""
        for executable in self.variants.kept:
            executable.quickly = None

    def _context(self) -> Context:
        """Under `eval()` and `no_grad` together, a training model only evaluates."""
        trains = self._training is not None and (self._modes.flags[0] or torch.is_grad_enabled())
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return trains, autocast, torch.get_default_dtype()

    def _try(self, executable: Executable, context: Context, args: Any, kwargs: Any) -> Any:
        tensors, arguments = args, (args, kwargs)
        if kwargs or len(args) != executable.plain_count:
            call = self._parser.match(executable.inputs, args, kwargs)
            if call is None or len(call.tensors) != executable.tensor_count:
                return _MISFIT
            tensors, arguments = call
        if executable.context != context or executable.modes != self._modes.flags:
            return _MISFIT
        if not executable.follow_model():
            return _MISFIT
        if context[0]:
            self._prepare_step(executable)
        if (sent := executable.transfers.send(tensors)) is None:
            return _MISFIT
        self.executable, session = executable, executable.program.session
        if (seed := executable.capture.seed) is not None:
            torch.manual_seed(seed)
        if not session.is_random:
            if not self._training and not kwargs and seed is None:
                executable.quickly = executable.short_cut()
            return executable.run(*sent, arguments)
        session.random_state = self._random.for_call() if seed is None else (draw_seed(), 0)
        try:
            return executable.run(*sent, arguments)
        finally:
            self._random.state = session.random_state

    def _add(self, inputs: ArgsParser.Args, context: Context) -> Executable:
        training, is_first = self._training, not self.variants.kept
        if not training:
            return self.variants.add(inputs, context, None)
        training.follow_parameters()
        executable = self.variants.add(inputs, context, training.optimizer)
        training.watcher.watch_model(self._model)
        if context[0] and (message := training.mismatch(executable.capture.tensors)):
            if is_first:
                raise Error(message)
            logger.warning("%s", message)
        return executable

    def show_optimizer_state(self) -> None:
        """PopTorch's optimizers have a state once they are compiled; PyTorch's, after a step."""
        executable = self.executable
        is_own = self._training and isinstance(self._training.optimizer, optim.Optimizer)
        if is_own and executable.context[0] and executable.follow_model():
            self._sync_optimizer(executable).start_fresh_state(is_final=False)

    def _prepare_step(self, executable: Executable) -> None:
        assert self._training
        self._sync_optimizer(executable).start_fresh_state(is_final=True)
        if not self._has_joined and executable.program.session.transport:
            self._join_processes(executable)
        self._training.has_unfetched_steps = True

    def _sync_optimizer(self, executable: Executable) -> OptimizerLink:
        training, tensors = self._training, executable.capture.tensors
        assert training
        link = training.link or OptimizerLink(training.optimizer, self._random, self._fetch)
        training.link = link
        if not link.is_synced(executable.program, tensors):
            training.follow_parameters()
            while not link.sync(executable.program, tensors, self._model.named_parameters):
                self.variants.recompile(executable, training.optimizer)
            weights = executable.program.weights
            if not weights.prepare():
                raise Error("the optimizer's state changed its shape or type in place")
            if weights.is_on_device:
                training.watcher.watch(weights.written())
        return link

    def _join_processes(self, executable: Executable) -> None:
        """Starts every process from the first one's weights, optimizer state and seed."""
        weights, session = executable.program.weights, executable.program.session
        weights.share()
        weights.prepare()
        if session.is_random:
            session.random_state = self._random.started()
            session.share_random_state()
            self._random.resume(*session.random_state)
        self._random.follows_pytorch, self._has_joined = False, True
