"""Ops that move elements: joining, padding, gathering and scattering."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.torch import dialect
from tremula.torch.layouts import dense_strides
from tremula.torch.rules.ranges import check_indices, check_positions, check_range
from tremula.torch.rules.table import (
    Number,
    Rule,
    Value,
    axis_of,
    cast,
    common_type,
    family,
    ints,
    op,
    rule,
)
from tremula.torch.tracer import ShapeDependsOnData, current, error

Indices = Sequence[Tensor | None]
_MAX = 2  # A mode of embedding_bag, after the sum and the mean.
_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_COMBINE |= {"amax": "max", "amin": "min"}


@rule("cat")
def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    dtype = common_type(*parts)
    parts = [x for x in parts if x.shape != (0,)] or parts
    return op("Concat", *(cast(x, dtype) for x in parts), axis=dim)


@rule("flip")
def _flip(x: Tensor, dims: list[int]) -> Tensor:
    return op("Reverse", x, dimensions=dims) if dims and x.dim() else x.clone()


@rule("roll")
def _roll(x: Tensor, shifts: list[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or not x.dim():
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    if len(shifts) != len(dims):
        raise error(f"roll has {len(shifts)} shifts for {len(dims)} axes")
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        start = -shift % size if size else 0
        x = _cat([x.narrow(dim, start, size - start), x.narrow(dim, 0, start)], dim)
    return x


@rule("repeat")
def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    return op("Tile", x[(None,) * (len(counts) - x.dim())], ints(counts))


def _pad(mode: str, x: Tensor, amounts: list[int], value: Number = 0) -> Tensor:
    if mode != "constant" and min(amounts) < 0:  # PyTorch extends first, and then crops.
        extended = _pad(mode, x, [max(n, 0) for n in amounts])
        return _pad("constant", extended, [min(n, 0) for n in amounts])
    pairs = [*amounts, *[0] * (2 * x.dim() - len(amounts))]
    pads = ints([*pairs[-2::-2], *pairs[::-2]])
    return op("Pad", x, pads, cast(value, x.dtype) if mode == "constant" else None, mode=mode)


family(
    _pad,
    {
        "constant_pad_nd": "constant",
        "reflection_pad1d reflection_pad2d reflection_pad3d": "reflect",
        "replication_pad1d replication_pad2d replication_pad3d": "edge",
    },
)
family(lambda upper, x, k=0: op("Trilu", x, ints(k), upper=upper), {"triu": 1, "tril": 0})


def _overwrite(view: str, x: Tensor, source: Tensor, *where: Any) -> Tensor:
    result = x.clone()
    getattr(torch.ops.aten, view)(result, *where).copy_(source)
    return result


family(_overwrite, {f"{v}_scatter": v for v in ("slice", "select", "diagonal", "as_strided")})


@rule("embedding")
def _embedding(
    table: Tensor, ids: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    check_positions("embedding", ids, table, 0)
    rows = op("Gather", table, ids)
    if rows.requires_grad and by_frequency:
        counts = _scatter(ids.new_zeros(len(table)), 0, ids.flatten(), 1, "add")[ids].unsqueeze(-1)
        rows = rows.detach() + (rows - rows.detach()) / counts
    if rows.requires_grad and padding >= 0:
        rows = torch.where((ids == padding).unsqueeze(-1), rows.detach(), rows)
    return rows


@rule("embedding_renorm_")
def _renormalise(table: Tensor, ids: Tensor, limit: float, p: float) -> Tensor:
    rows = table[ids]
    norms = rows.norm(p, -1, keepdim=True)
    return table.index_put_((ids,), torch.where(norms > limit, rows * limit / (norms + 1e-7), rows))


def _segments(starts: Tensor, length: int) -> Tensor:
    """For each position up to `length`, how many of `starts` are not after it."""
    marks = _scatter(torch.zeros(length + 1, dtype=torch.int32), 0, starts, 1, "add")
    return cast(op("CumSum", marks[:length], ints(0)), torch.int64)


def _are_even(offsets: Tensor, size: int) -> bool:
    if not current().is_known(offsets):
        return False
    known = current().elements(offsets, "embedding_bag")
    return bool((known == np.arange(len(known)) * int(size)).all())


@rule("embedding_bag")
def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    rows = _embedding(table, ids, -1, by_frequency)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    count = len(offsets) - has_last_offset
    check_range(offsets[:1], 0, 0, "the first offset", "embedding_bag")
    check_range(offsets, 0, len(ids), "offset", f"embedding_bag with {len(ids)} indices")
    check_range(offsets[1:] - offsets[:-1], 0, None, "the bag size", "embedding_bag")
    bags = _segments(offsets[1:], len(ids))
    size = len(ids) // max(count, 1)
    if padding is None and size and _are_even(offsets, size) and size * count == len(ids):
        rows = rows.unflatten(0, (count, size))
        return (
            rows.max(1)[0] if mode == _MAX else (rows.mean if mode else rows.sum)(1),
            bags,
            bags,
            bags,
        )
    if padding is not None:
        bags = bags.masked_fill(ids == padding % len(table), count)  # A spare bag.
    empty = rows.new_zeros(count + 1, rows.shape[1])
    result = _scatter_reduce(
        empty, 0, _along(empty, 0, bags), rows, ("sum", "mean", "amax")[mode], False
    )
    return result[:count], bags, bags, bags


@rule("one_hot")
def _one_hot(x: Tensor, classes: int = -1) -> Tensor:
    if classes < 0:
        classes = int(current().elements(x, "one_hot without num_classes").max()) + 1
    check_range(x, 0, classes - 1, "class", f"one_hot with {classes} classes")
    return cast(x.unsqueeze(-1) == torch.arange(classes), torch.int64)


@rule("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    check_positions("index_select", index, x, dim)
    return op("Gather", x, index.reshape(-1), axis=dim) if x.dim() else x.clone()


def _corner(x: Tensor, shape: Sequence[int], but: int = -1) -> Tensor:
    return x[tuple(slice(None if axis == but else size) for axis, size in enumerate(shape))]


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if not index.numel():
        return x.new_empty(index.shape)
    x, at = torch.atleast_1d(x, index)
    axis = axis_of(dim, x)
    return op("GatherElements", _corner(x, at.shape, axis), at, axis=axis).view(index.shape)


@rule("take_along_dim")
def _take_along(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.flatten().gather(0, index.flatten())
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    batch = [b if a == 1 else a for a, b in zip(x.shape[:-1], index.shape[:-1], strict=True)]
    return _gather(x.expand(*batch, -1), -1, index.expand(*batch, -1)).movedim(-1, dim)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Value, reduce: str = "none") -> Tensor:
    base, index, given = torch.atleast_1d(x, index, cast(source, x.dtype))
    source = given.expand(index.shape) if given.numel() == 1 else _corner(given, index.shape)
    reduction = _COMBINE.get(reduce, reduce)
    return op("ScatterElements", base, index, source, axis=dim, reduction=reduction).view(x.shape)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if not include_self:
        limits: Any = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
        low, high = (-math.inf, math.inf) if x.is_floating_point() else (limits.min, limits.max)
        x = _scatter(x, dim, index, {"prod": 1, "amax": low, "amin": high}.get(reduce, 0))
    result = _scatter(x, dim, index, source, reduce)
    if reduce != "mean":
        return result
    counts = _scatter(torch.full_like(x, include_self), dim, index, 1, "add").clamp_min(1)
    return result / counts if x.is_floating_point() else result // counts


def _along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """A vector of indices along `dim`, repeated over the other axes of `x`."""
    sizes = [-1 if axis == axis_of(dim, x) else 1 for axis in range(x.dim())]
    return index.reshape(sizes).expand(
        [n if n < 0 else m for n, m in zip(sizes, x.shape, strict=True)]
    )


def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    return _scatter_reduce(x, dim, _along(x, dim, index), source, reduce, include_self)


def _from_the_front(name: str, function: Rule) -> None:
    """Registers an op that takes `x, dim, index`, and in which no index counts from the end."""

    @rule(name)
    def checked(x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        check_positions(name, index, x, dim)
        return function(x, dim, index, *args, **kwargs)


@rule("index_fill")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Value) -> Tensor:
    return _scatter(x, dim, _along(x, dim, index), source)


_from_the_front("gather", _gather)
_from_the_front("scatter", _scatter)
_from_the_front("scatter_add", functools.partial(_scatter, reduce="add"))
_from_the_front("scatter_reduce", _scatter_reduce)
_from_the_front("index_copy", _index_copy)
_from_the_front("index_reduce", _index_reduce)
_from_the_front(
    "index_add", lambda x, dim, at, y, alpha=1: _index_reduce(x, dim, at, y * alpha, "sum")
)


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


@rule("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    known = current().elements(x, "nonzero(), or indexing with a mask,", ShapeDependsOnData)
    return op("Identity", np.argwhere(known).astype(np.int64))


@rule("nonzero_static")
def _first_nonzero(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    seen = (x.flatten() != 0).cumsum(0)
    at = torch.searchsorted(seen, torch.arange(1, size + 1)).unsqueeze(1)
    strides, sizes = (torch.tensor(n, dtype=at.dtype) for n in (dense_strides(x.shape), x.shape))
    return (at // strides % sizes).masked_fill(at == x.numel(), fill_value)


@rule("tensor_split.tensor_indices_or_sections")
def _split_at(x: Tensor, where: Tensor, dim: int = 0) -> Sequence[Tensor]:
    return x.tensor_split(current().elements(where, "tensor_split").tolist(), dim)


@rule("narrow.Tensor")
def _narrow(x: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    if current().is_known(start):
        return x.narrow(dim, int(start), length)
    size = x.shape[dim]
    check_range(start, -size, size, "start", f"narrow along an axis of size {size}")
    start = torch.where(start < 0, start + size, start)
    check_range(start, 0, size - length, "start", f"narrow to {length} of {size} elements")
    return _index_select(x, dim, start + torch.arange(length))


@rule("repeat_interleave.Tensor")
def _repeated_indices(counts: Tensor, output_size: int | None = None) -> Tensor:
    check_range(counts, 0, None, "count", "repeat_interleave")
    if output_size is None:
        output_size = int(current().elements(counts, "repeat_interleave without output_size").sum())
    check_range(
        counts.sum(), output_size, output_size, "the total count", "repeat_interleave's output_size"
    )
    owners = _segments(counts.cumsum(0), output_size)
    # The clamp changes nothing, but lets the compiler prove the indices in range.
    return cast(owners.clamp(0, counts.numel() - 1), counts.dtype)


@rule("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    scope = f"masked_scatter from {source.numel()} elements"
    check_range(mask.sum(), 0, source.numel(), "the mask's count", scope)
    places = (mask.flatten().cumsum(0) - 1).view(x.shape)
    return torch.where(mask, op("Gather", source.flatten(), places, zero_OOR=1), x)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _linearise(x: Tensor, indices: Indices) -> tuple[Tensor, Tensor, int, list[int]]:
    """`x` with the indexed axes merged into one, the index into it, that axis, and the order.

    As in NumPy, the merged axis comes first unless the indexed axes are adjacent.
    """
    given: list[Tensor | None] = []
    for index in indices:
        given += _nonzero(index).unbind(1) if index is not None and _is_mask(index) else [index]
    chosen = {axis: index for axis, index in enumerate(given) if index is not None}
    axes, rest = list(chosen), [axis for axis in range(x.dim()) if axis not in chosen]
    if len(given) > x.dim():
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}")
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [*rest[:first], *axes, *rest[first:]]
    for axis, index in chosen.items():
        check_indices(index, x, axis)
    linear = chosen[axes[0]]
    for axis in axes[1:]:  # A negative first index stays right: it counts from the merged end.
        index, size = chosen[axis], x.shape[axis]
        linear = linear * size + torch.where(index < 0, index + size, index)
    return x.permute(order).flatten(first, first + len(axes) - 1), linear, first, order


@rule("index _unsafe_index")
def _index(x: Tensor, indices: Indices) -> Tensor:
    merged, linear, axis, _ = _linearise(x, indices)
    return op("Gather", merged, linear, axis=axis)


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    values = cast(values, x.dtype)
    *skipped, mask = indices
    if mask is not None and _is_mask(mask) and all(index is None for index in skipped):
        after = x.dim() - len(skipped) - mask.dim()
        if values.numel() == 1 or values.dim() <= after:
            values = values.reshape(()) if values.numel() == 1 else values
            mask = mask[(..., *[None] * after)]
            return torch.where(mask, x + values if accumulate else values, x)
    merged, linear, axis, order = _linearise(x, indices)
    before, behind = merged.shape[:axis], merged.shape[axis + 1 :]
    shape = (*before, *linear.shape, *behind)
    values = values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    values = values.reshape(*before, linear.numel(), *behind)
    at = _along(merged, axis, linear)
    result = _scatter(merged, axis, at, values, "add" if accumulate else "none")
    return result.view([x.shape[axis] for axis in order]).permute(np.argsort(order).tolist())


@rule("put")
def _put(x: Tensor, at: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return _index_put(x.flatten(), [at.flatten()], values.flatten(), accumulate).view(x.shape)


rule("take")(lambda x, at: op("Gather", x.flatten(), at))


@rule("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if not (minlength and dialect.current().has_fixed_lengths) or current().is_known(x):
        largest = current().elements(x, "bincount without minlength").max(initial=-1)
        minlength = max(minlength, int(largest) + 1)
    check_range(x, 0, minlength - 1, "value", f"bincount with {minlength} bins")
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return _scatter(weights.new_zeros(minlength), 0, x, weights, "add")


@rule("searchsorted")
def _search_sorted(
    edges: Tensor,
    x: Value,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = common_type(edges, x)
    edges = edges if sorter is None else edges.gather(-1, sorter)
    at = op("Bucketize", cast(x, dtype), cast(edges, dtype), right=right or side == "right")
    return cast(at, torch.int32 if out_int32 else torch.int64)


rule("bucketize")(lambda x, edges, **options: _search_sorted(edges, x, **options))
