"""New tensors: constants, copies and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.torch.rules.ranges import check_range
from tremula.torch.rules.table import (
    Number,
    Value,
    cast,
    common_type,
    family,
    ints,
    op,
    rule,
    wide,
)
from tremula.torch.symbols import fixed, is_symbolic
from tremula.torch.tensors import StandIn
from tremula.torch.tracer import current, error

Dtype = torch.dtype | None


@rule("full")
def _full(size: Sequence[int], value: Value, dtype: Dtype = None, **placement: Any) -> Tensor:
    return op("Expand", cast(value, dtype or common_type(value)), ints(size))


def _filled(
    value: int, size: Sequence[int], *strides: Any, dtype: Dtype = None, **_: Any
) -> Tensor:
    return _full(size, value, dtype or torch.get_default_dtype())


def _new(
    value: int, x: Tensor, size: Sequence[int], *_: Any, dtype: Dtype = None, **__: Any
) -> Tensor:
    return _full(size, value, dtype or x.dtype)


def _alike(value: int, x: Tensor, dtype: Dtype = None, **placement: Any) -> Tensor:
    return _full(x.shape, value, dtype or x.dtype)


family(_filled, {"zeros empty empty_strided empty_permuted _efficientzerotensor": 0, "ones": 1})
family(_new, {"new_zeros new_empty new_empty_strided": 0, "new_ones": 1})
family(_alike, {"zeros_like empty_like zero": 0, "ones_like": 1})
rule("new_full")(lambda x, size, value, **options: _new(value, x, size, **options))
rule("full_like fill")(lambda x, value, **options: _alike(value, x, **options))
rule("scalar_tensor")(lambda value, **options: _filled(value, (), **options))
rule("_local_scalar_dense item")(lambda x: current().elements(x, "item(), if or while").item())
rule("is_same_size")(lambda x, y: x.shape == y.shape)
rule("equal")(lambda x, y: x.shape == y.shape and bool((x == y).all()))
rule("allclose")(lambda *args: bool(torch.isclose(*args).all()))
rule("_is_all_true")(torch.all)
rule("_is_any_true")(torch.any)
rule("_assert_tensor_metadata _functional_assert_scalar record_stream")(lambda *_, **__: None)


@rule("_assert_async")
def _assert(condition: Tensor, message: str = "") -> None:
    tracer = current()
    tracer.add("Abort", [tracer.read(condition == 0)], 0)


@rule("clone _to_copy")
def _copy(x: Tensor, dtype: Dtype = None, **placement: Any) -> Tensor:
    return current().copy(x, dtype or x.dtype)


@rule("lift_fresh lift_fresh_copy")
def _lift(x: Tensor) -> Tensor:
    return _copy(x) if isinstance(x, StandIn) else current().constant(x)


@rule("resize")
def _resize(x: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    return torch.constant_pad_nd(x.flatten(), [0, math.prod(size) - x.numel()]).view(size)


@rule("arange")
def _arange(*bounds: Number, dtype: Dtype = None, **placement: Any) -> Tensor:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not step or (end - start) * step < 0:
        raise error(f"arange cannot get from {start} to {end} in steps of {step}")
    dtype = dtype or common_type(*bounds)
    if is_symbolic(bounds) and common_type(*bounds) == torch.int64:
        return cast(op("Range", *map(ints, (start, end, step))), dtype)  # type: ignore[arg-type]
    start, end, step = fixed((start, end, step))
    values = np.arange(math.ceil((end - start) / step)) * step + start
    return cast(op("Identity", values.astype(current().dtype(dtype))), dtype)


@rule("uniform")
def _uniform(x: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Tensor:
    dtype = current().dtype(x.dtype)
    y = op("RandomUniform", shape=x.shape, dtype=dtype, low=float(low), high=float(high))
    return cast(y, x.dtype)


@rule("normal_functional")
def _normal(x: Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> Tensor:
    dtype = current().dtype(x.dtype)
    y = op("RandomNormal", shape=x.shape, dtype=dtype, mean=float(mean), scale=float(std))
    return cast(y, x.dtype)


@rule("normal")
def _normal_around(
    mean: Value, std: Value = 1.0, size: Any = None, generator: Any = None, **options: Any
) -> Tensor:
    if size is not None:
        return _normal(_filled(0, size, **options)) * std + mean
    return (_normal(torch.as_tensor(mean + std)) * std + mean).detach()


def _unit(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return _uniform(_full(shape, 0, wide(dtype)))


@rule("random")
def _random(x: Tensor, *bounds: int | None, generator: Any = None) -> Tensor:
    low, high = (0, *bounds, None)[:2] if len(bounds) < 2 else bounds
    if high is None:
        exact = x.is_floating_point() and int(2 / torch.finfo(x.dtype).eps)
        high = 2 if x.dtype == torch.bool else min(exact or torch.iinfo(x.dtype).max + 1, 2**63 - 1)
    drawn = op("RandomInt", shape=x.shape, dtype=np.dtype(np.int64), low=low or 0, high=high)
    return cast(drawn, x.dtype)


@rule("bernoulli")
def _bernoulli(x: Tensor, p: Value | None = None, generator: Any = None) -> Tensor:
    return cast(_unit(x.shape) < (x if p is None else p), x.dtype)


@rule("exponential")
def _exponential(x: Tensor, rate: float = 1, generator: Any = None) -> Tensor:
    return cast((-_unit(x.shape, x.dtype)).log1p() / -rate, x.dtype)


@rule("multinomial")
def _multinomial(p: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """Without replacement, the winners of a race between exponential clocks."""
    check_range(p, 0, torch.finfo(p.dtype).max, "probability", "multinomial")
    check_range((p.amax(-1) > 0).int(), 1, None, "the count of possible classes", "multinomial")
    if not replacement or count == 1:
        return (p / _exponential(p.float()).clamp_min(1e-30)).topk(count).indices
    totals = p.detach().double().cumsum(-1)
    draws = _unit((*p.shape[:-1], count), torch.float64) * totals[..., -1:]
    return torch.searchsorted(totals, draws, right=True).clamp_max(p.shape[-1] - 1)


rule("normal_")(lambda x, *args, generator=None: x.copy_(_normal(x, *args)))
rule("bernoulli_")(lambda x, p=0.5, generator=None: x.copy_(_bernoulli(x, p)))
rule("random_")(lambda x, *bounds, generator=None: x.copy_(_random(x, *bounds)))
rule("randperm")(
    lambda n, dtype=None, **_: cast(op("RandomPermutation", size=n), dtype or torch.int64)
)


@rule("dropout")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not train or not p:
        return x
    return x * 0 if p == 1 else op("Dropout", x, np.array(p, np.float32), np.array(True))


rule("copy")(lambda x, source, non_blocking=False: _copy(source.expand(x.shape), x.dtype))
