"""The collectives. With no `group`, all the replicas form one."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

from popxl.context import get_ir
from popxl.ops._shape import flatten, reshape, slice, transpose
from popxl.ops.utils import add_op, choice, emit
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]
Group = ReplicaGrouping | None
_GatherLayout = Literal["new_axis", "concat", "meta_shape", "auto"]


def to_collective_op(op: CollectiveOps) -> str:
    return str(choice("op", op, get_args(CollectiveOps)))


def _collective(op_type: str, t: Tensor, group: Group, **attrs: Any) -> Tensor:
    return emit(op_type, t, groups=(group or get_ir().replica_grouping()).assignment, **attrs)


def _move_axis(t: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(t.rank) if axis != source]
    order.insert(target, source)
    return t if source == target else transpose(t, order)


def replicated_all_reduce(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    """Every replica gets the reduction over its group."""
    return _collective("ReplicatedAllReduce", t, group, op=to_collective_op(op))


def replicated_all_reduce_(t: Tensor, op: CollectiveOps = "add", group: Group = None) -> Tensor:
    return _collective("ReplicatedAllReduce", t, group, op=to_collective_op(op), in_place=True)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: Group = None, output_shape: _GatherLayout = "auto"
) -> Tensor:
    """The group's tensors: stacked, joined along `axis`, or as the whole that they are shards of.

    "auto" means the last for a shard, and otherwise joins.
    """
    choice("output_shape", output_shape, get_args(_GatherLayout))
    stacked = output_shape == "new_axis"
    whole = output_shape == "meta_shape" or (output_shape == "auto" and bool(t.meta_shape))
    if whole and not t.meta_shape:
        raise ValueError(
            f"{t} is no shard of a larger tensor, so it has no meta_shape to gather to"
        )
    rank = max(t.rank + stacked, 1)
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ValueError(f"axis must be an integer that names one of {rank} axes, not {axis!r}")
    axis %= rank
    result = _collective("ReplicatedAllGather", t, group)
    if whole:
        result = reshape(slice(flatten(result), stop=math.prod(t.meta_shape)), t.meta_shape)
    else:
        result = _move_axis(result, 0, axis)
        if not stacked:
            result = reshape(result, (*t.shape[:axis], -1, *t.shape[axis + 1 :]))
    result.meta_shape = ()
    return result


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's share of the reduction, which is flattened and padded with zeros."""
    share = _collective("ReplicatedReduceScatter", t, group, op=to_collective_op(op))
    share.meta_shape = t.shape if configure_output_for_replicated_tensor_sharding else ()
    return share


def replica_sharded_slice(t: Tensor, group: Group = None) -> Tensor:
    """This replica's shard of `t`. Nothing is sent."""
    shard = _collective("ReplicatedSlice", t, group)
    shard.meta_shape = t.shape
    return shard


def replicated_slice(t: Tensor, axis: int = 0, group: Group = None) -> Tensor:
    """This replica's part of `axis`. If the parts have size 1, the axis is removed."""
    members = (group or get_ir().replica_grouping()).group_size
    size, left = divmod(t.shape[axis], members)
    if left:
        raise ValueError(f"axis {axis} of {t} does not divide among {members} replicas")
    axis %= t.rank
    moved = _move_axis(t, axis, 0)
    part = _collective("ReplicatedSlice", moved, group)
    if size == 1:
        return reshape(part, moved.shape[1:])
    return _move_axis(reshape(part, (size, *moved.shape[1:])), 0, axis)


def _between_ipus(
    ts: Sequence[Tensor], ipus: Sequence[int] | None, op: CollectiveOps, **attrs: Any
) -> list[Tensor]:
    if ipus is None:
        if not all(t._place for t in ts):
            raise ValueError("give ipus, since some of the tensors have no IPU yet")
        ipus = [t.ipu for t in ts]
    if len(ipus) != len(ts):
        raise ValueError(f"there are {len(ts)} tensors, but {len(ipus)} IPUs")
    attrs["op"] = to_collective_op(op)
    _, results = add_op("AllReduce", ts, attrs, ["all_reduce_out"] * len(ts), local=False)
    for t, result, ipu in zip(ts, results, ipus, strict=True):
        t._place, result._place = t._place or (ipu, 0), (ipu, 0)
    return results


def all_reduce(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Reduces tensors on several IPUs of one replica, and gives the result on each."""
    return _between_ipus(ts, ipus, op)


def all_reduce_identical_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Passes the tensors on as they are, and reduces their gradients."""
    return _between_ipus(ts, ipus, op, identical_inputs=1)


def all_reduce_identical_grad_inputs(
    ts: Sequence[Tensor], ipus: Sequence[int] | None = None, op: CollectiveOps = "add"
) -> list[Tensor]:
    """Reduces the tensors, and passes their gradients on as they are."""
    return _between_ipus(ts, ipus, op, identical_grad_inputs=1)
