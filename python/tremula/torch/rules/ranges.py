"""Checks of values that PyTorch makes as it computes. Here they are made when the model runs."""

from torch import Tensor

from tremula.torch.rules.table import axis_of, ops


def check_range(x: Tensor, low: float, high: float | None, role: str, scope: str) -> None:
    """An element outside the limits raises "`role` 7 is out of range for `scope`"."""
    limits = {"low": low} if high is None else {"low": low, "high": high}
    ops(0, "CheckRange", x, role=role, scope=f"for {scope}", **limits)


def check_positions(name: str, index: Tensor, x: Tensor, dim: int) -> None:
    """For the op `name`, whose indices along an axis of `x` cannot be negative."""
    axis = axis_of(dim, x)
    size = x.shape[axis] if x.dim() else 1
    check_range(index, 0, size - 1, "index", f"{name} along axis {axis} of {tuple(x.shape)}")


def check_indices(index: Tensor, x: Tensor, axis: int) -> None:
    """For subscripts, where a negative index counts from the end."""
    size = x.shape[axis]
    check_range(index, -size, size - 1, "index", f"indexing axis {axis} of {tuple(x.shape)}")
