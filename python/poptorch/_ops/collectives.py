"""PopART's ops between replicas, which a model reaches through `custom_op`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import popart
from tremula._replicas import Grouping
from tremula.torch.rules.table import op
from tremula.torch.tracer import error

NAMES = (
    "ReplicatedAllGather",
    "ReplicatedAllReduce",
    "ReplicatedAllToAll",
    "ReplicatedReduceScatter",
)
_REDUCERS = "add", "mean", "mul", "min", "max", "and", "or", "square_add", "local"
_replicas = contextvars.ContextVar("replicas", default=1)


@contextlib.contextmanager
def among(replicas: int) -> Iterator[None]:
    token = _replicas.set(replicas)
    try:
        yield
    finally:
        _replicas.reset(token)


def _grouping(attributes: dict[str, Any]) -> Grouping:
    """Takes its attribute out. With none, all the replicas form one group."""
    replicas = _replicas.get()
    _, stride, size = attributes.pop("__collectiveReplicaGrouping", None) or (replicas, 1, replicas)
    try:
        if group := attributes.pop("__collectiveCommGroup", None):
            stride, size = popart.CommGroup(
                popart.CommGroupType(group[0]), group[1]
            ).stride_and_size(replicas)
        return Grouping.regular(replicas, stride, size)
    except (ValueError, popart.popart_exception) as failure:
        raise error(str(failure)) from None


def collective(name: str, x: Tensor, /, **attributes: Any) -> Tensor:
    grouping = _grouping(attributes)
    attributes.setdefault("groups", grouping.assignment)
    if (reducer := attributes.pop("__collectiveOperator", None)) is not None:
        attributes["op"] = _REDUCERS[reducer]
    return op(name, x.clone(), **attributes)
