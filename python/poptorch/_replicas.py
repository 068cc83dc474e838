"""Replica groups, and copies between host tensors and the variables of a session's replicas."""

import math
from dataclasses import dataclass

import torch

from poptorch.enums import CommGroupType
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula._session import ALL_REPLICAS, Session
from tremula.torch.tensors import torch_dtype


def group_of_each(kind: CommGroupType, size: int, replicas: int) -> list[int]:
    """The group of each replica. `size` is the number of replicas in a group."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    if size < 1 or replicas % size:
        raise Error(f"{replicas} replicas do not divide into groups of {size}")
    if kind == CommGroupType.Orthogonal:
        return [replica % (replicas // size) for replica in range(replicas)]
    return [replica // size for replica in range(replicas)]


@dataclass
class Slot:
    """A variable. If it is grouped, the host's tensor has a leading axis with a row per group."""

    session: Session
    variable: _ir.Tensor
    groups: tuple[int, ...] = ()  # Of the replicas of all processes.
    first_replica: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(set(self.groups)),) * bool(self.groups) + self.variable.shape

    def check(self, name: str, host: torch.Tensor) -> None:
        if tuple(host.shape) != self.shape:
            raise Error(
                f"{name} has shape {list(host.shape)}, but the model's is {list(self.shape)}"
            )

    def _rows(self, host: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        local = self.groups[self.first_replica :][: self.session.replicas]
        return [(replica, host[group]) for replica, group in enumerate(local)]

    def write(self, host: torch.Tensor) -> None:
        dense = host.detach().to("cpu", torch_dtype(self.variable.dtype)).contiguous()
        for replica, row in self._rows(dense) or [(ALL_REPLICAS, dense)]:
            self.session.write_variable(self.variable, (row.data_ptr(), row.nbytes), replica)

    def read_into(self, host: torch.Tensor) -> torch.Tensor:
        target = host.detach()
        dense = target.to("cpu", torch_dtype(self.variable.dtype)).contiguous()
        for replica, row in reversed(self._rows(dense) or [(0, dense)]):
            self.session.read_variable_into(self.variable, (row.data_ptr(), row.nbytes), replica)
        if dense is not target:
            target.copy_(dense)
        return host

    def share(self) -> None:
        """Gives each group the value of its first replica. All processes must call it."""
        rows = self.read().reshape(len(set(self.groups)) or 1, math.prod(self.variable.shape))
        for group, row in enumerate(rows):
            first = self.groups.index(group) if self.groups else 0
            self.session.share(row.view(torch.uint8).numpy(), first)
        self.write(rows.reshape(self.shape))

    def read(self) -> torch.Tensor:
        return self.read_into(torch.zeros(self.shape, dtype=torch_dtype(self.variable.dtype)))
