"""PopTorch's ways to group replicas."""

from poptorch.enums import CommGroupType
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
