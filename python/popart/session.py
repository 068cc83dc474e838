"""InferenceSession and TrainingSession."""

from __future__ import annotations

import copy
import json
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from popart import _enums as e
from popart import _options
from popart._checkpoints import Header, Writer, header_of, is_state
from popart._dataflow import DataFlow
from popart._devices import DeviceInfo
from popart._errors import OutOfMemoryException as OutOfMemoryException
from popart._errors import popart_exception, popart_runtime_error, translate, translated
from popart._forward import Forward
from popart._groups import VariableSettings
from popart._logging import log
from popart._names import BROADCAST_KEY, PREFIXES, RECOMPUTE, SCALING_FACTOR, SCALING_PHASE
from popart._optimizers import SGD, Optimizer
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._source import ModelSource, Path, Source
from popart._stepio import IStepIO, Names, Port, PyWeightsIO, synthetic
from popart._weights import Weight, Weights
from popart.tensorinfo import InputShapeInfo, TensorInfo
from tremula import Error, _core, _step
from tremula._export import Exportable
from tremula._ir import Tensor
from tremula._session import Binding
from tremula._session import Session as Compiled
from tremula._step import Recompute, Returns, Role
from tremula._types import Array, require_fit

_RETURNS = {
    e.AnchorReturnTypeId.Final: Returns.FINAL,
    e.AnchorReturnTypeId.EveryN: Returns.EVERY_N,
    e.AnchorReturnTypeId.All: Returns.ALL,
    e.AnchorReturnTypeId.Sum: Returns.SUM,
}
_STATE = {"Accl1": Role.STATE1, "Accl2": Role.STATE2, "Accl3": Role.STATE3}
_STATE |= {"Step": Role.STEP_COUNT, "Accum": Role.ACCUMULATOR}
_ROLES = _STATE | {"Accl": Role.STATE1, "Gradient": Role.GRADIENT, "UpdatedVar": Role.UPDATED}
_ROLES |= {"Restored": Role.VALUE}
# These have their tensor's type. The others are float32 scalars, but for the statistics.
_SHAPED_ROLES = set(_ROLES.values()) - {Role.STEP_COUNT}
_LOSS_SCALES = {
    "finalLossScale": Role.LOSS_SCALE,
    "lossScaling_FLOAT": Role.FIXED_LOSS_SCALE,
    "lossScaling_FLOAT16": Role.FIXED_LOSS_SCALE,
    "Accum___autoLossScaleStats": Role.LOSS_SCALE_STATISTICS,
}
_SETTINGS = {
    "ScaledLearningRate0": Role.STEP_SIZE,
    "WeightDecayScaleFactor0": Role.DECAY_FACTOR,
    "LearningRate": Role.LEARNING_RATE,
    "WeightDecay": Role.WEIGHT_DECAY,
    "AdamBeta1": Role.BETA1,
    "AdamBeta2": Role.BETA2,
    "AdamEps": Role.EPSILON,
    "MaxWeightNorm": Role.MAX_WEIGHT_NORM,
}
_ROLES |= {f"Specific{key}": role for key, role in _SETTINGS.items()}
_SCALING_STATE = {SCALING_FACTOR: Role.LOSS_SCALE_FACTOR, SCALING_PHASE: Role.LOSS_SCALE_PHASE}
_RECOMPUTE = {
    e.RecomputationType.NoRecompute: Recompute.LISTED,
    e.RecomputationType.NormOnly: Recompute.NORMS,
    e.RecomputationType.Pipeline: Recompute.STAGES,
}


class Session:
    def __init__(
        self,
        fnModel: Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        if not isinstance(deviceInfo, DeviceInfo):
            raise popart_exception(
                f"a session needs a device from DeviceManager, not {deviceInfo!r}"
            )
        self._options = options = copy.deepcopy(userOptions) or SessionOptions()
        _options.check(options)
        self.dataFlow, self._device = copy.deepcopy(dataFlow), deviceInfo
        self.replicationFactor = (
            options.replicatedGraphCount if options.enableReplicatedGraphs else 1
        )
        self.accumulationFactor = options.getAccumulationFactor()
        self._reuses = patterns is None or patterns.InPlace
        self._compiled: Compiled | None = None
        self._cycles: int | None = None
        self._token, self._first_random_state = object(), (secrets.randbits(63), 0)
        self._needs_weights = False
        with translated():
            source, shapes = ModelSource(fnModel), inputShapeInfo or InputShapeInfo()
            self._forward = Forward(source, shapes, options, isinstance(self, TrainingSession))
            self._ipus = self._check_placement()
            self._anchors = [self._anchor(name) for name in dataFlow.anchors()]
            self._names = Names(source, dataFlow.anchors())
            self._step = self._make_step()
            self._weights = Weights(source, self._variables(), self._state_kind())
        self._checkpoints = Writer(source)
        self._resume_random_state(source)

    def _state_kind(self) -> str | None:
        return None

    def _check_placement(self) -> int:
        if self._options.virtualGraphMode == e.VirtualGraphMode.Off:
            if self._options.enablePipelining:
                raise popart_exception("pipelining needs virtualGraphMode to be Manual or Auto")
            return 1
        from popart import _placement

        return _placement.ipus_needed(self._forward, self._options)

    def _role(self, name: str) -> tuple[Tensor | None, Role]:
        return self._forward.tensor(name, "anchor"), Role.VALUE

    def _anchor(self, name: str) -> _step.Anchor:
        kind = self.dataFlow.art(name)
        return _step.Anchor(name, *self._role(name), _RETURNS[kind.id()], kind.rp())

    def _make_step(self, **training: Any) -> _step.Step:
        return _step.Step(
            self._forward.module,
            self._anchors,
            iterations=self.dataFlow.batchesPerStep(),
            accumulation=self.accumulationFactor,
            replicas=self._options.getGlobalReplicationFactor(),
            **training,
        )

    def _weight(self, variable: Tensor, owner: str) -> Weight:
        settings = self._forward.settings.get(owner) or VariableSettings()
        grouping = settings.grouping(self._options.getGlobalReplicationFactor())
        returns_all = settings.getRetrievalMode() == e.VariableRetrievalMode.AllReplicas
        return Weight(variable, grouping, returns_all, owner)

    def _variables(self) -> dict[str, Weight]:
        variables = self._forward.variables
        return {x: self._weight(self._step.variable(variables[x]), x) for x in variables}

    def _port(self, name: str, is_output: bool, dtype: Any, shape: Sequence[int]) -> Port:
        replicas, steps = self.replicationFactor, self.dataFlow.batchesPerStep()
        is_broadcast = not is_output and bool(self._forward.source.note(BROADCAST_KEY + name))
        leading = [steps, self.accumulationFactor, 1 if is_broadcast else replicas]
        if is_output and self.dataFlow.art(name).id().name in ("Final", "Sum"):
            leading = [replicas]
        elif is_output:
            leading[0] //= self.dataFlow.art(name).rp()
        return Port(name, dtype, tuple(shape), is_output, tuple(leading), replicas, is_broadcast)

    def _results(self) -> list[Tensor]:
        return [anchor.tensor for anchor in self._anchors if anchor.tensor]

    def _type(self, name: str) -> tuple[Any, Sequence[int]]:
        if name in self._weights.weights:
            variable = self._weights.weights[name].variable
            return variable.dtype, variable.shape
        tensor, role = self._role(name)
        if role == Role.LOSS_SCALE_STATISTICS:
            return np.dtype(np.int64), (2,)
        is_scalar = role not in _SHAPED_ROLES
        return (tensor.dtype, tensor.shape) if tensor and not is_scalar else (np.dtype("f4"), ())

    def getInfo(self, id: str) -> TensorInfo:
        return TensorInfo(*self._type(id))

    def getAllTensorIds(self) -> set[str]:
        names = {tensor.name for tensor in self._forward.module.main.tensors}
        return {*filter(self._forward.scope.get, names), *self._weights.weights}

    getTensorIds = getAllTensorIds

    def initAnchorArrays(self) -> dict[str, Array]:
        ports = (self._port(name, True, *self._type(name)) for name in self.dataFlow.anchors())
        return {port.name: np.zeros(port.whole_shape, port.dtype) for port in ports}

    def _compile(self, step: _step.Step, **changes: Any) -> Compiled:
        with translated():
            return Compiled(
                step.module,
                device=self._device.backend,
                replicas=self.replicationFactor,
                disabled_passes=() if self._reuses else ("reuse",),
                **_options.for_compiler(self._options) | changes,
            )

    def checkInplacingAmbiguity(self) -> None:
        self._compile(self._step, refuse_ambiguous_writes=True, profile_dir=None)

    def _ports_of(self, compiled: Compiled) -> list[Port]:
        return [self._port(x.name, x.is_output, x.dtype, x.shape) for x in compiled.streams]

    def prepareDevice(self, loadEngine: bool = True) -> None:
        needed = self._ipus * self.replicationFactor
        if self._device.type != e.DeviceType.Cpu and needed > self._device.numIpus:
            raise popart_exception(
                f"{self.replicationFactor} replica(s) of {self._ipus} virtual graph(s) need "
                f"{needed} IPUs, but the device has {self._device.numIpus}"
            )
        if not self._compiled and self._options.compileEngine:
            self._prepare()
        if loadEngine and self._device.connectionType != e.DeviceConnectionType.Never:
            self._device.attach()

    def _prepare(self) -> None:
        compiled = self._compile(self._step)
        log.info("compiled for %s: %d launches", compiled.device, compiled.launch_count)
        compiled.random_state = self._first_random_state
        self._weights.send(compiled)
        self._ports = self._ports_of(compiled)
        inputs = [port for port in self._ports if not port.is_output]
        if len(inputs) > 1 or not all(x.consumers for x in self._forward.module.main.inputs):
            used = self._forward.inputs_behind(self._results())
            for port in inputs:
                port.is_needed = port.name in used
        self._compiled = self._weights.device = compiled
        self._run: Callable[[tuple[Binding, ...]], None] = (
            self._timed_run if self._options.instrumentWithHardwareCycleCounter else compiled.run
        )

    def _timed_run(self, bindings: tuple[Binding, ...]) -> None:
        compiled, start = self._ready("run"), time.perf_counter_ns()
        compiled.run(bindings)
        self._cycles = time.perf_counter_ns() - start

    def getCycleCount(self, id: str = "") -> int:
        """The length of the last run in nanoseconds: the cycles of a 1 GHz clock."""
        if id:
            raise popart_exception(f"cycles are counted for a whole run, not for '{id}'")
        if self._cycles is None:
            raise popart_runtime_error(
                "getCycleCount needs instrumentWithHardwareCycleCounter, and a run"
            )
        return self._cycles

    def _ready(self, action: str) -> Compiled:
        if self._compiled is None:
            raise popart_runtime_error(
                f"call prepareDevice, with compileEngine on, before {action}"
            )
        self._device.attach()
        return self._compiled

    def _for_export(self) -> Exportable:
        compiled = self._ready("an export")
        if self._needs_weights:
            raise popart_runtime_error("call weightsFromHost before an export")
        self._weights.send(compiled)
        transfers = [math.prod(port.leading) for port in self._ports]
        return Exportable(self._step.module, compiled, transfers, self._step)

    def loadEngineAndConnectStreams(self) -> None:
        self._ready("loadEngineAndConnectStreams")

    def _bind(self, stepio: Any) -> tuple[Any, ...]:
        self._ready("run")
        if self._needs_weights:
            raise popart_runtime_error("call weightsFromHost before run: the device lacks weights")
        if not isinstance(stepio, IStepIO):
            raise TypeError(f"run takes a PyStepIO or a PyStepIOCallback, not {stepio!r}")
        mode = self._options.syntheticDataMode
        if mode == e.SyntheticDataMode.Off:
            return stepio._bind(self._ports, self._names, self._token)
        stepio._bound[self._token] = synthetic(self._ports, mode, self._first_random_state[0])
        return stepio._bound[self._token]

    def run(self, stepio: Any, debugName: Any = "") -> None:
        try:
            bindings = stepio._bound[self._token]
        except (KeyError, AttributeError):
            bindings = None
        if bindings is None:
            if isinstance(stepio, str):
                return self._run_program(stepio, debugName)
            bindings = self._bind(stepio)
        weights = self._weights
        try:
            if weights.unsent:
                weights.send(self._ready("run"))
            weights.runs += 1
            return self._run(bindings)
        except Error as error:
            raise translate(error) from None

    def _run_program(self, name: str, stepio: IStepIO) -> None:
        raise popart_exception(f"the session has no program called '{name}'")

    def weightsFromHost(self) -> None:
        self._weights.upload(self._ready("weightsFromHost"))
        self._needs_weights = False

    def weightsToHost(self) -> None:
        self._ready("weightsToHost")
        self._weights.download()

    copyDeviceWeightsToHost = weightsToHost

    def areHostWeightsInSync(self) -> bool:
        return all(weight.runs == self._weights.runs for weight in self._weights.weights.values())

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """Sessions never displace one another from a device, so there is nothing to note."""

    def updateEngineCache(self) -> None:
        """Compiling has already put the kernels in their cache."""

    def connectStreamToCallback(self, *values: Any) -> NoReturn:
        raise popart_exception("Poplar's streams are not here; use a PyStepIOCallback")

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        self._weights.read(weightsIo)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._weights.write(weightsIo)

    def modelToHost(self, fn: Path) -> None:
        with_state = not self._options.disableOptimizerStateTensorStreams
        header = Header(self._random_state(), self._state_kind() if with_state else None)
        self._checkpoints.save(fn, self._weights.for_checkpoint(with_state), header)

    def resetHostWeights(
        self,
        modelProtoOrFilename: Source,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        trains, options = isinstance(self, TrainingSession), self._options
        if options.constantWeights and not trains:
            raise popart_exception("the weights are compiled in; turn constantWeights off")
        source = ModelSource(modelProtoOrFilename)
        self._weights.reset(source, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._resume_random_state(source)
        self._needs_weights, self._token = trains, object()

    def updateExternallySavedTensorLocations(self, fromLocation: Path, toLocation: Path) -> None:
        """Copies the first file to the second, a new one, which the next checkpoint then uses."""
        self._checkpoints.move(fromLocation, toLocation)

    def setRandomSeed(self, seedValue: int) -> None:
        if not 0 <= int(seedValue) < 2**64:
            raise popart_exception(f"the seed {seedValue} is out of range for uint64")
        self._set_random_state((int(seedValue), 0))

    def _random_state(self) -> tuple[int, int]:
        return self._compiled.random_state if self._compiled else self._first_random_state

    def _set_random_state(self, state: tuple[int, int]) -> None:
        self._first_random_state = state
        if self._compiled:
            self._compiled.random_state = state

    def _resume_random_state(self, source: ModelSource) -> None:
        if (header := header_of(source)) and header.random_state:
            self._set_random_state(header.random_state)

    def getRandomSeed(self) -> int:
        """The seed from which the numbers that come next would also come."""
        seed, draws = self._random_state()
        return (seed + draws * _core.TRM_SEED_STEP) % 2**64

    def getRNGState(self) -> list[int]:
        """The seed and the number of draws, as 32-bit words. Synthetic data has none."""
        state = np.array(self._ready("getRNGState").random_state, "<u8").view("<u4")
        return state.tolist() if self._options.syntheticDataMode == e.SyntheticDataMode.Off else []

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        if not self.getRNGState():
            return
        if len(rngValue) != 4:
            raise popart_runtime_error(f"a random state has 4 words, not {len(rngValue)}")
        with translated():
            require_fit(np.array(rngValue), np.uint32, "the random state")
        seed, draws = np.array(rngValue, "<u4").view("<u8").tolist()
        self._set_random_state((seed, draws))

    def saveExecutable(
        self, path: Path, savePopartMetadata: bool = True, saveVariables: bool = True
    ) -> None:
        """Saves a checkpoint. Compiled code stays in the kernel cache, which loading draws on."""
        self.prepareDevice(loadEngine=False)
        path = os.path.expanduser(path)
        self.modelToHost(os.path.join(path, "model.onnx") if os.path.isdir(path) else path)

    def compileAndExport(self, filename: Path) -> None:
        self.saveExecutable(filename)

    def saveVariables(self, path: Path) -> None:
        self.saveExecutable(path)

    def loadExecutable(self, filename: Path) -> None:
        path, own = os.path.expanduser(filename), self._forward.source
        saved = ModelSource(os.path.join(path, "model.onnx") if os.path.isdir(path) else path)
        constants = own.initializers.keys() - self._weights.weights.keys()
        has_constants = all(x in saved.initializers or is_state(x) for x in constants)
        if saved.model.ops != own.model.ops or not has_constants:
            raise popart_exception(f"'{filename}' was exported from another model")
        self._weights.reset(saved, ignore_unknown=False)
        self._resume_random_state(saved)

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        compiled = self._ready("getSummaryReport")
        return (
            f"device: {compiled.device}\nthreads: {compiled.threads}\n"
            f"launches: {compiled.launch_count}\nworking bytes: {compiled.working_bytes}\n"
        )

    def getReport(self, *values: Any) -> NoReturn:
        raise popart_exception(
            "PopVision reports need Poplar; engineOptions['autoReport.all'] saves a profile"
        )

    getSerializedGraph = getReport

    def _serializeIr(self, format: e.IrSerializationFormat) -> str:
        def named(tensors: Sequence[Tensor | None]) -> list[dict[str, Any]]:
            return [{"index": i, "name": x.name} for i, x in enumerate(tensors) if x]

        def described(op: Any) -> dict[str, Any]:
            ends = {"inputs": named(op.inputs), "outputs": named(op.outputs)}
            return {"type": op.type, "name": op.origin.name, "attributes": op.attrs, **ends}

        main, *others = self._forward.module.graphs
        graphs = {"maingraph": main} | {f"{x.name}_{x.id}": x for x in others}
        listed = {name: [*map(described, graph.ops)] for name, graph in graphs.items()}
        return json.dumps(listed, default=lambda graph: f"{graph.name}_{graph.id}")


class InferenceSession(Session):
    """Runs a model."""

    @classmethod
    def fromIr(cls, ir: Any, deviceInfo: DeviceInfo, name: str = "fromIr") -> NoReturn:
        raise popart_exception("InferenceSession.fromIr is not supported; use popxl.Session")


class TrainingSession(Session):
    """Runs a model, differentiates `loss`, and updates the model's float initializers."""

    def __init__(
        self,
        fnModel: Source,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"training needs an optimizer such as popart.SGD, not {optimizer!r}")
        self._loss_name, self._optimizer = loss, copy.deepcopy(optimizer)
        self._forward_only: tuple[_step.Step, Compiled] | None = None
        self._has_shared = False
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)
        self._needs_weights = bool(self._forward.variables)

    def _state_kind(self) -> str | None:
        return self._optimizer._state_kind()

    def weightsFromHost(self) -> None:
        if not self._has_shared and self._ready("weightsFromHost").transport:
            self._share(None)
        super().weightsFromHost()

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Gives every process the host weights of process `rootRank`. All must call it."""
        transport = self._ready("broadcastWeights").transport
        if rootRank not in range(transport.processes if transport else 1):
            raise popart_exception(f"there is no process {rootRank} to broadcast from")
        if transport:
            self._share(rootRank * self.replicationFactor)

    def _share(self, replica: int | None) -> None:
        compiled = self._ready("weightsFromHost")
        with translated():
            self._weights.share(compiled, replica)
            if self._options.enableStochasticRounding:  # Replicas must round their weights alike.
                compiled.share_random_state()
        self._has_shared = True

    def _role(self, name: str) -> tuple[Tensor | None, Role]:
        if name not in self._forward.scope or "___" in name:
            if name in _LOSS_SCALES:
                return None, _LOSS_SCALES[name]
            for key, role in _ROLES.items():
                if name.startswith(PREFIXES[key]):
                    return self._forward.tensor(name.removeprefix(PREFIXES[key]), "anchor"), role
            plain = [x for x in self._forward.trained if x not in self._optimizer._specific]
            for key, role in _SETTINGS.items():
                if plain and name.startswith(PREFIXES[f"Default{key}"]):
                    return self._forward.trained[plain[0]], role
        is_updated = self.accumulationFactor == 1 and name in self._forward.trained
        return self._forward.tensor(name, "anchor"), Role.UPDATED if is_updated else Role.VALUE

    def _results(self) -> list[Tensor]:
        return [*super()._results(), self._forward.scope[self._loss_name]]

    def _for_core(self, optimizer: Optimizer) -> _step.Optimizer:
        for name in optimizer._specific:
            self._forward.tensor(name, "optimizer's weight")
        replicas, settings = self._options.getGlobalReplicationFactor(), self._forward.settings
        groups = {name: settings[name].grouping(replicas).assignment for name in settings}
        return optimizer._for_core(self._forward.trained, groups)

    def _loss_scaling(self) -> _step.LossScaling | None:
        settings = self._options.automaticLossScalingSettings
        if not settings.enabled:
            return None
        if self._optimizer._loss_scale.is_constant:
            raise popart_exception("automatic loss scaling needs a lossScaling that can change")
        method = settings.gradientTensorTrackingMethod
        return _step.LossScaling(
            settings.binEdgeLocation,
            settings.thresholdUpperCountProportion,
            settings.updatePeriod,
            method == e.GradientTensorTrackingMethod.ConvAndMatmulGradients,
            [self._forward.tensor(x, "tracked tensor") for x in settings.toTrackTensors or ()],
        )

    def _make_step(self, **training: Any) -> _step.Step:
        options, loss = self._options, self._forward.tensor(self._loss_name, "loss")
        if np.prod(loss.shape) != 1:
            raise popart_exception(
                f"the loss '{self._loss_name}' has shape {list(loss.shape)}, "
                "but must be a scalar tensor"
            )
        reduction = _step.Reduction.SUM
        if options.accumulationAndReplicationReductionType == e.ReductionType.Mean:
            strategy = options.meanAccumulationAndReplicationReductionStrategy
            is_running = strategy == e.MeanReductionStrategy.Running
            reduction = _step.Reduction.RUNNING_MEAN if is_running else _step.Reduction.MEAN
        if re.search(RECOMPUTE.encode(), self._forward.source.model.content()):
            from popart import _placement

            training["recomputed"], training["checkpoints"] = _placement.recomputation(
                self._forward
            )
        return super()._make_step(
            optimizer=self._for_core(self._optimizer),
            loss=loss,
            reduction=reduction,
            automatic_loss_scaling=self._loss_scaling(),
            recompute=_RECOMPUTE.get(options.autoRecomputation, Recompute.SEGMENTS),
            **training,
        )

    def _variables(self) -> dict[str, Weight]:
        weights = super()._variables()
        for key, role in _STATE.items():
            prefix = PREFIXES[
                "Accl" if key == "Accl1" and isinstance(self._optimizer, SGD) else key
            ]
            for name, tensor in self._forward.trained.items():
                if variable := self._step.state(tensor, role):
                    weights[prefix + name] = self._weight(variable, name)
        for name, role in _SCALING_STATE.items():
            if variable := self._step.state(None, role):
                weights[name] = self._weight(variable, "")
        return weights

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        old, new = self._optimizer._fixed(), optimizer._fixed()
        if difference := next((key for key in old if old[key] != new.get(key)), None):
            raise popart_exception(f"the new optimizer differs from the old in its {difference}")
        with translated():
            compiled = self._ready("updateOptimizerFromHost")
            self._step.set_optimizer(compiled, self._for_core(optimizer))

    def _run_program(self, name: str, stepio: IStepIO) -> None:
        is_there = self._options.createImplicitPipeliningFwdOnlyProgram
        if name != "implicitPipeliningFwdOnly" or not is_there:
            return super()._run_program(name, stepio)
        self._bind(stepio)
        if not self._forward_only:
            anchors = [
                x._replace(role=Role.VALUE) for x in self._anchors if x.name in self._forward.scope
            ]
            step = _step.Step(
                self._forward.module,
                anchors,
                iterations=self.dataFlow.batchesPerStep(),
                accumulation=self.accumulationFactor,
                replicas=self._options.getGlobalReplicationFactor(),
            )
            self._forward_only = step, self._compile(step)
        (step, compiled), trainer = self._forward_only, self._ready("run")
        self._weights.send(trainer)
        trainer.fetch()
        for tensor in self._forward.variables.values():
            for replica in range(self.replicationFactor):
                weight = trainer.weight(self._step.variable(tensor), replica)
                compiled.attach(step.variable(tensor), weight, replica)
        compiled.random_state = trainer.random_state
        with translated():
            compiled.run(stepio._bind(self._ports_of(compiled), self._names, (self._token, name)))
        compiled.fetch()
        self._weights.runs += 1
        trainer.random_state = compiled.random_state
