"""The wrapper that `inferenceModel` and `trainingModel` give."""

import contextlib
import datetime
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

import tremula
from poptorch import _optimizer_attributes, _saving, _wrapping
from poptorch._args_parser import ArgsParser
from poptorch._blocks import module_repr
from poptorch._counters import Counters
from poptorch._executable import Executable
from poptorch._groups import groupings_of
from poptorch._logging import logger
from poptorch._modes import Modes
from poptorch._optimizer_state import report
from poptorch._runner import Runner, Training
from poptorch._saving import FileName
from poptorch._utils import load_geometric, require
from poptorch._variants import Variants
from poptorch.enums import CommGroupType, ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula._export import Exportable
from tremula.torch import modes
from tremula.torch.seeds import Stream
from tremula.torch.tracer import active


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except tremula.Error as error:
        raise Error(str(error)) from None


class _Groupable:
    """Stands for a parameter, and adds `replicaGrouping`."""

    def __init__(self, parameter: torch.Tensor, name: str, groupings: dict[str, Any]) -> None:
        self._parameter, self._name, self._groupings = parameter, name, groupings

    def replicaGrouping(
        self, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: int
    ) -> None:
        """Gives each group of `shards` replicas its own row of this parameter."""
        self._groupings[self._name] = comm_group_type, shards, variable_retrieval_mode

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameter, name)


class PoplarExecutor(Counters):
    """Call it as the model. The first call compiles it. Other attributes are the model's."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        training: bool,
        poptorch_version: str = "",
        optimizer: torch.optim.Optimizer | None = None,
        user_model: torch.nn.Module | None = None,
    ) -> None:
        self._model, self._training = model, training
        if not isinstance(options, Options | None):
            raise Error(f"options must be a poptorch.Options, not {type(options).__name__}")
        options = options or Options()
        if not training and options.Training.gradient_accumulation != 1:
            raise Error("an inference model has no gradients to accumulate: use deviceIterations")
        options._freeze()
        self._options = options.clone()
        if options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        load_geometric()
        self._args_parser = ArgsParser(model)
        self._unread: set[str] = set()
        self.per_replica_params: dict[str, tuple[CommGroupType, int, int]] = {}
        self._options._freeze()
        self._random = Stream(options.random_seed if options.exists("random_seed") else None)
        self._trainer = Training(model, optimizer, _wrapping.Watcher(self)) if training else None
        self._set_up()
        self._user_model = model if user_model is None else user_model
        if self._trainer:
            self.setOptimizer(self._trainer.optimizer)
            self._trainer.watcher.watch_model(model)

    def _set_up(self) -> None:
        self._lock = threading.RLock()
        self._modes = Modes(self._model, self._training)
        self._runner: Runner | None = None
        self._is_attached = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_user_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._user_model, name)
        if isinstance(value, torch.nn.Parameter) and not self._executable:
            return _Groupable(value, name, self.per_replica_params)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        is_ours = name in own or "_user_model" not in own or hasattr(type(self), name)
        if is_ours or not hasattr(self._user_model, name):
            super().__setattr__(name, value)
        else:
            setattr(self._user_model, name, value)

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again."""
        self._bring_all_home()
        modes = self._modes.by_name() if self._runner else None
        return vars(self) | {"_lock": None, "_runner": None, "_modes": modes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_up()
        if state["_modes"]:
            self._modes.take_named(state["_modes"])
        if self._trainer:
            self._trainer.watcher = _wrapping.Watcher(self)

    def __del__(self) -> None:
        if not sys.is_finalizing() and "_user_model" in vars(self) and self._training:
            with modes.suspended():
                self.destroy()

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    @property
    def _optimizer(self) -> torch.optim.Optimizer | None:
        return self._trainer.optimizer if self._trainer else None

    @property
    def _executable(self) -> Executable | None:
        return self._runner.executable if self._runner else None

    @property
    def _executable_inputs(self) -> ArgsParser.Args | None:
        return self._runner.executable.inputs if self._runner else None

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of the model, and that of this wrapper's later calls."""
        with self._lock:
            self._user_model.train(mode)
            self._modes.take()
            if self._runner:
                self._runner.forget_mode()
        return self

    def eval(self) -> Self:
        return self.train(False)

    # Running.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active():
            raise Error("a wrapper cannot be called by a model that is compiled: call its `model`")
        try:
            with self._lock:
                if not self._is_attached:
                    self._start(args, kwargs)
                return self._runner.call(args, kwargs)  # type: ignore[union-attr]
        except tremula.Error as error:
            raise Error(str(error)) from None

    def _start(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._require_online()
        if not self._runner:
            self.compile(*args, **kwargs)
        if not self._is_attached:
            self.attachToDevice()

    def _require_online(self) -> None:
        online = self._options.connection_type != ConnectionType.Never
        require(online, "with an offline target or ConnectionType.Never a model can only compile")

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes, and those of the optimizer's settings."""
        require(self._executable, "getTensorNames needs a compiled model")
        program = self._compiled().executable.program
        return [*program.names, *(report(program.optimizer) if program.optimizer else ())]

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchored = self._executable.transfers.anchored if self._executable else {}
        require(
            short_name in anchored, f"the last call anchored {list(anchored)}, not {short_name}"
        )
        return anchored[short_name]

    # Compiling.

    def isCompiled(self) -> bool:
        return self._executable is not None

    def _compiled(self) -> Runner:
        if self._runner is None:
            raise Error("the model is not compiled, or has been destroyed")
        return self._runner

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and runs nothing."""
        inputs = self._args_parser(args, kwargs)
        with self._lock:
            if self._executable:
                logger.warning("the model is already compiled; destroy() it to compile it again")
            else:
                self._compile(inputs)

    def _compile(self, inputs: ArgsParser.Args) -> None:
        model, options, reference = self._model, self._options, weakref.ref(self)
        known = dict(model.named_parameters()) | dict(model.named_buffers())
        for name in options._Popart.options.get("updatableNamedBuffers", ()):
            if name not in known:
                raise Error(f"updatableNamedBuffers has {name!r}, which the model does not")

        def fetch() -> None:
            if executor := reference():
                executor.copyWeightsToHostIfNeeded()

        groupings = groupings_of(model, self.per_replica_params, options)
        variants = Variants(model, options, self._modes, groupings, fetch)
        is_online = options.connection_type != ConnectionType.Never
        had_modes = bool(self._modes.flags)
        try:
            self._modes.keep()
            with _translated():
                parts = self._args_parser, variants, self._modes, self._random, self._trainer
                runner = Runner(model, *parts, fetch, inputs)
                if is_online:
                    runner.show_optimizer_state()
        except BaseException:
            if not had_modes:
                self._modes.forget()
            raise
        self._runner, self._is_attached = runner, is_online

    def _for_export(self) -> Exportable:
        with self._lock, _translated():
            return self._compiled().for_export()

    def compilationTime(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self._compiled().variants.compile_seconds)

    def destroy(self) -> None:
        """Brings weights and optimizer state home, frees the executable and unwraps the model."""
        with self._lock:
            self.copyWeightsToHostIfNeeded()
            if self._trainer:
                self._trainer.unlink()
                self._trainer.watcher.release(self, self._model)
            if self._runner:
                self._modes.forget()
            self._runner, self._is_attached = None, False

    # The device.

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def attachToDevice(self) -> None:
        """A call of a detached model attaches it."""
        self._compiled()
        self._require_online()
        if self._is_attached:
            raise Error("the model is attached already")
        self._is_attached = True

    def detachFromDevice(self) -> None:
        """Brings the weights home. The compiled program and its memory are kept."""
        self._compiled()
        if not self._is_attached:
            raise Error("the model is not attached")
        self.copyWeightsToHostIfNeeded()
        self._is_attached = False

    # Weights. Changes on either side are followed with no call of these.

    def copyWeightsToHostIfNeeded(self) -> bool:
        needed = self._trainer is not None and self._trainer.has_unfetched_steps
        if needed:
            self.copyWeightsToHost()
        return needed

    def copyWeightsToHost(self) -> None:
        with _translated():
            self._compiled().variants.fetch()
        if self._trainer:
            self._trainer.has_unfetched_steps = False

    def copyWeightsToDevice(self) -> None:
        self._send(None)

    def copyNamedBuffersToDevice(self) -> None:
        names = self._compiled().executable.program.settings.updatableNamedBuffers
        if not names:
            raise Error("no buffers are listed by Options.updatableNamedBuffers")
        self._send(names)

    def _send(self, names: list[str] | None) -> None:
        """Also finds a write through a raw pointer, and gives all replicas the host's buffers."""
        with self._lock, _translated():
            for executable in self._compiled().variants.kept:
                executable.program.weights.touch(names)

    def _bring_all_home(self) -> None:
        self.copyWeightsToHostIfNeeded()
        if self._trainer and self._trainer.link:
            self._trainer.link.update_optimizer()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads the model's weights. A dict that does not fit changes nothing."""
        own = self._user_model.state_dict(keep_vars=assign)
        tensors = {name: x for name, x in own.items() if isinstance(x, torch.Tensor)}
        before = tensors if assign else {name: x.clone() for name, x in tensors.items()}
        options = {"assign": True} if assign else {}
        try:
            return self._user_model.load_state_dict(state_dict, strict, **options)
        except RuntimeError:
            self._user_model.load_state_dict(before, strict=False, **options)
            raise

    # The optimizer and random numbers.

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Later steps use this optimizer, with the state that it has. Its settings are followed."""
        if not (trainer := self._trainer):
            raise Error("an inference model has no optimizer")
        _optimizer_attributes.check(optimizer)
        if not self._options._relax_optimizer_checks:
            for name in sorted(_optimizer_attributes.unread_names(optimizer) - self._unread):
                self._unread.add(name)
                logger.warning(
                    "%s is ignored where it is set: it belongs %s",
                    name,
                    "in param_groups" if name in optimizer.defaults else "on the optimizer itself",
                )
        _optimizer_attributes.require_plain_step(optimizer)
        if not self._executable and getattr(optimizer, "accum_type", None) == torch.float16:
            self._keep_running_mean(optimizer)
        with self._lock, _translated():
            if optimizer is not trainer.optimizer:
                trainer.unlink()
                trainer.optimizer = optimizer
            if self._runner and self._is_attached:
                self._runner.show_optimizer_state()

    def _keep_running_mean(self, optimizer: torch.optim.Optimizer) -> None:
        """A sum of gradients could overflow float16."""
        if not getattr(optimizer, "use_combined_accum", False):
            self._options._unfreeze()
            running = MeanReductionStrategy.Running
            self._options.Training.setMeanAccumulationAndReplicationReductionStrategy(running)
            self._options._freeze()

    @property
    def rng_state(self) -> list[int]:
        """The seed, and how many times it has been drawn from."""
        self._compiled()
        return list(self._random.started())

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._compiled()
        self._random.resume(*state[:2])

    # Files.

    def save(
        self, filename: FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the executable; with `export_model`, also all that `poptorch.load` needs."""
        executable = self._compiled().executable
        self._bring_all_home()
        program = _saving.Program(
            inputs=vars(executable.inputs),
            training=self._training,
            groups=self.per_replica_params,
            batches=self._options._batches_per_call(),
            random=self._random.state if save_rng_state else None,
            modes=self._modes.by_name(),
            weights={name: x.shape for name, x in executable.capture.variables.items()},
        )
        model = _saving.Model(self._user_model, self._optimizer, self._options)
        _saving.write(filename, program, model if export_model else None)

    def compileAndExport(
        self, filename: FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: FileName) -> None:
        """Compiles this model, with its own options and optimizer, for the saved inputs."""
        self._load(_saving.read(filename, with_model=False)[0])

    def _load(self, program: _saving.Program) -> None:
        if program.training != self._training:
            raise Error(f"the file is for {'training' if program.training else 'inference'}")
        if program.batches != self._options._batches_per_call():
            raise Error(f"the file is for options that make {program.batches} batches a call")
        program.require_weights_of(self._model)
        graph = program.graph
        with self._lock:
            self.destroy()
            self.per_replica_params.update(program.groups)
            self._modes.take_named(
                graph.modes(self._model, self._training) if graph else program.modes
            )
            self._compile(ArgsParser.Args(**program.inputs))
            if program.random:
                self._random.resume(*program.random)
