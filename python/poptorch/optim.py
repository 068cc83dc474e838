"""PyTorch's optimizers with PopTorch's extra settings, and LAMB.

A training model reads their settings and never calls `step`. An argument left as None takes its
default and counts as a constant.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from poptorch._logging import logger
from poptorch._utils import require
from poptorch.poptorch_core import Error

_Params = Iterable[Any]
_Type = torch.dtype | None
_Betas = tuple[float, float] | None
_MOMENT_TYPES = dict.fromkeys(
    ["accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type"],
    torch.float32,
)
_DEVICE_KEYS = "ipu_state", "ipu_param", "ipu_rng_state"


class VariableAttributes:
    """Which settings are meant to change. All may; a constant zero momentum then compiles again."""

    def __init__(self, variable_attributes: list[str], allowed_attributes: list[str]) -> None:
        self._variable_attributes = variable_attributes
        self._allowed_attributes = allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return self._variable_attributes.count(attr) == 0

    def markAsConstant(self, attr: str) -> None:
        require(attr in self._allowed_attributes, f"{attr} is not in {self._allowed_attributes}")
        self._variable_attributes = list(filter(attr.__ne__, self._variable_attributes))

    def markAsVariable(self, attr: str) -> None:
        self.markAsConstant(attr)
        self._variable_attributes += [attr]


class Optimizer(torch.optim.Optimizer):
    """The base of these optimizers.

    Their state is in `state`, as for PyTorch's. Once a training model has told them the names of
    the parameters, their `state_dict` has it under "ipu_state" instead, by PopART's names.
    """

    # The settings that are attributes of the optimizer, and not of its groups, with defaults.
    _EXTRAS: ClassVar[dict[str, Any]] = {}
    _names: Mapping[torch.Tensor, str] = {}
    _prefixes: Mapping[str, str] = {}  # Of the names in "ipu_state", by the keys in `state`.

    def _set_up(self, arguments: dict[str, Any], parent: Callable[..., None]) -> None:
        given = {k: v for k, v in arguments.items() if v is not None and k != "self"}
        extras = {"loss_scaling": 1.0} | self._EXTRAS
        parent(self, **{k: v for k, v in given.items() if k not in extras})
        for name, default in extras.items():
            value = given.get(name, default)
            known = not name.endswith("accum_type") or value in (torch.float16, torch.float32)
            require(known, f"{name} is torch.float16 or torch.float32, not {value}")
            setattr(self, name, value)
        allowed = [*self.defaults, "loss_scaling", *self._EXTRAS.keys() & {"velocity_scaling"}]
        self.variable_attrs = VariableAttributes(list(given), allowed)
        # Its "ipu_state" has only what is in no parameter's state.
        self._state_dict: dict[str, Any] = {"ipu_state": None, "ipu_param": None}

    def has_state(self) -> bool:
        return self._state_dict["ipu_state"] is not None

    def get_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def set_state_dict(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        own = super().state_dict()  # A hook of the training model's refreshes `_state_dict`.
        if not self.has_state():
            return self._state_dict | own
        named = dict(self._state_dict["ipu_state"])
        indices = (index for group in own["param_groups"] for index in group["params"])
        for index, weight in zip(indices, self._parameters(), strict=True):
            if weight in self._names:
                entries = own["state"].pop(index, {})
                for key in filter(entries.__contains__, self._prefixes):
                    named[f"{self._prefixes[key]}___{self._names[weight]}"] = entries[key]
        copies = {name: torch.as_tensor(value).detach().clone() for name, value in named.items()}
        return self._state_dict | {"ipu_state": copies} | own

    def _parameters(self) -> list[torch.Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _claims(self, named: Mapping[str, Any]) -> dict[str, tuple[torch.Tensor, str]]:
        """The parameter and the key of each saved tensor that is a parameter's."""
        weights = {self._names[x]: x for x in self._parameters() if x in self._names}
        keys = {prefix: key for key, prefix in self._prefixes.items()}
        claims = {}
        for name, value in named.items():
            prefix, _, owner = name.partition("___")
            if owner in weights and prefix in keys:
                claims[name], shape = (weights[owner], keys[prefix]), weights[owner].shape
                if prefix.startswith("Accl") and value.shape != shape:
                    raise Error(
                        f"the saved state {name} has shape {list(value.shape)}, "
                        f"but the model's is {list(shape)}"
                    )
            elif self._names and prefix.startswith("Accl"):
                raise Error(f"the saved state has {name}, but this optimizer does not")
        return claims

    def _adopt(self, names: Mapping[torch.Tensor, str], prefixes: Mapping[str, str]) -> None:
        """Learns the names, and gives the parameters any state that was loaded under them."""
        self._names, self._prefixes = names, prefixes
        named = self._state_dict["ipu_state"] or {}
        for name, (weight, key) in self._claims(named).items():
            self.state[weight][key] = named.pop(name)
        self._state_dict["ipu_state"] = named

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state or not state.keys() >= {"ipu_state", "ipu_param"}:
            raise RuntimeError(
                "this is not the state of a poptorch.optim optimizer; "
                "load that of a torch.optim optimizer into one of its own class"
            )
        named = state["ipu_state"]
        self._claims(named or {})
        super().load_state_dict(state)
        self._state_dict = {key: state[key] for key in _DEVICE_KEYS if key in state}
        if named is not None:
            with torch.inference_mode(False):
                self._state_dict["ipu_state"] = {k: x.clone() for k, x in named.items()}
            self._adopt(self._names, self._prefixes)

    def __getstate__(self) -> dict[str, Any]:
        super().state_dict()  # For its hooks.
        names = [
            *self._EXTRAS,
            "loss_scaling",
            "variable_attrs",
            "_state_dict",
            "_names",
            "_prefixes",
        ]
        return super().__getstate__() | {name: getattr(self, name) for name in names}


def _adam_step(optimizer: Any, closure: Callable[[], float] | None) -> float | None:
    loss = closure() if closure else None
    for group in optimizer.param_groups:
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state, moments = optimizer.state[weight], []
            state["step"] = state.get("step", 0) + 1
            for power, name in enumerate(["exp_avg", "exp_avg_sq"], 1):
                beta = group["betas"][power - 1]
                state[name] = beta * state.get(name, 0) + (1 - beta) * weight.grad**power
                moments.append(
                    state[name] / (1 - optimizer.bias_correction * beta ** state["step"])
                )
            value = weight.detach()
            change = moments[0] / (moments[1].sqrt() + group["eps"]) + group["weight_decay"] * value
            if limit := group.get("max_weight_norm"):
                size, change_size = value.norm().clamp(max=limit), change.norm()
                change *= size / change_size if size and change_size else 1
            value -= group["lr"] * change
    return loss


class SGD(Optimizer, torch.optim.SGD):
    _EXTRAS: ClassVar[dict[str, Any]] = {
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "accum_type": torch.float32,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": float("inf"),
    }

    def __init__(
        self, params: _Params, lr: float, momentum: float | None = None,
        dampening: float | None = None, weight_decay: float | None = None,
        nesterov: bool | None = None, maximize: bool | None = None, foreach: bool | None = None,
        differentiable: bool | None = None, loss_scaling: float | None = None,
        velocity_scaling: float | None = None, use_combined_accum: bool | None = None,
        accum_type: _Type = None, velocity_accum_type: _Type = None,
        max_grad_norm: float | None = None,
    ) -> None:  # fmt: skip
        self._set_up(locals(), torch.optim.SGD.__init__)
        if use_combined_accum:
            for group in [self.defaults, *self.param_groups]:
                group.setdefault("velocity_scaling", vars(self)["velocity_scaling"])
        elif velocity_scaling is not None:
            logger.warning("velocity_scaling applies only with use_combined_accum=True")


class Adam(Optimizer, torch.optim.Adam):
    _EXTRAS: ClassVar[dict[str, Any]] = _MOMENT_TYPES | {"max_grad_norm": float("inf")}

    def __init__(
        self, params: _Params, lr: float | None = None, betas: _Betas = None,
        eps: float | None = None, weight_decay: float | None = None, amsgrad: bool | None = None,
        foreach: bool | None = None, maximize: bool | None = None, capturable: bool | None = None,
        differentiable: bool | None = None, fused: bool | None = None,
        loss_scaling: float | None = None, accum_type: _Type = None,
        first_order_momentum_accum_type: _Type = None,
        second_order_momentum_accum_type: _Type = None, max_grad_norm: float | None = None,
    ) -> None:  # fmt: skip
        self._set_up(locals(), torch.optim.Adam.__init__)


class AdamW(Optimizer, torch.optim.AdamW):
    _EXTRAS: ClassVar[dict[str, Any]] = Adam._EXTRAS | {"bias_correction": True}
    bias_correction: bool

    def __init__(
        self, params: _Params, lr: float | None = None, betas: _Betas = None,
        eps: float | None = None, weight_decay: float | None = None, amsgrad: bool | None = None,
        maximize: bool | None = None, foreach: bool | None = None, capturable: bool | None = None,
        differentiable: bool | None = None, fused: bool | None = None,
        loss_scaling: float | None = None, bias_correction: bool | None = None,
        accum_type: _Type = None, first_order_momentum_accum_type: _Type = None,
        second_order_momentum_accum_type: _Type = None, max_grad_norm: float | None = None,
    ) -> None:  # fmt: skip
        self._set_up(locals(), torch.optim.AdamW.__init__)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """For training in PyTorch itself, whose AdamW always corrects for bias."""
        if self.bias_correction:
            return torch.optim.AdamW.step(self, closure)
        return _adam_step(self, closure)


class RMSprop(Optimizer, torch.optim.RMSprop):
    _EXTRAS: ClassVar[dict[str, Any]] = _MOMENT_TYPES | {"use_tf_variant": False}

    def __init__(
        self, params: _Params, lr: float | None = None, alpha: float | None = None,
        eps: float | None = None, weight_decay: float | None = None, momentum: float | None = None,
        centered: bool | None = None, foreach: bool | None = None, maximize: bool | None = None,
        differentiable: bool | None = None, loss_scaling: float | None = None,
        accum_type: _Type = None, first_order_momentum_accum_type: _Type = None,
        second_order_momentum_accum_type: _Type = None, use_tf_variant: bool | None = None,
    ) -> None:  # fmt: skip
        self._set_up(locals(), torch.optim.RMSprop.__init__)


class LAMB(Optimizer):
    """Adam with each layer's step scaled to its weights' norm (You et al., arXiv:1904.00962)."""

    _EXTRAS: ClassVar[dict[str, Any]] = _MOMENT_TYPES | {"bias_correction": True}
    bias_correction: bool

    def __init__(
        self, params: _Params, lr: float | None = None, betas: _Betas = None,
        eps: float | None = None, weight_decay: float | None = None,
        bias_correction: bool | None = None, loss_scaling: float | None = None,
        max_weight_norm: float | None = None, accum_type: _Type = None,
        first_order_momentum_accum_type: _Type = None,
        second_order_momentum_accum_type: _Type = None,
    ) -> None:  # fmt: skip
        self._set_up(locals(), LAMB._with_defaults)

    def _with_defaults(self, params: _Params, **given: Any) -> None:
        usual = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
        super().__init__(params, usual | {"max_weight_norm": 65500.0} | given)

    @property
    def max_weight_norm(self) -> float:
        return float(self.defaults["max_weight_norm"])

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """For training in PyTorch itself, which has no LAMB."""
        return _adam_step(self, closure)
