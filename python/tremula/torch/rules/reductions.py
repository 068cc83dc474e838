"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.torch.rules.table import axis_of, cast, family, float_type, ints, op, ops, rule

Dims = int | Sequence[int] | None
Dtype = torch.dtype | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return [axis_of(axis, x) for axis in dims][: x.dim()]


def _reduce(op_type: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return op(op_type, x, ints(_axes(x, dim)), keepdims=keepdim) if x.dim() else x.clone()


def _accumulated(x: Tensor, dtype: Dtype) -> Tensor:
    return cast(x, dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _total(op_type: str, x: Tensor, *args: Any, dtype: Dtype = None) -> Tensor:
    return _reduce(op_type, _accumulated(x, dtype), *args)


def _test(op_type: str, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    truth = cast(x, torch.bool)
    result = truth.clone() if dim == [] else _reduce(op_type, truth, dim, keepdim)
    return cast(result, torch.uint8) if x.dtype == torch.uint8 else result


def _position(op_type: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x = cast(x, torch.uint8) if x.dtype == torch.bool else x
    if dim is None or not x.dim():
        return op(op_type, x.reshape(-1), keepdims=0).view([1] * x.dim() * keepdim)
    return op(op_type, x, axis=dim, keepdims=keepdim)


def _extreme(op_type: str, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Only the element that the index names gets a gradient."""
    at = _position(f"Arg{op_type}", x, dim, True)
    values = x.gather(dim, at) if x.requires_grad else _reduce(f"Reduce{op_type}", x, dim, True)
    return (values, at) if keepdim else (values.squeeze(dim), at.squeeze(dim))


def _scan(op_type: str, x: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    x = _accumulated(x, dtype)
    return op(op_type, x, ints(dim)) if x.dim() else x.clone()


family(_total, {"sum": "ReduceSum", "prod": "ReduceProd"})
family(_reduce, {"amax max.default": "ReduceMax", "amin min.default": "ReduceMin"})
family(_test, {"any": "ReduceMax", "all": "ReduceMin"})
family(_position, {"argmax": "ArgMax", "argmin": "ArgMin"})
family(_extreme, {"max.dim": "Max", "min.dim": "Min"})
family(_scan, {"cumsum": "CumSum", "cumprod": "CumProd"})
rule("mean")(
    lambda x, *args, dtype=None: _total("ReduceMean", x, *args, dtype=dtype or float_type(x))
)
rule("logsumexp")(lambda x, *args: _reduce("ReduceLogSumExp", cast(x, float_type(x)), *args))


@rule("var_mean.correction")
def _var_mean(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes, exact = _axes(x, dim), cast(x, torch.promote_types(x.dtype, torch.float32))
    mean = exact.mean(axes, keepdim=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    variance = (exact - mean).square().sum(axes, keepdim) / max(freedom, 0)
    return cast(variance, x.dtype), cast(mean.view(variance.shape), x.dtype)


def _root(x: Tensor, p: float = 2) -> Tensor:
    """At zero its gradient is zero, as that of PyTorch's norms."""
    if not x.requires_grad:
        return x ** (1 / p)
    return (x.masked_fill(x == 0, 1) ** (1 / p)).masked_fill(x == 0, 0)


@rule("std_mean.correction")
def _std_mean(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **options)
    return _root(variance), mean


rule("var.correction")(lambda *args, **options: _var_mean(*args, **options)[0])
rule("std.correction")(lambda *args, **options: _std_mean(*args, **options)[0])


@rule("linalg_vector_norm norm")
def _norm(
    x: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor:
    dtype, p = dtype or x.dtype, 2 if p is None else p
    x = cast(x, torch.promote_types(dtype, torch.float32))
    if math.isinf(p):
        return cast(_reduce("ReduceMax" if p > 0 else "ReduceMin", x.abs(), dim, keepdim), dtype)
    terms = cast(x != 0, x.dtype) if p == 0 else x * x if p == 2 else x.abs() ** p
    total = _reduce("ReduceSum", terms, dim, keepdim)
    return cast(total if p in (0, 1) else _root(total, p), dtype)


@rule("cdist _cdist_forward")
def _distances(x: Tensor, y: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    return _norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@rule("topk")
def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> Any:
    if not x.dim():
        return x.clone(), torch.zeros((), dtype=torch.int64)
    values, at = ops(2, "TopK", x, ints([k]), axis=dim, largest=largest)
    return values, cast(at, torch.int64)


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return tuple(ops(2, "Sort", x, axis=dim, descending=descending)) if x.dim() else _top(x, 1)


@rule("kthvalue")
def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    picked = ops(2, "KthValue", x, ints([k]), axis=dim) if x.dim() else _top(x, k)
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


@rule("median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, at = _kth(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)
    largest, where = x.max(dim, keepdim)  # A NaN anywhere is the result.
    return torch.where(largest.isnan(), largest, values), torch.where(largest.isnan(), where, at)


rule("median.default")(lambda x: _median(x.reshape(-1), 0)[0])


family(
    lambda op_type, x, dim: tuple(ops(2, op_type, x, axis=dim)) if x.dim() else _top(x, 1),
    {"cummax": "CumMax", "cummin": "CumMin"},
)


@rule("logcumsumexp")
def _log_cumulative_sum(x: Tensor, dim: int) -> Tensor:
    """A scan by doubling, since no one shift keeps every prefix in range."""
    size, step = x.shape[dim] if x.dim() else 1, 1
    while step < size:
        rest = x.narrow(dim, step, size - step).logaddexp(x.narrow(dim, 0, size - step))
        x, step = torch.cat([x.narrow(dim, 0, step), rest], dim), 2 * step
    return x.clone()


@rule("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The smallest of the commonest values, at its last position."""
    if not x.dim():
        return tuple(_top(x, 1))
    values, at = _sort(x.movedim(dim, -1))
    so_far = torch.arange(x.shape[dim]) - torch.searchsorted(values, values)
    best = so_far.argmax(-1, keepdim=True)
    picked = (part.gather(-1, best).movedim(-1, dim) for part in (values, at))
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


@rule("histc")
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    x = x.detach().flatten()
    if low == high:
        flat = cast(x.min() == x.max(), x.dtype)
        low, high = x.min() - flat, x.max() + flat
    at = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, at, cast((x >= low) & (x <= high), x.dtype))


@rule("pdist")
def _pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = (op("Gather", x, ints(rows)) for rows in np.triu_indices(len(x), 1))
    return _norm(first - second, p, -1)
