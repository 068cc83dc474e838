"""The enumerations of the API. Their numbers are part of it."""

from enum import Enum, IntEnum

AutoStage = IntEnum("AutoStage", "SameAsIpu AutoIncrement", start=0)
CommGroupType = IntEnum("CommGroupType", "All Consecutive Orthogonal NoGrouping", start=0)
ConnectionType = IntEnum("ConnectionType", "Always OnDemand Never", start=0)
DataLoaderMode = IntEnum("DataLoaderMode", "Sync Async AsyncRebatched", start=0)
HalfFloatCastingBehavior = IntEnum(
    "HalfFloatCastingBehavior", "FloatDowncastToHalf HalfUpcastToFloat Default", start=0
)
Liveness = IntEnum(
    "Liveness",
    "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase",
    start=0,
)
MatMulSerializationMode = Enum(
    "MatMulSerializationMode",
    {
        "InputChannels": "input_channels",
        "ReducingDim": "reducing_dim",
        "OutputChannels": "output_channels",
        "Disabled": "none",
    },
)
MeanReductionStrategy = IntEnum("MeanReductionStrategy", "Running Post PostAndLoss", start=0)
MultiConvPlanType = IntEnum("MultiConvPlanType", "Parallel Serial", start=0)
OutputMode = IntEnum("OutputMode", "Final EveryN All Sum Default", start=0)
OverlapMode = Enum(
    "OverlapMode",
    {
        "NoOverlap": "no_overlap",
        "OverlapAccumulationLoop": "overlap_accumulation_loop",
        "OverlapDeviceIterationLoop": "overlap_device_iteration_loop",
    },
)
ReductionType = IntEnum("ReductionType", "Sum Mean NoReduction", start=0)
SharingStrategy = IntEnum("SharingStrategy", "SharedMemory FileSystem Fork ForkServer", start=0)
SyncPattern = IntEnum("SyncPattern", "Full SinglePipeline ReplicaAndLadder", start=0)
VariableRetrievalMode = IntEnum("VariableRetrievalMode", {"OnePerGroup": 0, "AllReplicas": 2})

__all__ = [name for name, kind in list(vars().items()) if getattr(kind, "__members__", None)]
