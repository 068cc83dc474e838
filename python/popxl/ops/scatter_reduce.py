"""Reducing elements into the places that their indices name."""

from typing import Literal, get_args

from popxl.ops.utils import choice, emit
from popxl.tensor import Tensor

ScatterReductionType = Literal["sum", "min", "max", "none"]


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """A `scatter_reduce` in each of the `group_size` entries of the operands' first axis."""
    if axis_size is None:
        if initial_values is None:
            raise ValueError("give axis_size or initial_values, to fix the size of the result")
        axis_size = initial_values.shape[axis]
    return emit(
        "ScatterReduce",
        data,
        indices,
        initial_values,
        axis=axis,
        axis_size=axis_size,
        group_size=group_size,
        reduction=choice("reduction", reduction, get_args(ScatterReductionType)),
    )


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: ScatterReductionType,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: float | None = None,
) -> Tensor:
    """Along `axis`, combines each element of `data` into the position that `indices` gives."""
    return grouped_scatter_reduce(
        data, indices, reduction, initial_values, axis, axis_size, 1, enable_index_broadcast
    )
