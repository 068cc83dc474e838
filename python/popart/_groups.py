"""Groups of replicas: those that a collective joins, and those that share a variable's value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

from popart._arguments import by_type
from popart._enums import CommGroupType, VariableRetrievalMode
from popart._errors import popart_exception
from tremula._replicas import Grouping


@dataclass
class CommGroup:
    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0

    def stride_and_size(self, replicas: int) -> tuple[int, int]:
        """How far apart a group's replicas are, and how many it has."""
        if self.type in (CommGroupType.All, CommGroupType.Ungrouped):
            return 1, replicas if self.type == CommGroupType.All else 1
        size = self.replicaGroupSize
        if size < 1 or replicas % size:
            raise popart_exception(f"{replicas} replicas do not divide into groups of {size}")
        return 1 if self.type == CommGroupType.Consecutive else replicas // size, size


class VariableSettings:
    """Takes a CommGroup, or a stride and a group size; then a VariableRetrievalMode."""

    _KEYWORDS: ClassVar[dict[str, type]] = {
        **dict.fromkeys(("sharedVariableDomain", "sharedVariableDomain_"), CommGroup),
        **dict.fromkeys(("mode", "retrievalMode", "retrievalMode_"), VariableRetrievalMode),
    }

    def __init__(self, *values: Any, stride: int = 0, groupSize: int = 0, **named: Any) -> None:
        sizes = [int(x) for x in (*values, stride, groupSize) if isinstance(x, Integral) and x]
        others = (x for x in values if not isinstance(x, Integral))
        given = by_type(self, self._KEYWORDS, others, named)
        if sizes and (len(sizes) != 2 or CommGroup in given):
            raise TypeError("VariableSettings takes a CommGroup, or both a stride and a group size")
        self._domain: CommGroup = given.get(CommGroup, CommGroup())
        self._mode = given.get(VariableRetrievalMode, VariableRetrievalMode.OnePerGroup)
        self._stride = sizes[0] if sizes else 0
        self._size: int = sizes[1] if sizes else self._domain.replicaGroupSize
        self.verify()

    def encoded(self) -> list[int]:
        return [self._domain.type.value, self._stride, self._size, self._mode.value]

    @classmethod
    def decoded(cls, kind: int, stride: int, size: int, mode: int) -> VariableSettings:
        group = (stride, size) if stride else (CommGroup(CommGroupType(kind), size),)
        return cls(*group, VariableRetrievalMode(mode))

    def verify(self) -> None:
        sized = self._domain.type in (CommGroupType.Consecutive, CommGroupType.Orthogonal)
        if sized and self._size < 1:
            raise popart_exception(f"a group of type {self._domain.type.name} needs a size")

    def getSharedVariableDomain(self) -> CommGroup:
        return self._domain

    def isUsingCommGroup(self) -> bool:
        return not self._stride

    def getCommGroupType(self) -> CommGroupType:
        return self._domain.type

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return VariableRetrievalMode(self._mode)

    def getGroupSize(self) -> int:
        return self._size

    def getStride(self, replicaCount: int = 0) -> int:
        return self._stride or (
            self._domain.stride_and_size(replicaCount)[0] if replicaCount else 0
        )

    def getRealGroupSize(self, replicaCount: int) -> int:
        return self._size if self._stride else self._domain.stride_and_size(replicaCount)[1]

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // self.getRealGroupSize(replicaCount)

    def getGroupRepresentative(self, group: int) -> int:
        stride = self._stride or (
            1 if self._domain.type == CommGroupType.Consecutive else group + 1
        )
        return group // stride * stride * self._size + group % stride

    def grouping(self, replicas: int) -> Grouping:
        try:
            return Grouping.regular(
                replicas, self.getStride(replicas), self.getRealGroupSize(replicas)
            )
        except ValueError as error:
            raise popart_exception(str(error)) from None

    def groups(self, replicaCount: int) -> list[list[int]]:
        return [list(members) for members in self.grouping(replicaCount).members]

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        returns_all = self._mode == VariableRetrievalMode.AllReplicas
        return replicaCount if returns_all else self.getGroupCount(replicaCount)

    def shapeOnReplica(self, full_shape: Sequence[int], replicaCount: int, name: str) -> list[int]:
        count = self.getGroupCount(replicaCount)
        if count > 1 and list(full_shape[:1]) != [count]:
            raise popart_exception(
                f"'{name}' has shape {list(full_shape)}, but needs a first axis of {count}: "
                "one value for each group of replicas"
            )
        return list(full_shape[count > 1 :])

    def shapeOnHost(self, replica_shape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.numReplicasReturningVariable(replicaCount)
        return [count] * (count > 1) + list(replica_shape)
