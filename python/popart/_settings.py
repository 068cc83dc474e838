"""The base of option classes, and the groups of options that SessionOptions holds."""

import dataclasses
import enum
import numbers
import typing
from dataclasses import dataclass, field
from typing import Any

from popart import _enums as e
from popart._groups import CommGroup

_ACCEPTED: dict[Any, Any] = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}


def _converted(kind: Any, value: Any) -> Any:
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container is dict and isinstance(value, dict):
        return {_converted(parts[0], k): _converted(parts[1], v) for k, v in value.items()}
    if container in (list, set) and isinstance(value, list | tuple | set | range):
        return container(_converted(parts[0], item) for item in value)
    if type(None) in parts:
        return value if value is None else _converted(parts[0], value)
    if container is None and issubclass(kind, enum.Enum) and isinstance(value, int):
        return kind(value)
    if container is None and isinstance(value, _ACCEPTED.get(kind, kind)):
        return kind(value) if kind in _ACCEPTED else value
    raise TypeError(f"{value!r} is not of type {kind.__name__}")


class NumIOTiles(int):
    """A number of tiles, for the option `numIOTiles`."""


class Settings:
    """A dataclass that refuses unknown names and values of the wrong type when they are set."""

    _ALIASES: typing.ClassVar[dict[str, str]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._ALIASES.get(name, name)
        known: dict[str, dataclasses.Field[Any]] = vars(type(self))["__dataclass_fields__"]
        if name not in known:
            raise AttributeError(f"{type(self).__name__} has no option '{name}'")
        try:
            super().__setattr__(name, _converted(known[name].type, value))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{type(self).__name__}.{name}: {error}") from None

    if not typing.TYPE_CHECKING:

        def __getattr__(self, name):
            return super().__getattribute__(self._ALIASES.get(name, name))


@dataclass(init=False)
class TensorLocation(Settings):
    storage: e.TensorStorage = e.TensorStorage.OnChip
    loadTileSet: e.TileSet = e.TileSet.Compute
    storageTileSet: e.TileSet = e.TileSet.Compute
    replicatedTensorSharding: e.ReplicatedTensorSharding = e.ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = field(default_factory=CommGroup)

    def __init__(self, *values: Any, **named: Any) -> None:
        names = [item.name for item in dataclasses.fields(self)]
        if len(values) > 1 and not isinstance(values[1], e.TileSet):
            del names[1:3]
        if len(values) > len(names):
            raise TypeError(f"TensorLocation takes {', '.join(names)}, not {values}")
        self.shardingDomain = CommGroup()
        for name, value in [*zip(names, values, strict=False), *named.items()]:
            setattr(self, name, value)


@dataclass(init=False)
class TensorLocationSettings(Settings):
    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __init__(
        self,
        location: TensorLocation | e.TensorStorage | None = None,
        minElementsForOffChip: int = 2,
        minElementsForReplicatedTensorSharding: int = 8192,
        storage: e.TensorStorage = e.TensorStorage.OnChip,
    ) -> None:
        is_whole = isinstance(location, TensorLocation)
        self.location = location if is_whole else TensorLocation(location or storage)  # type: ignore[assignment]
        self.minElementsForOffChip = minElementsForOffChip
        self.minElementsForReplicatedTensorSharding = minElementsForReplicatedTensorSharding


@dataclass
class AutomaticLossScalingSettings(Settings):
    enabled: bool = False
    toTrackTensors: list[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: e.GradientTensorTrackingMethod = (
        e.GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


@dataclass
class ReplicatedCollectivesSettings(Settings):
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


@dataclass
class BatchSerializationSettings(Settings):
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: e.BatchSerializationTransformContext = (
        e.BatchSerializationTransformContext.Fwd
    )
    method: e.BatchSerializationMethod = e.BatchSerializationMethod.UnrollDynamic
    batchSchedule: e.BatchSerializationBatchSchedule = e.BatchSerializationBatchSchedule.Isomorphic


@dataclass
class AutodiffSettings(Settings):
    stitchStrategy: e.AutodiffStitchStrategy = e.AutodiffStitchStrategy.RecomputeAllNonInputs


@dataclass
class ExecutionPhaseSettings(Settings):
    phases: int = 0
    stages: int = 2
    weightIOSchedule: e.ExecutionPhaseIOSchedule = e.ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: e.ExecutionPhaseIOSchedule = e.ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: e.ExecutionPhaseIOSchedule = e.ExecutionPhaseIOSchedule.OnDemand
    accumulatorIOSchedule: e.ExecutionPhaseIOSchedule = e.ExecutionPhaseIOSchedule.Preload
    schedule: e.ExecutionPhaseSchedule = e.ExecutionPhaseSchedule.Interleaving


@dataclass
class AccumulateOuterFragmentSettings(Settings):
    schedule: e.AccumulateOuterFragmentSchedule = e.AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: list[int] = field(default_factory=list)


@dataclass
class ExperimentalSettings(Settings):
    customTransformApplierSettings: dict[str, list[str]] = field(default_factory=dict)
    createHostTransferableTensorWithOffset: bool = False
