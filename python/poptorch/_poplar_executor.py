"""The wrapper that `inferenceModel` and `trainingModel` give."""

import contextlib
import datetime
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

import tremula
from poptorch import _optimizer_attributes, _saving, _wrapping, optim
from poptorch._args_parser import ArgsParser
from poptorch._blocks import module_repr
from poptorch._counters import Counters
from poptorch._executable import Context, Executable
from poptorch._groups import grouping_of
from poptorch._logging import logger
from poptorch._modes import Modes
from poptorch._optimizer_state import OptimizerLink, report
from poptorch._saving import FileName
from poptorch._utils import require
from poptorch._variants import Variants, weak_call
from poptorch.enums import CommGroupType, ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula._replicas import Grouping
from tremula.torch import modes
from tremula.torch.seeds import Stream
from tremula.torch.tracer import UNREGISTERED, active

_MISFIT: Any = object()  # An executable is not for this call, and has done nothing.
_PER_PROCESS = "_lock", "_watcher", "_modes", "_variants", "_executable", "_link"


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
        self._model = model
        self._training, self._optimizer = training, optimizer
        if not isinstance(options, Options | None):
            raise Error(f"options must be a poptorch.Options, not {type(options).__name__}")
        options = options or Options()
        if not training and options.Training.gradient_accumulation != 1:
            raise Error("an inference model has no gradients to accumulate: use deviceIterations")
        options._freeze()
        self._options = options.clone()
        if options.defaultOutputMode():
            self._options.outputMode(OutputMode.Final if training else OutputMode.All)
        self._args_parser = ArgsParser(model)
        self._unread: set[str] = set()
        self.per_replica_params: dict[str, tuple[CommGroupType, int, int]] = {}
        self._options._freeze()
        seed = options.random_seed if options.exists("random_seed") else None
        self._random = Stream(seed)
        self._has_default_optimizer = False
        self._set_up()
        self._user_model = model if user_model is None else user_model
        if training:
            self.setOptimizer(optimizer or optim.SGD(self._user_model.parameters(), lr=0.01))
            self._has_default_optimizer = optimizer is None
            self._watcher.watch_model(self._user_model)

    def _set_up(self) -> None:
        self._lock = threading.RLock()
        self._watcher = _wrapping.Watcher(self)
        self._modes = Modes(self._model, self._training)
        self._forget_executable()

    def _forget_executable(self) -> None:
        self._variants: Variants | None = None
        self._executable: Executable | None = None  # The last one used.
        self._link: OptimizerLink | None = None
        self._is_attached = self._dirty_host_weights = self._has_joined = False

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
        return {name: value for name, value in vars(self).items() if name not in _PER_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name != "_user_model"})
        self._set_up()
        self._user_model = state["_user_model"]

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

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of the model, and that of this wrapper's later calls."""
        with self._lock:
            self._user_model.train(mode)
            self._modes.take()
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
                context = self._context()
                result = self._try(self._compiled(), context, args, kwargs)
                return self._call_another(context, args, kwargs) if result is _MISFIT else result
        except tremula.Error as error:
            raise Error(str(error)) from None

    def _context(self) -> Context:
        """Under `eval()` and `no_grad` together, a training model only evaluates."""
        trains = self._training and (self._modes.flags[0] or torch.is_grad_enabled())
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return trains, autocast, torch.get_default_dtype()

    def _try(
        self, executable: Executable, context: Context, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        tensors, arguments = args, (args, kwargs)
        if kwargs or len(args) != executable.plain_count:
            call = self._args_parser.match(executable.inputs, args, kwargs)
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
        self._executable, session = executable, executable.program.session
        if not session.is_random:
            return executable.run(*sent, arguments)
        session.random_state = self._random.for_call()
        try:
            return executable.run(*sent, arguments)
        finally:
            self._random.state = session.random_state

    def _call_another(self, context: Context, args: Any, kwargs: dict[str, Any]) -> Any:
        variants, last = self._compiled_variants(), self._compiled()
        self._args_parser.match(last.inputs, args, kwargs)  # Raises if a shape has changed.
        variants.promote(last)
        for executable in variants.kept[1:]:
            if (result := self._try(executable, context, args, kwargs)) is not _MISFIT:
                return result
        executable = self._add_executable(self._args_parser(args, kwargs), context)
        if (result := self._try(executable, context, args, kwargs)) is _MISFIT:
            cause = executable.guards.cause or "its tensors changed"
            raise Error(f"the model could not run, as it changed while it was compiled: {cause}")
        return result

    def _start(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._require_online()
        if not self._executable:
            self.compile(*args, **kwargs)
        if not self._is_attached:
            self.attachToDevice()

    def _prepare_step(self, executable: Executable) -> None:
        link = self._sync_optimizer(executable)
        link.start_fresh_state(is_final=True)
        session = executable.program.session
        if session.transport and not self._has_joined:
            self._join_processes(executable)
        self._dirty_host_weights = True

    def _sync_optimizer(self, executable: Executable) -> OptimizerLink:
        if not self._link:
            fetch = weak_call(self, "copyWeightsToHostIfNeeded")
            self._link = OptimizerLink(self._optimizer, self._random, fetch)
        link, tensors, names = self._link, executable.capture.tensors, self._model.named_parameters
        if not link.is_synced(executable.program, tensors):
            self._follow_parameters()
            while not link.sync(executable.program, tensors, names):
                self._compiled_variants().recompile(executable, self._optimizer)
            weights = executable.program.weights
            if not weights.prepare():
                raise Error("the optimizer's state changed its shape or type in place")
            if weights.is_on_device:
                self._watcher.watch(weights.written())
        return link

    def _follow_parameters(self) -> None:
        """The default optimizer is for whatever parameters the model has."""
        if self._has_default_optimizer and self._optimizer:
            self._optimizer.param_groups[0]["params"][:] = self._user_model.parameters()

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

    def _require_online(self) -> None:
        online = self._options.connection_type != ConnectionType.Never
        require(online, "with an offline target or ConnectionType.Never a model can only compile")

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes, and those of the optimizer's settings."""
        require(self._executable, "getTensorNames needs a compiled model")
        program = self._compiled().program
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

    def _compiled(self) -> Executable:
        if not self._executable:
            raise Error("the model is not compiled, or has been destroyed")
        return self._executable

    def _compiled_variants(self) -> Variants:
        self._compiled()
        assert self._variants
        return self._variants

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and runs nothing."""
        inputs = self._args_parser(args, kwargs)
        with self._lock:
            if self._executable:
                logger.warning("the model is already compiled; destroy() it to compile it again")
            else:
                self._compile(inputs)

    def _compile(self, inputs: ArgsParser.Args) -> None:
        self._check_names()
        fetch = weak_call(self, "copyWeightsToHostIfNeeded")
        self._variants = Variants(self._model, self._options, self._modes, self._groupings(), fetch)
        had_modes = bool(self._modes.flags)
        try:
            self._modes.keep()
            with _translated():
                executable = self._add_executable(inputs, self._context())
                is_online = self._options.connection_type != ConnectionType.Never
                # Its `state_dict` is there from now on. PyTorch's own have none before a step.
                if (
                    is_online
                    and executable.context[0]
                    and isinstance(self._optimizer, optim.Optimizer)
                ):
                    self._sync_optimizer(executable).start_fresh_state(is_final=False)
        except BaseException:
            self._release_optimizer()
            self._forget_executable()
            if not had_modes:
                self._modes.forget()
            raise
        self._is_attached = is_online

    def _add_executable(self, inputs: ArgsParser.Args, context: Context) -> Executable:
        assert self._variants
        self._follow_parameters()
        is_first = not self._variants.kept
        self._executable = executable = self._variants.add(inputs, context, self._optimizer)
        if self._training:
            self._watcher.watch_model(self._user_model)
        if context[0]:
            self._check_optimizer_is_the_model_s(executable, is_first)
        return executable

    def _check_optimizer_is_the_model_s(self, executable: Executable, is_first: bool) -> None:
        """An optimizer may serve other models too, but then it should have all of this one."""
        assert self._optimizer
        held = {id(x): x for group in self._optimizer.param_groups for x in group["params"]}
        used = executable.capture.tensors
        own = {*map(id, self._model.parameters()), *map(id, used.values())}
        foreign = [x for key, x in held.items() if key not in own]
        missing = [name for name, x in used.items() if x.requires_grad and id(x) not in held]
        if foreign and missing:
            message = (
                f"the optimizer has a tensor of shape {list(foreign[0].shape)} that is no "
                f"parameter of the model, and lacks {missing[0]}: make the optimizer after the "
                "model's last change"
            )
            if is_first:
                raise Error(message)
            logger.warning("%s", message)

    def compilationTime(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self._compiled_variants().compile_seconds)

    def _check_names(self) -> None:
        known = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        for name in self._options._Popart.options.get("updatableNamedBuffers", ()):
            if name not in known:
                raise Error(f"updatableNamedBuffers has {name!r}, which the model does not")

    def _groupings(self) -> dict[str, Grouping]:
        replicas = self._options.replication_factor * self._options.Distributed.numProcesses
        found = {}
        for name, (kind, size, _) in self.per_replica_params.items():
            if kind != CommGroupType.All:
                grouping = found[name] = grouping_of(kind, size, replicas)
                shape, count = list(self._model.get_parameter(name).shape), grouping.count
                if shape[:1] != [count]:
                    raise Error(f"{name} is {shape}, but needs a row for each of {count} groups")
        return found

    def destroy(self) -> None:
        """Brings weights and optimizer state home, frees the executable and unwraps the model."""
        with self._lock:
            self.copyWeightsToHostIfNeeded()
            self._release_optimizer()
            if self._executable:
                self._modes.forget()
            self._forget_executable()
            if self._training:
                self._watcher.release(self, self._user_model)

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
        needed = self._dirty_host_weights
        if needed:
            self.copyWeightsToHost()
        return needed

    def copyWeightsToHost(self) -> None:
        with _translated():
            self._compiled_variants().fetch()
        self._dirty_host_weights = False

    def copyWeightsToDevice(self) -> None:
        self._send(None)

    def copyNamedBuffersToDevice(self) -> None:
        names = self._compiled().program.settings.updatableNamedBuffers
        if not names:
            raise Error("no buffers are listed by Options.updatableNamedBuffers")
        self._send(names)

    def _send(self, names: list[str] | None) -> None:
        """Also finds a write through a raw pointer, and gives all replicas the host's buffers."""
        with self._lock, _translated():
            for executable in self._compiled_variants().kept:
                executable.program.weights.touch(names)

    def _bring_all_home(self) -> None:
        self.copyWeightsToHostIfNeeded()
        if self._link:
            self._link.update_optimizer()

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
        if not self._training:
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
        if optimizer is not self._optimizer or not self._executable:
            _optimizer_attributes.warn_of_own_step(optimizer)
        if not self._executable and getattr(optimizer, "accum_type", None) == torch.float16:
            self._keep_running_mean(optimizer)
        with self._lock, _translated():
            if optimizer is not self._optimizer:
                self._release_optimizer()
                self._optimizer, self._has_default_optimizer = optimizer, False
            executable = self._executable
            is_ready = self._is_attached and executable and executable.context[0]
            if (
                executable
                and is_ready
                and isinstance(optimizer, optim.Optimizer)
                and executable.follow_model()
            ):
                self._sync_optimizer(executable).start_fresh_state(is_final=False)

    def _release_optimizer(self) -> None:
        if self._link:
            self._link.release()
            self._link = None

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
        executable = self._compiled()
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
        """Compiles this model, with its own options and optimizer, for a saved executable's inputs."""
        self._load(_saving.read(filename, with_model=False)[0])

    def _load(self, program: _saving.Program) -> None:
        if program.training != self._training:
            raise Error(f"the file is for {'training' if program.training else 'inference'}")
        if program.batches != self._options._batches_per_call():
            raise Error(f"the file is for options that make {program.batches} batches a call")
        own = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        for name, shape in program.weights.items():
            if name not in own and not name.startswith(UNREGISTERED):
                raise Error(f"the executable needs {name}, which the model does not have")
            if name in own and name not in program.groups and own[name].shape != shape:
                found = list(own[name].shape)
                raise Error(f"{name} has shape {found}, but the executable needs {list(shape)}")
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
