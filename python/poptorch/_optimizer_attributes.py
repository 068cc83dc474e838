"""Reading a PyTorch or PopTorch optimizer's settings as the core's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from poptorch import optim
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula._replicas import Grouping
from tremula._step import Clipping, Group, Method, Optimizer
from tremula.torch.tensors import numpy_dtype

_NAMES = {
    "lr": "learning_rate",
    "eps": "epsilon",
    **{name: name for name in ["weight_decay", "momentum", "dampening", "nesterov", "alpha"]},
    **{name: name for name in ["max_weight_norm", "velocity_scaling"]},
}
_REFUSED = "amsgrad", "maximize"


def method_of(optimizer: Any) -> Method:
    corrected = getattr(optimizer, "bias_correction", True)
    if isinstance(optimizer, torch.optim.SGD):
        return Method.SGD
    if isinstance(optimizer, torch.optim.Adam):  # AdamW derives from it.
        return Method.ADAM if corrected else Method.ADAM_NO_BIAS
    if isinstance(optimizer, optim.LAMB):
        return Method.LAMB if corrected else Method.LAMB_NO_BIAS
    if isinstance(optimizer, torch.optim.RMSprop):
        centred = _common(optimizer, "centered")
        return Method.CENTERED_RMSPROP if centred else Method.RMSPROP
    raise AssertionError(
        f"{type(optimizer).__name__} is not supported: use SGD, Adam, AdamW or RMSprop from "
        "torch.optim or poptorch.optim, or poptorch.optim.LAMB"
    )


def _common(optimizer: Any, name: str) -> bool:
    values = {bool(group.get(name)) for group in optimizer.param_groups}
    if len(values) > 1:
        raise AssertionError(f"the optimizer's groups must agree on {name}")
    return values.pop()


def check(optimizer: Any) -> None:
    method_of(optimizer)
    for name in _REFUSED:
        if any(group.get(name) for group in optimizer.param_groups):
            raise ValueError(f"{name}=True is not supported")


def unread_names(optimizer: Any) -> set[str]:
    """Settings that are on the optimizer and belong in its groups, or the reverse."""
    own = {"loss_scaling", *getattr(optimizer, "_EXTRAS", ())} - {
        "velocity_scaling",
        "max_weight_norm",
    }
    in_groups = {name for group in optimizer.param_groups for name in group.keys() & own}
    return in_groups | vars(optimizer).keys() & optimizer.defaults.keys() - {"velocity_scaling"}


def require_plain_step(optimizer: Any) -> None:
    """The update is compiled, so Python's part in a step would be left out."""
    owner = next(kind for kind in type(optimizer).__mro__ if _defines_step(kind))
    if owner.__module__.partition(".")[0] not in ("torch", "poptorch"):
        raise Error(f"{owner.__name__}.step cannot be compiled: use the optimizer that it extends")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise Error("an optimizer's step hooks cannot be compiled: call them between steps")


def _defines_step(kind: type) -> bool:
    """PyTorch copies a wrapped `step` into each class that it makes an instance of."""
    step = vars(kind).get("step")
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__  # type: ignore[union-attr]
    return step is not None and step.__qualname__ == f"{kind.__qualname__}.step"


def values_of(optimizer: Any, group: dict[str, Any]) -> dict[str, float]:
    values = {ours: float(group[theirs]) for theirs, ours in _NAMES.items() if theirs in group}
    if "betas" in group:
        values["beta1"], values["beta2"] = map(float, group["betas"])
    if _is_pytorch_sgd(optimizer) and not values["momentum"]:
        values["dampening"] = 0.0
    return values


def constants_of(optimizer: Any, group: dict[str, Any]) -> set[str]:
    """A momentum that is fixed at zero needs no state. The rest changes with no new compile."""
    marks = getattr(optimizer, "variable_attrs", None)
    unused = not group.get("momentum") and (not marks or marks.isConstant("momentum"))
    return {"nesterov", "momentum"} if unused else {"nesterov"}


def _is_pytorch_sgd(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.SGD) and not isinstance(optimizer, optim.Optimizer)


def convert(optimizer: Any, split: Callable[[Any, dict[str, float]], Iterable[Group]]) -> Optimizer:
    """`split` makes the core's groups of a parameter group and its values."""
    check(optimizer)
    method = method_of(optimizer)

    def kind(name: str) -> Any:
        return numpy_dtype(getattr(optimizer, f"{name}accum_type", torch.float32))

    moments = [kind("first_order_momentum_"), kind("second_order_momentum_"), kind("")]
    limit = getattr(optimizer, "max_grad_norm", math.inf)
    groups = [split(group, values_of(optimizer, group)) for group in optimizer.param_groups]
    decoupled = isinstance(optimizer, torch.optim.AdamW | optim.LAMB)
    return Optimizer(
        method,
        [part for parts in groups for part in parts],
        loss_scale=float(getattr(optimizer, "loss_scaling", 1.0)),
        clippings=[] if limit == math.inf else [Clipping(limit)],
        l2_decay=not (decoupled or _common(optimizer, "decoupled_weight_decay")),
        combined_velocity=getattr(optimizer, "use_combined_accum", False),
        tensorflow_rmsprop=getattr(optimizer, "use_tf_variant", False),
        undampened_start=_is_pytorch_sgd(optimizer)
        and any(group["momentum"] and group["dampening"] for group in optimizer.param_groups),
        accumulator_type=kind(""),
        state_types=[kind("velocity_")] if method == Method.SGD else moments,
    )


def plan(
    optimizer: Any,
    variables: Mapping[str, _ir.Tensor],
    tensors: Mapping[str, torch.Tensor],
    groupings: Mapping[str, Grouping],
) -> Optimizer:
    """The core's optimizer, for those of the parameters that a capture uses."""
    with torch._C.DisableTorchFunction():
        names = {id(x): name for name, x in tensors.items() if x.requires_grad}

    def split(group: dict[str, Any], values: dict[str, float]) -> Iterator[Group]:
        parts: dict[tuple[int, ...], list[_ir.Tensor]] = {}
        for name in filter(None, map(names.get, map(id, group["params"]))):
            replica_groups = groupings[name].assignment if name in groupings else ()
            parts.setdefault(replica_groups, []).append(variables[name])
        for replica_groups, weights in parts.items():
            yield Group(weights, values, constants_of(optimizer, group), replica_groups)

    return convert(optimizer, split)


def structure_of(settings: Optimizer | None) -> Optimizer | None:
    """What is left without the values that a compiled step lets change."""
    if settings is None:
        return None
    groups = [
        group._replace(
            weights=[weight.id for weight in group.weights],  # type: ignore[misc]
            values={k: v if k in group.constant else 0.0 for k, v in group.values.items()},
        )
        for group in settings.groups
    ]
    return settings._replace(groups=groups, loss_scale=1.0)
