"""SessionOptions, and what each option does here. docs/options.md is generated from this."""

import json
import operator
import os
import typing
from dataclasses import dataclass, field
from typing import Any

from popart import _enums as e
from popart import _settings as s
from popart._errors import popart_exception
from tremula._session import Overflow


@dataclass(kw_only=True)
class SessionOptions(s.Settings):
    _ALIASES: typing.ClassVar[dict[str, str]] = {
        "defaultPrefetchBufferingDepth": "defaultBufferingDepth",
        "prefetchBufferingDepthMap": "bufferingDepthMap",
        "serializedPoprithmsAnnealGraphsDir": "serializedPoprithmsShiftGraphsDir",
        "updatableBuffers": "updatableNamedBuffers",
    }

    _enableRngStateManagement: bool = False
    accumulateOuterFragmentSettings: s.AccumulateOuterFragmentSettings = field(
        default_factory=s.AccumulateOuterFragmentSettings
    )
    accumulationAndReplicationReductionType: e.ReductionType = e.ReductionType.Sum
    accumulationFactor: int = 1
    accumulatorTensorLocationSettings: s.TensorLocationSettings = field(
        default_factory=s.TensorLocationSettings
    )
    activationTensorLocationSettings: s.TensorLocationSettings = field(
        default_factory=s.TensorLocationSettings
    )
    aliasZeroCopy: bool = False
    autoRecomputation: e.RecomputationType = e.RecomputationType.NoRecompute
    autodiffSettings: s.AutodiffSettings = field(default_factory=s.AutodiffSettings)
    automaticLossScalingSettings: s.AutomaticLossScalingSettings = field(
        default_factory=s.AutomaticLossScalingSettings
    )
    batchSerializationSettings: s.BatchSerializationSettings = field(
        default_factory=s.BatchSerializationSettings
    )
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    cachePath: str = "session_cache"
    compileEngine: bool = True
    constantWeights: bool = True
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    createImplicitPipeliningFwdOnlyProgram: bool = False
    customCodeletCompileFlags: str = ""
    customCodelets: list[str] = field(default_factory=list)
    decomposeGradSum: bool = False
    defaultBufferingDepth: int = 1
    delayVarUpdates: bool = True
    disableGradAccumulationTensorStreams: bool = False
    disableOptimizerStateTensorStreams: bool = False
    dotChecks: set[str] = field(default_factory=set)
    dotOpNames: bool = False
    enableConstantFoldingOfMultipleConsumers: bool = True
    enableDistributedReplicatedGraphs: bool = False
    enableEfficientOverlapIOTopoCons: bool = False
    enableEngineCaching: bool = False
    enableExplicitMainLoops: bool = False
    enableFloatingPointChecks: bool = False
    enableFullyConnectedPass: bool = True
    enableGradientAccumulation: bool = False
    enableInplaceAmbiguityChecking: bool = False
    enableLoadAndOffloadRNGState: bool = False
    enableMergeExchange: bool = True
    enableNonStableSoftmax: bool = False
    enableOutlining: bool = True
    enableOutliningCopyCostPruning: bool = True
    enablePipelining: bool = False
    enablePrefetchDatastreams: bool = True
    enableReplicatedGraphs: bool = False
    enableSerializedMatmuls: bool = True
    enableStableNorm: bool = False
    enableStochasticRounding: bool = False
    enableSupportedDataTypeCasting: bool = True
    enableVariablesCaching: bool = True
    engineOptions: dict[str, str] = field(default_factory=dict)
    ensureFp32LossScaleTensor: bool = False
    executionPhaseSettings: s.ExecutionPhaseSettings = field(
        default_factory=s.ExecutionPhaseSettings
    )
    experimentalSettings: s.ExperimentalSettings = field(default_factory=s.ExperimentalSettings)
    explicitRecomputation: bool = False
    exportPoplarComputationGraph: bool = False
    exportPoplarVertexGraph: bool = False
    finalDotOp: int = 10000
    firstDotOp: int = 0
    gclOptions: dict[str, str] = field(default_factory=dict)
    globalReplicaOffset: int = 0
    globalReplicationFactor: int = 1
    groupHostSync: bool = False
    groupNormStridedChannelGrouping: bool = False
    hardwareInstrumentations: set[e.Instrumentation] = field(
        default_factory=lambda: {e.Instrumentation.Outer}
    )
    instrumentWithHardwareCycleCounter: bool = False
    kahnTieBreaker: str = "greedy"
    logDir: str = ""
    looseThresholdAtPeak: int = 8000
    lstmOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    meanAccumulationAndReplicationReductionStrategy: e.MeanReductionStrategy = (
        e.MeanReductionStrategy.Post
    )
    mergeVarUpdate: e.MergeVarUpdateType = e.MergeVarUpdateType.Off
    mergeVarUpdateMemThreshold: int = 1000000
    numIOTiles: int = 0
    optimizerStateTensorLocationSettings: s.TensorLocationSettings = field(
        default_factory=s.TensorLocationSettings
    )
    opxAliasChecking: bool = False
    opxModifyChecking: bool = False
    outlineSequenceBreakCost: float = 10000.0
    outlineThreshold: float = 1.0
    partialsTypeMatMuls: str = ""
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    replicatedCollectivesSettings: s.ReplicatedCollectivesSettings = field(
        default_factory=s.ReplicatedCollectivesSettings
    )
    replicatedGraphCount: int = 1
    reportOptions: dict[str, str] = field(default_factory=dict)
    scheduleNonWeightUpdateGradientConsumersEarly: bool = False
    separateCallOpPdfs: bool = True
    serializedPoprithmsShiftGraphsDir: str = ""
    stashAllTensorsInferencePipeline: bool = False
    strictOpVersions: bool = True
    subgraphCopyingStrategy: e.SubgraphCopyingStrategy = e.SubgraphCopyingStrategy.OnEnterAndExit
    swapLimitScheduler: int = 1000000000
    syntheticDataMode: e.SyntheticDataMode = e.SyntheticDataMode.Off
    tensorLocationSettingsOverride: dict[str, s.TensorLocation] = field(default_factory=dict)
    throwIfLog2ScaleTensorNotInRange: bool = True
    timeLimitScheduler: float = 1000000000.0
    transitiveClosureOptimizationThreshold: int = 100000
    updatableNamedBuffers: list[str] = field(default_factory=list)
    useHostCopyOps: bool = False
    useLoopCandidateCreator: bool = False
    virtualGraphMode: e.VirtualGraphMode = e.VirtualGraphMode.Off
    virtualGraphSplitRatios: list[float] = field(default_factory=list)
    weightTensorLocationSettings: s.TensorLocationSettings = field(
        default_factory=s.TensorLocationSettings
    )

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    def getAccumulationFactor(self) -> int:
        return self.accumulationFactor if self.enableGradientAccumulation else 1


IMPLEMENTED = {
    "accumulationAndReplicationReductionType": "Sums or averages gradients.",
    "accumulationFactor": "Micro-batches for each weight update.",
    "autoRecomputation": "Recomputes activations in the backward pass, to save memory.",
    "automaticLossScalingSettings": "Adjusts the loss scale while training.",
    "cachePath": "The kernel cache's folder, if `enableEngineCaching` is on.",
    "compileEngine": "When off, `prepareDevice` compiles nothing and the session cannot run.",
    "constantWeights": "When off, an inference session's weights can be rewritten.",
    "createImplicitPipeliningFwdOnlyProgram": "Lets a training session run its forward pass alone.",
    "disableOptimizerStateTensorStreams": "Leaves optimizer state out of checkpoints.",
    "dotChecks": "In `popxl`, the names at which `Ir.dot_checkpoint` writes a file.",
    "enableDistributedReplicatedGraphs": "Spreads replicas over processes.",
    "enableEngineCaching": "Turns `cachePath` on. Kernels are cached either way.",
    "enableFloatingPointChecks": "Stops at the first op that makes a NaN or an infinity.",
    "enableGradientAccumulation": "Turns `accumulationFactor` on.",
    "enableInplaceAmbiguityChecking": "Refuses in-place writes that have no order.",
    "enablePipelining": "Stages are checked, then run one after another.",
    "enableReplicatedGraphs": "Turns `replicatedGraphCount` on.",
    "enableStochasticRounding": "Rounds float16 and bfloat16 results up or down at random.",
    "engineOptions": (
        "`autoReport.*` saves a [profile](debugging.md). `debug.floatPointOpException` turns "
        "checks on. `debug.nanOverflowMode` makes an "
        "[overflow of float16](training.md#lower-precision) NaN."
    ),
    "globalReplicaOffset": "The first replica of this process.",
    "globalReplicationFactor": "Replicas in all processes.",
    "groupNormStridedChannelGrouping": "Puts channel c in group c modulo the group count.",
    "instrumentWithHardwareCycleCounter": "`getCycleCount` gives the last run's nanoseconds.",
    "logDir": "In `popxl`, the folder for the files of `Ir.dot_checkpoint`.",
    "meanAccumulationAndReplicationReductionStrategy": "A running mean, or one division.",
    "replicatedGraphCount": "Replicas in this process.",
    "syntheticDataMode": "Makes inputs on the device, and returns no anchors.",
    "throwIfLog2ScaleTensorNotInRange": "In `popxl`, stops at an 8-bit float's scale out of range.",
    "updatableNamedBuffers": "Weights that stay variables in an inference session.",
    "virtualGraphMode": "Placement is checked as on an IPU, and then costs nothing.",
}
_NO_CODELETS = "Write the op as a graph of existing ops."
_NO_POPLAR_GRAPH = "`tremula inspect` prints the compiled program."
REFUSED = {
    "customCodeletCompileFlags": _NO_CODELETS,
    "customCodelets": _NO_CODELETS,
    "experimentalSettings.customTransformApplierSettings": "Edit the graph from Python.",
    "exportPoplarComputationGraph": _NO_POPLAR_GRAPH,
    "exportPoplarVertexGraph": _NO_POPLAR_GRAPH,
}
_REPORTS = ("all", "outputExecutionProfile", "outputGraphProfile")
_AT_LEAST_ONE = (
    "accumulationFactor",
    "automaticLossScalingSettings.updatePeriod",
    "globalReplicationFactor",
    "replicatedGraphCount",
)


def check(options: SessionOptions) -> None:
    """Refuses options that need Poplar, and values that mean nothing."""
    for name, advice in REFUSED.items():
        if operator.attrgetter(name)(options):
            raise popart_exception(f"the option {name} needs Poplar, which is not here. {advice}")
    for name in _AT_LEAST_ONE:
        if (value := operator.attrgetter(name)(options)) < 1:
            raise popart_exception(f"the option {name} must be at least 1, not {value}")
    if options.partialsTypeMatMuls.lower() not in ("", "half", "float"):
        raise popart_exception(
            f"partialsTypeMatMuls must be 'half' or 'float', not {options.partialsTypeMatMuls!r}"
        )
    if options.accumulationAndReplicationReductionType == e.ReductionType.NoReduction:
        raise popart_exception("accumulationAndReplicationReductionType must be Sum or Mean")


def _engine_options(options: SessionOptions) -> dict[str, Any]:
    try:
        given = json.loads(os.environ.get("POPLAR_ENGINE_OPTIONS") or "{}")
        return options.engineOptions | given
    except (TypeError, ValueError):
        raise popart_exception("POPLAR_ENGINE_OPTIONS must hold a JSON object") from None


def for_compiler(options: SessionOptions) -> dict[str, Any]:
    """The arguments of the core's session that these options decide."""
    cache = options.cachePath if options.enableEngineCaching else None
    is_spread = options.enableDistributedReplicatedGraphs
    engine = _engine_options(options)
    switches = {key for key, value in engine.items() if str(value).lower() == "true"}
    is_profiled = any(f"autoReport.{key}" in switches for key in _REPORTS)
    checks = options.enableFloatingPointChecks or "debug.floatPointOpException" in switches
    overflow = Overflow.NAN if "debug.nanOverflowMode" in switches else Overflow.SATURATE
    return {
        "first_replica": options.globalReplicaOffset if is_spread else 0,
        "total_replicas": options.globalReplicationFactor if is_spread else None,
        "check_floating_point": checks,
        "float16_overflow": Overflow.INFINITY if checks else overflow,
        "stochastic_rounding": options.enableStochasticRounding,
        "refuse_ambiguous_writes": options.enableInplaceAmbiguityChecking,
        "cache_dir": cache or os.environ.get("POPART_CACHE_DIR"),
        "profile_dir": str(engine.get("autoReport.directory") or ".") if is_profiled else None,
    }


def set_path(options: SessionOptions, path: str, value: Any) -> None:
    """Sets an option by its dotted name."""
    parent, _, name = path.rpartition(".")
    setattr(operator.attrgetter(parent)(options) if parent else options, name, value)
