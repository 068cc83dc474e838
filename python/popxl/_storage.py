"""A variable's value on the host, and how it is laid out among the replicas."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tremula import _ir, _replicas
from tremula._replicas import Grouping, HostValue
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

    def _teams(self) -> list[tuple[int, ...]]:
        """Sets of replicas that together hold one copy of the value, in the order of its parts."""
        count, grouping = self._shard_count(), self.variable.replica_grouping
        if len(grouping.assignment) != self.variable.ir.replication_factor:
            raise ValueError(f"the number of replicas changed after {self.variable} was grouped")
        groups = (grouping.const_rg if count > 1 else grouping)._grouping.members
        return [group[at : at + count] for group in groups for at in range(0, len(group), count)]

    def whole(self) -> HostValue:
        """Each group's value, flat, as a view of the host's array."""
        grouping = self.variable.replica_grouping._grouping
        return HostValue(grouping, self.host.reshape(grouping.count, self.variable.nelms))

    def parts(self) -> HostValue:
        """What the replicas hold, as views of the host's array. Equal parts form a group."""
        whole, size = self.whole(), math.prod(self.target.shape[bool(self.buffer) :])
        rows, row_of = whole.rows, whole.grouping.assignment
        if self.replicas is not None:
            rows = self.replicas.reshape(len(row_of), self.variable.nelms)
            row_of = tuple(range(len(row_of)))
        held = {
            replica: (row_of[team[0]], index * size)
            for team in self._teams()
            for index, replica in enumerate(team)
        }
        grouping = Grouping.by_key(held[replica] for replica in range(len(held)))
        firsts = (held[members[0]] for members in grouping.members)
        parts = [rows[row][start : start + size] for row, start in firsts]
        return HostValue(grouping, parts, slice(self.offset * size, (self.offset + 1) * size))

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
            _replicas.share(session, storage.whole())


def upload(session: Session, storages: list[Storage]) -> None:
    for target, sharing in _by_target(storages).items():
        _replicas.send(session, target, *(storage.parts() for storage in sharing))
    for storage in storages:
        storage.in_sync = True


def download(session: Session, storages: list[Storage]) -> None:
    for storage in storages:
        if storage.variable._retrieves_all:
            storage.replicas = storage.by_replica()
    for target, sharing in _by_target(storages).items():
        _replicas.fetch(session, target, *(storage.parts() for storage in sharing))
    for storage in storages:
        storage.finish_download()
