"""Which tensors a step returns, and how often."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from popart._arguments import by_type
from popart._enums import AnchorReturnTypeId, ExchangeStrategy, ReplicatedStreamMode, TileSet
from popart._errors import popart_exception

_RETURN_TYPES = {kind.name.upper(): kind for kind in AnchorReturnTypeId}


class _Transfer:
    """The settings of a stream."""

    _KEYWORDS: ClassVar[dict[str, type]] = {
        "tileSet": TileSet,
        "exchangeStrategy": ExchangeStrategy,
    }

    def __init__(self, *values: Any, **named: Any) -> None:
        self._given = by_type(self, self._KEYWORDS, values, named)

    def tileSet(self) -> TileSet:
        return TileSet(self._given.get(TileSet, 0))

    def exchangeStrategy(self) -> ExchangeStrategy:
        return ExchangeStrategy(self._given.get(ExchangeStrategy, 0))


class InputSettings(_Transfer):
    # PopART spells the keyword without its p.
    _KEYWORDS: ClassVar = _Transfer._KEYWORDS | dict.fromkeys(
        ("replicatedStreamMode", "relicatedStreamMode"), ReplicatedStreamMode
    )

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return ReplicatedStreamMode(self._given.get(ReplicatedStreamMode, 1))


class AnchorReturnType(_Transfer):
    """ "All", "Final", "Sum", or "EveryN" with its period."""

    def __init__(
        self, anchorReturnTypeString: str, returnPeriod: Any = None, *values: Any, **named: Any
    ) -> None:
        if isinstance(returnPeriod, TileSet):
            returnPeriod, values = None, (returnPeriod, *values)
        super().__init__(*values, **named)
        if anchorReturnTypeString.upper() not in _RETURN_TYPES:
            raise popart_exception(
                f"{anchorReturnTypeString!r} is not an anchor type; use All, Final, Sum or EveryN"
            )
        self._id = _RETURN_TYPES[anchorReturnTypeString.upper()]
        has_period = returnPeriod is not None
        if has_period != (self._id == AnchorReturnTypeId.EveryN) or (
            has_period and returnPeriod < 1
        ):
            raise popart_exception("EveryN needs a period of at least 1, and no other type has one")
        self._period = operator.index(returnPeriod) if has_period else 1

    def id(self) -> AnchorReturnTypeId:
        return self._id

    def rp(self) -> int:
        return self._period


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        anchorIds: Iterable[str] = (),
    ) -> None:
        if not isinstance(anchorTensors, Mapping):
            kind = anchorReturnType or AnchorReturnType("All")
            anchorTensors = dict.fromkeys([*anchorTensors, *anchorIds], kind)
        self._anchors = dict(anchorTensors)
        for name, kind in self._anchors.items():
            if not isinstance(name, str) or not isinstance(kind, AnchorReturnType):
                raise TypeError(f"anchors map names to AnchorReturnTypes, not {name!r} to {kind!r}")
        self.setBatchesPerStep(batchesPerStep)

    def setBatchesPerStep(self, batchesPerStep: int) -> None:
        if batchesPerStep < 1:
            raise popart_exception(f"batchesPerStep must be at least 1, not {batchesPerStep}")
        for name, kind in self._anchors.items():
            if batchesPerStep % kind.rp():
                raise popart_exception(
                    f"anchor '{name}' has period {kind.rp()}, "
                    f"which does not divide {batchesPerStep} batches per step"
                )
        self._batches = operator.index(batchesPerStep)

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def nAnchors(self) -> int:
        return len(self._anchors)

    def isAnchored(self, name: str) -> bool:
        return name in self._anchors

    def art(self, name: str) -> AnchorReturnType:
        if name not in self._anchors:
            raise popart_exception(f"tensor '{name}' is not an anchor")
        return self._anchors[name]
