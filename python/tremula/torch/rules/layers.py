"""Products, normalisation and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tremula.torch.rules.table import Number, Rule, assign, cast, family, like, op, ops, rule

Weight = Tensor | None


@rule("matmul mm bmm mv dot vdot")
def _matmul(x: Tensor, y: Tensor) -> Tensor:
    return op("MatMul", x, like(y, x))


def _gemm(x: Tensor, y: Tensor, bias: Weight, **attrs: Any) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    result = op("Gemm", rows, like(y, x), like(bias, x), **attrs)
    return result.view(*x.shape[:-1], result.shape[1])


@rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Weight = None) -> Tensor:
    if weight.dim() == 2 and (bias is None or bias.dim() < 2):
        return _gemm(x, weight, bias, transB=1)
    return _matmul(x, weight.t()) if bias is None else _matmul(x, weight.t()) + bias


@rule("addmm")
def _addmm(bias: Tensor, x: Tensor, y: Tensor, beta: Number = 1, alpha: Number = 1) -> Tensor:
    if not x.is_floating_point():  # The factors take the tensors' type.
        return int(beta) * bias + int(alpha) * _matmul(x, y)
    return _gemm(x, y, bias if beta else None, alpha=float(alpha), beta=float(beta))


@rule("addbmm")
def _addbmm(bias: Tensor, x: Tensor, y: Tensor, **factors: Number) -> Tensor:
    return _addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


@rule("bilinear")
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Weight = None) -> Tensor:
    return _linear((x.unsqueeze(-1) * y.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


def _softmax(op_type: str, x: Tensor, dim: int, dtype: torch.dtype | bool | None = None) -> Tensor:
    """The ops with an underscore have a flag for float32 in place of a type."""
    dtype = torch.float32 if dtype is True else dtype or x.dtype
    return op(op_type, torch.atleast_1d(cast(x, dtype)), axis=dim).view(x.shape)


family(
    _softmax,
    {
        "softmax _softmax": "Softmax",
        "log_softmax _log_softmax": "LogSoftmax",
        "_safe_softmax": "SafeSoftmax",
    },
)
rule("linalg_det")(lambda x: op("Det", x))


@rule("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool = False,
) -> Tensor:
    if not x.numel():
        return x.clone()
    given = zip((weight, bias, mean, variance), (1, 0, 0, 1), strict=True)
    operands = [x.new_full([x.shape[1]], n) if item is None else item for item, n in given]
    if not training:
        return op("BatchNormalization", x, *operands, epsilon=epsilon)
    attrs = {"epsilon": epsilon, "momentum": 1.0 - momentum, "training_mode": 1, "unbiased": 1}
    y, *updates = ops(3, "BatchNormalization", x, *operands, **attrs)
    for statistic, update in zip((mean, variance), updates, strict=True):
        if statistic is not None:
            assign(statistic, update.detach())
    return y


def _as_statistics(decomposition: Rule, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    y, *statistics = decomposition(*args, **kwargs)
    return y, *(x.detach() for x in statistics)


@rule("native_layer_norm")
def _native_layer_norm(*args: Any) -> tuple[Tensor, ...]:
    return _as_statistics(decomposition_table[torch.ops.aten.native_layer_norm.default], *args)


@rule("native_batch_norm _native_batch_norm_legit.default")
def _native_batch_norm(
    x: Tensor, weight: Weight, bias: Weight, mean: Weight, variance: Weight, *settings: Any
) -> tuple[Tensor, ...]:
    """The decomposition would give the running statistics a gradient."""
    norm = decomposition_table[torch.ops.aten.native_batch_norm.default]
    copies = [None if each is None else each.clone() for each in (mean, variance)]
    results = _as_statistics(norm, x, weight, bias, *copies, *settings)
    for statistic, update in zip((mean, variance), copies, strict=True):
        if statistic is not None and update is not None and settings[0]:
            assign(statistic, update.detach())
    return results


@rule("_batch_norm_with_update")
def _batch_norm_with_update(
    x: Tensor, weight: Weight, bias: Weight, mean: Tensor, variance: Tensor, *settings: float
) -> tuple[Tensor, ...]:
    results = _native_batch_norm(x, weight, bias, mean, variance, True, *settings)
    return *results, torch.empty(0, dtype=torch.uint8)


@rule("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    measures: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool = False,
) -> Tensor:
    if not measures:
        return _batch_norm(x, weight, bias, mean, variance, False, momentum, epsilon)
    if mean is not None and variance is not None:
        measured = torch.var_mean(x.detach().flatten(2), 2)
        for statistic, now in zip((variance, mean), measured, strict=True):
            assign(statistic, statistic + momentum * (now.mean(0) - statistic))
    return op("InstanceNormalization", x, weight, bias, epsilon=epsilon)


@rule("layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Weight = None,
    bias: Weight = None,
    epsilon: float = 1e-5,
    cudnn: bool = False,
) -> Tensor:
    return op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=epsilon)


@rule("rms_norm")
def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Weight = None, epsilon: float | None = None
) -> Tensor:
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return op("RMSNormalization", x, weight, axis=-len(shape), epsilon=epsilon)


@rule("group_norm")
def _group_norm(
    x: Tensor,
    groups: int,
    weight: Weight = None,
    bias: Weight = None,
    epsilon: float = 1e-5,
    cudnn: bool = False,
) -> Tensor:
    return op("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=epsilon)
