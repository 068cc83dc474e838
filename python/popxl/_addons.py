"""The C++ ops of popxl-addons, written with our own. Autodiff finds their gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes, fp8_utils, ops
from popxl._bindings import register_binding
from popxl.context import get_ir, ipu
from popxl.ops.collectives.collectives import CollectiveOps, _collective
from popxl.ops.utils import cast_if_needed, emit
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor, constant
from tremula._types import Array

_NIBBLE_SHIFTS = np.array([12, 8, 4, 0], np.uint16)
_FLOAT32_EXPONENTS = np.arange(-149, 128)
_FORMATS_BY_SPAN = {18: dtypes.float8_143, 33: dtypes.float8_152}  # In exponents.


def _wide(t: Tensor) -> Tensor:
    return cast_if_needed(t, dtypes.float32)


def _all_reduce(
    t: Tensor,
    op: CollectiveOps,
    group: ReplicaGrouping,
    identical_inputs: bool = False,
    identical_grad_inputs: bool = False,
) -> Tensor:
    flags = {"identical_inputs": identical_inputs, "identical_grad_inputs": identical_grad_inputs}
    return _collective("ReplicatedAllReduce", t, group, op=op, **flags)


def _strided_all_reduce(
    t: Tensor, op: CollectiveOps, stride: int, size: int, *flags: bool
) -> Tensor:
    return _all_reduce(t, op, get_ir().replica_grouping(stride, size), *flags)


def _strided_all_gather(t: Tensor, stride: int, size: int) -> Tensor:
    gathered = _collective(
        "ReplicatedAllGather", t, get_ir().replica_grouping(stride, size)
    ).flatten()
    gathered.meta_shape = ()
    return gathered[: math.prod(t.meta_shape)] if t.meta_shape else gathered


def _strided_reduce_scatter(
    t: Tensor, op: CollectiveOps, stride: int, size: int, is_shard: bool
) -> Tensor:
    group = get_ir().replica_grouping(stride, size)
    return ops.collectives.replicated_reduce_scatter(t, op, group, is_shard)


def _labelled(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's logit for its label, or zero if that is another shard's."""
    if logits.rank != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"{logits} must be a matrix, with a row for each of {labels}")
    classes = constant(np.arange(logits.shape[1]), labels.dtype)
    is_label = ops.equal(labels.reshape((-1, 1)), classes)
    return ops.sum(ops.where(is_label, logits, constant(0, logits.dtype)), axis=1)


def _sharded_cross_entropy(
    logits: Tensor, labels: Tensor, group: ReplicaGrouping, availableMemoryProportion: float
) -> Tensor:
    """Every member of the group gets the loss, and so has the same gradient for it."""
    x = _wide(logits)
    x = x - _all_reduce(ops.max(x.detach(), axis=1, keepdims=True), "max", group).detach()
    total, picked = (
        _all_reduce(part, "add", group, identical_grad_inputs=True)
        for part in (ops.sum(ops.exp(x), axis=1), _labelled(x, labels))
    )
    return cast_if_needed(ops.log(total) - picked, logits.dtype)


def _cross_entropy_over_ipus(*arguments: Any) -> Tensor:
    """Takes the shards of the logits, a copy of the labels for each, and their IPUs."""
    *tensors, ipus = arguments
    *shards, labels = (
        ops.ipu_copy(t, ipus[0], at) for t, at in zip(tensors, [*ipus, ipus[0]], strict=False)
    )
    with ipu(ipus[0]):
        x = _wide(ops.concat(shards, 1))
        return cast_if_needed(ops.logsumexp(x, axis=1) - _labelled(x, labels), shards[0].dtype)


def _distributed_layer_norm(
    t: Tensor, weight: Tensor, bias: Tensor, epsilon: float, group: ReplicaGrouping
) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return _all_reduce(ops.mean(x, axis=1, keepdims=True), "mean", group)

    x = _wide(t)
    centred = x - mean(x)
    normal = centred * emit("Rsqrt", mean(centred * centred) + epsilon)
    return cast_if_needed(normal * _wide(weight) + _wide(bias), t.dtype)


def _rotary_embedding(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int) -> Tensor:
    """Turns neighbouring pairs of [batch, positions, heads, width]. The tables get no gradient."""
    rows = t.reshape((*t.shape[:2], -1))
    attrs: dict[str, Any] = {"num_heads": t.shape[2], "rotary_embedding_dim": rotary_dim}
    return emit(
        "RotaryEmbedding", rows, cos.detach(), sin.detach(), interleaved=1, **attrs
    ).reshape(t.shape)


def _scaled_sum_of_squares(t: Tensor, scale: Tensor) -> Tensor:
    return ops.sumsquare(_wide(t).flatten()) * _wide(scale).reshape(())


def _decompress_groups(t: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Each uint16 of [rows, groups, words] holds four codes, the first in its highest bits."""
    shifted = emit("BitShift", t.reshape((*t.shape, 1)), _NIBBLE_SHIFTS, direction="RIGHT")
    codes = emit("BitwiseAnd", shifted, np.array(0xF, np.uint16)).reshape((*t.shape[:2], -1))
    return (ops.cast(codes, scale.dtype) * scale + bias).reshape((t.shape[0], -1))


class _Blocks(NamedTuple):
    size: int


def _linear_layout(t: Tensor, params: _Blocks) -> Tensor:
    """Only spreads a tensor over an IPU's tiles."""
    return ops.identity(t)


class _SparseRows(NamedTuple):
    values: Array
    columns: Array
    starts: Sequence[int]
    column_count: int


def _product_with_sparse(t: Tensor, params: _SparseRows) -> Tensor:
    """The constant matrix is stored dense."""
    counts = np.diff(np.array(params.starts, int))
    matrix = np.zeros((len(counts), params.column_count), np.float32)
    np.add.at(matrix, (np.repeat(np.arange(len(counts)), counts), params.columns), params.values)
    return t @ constant(matrix, t.dtype)


class _Float8Format(NamedTuple):
    min_fp32_exp_index: int
    quantisation_error: float
    format_span: int


def _best_float8_scale(t: Tensor, params: _Float8Format) -> Tensor:
    """What `host_fp8_mse_scale` picks, from a histogram of the exponents."""
    sizes = np.ldexp(1.0, _FLOAT32_EXPONENTS)
    counts = ops.histogram(_wide(t), [*sizes, math.inf], absolute_of_input=True)[1:-1]
    table = fp8_utils._squared_errors(sizes, _FORMATS_BY_SPAN[params.format_span])[1]
    errors = ops.sum(emit("Mul", emit("Cast", counts, to=table.dtype), table), axis=1)
    ranks = ops.cumsum(ops.cast(ops.equal(errors, ops.min(errors)), dtypes.int32))
    is_before_middle = ops.greater(ranks[-1], 2 * ranks)
    return ops.sum(ops.cast(is_before_middle, dtypes.int32)) + int(fp8_utils._SCALES[0])


_STRIDED = "replicated_strided_collectives.replicated"
_MODULES: dict[str, dict[str, Any]] = {
    f"{_STRIDED}_all_gather_strided_binding": {"ReplicatedAllGatherStridedOp": _strided_all_gather},
    f"{_STRIDED}_all_reduce_strided_binding": {"ReplicatedAllReduceStridedOp": _strided_all_reduce},
    f"{_STRIDED}_reduce_scatter_strided_binding": {
        "ReplicatedReduceScatterStridedOp": _strided_reduce_scatter
    },
    "replicated_all_reduce_TP.replicated_all_reduce_TP_binding": {
        "ReplicatedAllReduceTPOp": _all_reduce
    },
    "cross_entropy_sharded_loss.crossentropysharded_binding": {
        "CrossEntropyShardedOp": _sharded_cross_entropy
    },
    "cross_entropy_sharded_wr_loss.crossentropysharded_wr_binding": {
        "CrossEntropyShardedOp": _cross_entropy_over_ipus
    },
    "layer_norm_distributed.layer_norm_distributed_binding": {
        "LayerNormDistributedOp": _distributed_layer_norm
    },
    "rotary_pos_embed.rotary_pos_embed_binding": {"RotaryPosEmbedOp": _rotary_embedding},
    "grad_reduce_square_add.grad_reduce_square_add_binding": {
        "GradReduceSquareAddOp": _scaled_sum_of_squares
    },
    "group_quantize_decompress.group_quantize_decompress_binding": {
        "GroupQuantizeDecompressOp": _decompress_groups
    },
    "linear_layout.linear_layout_impl": {
        "LinearLayoutOp": _linear_layout,
        "LinearLayoutParams": _Blocks,
    },
    "static_sparse_ops.dense_sparse_matmul_impl": {
        "DenseSparseMatMulOp": _product_with_sparse,
        "DenseSparseMatMulParams": _SparseRows,
    },
    "fp8_mse_scale.fp8_mse_scale_impl": {
        "Fp8FindBestScaleOp": _best_float8_scale,
        "Fp8ScalingBiasParams": _Float8Format,
    },
}


def register() -> None:
    """By full path: other programs have bindings of the same names, with other arithmetic."""
    for path, members in _MODULES.items():
        register_binding(f"popxl_addons.ops.{path}", **members)
