"""Losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tremula.torch.rules.ranges import check_range
from tremula.torch.rules.table import like, op, rule
from tremula.torch.tracer import current

_REDUCTIONS = ("none", "mean", "sum")
Weight = Tensor | None


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if not reduction else losses.mean() if reduction == 1 else losses.sum()


rule("mse_loss")(lambda x, target, reduction=1: _reduced((x - target).square(), reduction))


@rule("nll_loss_nd nll_loss nll_loss2d")
def _likelihood(
    x: Tensor, target: Tensor, weight: Weight = None, reduction: int = 1, ignored: int = -100
) -> Tensor:
    attrs = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignored}
    return op("NegativeLogLikelihoodLoss", x, target, like(weight, x), **attrs)


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Weight = None,
    reduction: int = 1,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    if not target.is_floating_point():
        attrs = {"reduction": _REDUCTIONS[reduction], "ignore_index": ignored}
        operands = x, target, like(weight, x)
        return op("SoftmaxCrossEntropyLoss", *operands, label_smoothing=smoothing, **attrs)
    axis = min(x.dim() - 1, 1)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / x.shape[axis]
    if weight is not None:
        target = target * weight.view(-1, *[1] * (x.dim() - axis - 1))
    return _reduced(-(x.log_softmax(axis) * target).sum(axis), reduction)


@rule("binary_cross_entropy")
def _binary(x: Tensor, target: Tensor, weight: Weight = None, reduction: int = 1) -> Tensor:
    """A logarithm is at least -100, and its gradient finite, even at zero."""
    check_range(x, 0, 1, "input", "binary_cross_entropy")
    check_range(target, 0, 1, "target", "binary_cross_entropy")
    yes = x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -100)
    no = (-x.masked_fill(x == 1, 0)).log1p().masked_fill(x == 1, -100)
    losses = (target - 1) * no.clamp_min(-100) - target * yes.clamp_min(-100)
    return _reduced(losses if weight is None else losses * weight, reduction)


@rule("ctc_loss")
def _ctc(
    x: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Tensor:
    steps, lengths = (torch.as_tensor(n).reshape(-1) for n in (input_lengths, target_lengths))
    if x.dim() == 2:
        one = _ctc(x[:, None], targets.view(1, -1), steps, lengths, blank, reduction, zero_infinity)
        return one.view(())
    if targets.dim() == 1:  # The targets are joined end to end.
        total = len(targets)
        check_range(lengths, 0, total, "target length", f"ctc_loss with {total} labels")
        check_range(lengths.sum(), total, total, "the total target length", "ctc_loss")
        # A target that is longer than the input has no alignment, however much longer it is.
        longest = int(lengths.max()) if current().is_known(lengths) else min(total, len(x) + 1)
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest)
        targets, lengths = op("Gather", targets, places, zero_OOR=1), lengths.clamp_max(longest)
    attrs = {"reduction": _REDUCTIONS[reduction], "blank": blank, "zeroInfinity": zero_infinity}
    return op("Ctc", x, targets, steps, lengths, **attrs)


@rule("multilabel_margin_loss_forward")
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The decomposition keeps a batch axis that one sample does not have."""
    decomposition = decomposition_table[torch.ops.aten.multilabel_margin_loss_forward.default]
    loss, is_target = decomposition(x, target, reduction)
    return loss.reshape(()) if x.dim() < 2 else loss, is_target
