"""Ops that rearrange elements. Of those, a name that ends in `_` gives a view of its operand."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from popxl import dtypes
from popxl.ops.utils import add_op, choice, emit, handle_negative_axis, ints
from popxl.tensor import Tensor, Variable

Bounds = int | Sequence[int | None] | None
_FAR = 2**62


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    return add_op("Identity", [t], {}, [output_name or "identity_out"])[1][0]


rename = identity


def detach(t: Tensor) -> Tensor:
    """A copy through which no gradient flows."""
    return emit("Detach", t)


def detach_(t: Tensor) -> Tensor:
    return emit("Detach", t, in_place=True)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """A tensor of zeros, made anew each time the op runs. "undef" gives zeros too."""
    choice("init_type", init_type, ("zero", "undef"))
    (made,) = add_op("Init", [], {"shape": ints(list(shape)), "dtype": dtype._core}, [name])[1]
    made.meta_shape = tuple(meta_shape or ())
    return made


def _reshape(t: Tensor, shape: Iterable[int], in_place: bool) -> Tensor:
    sizes = ints(list(shape))
    if (sizes == 0).any() or (sizes < -1).any() or (sizes == -1).sum() > 1:
        raise ValueError(
            f"sizes must be positive, but for one that may be -1, not {sizes.tolist()}"
        )
    return emit("Reshape", t, sizes, in_place=in_place)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape(t, shape, False)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape(t, shape, True)


def flatten(t: Tensor) -> Tensor:
    return reshape(t, [-1])


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, [-1])


def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """Removes these axes, or else all that have size 1."""
    ones = [axis for axis, size in enumerate(t.shape) if size == 1]
    dropped = ones if axes is None else [handle_negative_axis(t, axis) for axis in axes]
    if len(set(dropped) & set(ones)) != len(dropped):
        raise ValueError(f"axes {dropped} must be distinct axes of size 1 in {t}")
    kept = [size for axis, size in enumerate(t.shape) if axis not in dropped]
    return emit("Reshape", t, ints(kept), allowzero=1)


def _transpose(t: Tensor, permutation: Iterable[int] | None, in_place: bool) -> Tensor:
    order = list(range(t.rank)[::-1] if permutation is None else permutation)
    if any(axis >= t.rank for axis in order):
        raise ValueError(f"{order} is no permutation of the axes of {t}")
    return emit("Transpose", t, perm=[handle_negative_axis(t, x) for x in order], in_place=in_place)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """By default it reverses the axes."""
    return _transpose(t, permutation, False)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose(t, permutation, True)


def _slice(t: Tensor, in_place: bool, *bounds: Any) -> Tensor:
    if all(bound is None for bound in bounds[:3]):
        return t
    lists = [
        None if bound is None else np.array(bound, object, ndmin=1).tolist() for bound in bounds
    ]
    lengths = {len(values) for values in lists if values is not None}
    if len(lengths) > 1:
        raise ValueError(f"start, stop, step and axis must have one length, but are {bounds}")
    rows = []
    count = lengths.pop()
    for index, row in enumerate(zip(*(values or [None] * count for values in lists), strict=True)):
        backwards = (row[2] or 1) < 0
        defaults = (-1, -_FAR, 1, index) if backwards else (0, _FAR, 1, index)
        rows.append(
            [d if x is None else operator.index(x) for x, d in zip(row, defaults, strict=True)]
        )
    starts, stops, steps, axes = ints(rows).reshape(-1, 4).T
    return emit("Slice", t, starts, stops, axes, steps, in_place=in_place)


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Python's `start:stop:step` along each of `axis`, which are by default the first axes."""
    return _slice(t, False, start, stop, step, axis)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    return _slice(t, True, start, stop, step, axis)


def subsample(t: Tensor, strides: int | Sequence[int]) -> Tensor:
    steps = ints(strides).tolist()
    if len(steps) > t.rank:
        raise ValueError(f"{steps} has more strides than {t} has axes")
    return slice(t, step=steps)


def _concat(ts: list[Tensor], axis: int, in_place: bool) -> Tensor:
    if len({getattr(t, "dtype", None) for t in ts}) > 1:
        raise TypeError(f"the tensors must have one type, but are {ts}")
    return emit("Concat", *ts, axis=axis, in_place=in_place)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat(list(ts), axis, False)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat(list(ts), axis, True)


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`splits` is a number of equal parts, or their sizes."""
    if isinstance(splits, int | np.integer):
        if splits < 1 or t.shape[axis] % splits:
            raise ValueError(f"axis {axis} of {t} does not divide into {splits} equal parts")
        splits = [t.shape[axis] // int(splits)] * splits
    return add_op("Split", [t, ints(splits)], {"axis": axis}, ["split_out"] * len(splits))[1]


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    """`sizes` elements along each of `axes`, from the positions that `index` holds."""
    return emit("DynamicSlice", t, index, axes=axes, sizes=sizes)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """`t`, with `t_update` in place of what `dynamic_slice` would give."""
    return emit("DynamicUpdate", t, index, t_update, axes=axes, sizes=sizes)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    """Writes over `t`."""
    return emit("DynamicUpdate", t, index, t_update, axes=axes, sizes=sizes, in_place=True)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """A `gather` in each of the `group_size` entries of both operands' first axis."""
    if group_size == 1:
        return emit("Gather", t, indices, axis=axis, zero_OOR=zero_OOR)
    return emit("GroupedGather", t, indices, axis=axis, group_size=group_size, zero_OOR=zero_OOR)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """NumPy's `take`. With `zero_OOR`, an index that is negative or past the end gives zeros."""
    return groupedgather(t, indices, axis, zero_OOR=zero_OOR)


tied_gather = gather


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """PyTorch's `scatter`."""
    return emit("ScatterElements", t, indices, values, axis=axis)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """`values` holds the off value, then the on value. `num_classes` is read now, for the shape."""
    depth = (
        np.array(num_classes._storage.host) if isinstance(num_classes, Variable) else num_classes
    )
    return emit("OneHot", t, depth, values, axis=axis)
