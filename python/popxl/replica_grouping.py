"""Partitions of the replicas into groups of one size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import popart

if TYPE_CHECKING:
    from popxl.ir import Ir


def _members(assignment: Sequence[int]) -> list[list[int]]:
    """The replicas of each group, in the order the groups first appear."""
    groups: dict[int, list[int]] = {}
    for replica, group in enumerate(assignment):
        groups.setdefault(group, []).append(replica)
    return list(groups.values())


def _regular(replicas: int, stride: int, size: int) -> list[int]:
    return [r // (stride * size) * stride + r % stride for r in range(replicas)]


class ReplicaGrouping:
    """Says which replicas share a variable's value, or take part in one collective."""

    assignment: list[int]
    group_size: int
    num_groups: int
    _groups: list[list[int]]
    _ir: Ir
    _stride: int | None

    def __init__(self) -> None:
        raise RuntimeError("make a grouping with Ir.replica_grouping")

    @classmethod
    def _from_params(
        cls, ir: Ir, stride: int = 1, group_size: int | None = None
    ) -> ReplicaGrouping:
        replicas = ir.replication_factor
        if stride < 1 or replicas % stride:
            raise ValueError(f"a stride of {stride} does not divide {replicas} replicas")
        size = replicas // stride if group_size is None else group_size
        if size < 1 or replicas % (size * stride):
            raise ValueError(f"{replicas} replicas do not form groups of {size} at stride {stride}")
        return cls._from_assignment(ir, _regular(replicas, stride, size))

    @classmethod
    def _from_assignment(cls, ir: Ir, assignment: Sequence[int]) -> ReplicaGrouping:
        given = [int(group) for group in assignment]
        groups = _members(given)
        if len(given) != ir.replication_factor:
            raise ValueError(f"{given} needs an entry for each of {ir.replication_factor} replicas")
        if len({len(group) for group in groups}) > 1:
            raise ValueError(f"the groups of {given} differ in size")
        if any(given[group[0]] != number for number, group in enumerate(groups)):
            raise ValueError(f"the groups of {given} must be numbered 0, 1, 2... as they appear")
        made = object.__new__(cls)
        made._ir, made.assignment, made._groups = ir, given, groups
        made.num_groups, made.group_size = len(groups), len(groups[0])
        stride = groups[0][1] if made.group_size > 1 else 1
        made._stride = stride if given == _regular(len(given), stride, made.group_size) else None
        return made

    @property
    def is_const(self) -> bool:
        """Whether one stride describes it."""
        return self._stride is not None

    @property
    def stride(self) -> int:
        if self._stride is None:
            raise NotImplementedError(f"{self} has no single stride")
        return self._stride

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The coarsest grouping with one stride whose groups each lie within one of these."""
        if self.is_const:
            return self
        replicas = len(self.assignment)
        stride = min(b - a for group in self._groups for a, b in itertools.pairwise(group))
        for size in range(math.gcd(self.group_size, replicas // stride), 1, -1):
            finer = _regular(replicas, stride, size)
            pairs = set(zip(finer, self.assignment, strict=True))
            if replicas % (size * stride) == 0 and len(pairs) == replicas // size:
                return self._from_assignment(self._ir, finer)
        return self._from_assignment(self._ir, range(replicas))

    def transpose(self) -> ReplicaGrouping:
        """Groups the first members of these groups together, then the second, and so on."""
        places = [self._groups[group].index(r) for r, group in enumerate(self.assignment)]
        return self._from_assignment(self._ir, places)

    def _to_variable_settings(self, retrieval_mode: str | None = None) -> popart.VariableSettings:
        modes = popart.VariableRetrievalMode
        mode = modes.AllReplicas if retrieval_mode == "all_replicas" else modes.OnePerGroup
        return popart.VariableSettings(self.stride, self.group_size, mode)

    def __eq__(self, other: object) -> bool:
        same_ir = isinstance(other, ReplicaGrouping) and self._ir is other._ir
        return same_ir and self.assignment == vars(other)["assignment"]

    def __hash__(self) -> int:
        return hash(tuple(self.assignment))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        fields = (f"{key}={getattr(self, key)}" for key in ("stride", "group_size", "num_groups"))
        return f"ReplicaGrouping(num_replicas={len(self.assignment)}, {', '.join(fields)})"
