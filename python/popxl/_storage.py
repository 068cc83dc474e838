"""A variable's value on the host, and how it is laid out among the replicas."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tremula import _ir
from tremula._session import Session
from tremula._types import Array

if TYPE_CHECKING:
    from popxl.remote_buffer import RemoteBuffer
    from popxl.tensor import Variable


@dataclass(eq=False)
class Storage:
    """The value lives in `variable` itself, in `shard`, or in an entry of `buffer`."""

    variable: Variable
    host: Array  # One value for each group.
    buffer: RemoteBuffer | None = None
    offset: int = 0
    shard: _ir.Tensor | None = None
    shard_over: int | None = None  # Zero to work it out from the buffer; None if not sharded.
    replicas: Array | None = None  # One value for each replica, where all are retrieved.
    in_sync: bool = True  # No run has come after the last copy to or from the device.

    @property
    def target(self) -> _ir.Tensor:
        return self.buffer._variable() if self.buffer else self.shard or self.variable._handle

    def _entry(self, memory: Array) -> Array:
        return (memory[self.offset, ...] if self.buffer else memory).reshape(-1)

    def _shard_count(self) -> int:
        """Checks that the value fits where it lives, and gives the number of parts it is in."""
        x, buffer = self.variable, self.buffer
        if buffer is None:
            return self.shard_over or 1
        if not 0 <= self.offset < buffer.entries:
            raise ValueError(f"{x} is at offset {self.offset} of {buffer.entries} entries")
        size, group = math.prod(buffer.tensor_shape), x.replica_grouping.const_rg.group_size
        if self.shard_over is None:
            counts = [1] if size == x.nelms else []
        elif self.shard_over or size == -(-x.nelms // group):
            counts = [self.shard_over or group]
        else:
            counts = [n for n in range(1, group + 1) if group % n == 0]
        counts = [n for n in counts if n * size >= x.nelms]
        if not counts or x.dtype != buffer.tensor_dtype:
            raise ValueError(
                f"{x} does not fit entries of {buffer.tensor_dtype} {buffer.tensor_shape}"
            )
        return counts[0]

    def _teams(self) -> list[list[int]]:
        """Sets of replicas that together hold one copy of the value, in the order of its parts."""
        count, grouping = self._shard_count(), self.variable.replica_grouping
        if len(grouping.assignment) != self.variable.ir.replication_factor:
            raise ValueError(f"the number of replicas changed after {self.variable} was grouped")
        groups = grouping.const_rg._groups if count > 1 else grouping._groups
        return [group[at : at + count] for group in groups for at in range(0, len(group), count)]

    def _value(self, replica: int) -> Array:
        if self.replicas is not None:
            return self.replicas[replica, ...].reshape(-1)
        grouping = self.variable.replica_grouping
        return self.host.reshape(grouping.num_groups, self.variable.nelms)[
            grouping.assignment[replica]
        ]

    def parts(self) -> dict[int, Array]:
        """By replica: its part of the value, flat, as a view of the host's array."""
        size = math.prod(self.target.shape[bool(self.buffer) :])
        return {
            replica: self._value(team[0])[index * size : (index + 1) * size]
            for team in self._teams()
            for index, replica in enumerate(team)
        }

    def is_spread(self, local: range) -> bool:
        """Whether some process lacks a whole copy of the value."""
        if self.variable._retrieves_all or self.variable.replica_grouping.num_groups > 1:
            return True
        return any(team[0] // len(local) != team[-1] // len(local) for team in self._teams())

    def sources(self, local: range) -> dict[int, Array]:
        """The parts that are read back: those of one copy for each group, or of every copy."""
        grouping, teams = self.variable.replica_grouping, self._teams()
        if self.variable._retrieves_all:
            self.replicas = self.by_replica()
            return self.parts()
        if not self.is_spread(local):
            teams = [team for team in teams if team[0] in local]
        first = {grouping.assignment[team[0]]: team for team in reversed(teams)}
        parts = self.parts()
        return {replica: parts[replica] for team in first.values() for replica in team}

    def finish_download(self) -> None:
        self.in_sync = True
        if self.replicas is not None:
            for first, *others in self._teams():
                self.replicas[others] = self.replicas[first]
        if isinstance(self.host, np.memmap):
            self.host.flush()

    def by_replica(self) -> Array:
        if self.replicas is not None:
            return self.replicas
        grouping = self.variable.replica_grouping
        return np.array(self.host).reshape(grouping.num_groups, *self.variable.shape)[
            grouping.assignment
        ]


def _by_target(storages: list[Storage]) -> Mapping[_ir.Tensor, list[Storage]]:
    targets: dict[_ir.Tensor, list[Storage]] = {}
    for storage in storages:
        targets.setdefault(storage.target, []).append(storage)
    return targets


def share_first_values(session: Session, storages: list[Storage]) -> None:
    """Gives every process each group's value in the process that has the group's first replica."""
    for storage in storages if session.transport else ():
        if storage.host.flags.writeable:
            for first, *_ in storage.variable.replica_grouping._groups:
                session.share(storage._value(first), first)


def upload(session: Session, storages: list[Storage], local: range) -> None:
    """`local` holds the numbers of this process's replicas."""
    for target, sharing in _by_target(storages).items():
        parts = [storage.parts() for storage in sharing]
        for index, replica in enumerate(local):
            memory = parts[0][replica].view(target.dtype)
            if memory.size != math.prod(target.shape):
                memory = session.read_variable(target, index)
                for storage, part in zip(sharing, parts, strict=True):
                    entry, values = storage._entry(memory), part[replica].view(target.dtype)
                    entry[: values.size], entry[values.size :] = values, 0
            session.write_variable(target, memory, index)
    for storage in storages:
        storage.in_sync = True


def download(session: Session, storages: list[Storage], local: range) -> None:
    for target, sharing in _by_target(storages).items():
        sources = [storage.sources(local) for storage in sharing]
        for index, replica in enumerate(local):
            wanted = [
                (s, parts[replica])
                for s, parts in zip(sharing, sources, strict=True)
                if replica in parts
            ]
            if wanted and wanted[0][1].size == math.prod(target.shape):
                session.read_variable_into(target, wanted[0][1].view(target.dtype), index)
            elif wanted:
                memory = session.read_variable(target, index)
                for storage, part in wanted:
                    part.view(target.dtype)[:] = storage._entry(memory)[: part.size]
        for storage, parts in zip(sharing, sources, strict=True):
            if session.transport and storage.is_spread(local):
                for replica, part in parts.items():
                    session.share(part, replica)
    for storage in storages:
        storage.finish_download()
