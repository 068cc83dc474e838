"""Attention, and the fused ops of PyTorch's transformer layers."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tremula.torch.rules.table import like, op, rule, wide
from tremula.torch.tracer import current

_KEY_PADDING = 1  # The `mask_type` of a mask that is [batch, keys].


@rule("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool:
        mask = like(mask, query)
    elif mask is not None and current().is_known(mask):
        # Libraries spell out these two masks when they are compiled; attention is faster without.
        allowed = current().elements(mask, "attention")
        if allowed.all():
            mask = None
        elif (allowed == np.tri(int(query.shape[-2]), int(key.shape[-2]), dtype=bool)).all():
            mask, is_causal = None, True
    tracer = current()
    seed = tracer.wrap(tracer.add("SplitSeed", [])[0], torch.uint32) if dropout_p else None
    operands = query, like(key, query), like(value, query), mask, seed
    settings = {"is_causal": is_causal, "scale": scale, "dropout": float(dropout_p)}
    return op("ScaledDotProductAttention", *operands, **settings)


def _scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    return query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is the log-sum-exp of each query's scores, or 0 if all are masked."""
    keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = _scores(query.to(wide(query.dtype)), keys.to(wide(key.dtype)), scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    sums = scores.logsumexp(-1).detach()
    result = _attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    return result, sums.masked_fill(sums == -math.inf, 0)


@rule("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any element of the mask that is not zero hides its key."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    allowed = None
    if mask is not None:
        allowed = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    mixed = _attention(q, k, v, allowed).transpose(1, 2).flatten(2)
    result = F.linear(mixed, out_weight, out_bias)
    if not need_weights:
        return result, None
    scores = _scores(q, k)
    weights = (scores if allowed is None else scores.where(allowed, -math.inf)).softmax(-1)
    return result, weights.mean(1) if average_weights else weights


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    normalises_first: bool,
    epsilon: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    weight_1: Tensor,
    bias_1: Tensor,
    weight_2: Tensor,
    bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(
            y, y, y, width, heads, *weights, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, weight_1, bias_1)
        return F.linear(F.gelu(hidden) if uses_gelu else hidden.relu(), weight_2, bias_2)

    for block, *norm in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if normalises_first:
            x = x + block(F.layer_norm(x, [width], norm[0], norm[1], epsilon))
        else:
            x = F.layer_norm(x + block(x), [width], norm[0], norm[1], epsilon)
    return x
