"""PopTorch's ways to group replicas."""

import torch

from poptorch.enums import CommGroupType
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula._replicas import Grouping


def grouping_of(kind: CommGroupType, size: int, replicas: int) -> Grouping:
    """`size` is the number of replicas in a group."""
    size = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, size)
    try:
        if kind == CommGroupType.Orthogonal:
            return Grouping.orthogonal(replicas, size)
        return Grouping.regular(replicas, size=size)
    except ValueError as error:
        raise Error(str(error)) from None


def groupings_of(
    model: torch.nn.Module, asked: dict[str, tuple[CommGroupType, int, int]], options: Options
) -> dict[str, Grouping]:
    """Of the parameters that have a row for each group. They count all processes' replicas."""
    replicas, found = options.replication_factor * options.Distributed.numProcesses, {}
    for name, (kind, size, _) in asked.items():
        if kind != CommGroupType.All:
            grouping = found[name] = grouping_of(kind, size, replicas)
            shape, count = list(model.get_parameter(name).shape), grouping.count
            if shape[:1] != [count]:
                raise Error(f"{name} is {shape}, but needs a row for each of {count} groups")
    return found
