"""PopART's enumerations. Programs pass them as integers too, so the numbers are fixed."""

import enum as _enum


class _Numbered(_enum.Enum):
    def __index__(self) -> int:
        return int(self.value)


class BatchSerializationTransformContext(_Numbered):
    Fwd = Forward = 0
    Bwd = Backward = 1


class AccumulateOuterFragmentSchedule(_Numbered):
    Scheduler, Serial, OverlapCycleOptimized, OverlapMemoryOptimized = range(4)


class AdamMode(_Numbered):
    Adam, AdamNoBias, AdaMax, Lamb, LambNoBias = range(5)


class AdaptiveMode(_Numbered):
    AdaGrad, RMSProp, CenteredRMSProp, AdaDelta = range(4)


class AnchorReturnTypeId(_Numbered):
    Final, EveryN, All, Sum = range(4)


class AutodiffStitchStrategy(_Numbered):
    RecomputeMinimal, RecomputeAllNonInputs, AddFwdOutputs, SafeAddFwdOutputs = range(4)


class BatchSerializationBatchSchedule(_Numbered):
    Scheduler, Isomorphic, OverlapOnIo, OverlapOnCompute = range(4)


class BatchSerializationMethod(_Numbered):
    UnrollDynamic, UnrollStatic, Loop = range(3)


class CollectiveOperator(_Numbered):
    Add, Mean, Mul, Min, Max, LogicalAnd, LogicalOr, SquareAdd, Local = range(9)


class CommGroupType(_Numbered):
    All, Consecutive, Orthogonal, Ungrouped = range(4)


class DataType(_Numbered):
    UINT8, INT8, FLOAT8_143, FLOAT8_152, UINT16, INT16, INT32, INT64, UINT32 = range(9)
    UINT64, BOOL, FLOAT, FLOAT16, BFLOAT16, DOUBLE, COMPLEX64, COMPLEX128, STRING = range(9, 18)
    UNDEFINED = 18


class DeviceConnectionType(_Numbered):
    Always, OnDemand, Never = range(3)


class DeviceSelectionCriterion(_Numbered):
    First, Random = range(2)


class DeviceType(_Numbered):
    IpuModel, Cpu, Ipu, OfflineIpu, Sim = range(5)


class ExchangeStrategy(_Numbered):
    JustInTime, OverlapInnerLoop, OverlapLoops, OverlapStep = range(4)


class ExecutionPhaseIOSchedule(_Numbered):
    Preload, OnDemand = range(2)


class ExecutionPhaseSchedule(_Numbered):
    Interleaving, Batch, BatchClusteredIO = range(3)


class GradientTensorTrackingMethod(_Numbered):
    AllNonViewChangingGradientTensors, ConvAndMatmulGradients = range(2)
    GradientsOfUserSpecifiedTensors = 2


class InitType(_Numbered):
    NoInit, Zero = range(2)


class Instrumentation(_Numbered):
    Outer, Inner = range(2)


class IrSerializationFormat(_Numbered):
    JSON = 0


class MeanReductionStrategy(_Numbered):
    Running, Post = range(2)


class MergeVarUpdateType(_Numbered):
    Off, All, AutoLoose, AutoTight = range(4)


class PatternsLevel(_Numbered):
    NoPatterns, Minimal, Default, All = range(4)


class RecomputationType(_Numbered):
    NoRecompute, Standard, NormOnly, Pipeline, RecomputeAll = range(5)


class RecomputeType(_Numbered):
    Undefined, Checkpoint, Recompute, Recomputed = range(4)


class RecoveryAction(_Numbered):
    IPU_RESET, LINK_RESET, PARTITION_RESET, FULL_RESET = range(4)


class ReductionType(_Numbered):
    Sum, Mean, NoReduction = range(3)


class ReplicatedStreamMode(_Numbered):
    Broadcast, Replicate = range(2)


class ReplicatedTensorSharding(_Numbered):
    Off, On = range(2)


class SGDAccumulatorAndMomentum(_Numbered):
    Combined, Separate = range(2)


class ScatterReduction(_Numbered):
    Sum, Max, Min, Mul, NoReduction = range(5)


class SubgraphCopyingStrategy(_Numbered):
    OnEnterAndExit, JustInTime = range(2)


class SyncPattern(_Numbered):
    Full, SinglePipeline, ReplicaAndLadder = range(3)


class SyntheticDataMode(_Numbered):
    Off, Zeros, RandomNormal, RandomUniform = range(4)


class TensorRemapType(_Numbered):
    FwdBwdReverse, FwdBwd, Fwd = range(3)


class TensorStorage(_Numbered):
    OnChip, OffChip = range(2)


class TileSet(_Numbered):
    Compute, IO, Undefined = range(3)


class VariableRetrievalMode(_Numbered):
    OnePerGroup, AllReduceReplicas, AllReplicas = range(3)


class VirtualGraphMode(_Numbered):
    Off, Manual, Auto, ExecutionPhases = range(4)


class WeightDecayMode(_Numbered):
    Decay, L2Regularization = range(2)
