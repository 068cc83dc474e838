"""The steps of optimizers. Those ending in `_`, and `adam_var_update`, write over `t`.

Operands have one shape but may differ in type. A factor is a number or a tensor of one element.
"""

from typing import Any

from popxl.ops.utils import emit, factor
from popxl.tensor import Tensor

Factor = Tensor | float


def _accumulate(mode: str, t: Tensor, X: Tensor, f: Factor | None) -> Tensor:
    return emit("Accumulate", t, X, factor(f), mode=mode, in_place=True)


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """`t + f * X`."""
    if t.dtype.is_int and X.dtype is t.dtype and f is None:
        return emit("Add", t, X, in_place=True)
    return _accumulate("add", t, X, f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """`t + f * X**2`."""
    return _accumulate("add_square", t, X, f)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """The mean of `step` earlier terms, whose mean is `t`, and `X`."""
    return _accumulate("mean", t, X, step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`f * t + (1 - f) * X`."""
    return _accumulate("moving_average", t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`f * t + (1 - f) * X**2`."""
    return _accumulate("moving_average_square", t, X, f)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Adds `f * X` where `gather(t, indices, axis)` would read. `W` is a hint for IPU layouts."""
    return emit("SparseAccumulate", t, X, indices, factor(f), axis=axis, in_place=True)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """`f * t`."""
    return emit("AccumulatorScale", t, factor(f), in_place=True)


def accumulator_zero_(t: Tensor) -> Tensor:
    return accumulator_scale_(t, 0.0)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    return emit("Assign", t, X, in_place=True)


def _updater(
    moments: tuple[Tensor, Tensor],
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    epsilon: Factor,
    *betas: Factor | None,
    **attrs: Any,
) -> Tensor:
    if not isinstance(weight_decay, Tensor) and not weight_decay:
        weight = weight_decay = None
    elif weight is None:
        raise ValueError("weight decay needs the weight")
    if time_step is not None:
        if any(beta is None for beta in betas):
            raise ValueError("bias correction, which time_step asks for, needs beta1 and beta2")
        time_step = emit("Add", time_step, time_step._ensure_tensor(1), in_place=True)
    rest = map(factor, (epsilon, weight, weight_decay, time_step, *betas))
    return emit("AdamUpdater", *moments, *rest, **attrs)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """`m / (sqrt(v) + epsilon) + weight_decay * weight`.

    A `time_step` is first raised by one, in place, and then corrects the bias of both moments.
    """
    moments = acc_first_order, acc_second_order
    return _updater(moments, weight, time_step, weight_decay, epsilon, beta1, beta2)


lamb_updater = adam_updater


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """As `adam_updater`, with no square root, and with the bias of the first moment alone."""
    if time_step is None:
        raise ValueError("AdaMax needs time_step")
    moments = acc_first_order, acc_second_order
    return _updater(moments, weight, time_step, weight_decay, epsilon, beta1, adamax=1)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """`t - learning_rate * x`, times LAMB's ratio. `r1` and `r2` are their squared norms."""
    factors = factor(learning_rate), r1, r2, factor(max_weight_norm)
    return emit("AdamVarUpdate", t, x, *factors, in_place=True)
