"""The wrapper that `inferenceModel` and `trainingModel` give."""

import contextlib
import datetime
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

import tremula
from poptorch import _optimizer_attributes, _saving, _wrapping, optim
from poptorch._args_parser import ArgsParser
from poptorch._blocks import module_repr
from poptorch._counters import Counters
from poptorch._executable import Executable
from poptorch._logging import logger
from poptorch._optimizer_state import OptimizerLink, plan
from poptorch._replicas import group_of_each
from poptorch._saving import FileName
from poptorch._tracing import trace
from poptorch._utils import require
from poptorch._wrapping import changes
from poptorch.enums import CommGroupType, ConnectionType, MeanReductionStrategy, OutputMode
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula.torch.capture import Capture


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except tremula.Error as error:
        raise Error(str(error)) from None


def _default_seed() -> int:
    """Follows `torch.manual_seed`, and takes no numbers from PyTorch's generator."""
    generator = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(2**62, (), generator=generator))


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
        self._forget_executable()
        self._model, self._user_model = model, model if user_model is None else user_model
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
        if training:
            self.setOptimizer(optimizer or optim.SGD(self._user_model.parameters(), lr=0.01))
            _wrapping.watch(self._user_model, self)

    def _forget_executable(self) -> None:
        self._executable: Executable | None = None
        self._attached: Executable | None = None
        self._link: OptimizerLink | None = None
        self._dirty_host_weights = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_user_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._user_model, name)
        if isinstance(value, torch.nn.Parameter) and not self._executable:
            return _Groupable(value, name, self.per_replica_params)
        return value

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles again."""
        self._bring_all_home()
        return vars(self) | dict.fromkeys(["_executable", "_attached", "_link"])

    def __del__(self) -> None:
        if not sys.is_finalizing() and vars(self).get("_training"):
            self.destroy()

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    # Running.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        executable = self._attached or self._start(args, kwargs)
        if self._training:
            if not executable.transfers.runs and executable.session.transport:
                self._join_processes()
            self._dirty_host_weights = True
            changes.count += 1
        elif self._seen != changes.count:
            self._follow_training()
        results = None if kwargs or len(args) != self._plain_count else executable.run(args)
        if results is None:
            results = executable.run(self._args_parser.match(self._executable_inputs, args, kwargs))
        if results is None:
            raise Error("the model was compiled for inputs with other strides or overlap")
        return executable.pack(results)

    def _start(self, args: Any, kwargs: dict[str, Any]) -> Executable:
        self._require_online()
        if not self._executable:
            self.compile(*args, **kwargs)
        if not self._attached:
            self.attachToDevice()
        return self._compiled()

    def _join_processes(self) -> None:
        assert self._link
        with _translated():
            self._link.share()
        self._fetch(self._compiled().weights)

    def _require_online(self) -> None:
        online = self._options.connection_type != ConnectionType.Never
        require(online, "with an offline target or ConnectionType.Never a model can only compile")

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes, and those of the optimizer's settings."""
        require(self._executable, "getTensorNames needs a compiled model")
        return [*self._compiled().names, *(self._link.settings() if self._link else ())]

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

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and runs nothing."""
        inputs = self._args_parser(args, kwargs)
        if self._executable:
            logger.warning("the model is already compiled; destroy() it to compile it again")
            return
        started = time.perf_counter()
        groups = self._replica_groups()
        with _translated():
            capture = trace(self._model, inputs, self._options, self._training, groups)
            inputs.forEach(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
            self._build(capture, inputs)
        self._compile_seconds = time.perf_counter() - started

    def compilationTime(self) -> datetime.timedelta:
        self._compiled()
        return datetime.timedelta(seconds=self._compile_seconds)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return dict(self._model.named_parameters()) | dict(self._model.named_buffers())

    def _replica_groups(self) -> dict[str, tuple[int, ...]]:
        replicas = self._options.replication_factor * self._options.Distributed.numProcesses
        found = {}
        for name, (kind, size, _) in self.per_replica_params.items():
            if kind != CommGroupType.All:
                groups = found[name] = tuple(group_of_each(kind, size, replicas))
                shape, count = list(self._model.get_parameter(name).shape), len(set(groups))
                if shape[:1] != [count]:
                    raise Error(f"{name} is {shape}, but needs a row for each of {count} groups")
        return found

    def _build(self, capture: Capture, inputs: ArgsParser.Args) -> None:
        tensors, groups, options = self._tensors(), self._replica_groups(), self._options
        for name in options._Popart.options.get("updatableNamedBuffers", ()):
            if name not in tensors:
                raise Error(f"updatableNamedBuffers has {name!r}, which the model does not")
        examples = inputs.asPackedFlatTuple()
        settings, sources = None, list[int]()
        if self._training:
            settings, sources = plan(self._optimizer, tensors, capture, groups)
        executable = Executable(capture, examples, options, settings, groups)
        for name, slot in executable.weights.items():
            if name not in tensors:
                raise Error(f"the executable needs {name}, which the model does not have")
            slot.check(name, tensors[name])
        seed = options.random_seed if options.exists("random_seed") else _default_seed()
        executable.session.random_state = seed % 2**64, 0
        plain = not inputs.kwargs and all(isinstance(x, torch.Tensor) for x in inputs.args)
        self._plain_count = len(examples) if plain else -1
        self._executable_inputs = inputs
        link = OptimizerLink(executable, tensors, sources) if self._training else None
        online = options.connection_type != ConnectionType.Never
        if link and online:
            link.use(self._optimizer)
            _wrapping.watch(self._user_model, self)
        self._executable, self._link = executable, link
        if online:
            self.attachToDevice()

    def destroy(self) -> None:
        """Brings weights and optimizer state home, frees the executable and unwraps the model."""
        self._bring_all_home()
        if self._link:
            self._link.release()
        self._forget_executable()
        if self._training:
            _wrapping.release(self._user_model, self)

    # The device.

    def isAttachedToDevice(self) -> bool:
        return self._attached is not None

    def attachToDevice(self) -> None:
        """Sends the host's weights. A call of a detached model attaches it."""
        executable = self._compiled()
        self._require_online()
        if self._attached:
            raise Error("the model is attached already")
        self.copyWeightsToDevice()
        self._attached = executable

    def detachFromDevice(self) -> None:
        """Brings the weights home. The compiled program and its memory are kept."""
        self._compiled()
        if not self._attached:
            raise Error("the model is not attached")
        self.copyWeightsToHostIfNeeded()
        self._attached = None

    # Weights.

    def copyWeightsToHostIfNeeded(self) -> bool:
        needed = self._dirty_host_weights
        if needed:
            self.copyWeightsToHost()
        return needed

    def copyWeightsToHost(self) -> None:
        self._fetch(self._compiled().changing_weights())

    def _fetch(self, names: Iterable[str]) -> None:
        executable, tensors = self._compiled(), self._tensors()
        self._dirty_host_weights = False
        if not self._attached:
            return
        changed = {name: tensors[name] for name in names}
        for name, tensor in changed.items():
            executable.weights[name].check(name, tensor)
            executable.weights[name].read_into(tensor)
        if self._training:
            changes.note(changed.values())

    def copyWeightsToDevice(self) -> None:
        """Needed after changing the weights of a compiled model by hand."""
        self._dirty_host_weights = False
        self._send(self._compiled().weights)
        self._seen = changes.count

    def copyNamedBuffersToDevice(self) -> None:
        """Sends only the buffers that `Options.updatableNamedBuffers` lists."""
        names = self._compiled().settings.updatableNamedBuffers
        if not names:
            raise Error("no buffers are listed by Options.updatableNamedBuffers")
        self._send(self._compiled().weights.keys() & names)

    def _send(self, names: Iterable[str]) -> None:
        slots, tensors = self._compiled().weights, self._tensors()
        for name in names:
            slots[name].check(name, tensors[name])
        for name in names:
            slots[name].write(tensors[name])

    def _follow_training(self) -> None:
        tensors = self._tensors()
        _wrapping.refresh(tensors.values())
        used = self._compiled().weights
        self._send([name for name in used if changes.stamps.get(tensors[name], 0) > self._seen])
        self._seen = changes.count

    def _bring_all_home(self) -> None:
        self.copyWeightsToHostIfNeeded()
        if self._link:
            self._link.fetch()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Loads the model's weights and sends them. A dict that does not fit changes nothing."""
        own = self._user_model.state_dict()
        before = {name: x.clone() for name, x in own.items() if isinstance(x, torch.Tensor)}
        try:
            result = self._user_model.load_state_dict(state_dict, strict)
        except RuntimeError:
            self._user_model.load_state_dict(before, strict=False)
            raise
        if self._training:
            changes.note(self._tensors().values())
        if self._attached:
            self.copyWeightsToDevice()
        return result

    # The optimizer and random numbers.

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Sends new settings, such as a scheduler's, or another optimizer of the same kind."""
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
        if self._link and self._options.connection_type != ConnectionType.Never:
            with _translated():
                self._link.use(optimizer)
        elif getattr(optimizer, "accum_type", None) == torch.float16:
            self._keep_running_mean(optimizer)
        self._optimizer = optimizer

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
        return list(self._compiled().session.random_state)

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._compiled().session.random_state = state[0] % 2**64, (*state, 0)[1]

    # Files.

    def save(
        self, filename: FileName, export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the executable; with `export_model`, also all that `poptorch.load` needs."""
        self._bring_all_home()
        program = {
            "capture": self._compiled().capture,
            "inputs": vars(self._executable_inputs),
            "training": self._training,
            "groups": self.per_replica_params,
            "batches": self._options._batches_per_call(),
            "random": self.rng_state if save_rng_state else None,
        }
        model = {"model": self._user_model, "optimizer": self._optimizer, "options": self._options}
        _saving.write(filename, program, model if export_model else None)

    def compileAndExport(
        self, filename: FileName, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: FileName) -> None:
        """Uses a saved executable with this model's weights, options and optimizer."""
        self._load(_saving.read(filename, with_model=False)[0])

    def _load(self, program: dict[str, Any]) -> None:
        if program["training"] != self._training:
            raise Error(f"the file is for {'training' if program['training'] else 'inference'}")
        if program["batches"] != self._options._batches_per_call():
            raise Error(f"the file is for options that make {program['batches']} batches a call")
        started = time.perf_counter()
        self._bring_all_home()
        self.per_replica_params.update(program["groups"])
        with _translated():
            self._build(program["capture"], ArgsParser.Args(**program["inputs"]))
        self._compile_seconds = time.perf_counter() - started
        if program["random"]:
            self.rng_state = program["random"]
