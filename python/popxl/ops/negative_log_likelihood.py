"""Losses on labels."""

from typing import Any, Literal, get_args

from popxl.ops.utils import add_op, choice, emit, factor
from popxl.tensor import Tensor

REDUCTION_TYPE = Literal["mean", "sum", "none"]


def _loss_attrs(ignore_index: int | None, reduction: REDUCTION_TYPE) -> dict[str, Any]:
    choice("reduction", reduction, get_args(REDUCTION_TYPE))
    return {"ignoreIndex": ignore_index, "reduction": reduction}


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Minus the logarithm of each label's probability. Classes lie along the last axis."""
    attrs = _loss_attrs(ignore_index, reduction)
    return emit("Nll", probs, labels, inputIsLogProbability=log_prob, **attrs)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Tensor | float = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """`nll_loss`, and its gradient at the input of the softmax that gave `probs`."""
    attrs = _loss_attrs(ignore_index, reduction)
    inputs = probs, labels, factor(loss_grad)
    loss, gradient = add_op("NllWithSoftmaxGradient", inputs, attrs, ["loss", "dx"])[1]
    return loss, gradient
