"""Names for where a tensor is kept."""

import enum
from dataclasses import dataclass

from popart._internal.ir import ExecutionContext, TileSet

__all__ = [
    "ExecutionContext",
    "ReplicatedTensorSharding",
    "TensorLocation",
    "TensorStorage",
    "TileSet",
]


class TensorStorage(enum.Enum):
    OnChip = "OnChip"
    OffChip = "OffChip"


class ReplicatedTensorSharding(enum.Enum):
    On = "On"
    Off = "Off"


@dataclass(frozen=True)
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicated_tensor_sharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
