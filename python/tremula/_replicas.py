"""Groups of replicas, and the moving of values that have a row for each group.

Replicas are numbered across all processes, as in `Session.local`.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tremula._ir import Tensor
from tremula._session import Session
from tremula._types import Array, Shape, dense


@dataclass(frozen=True)
class Grouping:
    """The group of each replica. Groups have one size, and are numbered as they first appear."""

    assignment: tuple[int, ...]

    def __post_init__(self) -> None:
        given = list(self.assignment)
        numbers = list(dict.fromkeys(given))
        if not given or numbers != list(range(len(numbers))):
            raise ValueError(f"the groups of {given} must be numbered 0, 1, 2... as they appear")
        if len(set(map(len, self.members))) > 1:
            raise ValueError(f"the groups of {given} differ in size")

    @classmethod
    def regular(cls, replicas: int, stride: int = 1, size: int | None = None) -> Self:
        """Groups of `size` replicas that are `stride` apart; by default, as large as can be."""
        if stride < 1 or replicas % stride:
            raise ValueError(f"a stride of {stride} does not divide {replicas} replicas")
        size = replicas // stride if size is None else size
        if size < 1 or replicas % (size * stride):
            raise ValueError(
                f"{replicas} replicas do not divide into groups of {size} with stride {stride}"
            )
        return cls(tuple(r // (stride * size) * stride + r % stride for r in range(replicas)))

    @classmethod
    def orthogonal(cls, replicas: int, size: int) -> Self:
        """Groups of `size` replicas that are as far apart as can be."""
        return cls.regular(replicas, cls.regular(replicas, size=size).count, size)

    @classmethod
    def by_key(cls, keys: Iterable[Hashable]) -> Self:
        """Groups the replicas that have equal keys."""
        numbers: dict[Hashable, int] = {}
        return cls(tuple(numbers.setdefault(key, len(numbers)) for key in keys))

    @functools.cached_property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """The replicas of each group, in ascending order."""
        groups: dict[int, list[int]] = {}
        for replica, group in enumerate(self.assignment):
            groups.setdefault(group, []).append(replica)
        return tuple(map(tuple, groups.values()))

    @property
    def replicas(self) -> int:
        return len(self.assignment)

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def size(self) -> int:
        return len(self.members[0])

    @functools.cached_property
    def stride(self) -> int | None:
        """None unless the grouping is regular."""
        stride = self.members[0][1] if self.size > 1 else 1
        divides = self.replicas % (stride * self.size) == 0
        return (
            stride if divides and self == self.regular(self.replicas, stride, self.size) else None
        )

    def transposed(self) -> Self:
        """Groups the first members of these groups together, then the second, and so on."""
        return self.by_key(self.members[g].index(r) for r, g in enumerate(self.assignment))

    def host_shape(self, shape: Shape) -> Shape:
        """A replica's shape, after an axis for the groups if there are several."""
        return (self.count, *shape) if self.count > 1 else shape


@dataclass(frozen=True)
class HostValue:
    """A row-major row for each group, as a first axis or a list, of any type with the same bytes.

    The rows are a whole variable, or else go at the start of `window`, a slice of its flattened
    elements whose remainder is padded with zeros.
    """

    grouping: Grouping
    rows: Array | Sequence[Array]
    window: slice | None = None

    def row(self, group: int) -> Array:
        return self.rows[group, ...] if isinstance(self.rows, np.ndarray) else self.rows[group]


def _elements(row: Array, variable: Tensor) -> Array:
    return row.reshape(-1).view(variable.dtype)


def _is_whole(value: HostValue, variable: Tensor) -> bool:
    whole = slice(0, math.prod(variable.shape))
    return value.window is None or (
        value.window == whole
        and all(_elements(row, variable).size == whole.stop for row in value.rows)
    )


def send(session: Session, variable: Tensor, *values: HostValue) -> None:
    """Gives each replica of this process its group's row. What no window covers stays as it is."""
    if len(values) == 1 and _is_whole(value := values[0], variable):
        if value.grouping.count == 1:
            return session.write_variable(variable, dense(value.row(0)))
        for index, replica in enumerate(session.local):
            row = value.row(value.grouping.assignment[replica])
            session.write_variable(variable, dense(row), index)
        return
    for index, replica in enumerate(session.local):
        memory = session.read_variable(variable, index).reshape(-1)
        for value in values:
            row = _elements(value.row(value.grouping.assignment[replica]), variable)
            window = memory[value.window or slice(None)]
            window[: row.size], window[row.size :] = row, 0
        session.write_variable(variable, memory, index)


def _is_in_every_process(session: Session, grouping: Grouping) -> bool:
    """Whether each process has a member of each group."""
    processes = grouping.replicas // session.replicas
    return all(
        len({r // session.replicas for r in group}) == processes for group in grouping.members
    )


def fetch(session: Session, variable: Tensor, *values: HostValue) -> None:
    """Fills each row from its group's first replica.

    A process that has a member of every group reads its own, and waits for no other. Otherwise all
    processes must call this together.
    """
    wanted: dict[int, list[tuple[HostValue, Array]]] = {}
    spread: list[HostValue] = []
    for value in values:
        is_local = _is_in_every_process(session, value.grouping)
        spread += [] if is_local else [value]
        for group, members in enumerate(value.grouping.members):
            source = next(r for r in members if r in session.local or not is_local)
            if source in session.local:
                wanted.setdefault(session.local.index(source), []).append((value, value.row(group)))
    is_whole = len(values) == 1 and _is_whole(values[0], variable)
    for index, parts in wanted.items():
        if is_whole:
            session.read_variable_into(variable, parts[0][1], index)
            continue
        memory = session.read_variable(variable, index).reshape(-1)
        for value, row in parts:
            elements = _elements(row, variable)
            elements[:] = memory[value.window or slice(None)][: elements.size]
    for value in spread:
        share(session, value)


def share(session: Session, value: HostValue, source: int | None = None) -> None:
    """Gives every process the host's rows of one process. All must call it together.

    That is the process which has replica `source`, or by default each group's first replica.
    """
    for group, members in enumerate(value.grouping.members):
        session.share(value.row(group), members[0] if source is None else source)
