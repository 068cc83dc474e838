"""`x[key]`, where the key holds numbers that are known only when the model runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tremula import _ir
from tremula.torch import dialect
from tremula.torch.rules.ranges import check_range
from tremula.torch.tracer import current, error

_SIGNS = {"Add": (1, 1), "Sub": (1, -1), "Identity": (1,), "Reshape": (1,), "Cast": (1,)}


def _varies(item: Any) -> bool:
    return isinstance(item, Tensor) and not current().is_known(item)


def _length(start: Any, stop: Any) -> int | None:
    """`stop - start`, if all that varies in them cancels."""
    if not _varies(start) or not _varies(stop):
        return None
    pending, length = [(current().read(stop), 1), (current().read(start), -1)], 0
    terms = Counter[_ir.Tensor]()
    while pending:
        value, sign = pending.pop()
        op = value.producer
        if (data := value.data) is not None:
            length += sign * int(data.item())
        elif op and op.type in _SIGNS and all(x and x.dtype.kind == "i" for x in op.inputs):
            pending += [
                (x, sign * s) for x, s in zip(op.inputs, _SIGNS[op.type], strict=False) if x
            ]
        else:
            terms[value] += sign
    return None if any(terms.values()) else length


def _moves(part: Any) -> bool:
    return isinstance(part, slice) and (_varies(part.start) or _varies(part.stop))


def _positions(part: slice, size: int, is_written: bool) -> Tensor:
    length = _length(part.start, part.stop)
    if length is None:
        raise error(
            "the length of this slice depends on data, but shapes are fixed. Write it as "
            "x[start : start + n] for a Python integer n, or use poptorch.dynamic_slice."
        )
    start, steps = part.start.reshape(()), range(0, max(length, 0), part.step or 1)
    if steps:
        scope = f"a slice of length {length} along an axis of size {size}"
        check_range(start, -size, size - 1, "start", scope)
        if is_written or not dialect.current().slices_wrap:
            check_range(start % size, 0, size - 1 - steps[-1], "start", scope)
    return (start + torch.arange(0, steps.stop, steps.step)) % size


def subscript(method: Callable[..., Any], x: Tensor, key: Any, *value: Any) -> Any:
    """PyTorch would read a scalar index or the bounds of a slice; here they stay tensors."""
    parts = key if isinstance(key, tuple) else (key,)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    scalars = [index for index in tensors if not index.dim()]
    windows = any(map(_moves, parts))
    if (
        not (windows or any(map(_varies, scalars)))
        or (windows and len(scalars) < len(tensors))
        or any(isinstance(part, list | bool) for part in parts)
        or any(index.dtype == torch.bool for index in tensors)
    ):
        return method(x, key, *value)
    view = x[tuple(slice(None) if isinstance(p, Tensor) or _moves(p) else p for p in parts)]
    axes: list[Any] = []  # What indexes each axis of the view.
    for part in parts:
        if part is ...:
            axes += [None] * (x.dim() + 1 - sum(p is not None for p in parts))
        elif not isinstance(part, int | torch.SymInt):
            axes.append(part if isinstance(part, Tensor) or _moves(part) else None)
    if windows:
        # Every axis up to the last gets an index, each along its own axis of the result.
        rank = len(axes) - len(scalars)
        for axis, (part, size) in enumerate(zip(axes, view.shape, strict=False)):
            if not isinstance(part, Tensor):
                rank -= 1
                along = _positions(part, size, bool(value)) if part else torch.arange(size)
                axes[axis] = along.view(len(along), *[1] * rank)
    if value:
        return torch.ops.aten.index_put_(view, axes, torch.as_tensor(*value))
    return torch.ops.aten.index(view, axes)
