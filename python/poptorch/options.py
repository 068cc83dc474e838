"""How a model is compiled and run. docs/from-ipu.md says which options have an effect."""

import contextlib
import copy
import functools
import json
import os
from pathlib import Path
from typing import Any, Self

import torch

from poptorch import enums
from poptorch._logging import logger
from poptorch._options_impl import OptionsDict, checked
from poptorch._strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
    _IExecutionStrategy,
)
from poptorch._utils import require
from poptorch.enums import (
    CommGroupType,
    ConnectionType,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    SyncPattern,
)
from tremula import _processes

__all__ = [
    "Attribute",
    "ConfigFileError",
    "Options",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
    "TensorLocationSettings",
]


class ConfigFileError(Exception):
    """A line of a file given to `Options.loadFromFile` is wrong."""


class Attribute(contextlib.nullcontext[None]):
    """A scope that labels its ops for PopART's outliner and scheduler. It has no effect."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        super().__init__()
        for name, entries in kwargs.items():
            checked(entries, dict, name)


class _PopartOptions(OptionsDict):
    """Fields of `popart.SessionOptions`, by their dotted names. They are checked on compiling."""

    def __init__(self) -> None:
        super().__init__(instrumentWithHardwareCycleCounter=False, rearrangeAnchorsOnHost=False)

    @property
    def options(self) -> dict[str, Any]:
        return self._values

    def set(self, key: str, value: Any) -> Self:  # type: ignore[override]
        self.checkIsFrozen()
        self._values[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        self.set("patterns", checked(patterns, dict, "setPatterns"))
        return self.set("patterns_level", checked(level, int, "level"))

    def _merge(self, key: str, **entries: Any) -> None:
        self.set(key, self._values.get(key, {}) | entries)


class _JitOptions(OptionsDict):
    def traceModel(self, trace_model: bool) -> Self:
        """Deprecated. Models are always captured at the dispatcher."""
        if trace_model:
            raise ValueError("models cannot be traced by torch.jit: drop Jit.traceModel(True)")
        return self


class _PrecisionOptions(OptionsDict):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__()
        self._popart = popart_options

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Raises `poptorch.Error` at the first op that makes a NaN or an infinity."""
        self._popart.set("enableFloatingPointChecks", checked(enabled, bool, "this option"))
        return self

    def enableStochasticRounding(self, enabled: bool) -> Self:
        self._popart.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """Sums in products and convolutions are float32 either way."""
        name = {torch.float32: "float", torch.float16: "half"}.get(dtype)
        if not name:
            raise ValueError(f"partials are torch.float or torch.half, not {dtype}")
        self._popart.set("partialsTypeMatMuls", name)
        self._popart._merge("convolutionOptions", partialsType=name)
        return self

    def halfFloatCasting(self, half_float_casting: enums.HalfFloatCastingBehavior) -> Self:
        logger.warning("halfFloatCasting is deprecated: types are promoted as in PyTorch")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        if not isinstance(value, bool):
            raise ValueError(f"runningStatisticsAlwaysFloat takes a bool, not {value!r}")
        logger.warning("runningStatisticsAlwaysFloat is deprecated: buffers keep their own type")
        return self


class _TrainingOptions(OptionsDict):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )
        self._popart = popart_options

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """How many micro batches make one weight update."""
        return self.set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Whether the gradients of micro batches and replicas are averaged or summed."""
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"expected ReductionType.Mean or .Sum, not {reduction_type!r}")
        return self.set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        return self.set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        self._popart.set("automaticLossScalingSettings.enabled", enabled)
        return self

    def setConvolutionDithering(self, enabled: bool) -> Self:
        self._popart._merge("convolutionOptions", enableConvDithering=enabled)
        return self


class _DistributedOptions(OptionsDict):
    """Which of several processes this is. Under a launcher the defaults are right."""

    def __init__(self) -> None:
        index, count = _processes.place()
        super().__init__(num_distributed_processes=count, distributed_process_id=index)

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        return self.set(distributed_process_id=process_id, num_distributed_processes=num_processes)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        index, count = os.getenv(var_process_id, "0"), os.getenv(var_num_processes, "1")
        return self.configureProcessId(int(index), int(count))

    def disable(self) -> Self:
        return self.configureProcessId(0, 1)

    @property
    def processId(self) -> int:
        return int(self.distributed_process_id)

    @property
    def numProcesses(self) -> int:
        return int(self.num_distributed_processes)


class TensorLocationSettings(OptionsDict):
    """Where an IPU would keep a kind of tensor. There is one memory here, so it has no effect."""

    def _note(self, name: str, value: int, kind: type) -> Self:
        return self.createOrSet(**{name: int(checked(value, kind, name))})

    def minElementsForOffChip(self, min_elements: int) -> Self:
        return self._note("minElementsForOffChip", min_elements, int)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        return self._note("minElementsForReplicatedTensorSharding", min_elements, int)

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        self.deleteIfExists("onChip")
        return self if use is None else self._note("onChip", use, bool)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._note("useReplicatedTensorSharding", use, bool)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._note("useIOTilesToLoad", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._note("useIOTilesToStore", use, bool)


class _TensorLocationOptions(OptionsDict):
    def numIOTiles(self, num_tiles: int) -> Self:
        require(
            num_tiles in range(32, 193, 2), f"{num_tiles!r} I/O tiles: not one of 32, 34 .. 192"
        )
        return self.createOrSet(numIOTiles=num_tiles)

    def _locate(self, name: str, location: TensorLocationSettings) -> Self:
        return self.createOrSet(**{name: checked(location, TensorLocationSettings, name).toDict()})

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._locate("location_accumulator", location)


def _from_json(value: Any) -> Any:
    """Text such as "OutputMode.All" stands for that member."""
    kind, _, member = value.partition(".") if isinstance(value, str) else ("", "", "")
    return getattr(enums, kind).__members__.get(member, value) if kind in enums.__all__ else value


class Options(OptionsDict):
    """The settings of one model or loader. Setters return the object, so calls can be chained."""

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            anchored_tensors={},
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            auto_round_num_ipus=False,
            available_memory_proportion={},
            log_dir=".",
            max_repeat_logs=4,
        )
        self._popart = _PopartOptions()
        self._jit = _JitOptions()
        self._precision = _PrecisionOptions(self._popart)
        self._training = _TrainingOptions(self._popart)
        self._distributed = _DistributedOptions()
        self._tensor_locations = _TensorLocationOptions()
        self._execution_strategy: _IExecutionStrategy = PipelinedExecution()
        self._source_location_excludes = ["site-packages/torch", "site-packages/poptorch"]
        self._show_compilation_progress_bar = True
        self._relax_optimizer_checks = False
        self._module_namescope_enabled = True
        if cache := os.getenv("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        self.from_json(os.getenv("POPTORCH_DEFAULT_OPTIONS") or "{}")

    @property
    def Training(self) -> _TrainingOptions:
        return self._training

    @property
    def Precision(self) -> _PrecisionOptions:
        return self._precision

    @property
    def Distributed(self) -> _DistributedOptions:
        return self._distributed

    @property
    def TensorLocations(self) -> _TensorLocationOptions:
        return self._tensor_locations

    @property
    def Jit(self) -> _JitOptions:
        return self._jit

    @property
    def _Popart(self) -> _PopartOptions:
        return self._popart

    # Batching and results.

    def deviceIterations(self, device_iterations: int) -> Self:
        """How many batches one call of the model works through."""
        return self.set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        """How many copies of the model this process runs, each on its own part of the input."""
        return self.set(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Gives the replicas of each group the same part of the input."""
        size, kind = input_group_size, input_group_type
        if kind == CommGroupType.NoGrouping:
            size, kind = 1, CommGroupType.Consecutive
        if kind == CommGroupType.All:
            raise ValueError("inputs cannot be grouped by CommGroupType.All")
        if size < 1 or self.replication_factor % size:
            raise ValueError(f"{self.replication_factor} replicas make no groups of {size}")
        return self.set(input_group_size=size, input_cgt=kind)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self.set(broadcast_buffers=broadcast_buffers)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Which iterations' results a call returns."""
        period = output_return_period or 0
        periodic = checked(output_mode, OutputMode, "outputMode") == OutputMode.EveryN
        require(period > 0 or not periodic, "OutputMode.EveryN needs a period above 0")
        return self.set(output_mode=output_mode, output_return_period=period or 1)

    def defaultOutputMode(self) -> bool:
        return bool(self.output_mode == OutputMode.Default)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Self:
        """Keeps one of `getTensorNames()` for `getAnchoredTensor(short_name)`."""
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        anchor = [long_name, output_mode is None, output_mode, period]
        return self.set(anchored_tensors=self.anchored_tensors | {short_name: anchor})

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds the model's random ops, and PyTorch's own generator too."""
        self.createOrSet(random_seed=checked(random_seed, int, "randomSeed"))
        torch.manual_seed(random_seed)
        return self

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Runs on made-up inputs in place of those given."""
        return self._set_popart("syntheticDataMode", 2 if enabled else 0)

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """The buffers that `copyNamedBuffersToDevice` sends."""
        return self._set_popart("updatableNamedBuffers", buffers)

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keeps compiled kernels in this folder, in place of the user's own cache."""
        if path is not None:
            self._set_popart("cachePath", os.fspath(path))
        return self._set_popart("enableEngineCaching", path is not None)

    # Devices and placement.

    def setExecutionStrategy(self, strategy: _IExecutionStrategy) -> Self:
        self._execution_strategy = checked(strategy, _IExecutionStrategy, "setExecutionStrategy")
        return self

    def connectionType(self, connection_type: ConnectionType) -> Self:
        return self.set(connection_type=checked(connection_type, ConnectionType, "connectionType"))

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """The model can then be compiled and saved, but not run."""
        return self.connectionType(ConnectionType.Never).createOrSet(ipu_version=ipu_version)

    def useIpuModel(self, use_model: bool) -> Self:
        return self.createOrSet(use_model=use_model)

    def useIpuId(self, ipu_id: int) -> Self:
        return self.createOrSet(ipu_id=checked(ipu_id, int, "useIpuId"))

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self.set(auto_round_num_ipus=auto_round_num_ipus)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        return self.set(sync_pattern=checked(sync_pattern, SyncPattern, "syncPattern"))

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        given = available_memory_proportion
        require(all(key[:3] == "IPU" for key in given), f'keys are like "IPU0", not {list(given)}')
        return self.set(available_memory_proportion={int(k[3:]): v for k, v in given.items()})

    def enableStableNorm(self, enabled: bool) -> Self:
        """Norms always use the stable formula."""
        return self._set_popart("enableStableNorm", enabled)

    # Reports.

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        self._show_compilation_progress_bar = show
        return self

    def modelName(self, name: str) -> Self:
        return self.createOrSet(model_name=name)

    def logDir(self, log_dir: str) -> Self:
        return self.set(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        return self.set(max_repeat_logs=2**64 - 1 if max_lines is None else max_lines)

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        return self._set_popart("instrumentWithHardwareCycleCounter", log_cycle_count)

    def enableProfiling(self, profile_dir: str | None = None) -> Self:
        report = {"autoReport.all": "true", "autoReport.directory": profile_dir or "."}
        self._popart._merge("engineOptions", **report)
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Silences the warning about an optimizer's settings that are in the wrong place."""
        self._relax_optimizer_checks = relax
        return self

    def disableModuleNamescope(self) -> Self:
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        self._source_location_excludes = list(excludes)
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    # The object as a whole.

    def _set_popart(self, key: str, value: Any) -> Self:
        self._popart.set(key, value)
        return self

    def _batches_per_call(self) -> int:
        """How many micro batches the input of one call holds."""
        counts = (
            self.device_iterations,
            self.Training.gradient_accumulation,
            self.replication_factor,
        )
        require(min(counts) > 0, f"iterations, accumulation and replicas {counts} must be above 0")
        return int(counts[0] * counts[1] * counts[2] // self.input_group_size)

    def from_json(self, string: str) -> Self:
        """Calls the setters that a JSON object names, such as "Training.gradientAccumulation"."""
        for path, value in json.loads(string).items():
            setter: Any = functools.reduce(getattr, path.split("."), self)
            setter(*map(_from_json, value if isinstance(value, list) else [value]))
        return self

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Runs each line, such as `deviceIterations(4)`, as Python: trust the file as code."""
        text = Path(filepath).read_text(encoding="utf-8-sig")
        statements = []
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and line[0] != "#":
                source = "\n" * (number - 1) + "options." + line
                try:
                    statements.append(compile(source, filepath, "exec"))
                except SyntaxError as error:
                    raise ConfigFileError(f"{filepath}:{number}: {error.msg}: {line}") from None
        for statement in statements:
            exec(statement, {"options": self, "poptorch": __import__("poptorch"), "torch": torch})
        return self

    def toDict(self) -> dict[str, Any]:
        merged = self._execution_strategy.backendOptions() | self._values
        for part in self._popart, self._training, self._distributed, self._tensor_locations:
            merged |= part.toDict()
        return merged

    def clone(self) -> Self:
        """A deep copy that is not frozen."""
        return copy.deepcopy(self)
