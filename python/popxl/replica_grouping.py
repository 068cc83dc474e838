"""Partitions of the replicas into groups of one size."""

from __future__ import annotations

import itertools
import math

import popart
from tremula._replicas import Grouping


class ReplicaGrouping:
    """Says which replicas share a variable's value, or take part in one collective."""

    _grouping: Grouping
    _ir: object

    def __init__(self) -> None:
        raise RuntimeError("make a grouping with Ir.replica_grouping")

    @classmethod
    def _wrap(cls, ir: object, grouping: Grouping) -> ReplicaGrouping:
        made = object.__new__(cls)
        made._ir, made._grouping = ir, grouping
        return made

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._grouping.assignment)

    @property
    def group_size(self) -> int:
        return self._grouping.size

    @property
    def num_groups(self) -> int:
        return self._grouping.count

    @property
    def is_const(self) -> bool:
        """Whether one stride describes it."""
        return self._grouping.stride is not None

    @property
    def stride(self) -> int:
        if self._grouping.stride is None:
            raise NotImplementedError(f"{self} has no single stride")
        return self._grouping.stride

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The coarsest grouping with one stride whose groups each lie within one of these."""
        if self.is_const:
            return self
        own, replicas = self._grouping, self._grouping.replicas
        stride = min(b - a for group in own.members for a, b in itertools.pairwise(group))
        for size in range(math.gcd(own.size, replicas // stride), 1, -1):
            if replicas % (size * stride) == 0:
                finer = Grouping.regular(replicas, stride, size)
                if len(set(zip(finer.assignment, own.assignment, strict=True))) == finer.count:
                    return self._wrap(self._ir, finer)
        return self._wrap(self._ir, Grouping.regular(replicas, size=1))

    @property
    def _pb_replica_grouping(self) -> ReplicaGrouping:
        """What libraries hand to a binding."""
        return self

    def transpose(self) -> ReplicaGrouping:
        """Groups the first members of these groups together, then the second, and so on."""
        return self._wrap(self._ir, self._grouping.transposed())

    def _to_variable_settings(self, retrieval_mode: str | None = None) -> popart.VariableSettings:
        modes = popart.VariableRetrievalMode
        mode = modes.AllReplicas if retrieval_mode == "all_replicas" else modes.OnePerGroup
        return popart.VariableSettings(self.stride, self.group_size, mode)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            return False
        return self._ir is other._ir and self._grouping == other._grouping

    def __hash__(self) -> int:
        return hash(self._grouping)

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        fields = (f"{key}={getattr(self, key)}" for key in ("stride", "group_size", "num_groups"))
        return f"ReplicaGrouping(num_replicas={len(self.assignment)}, {', '.join(fields)})"
