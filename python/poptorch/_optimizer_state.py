"""Keeping an optimizer object and a compiled training step in agreement.

A `poptorch.optim` optimizer holds the device's state under "ipu_state". A plain `torch.optim` one
holds it in PyTorch's own format, so its checkpoints work with and without PopTorch. Both carry the
random state, so that a resumed run draws the dropout masks that an unbroken one would.
"""

from collections.abc import Iterator
from typing import Any

import torch

from poptorch import _optimizer_attributes as attributes
from poptorch import optim
from poptorch._executable import Executable
from poptorch._replicas import Slot
from poptorch._tensor_names import GLOBAL_STATE, state_prefixes
from poptorch.poptorch_core import Error
from tremula._step import Group, Method, Optimizer, Role
from tremula.torch.capture import Capture

_RMSPROP = {Role.STATE1: "square_avg", Role.STATE2: "grad_avg", Role.STATE3: "momentum_buffer"}
_TORCH_NAMES = {
    Method.SGD: {Role.STATE1: "momentum_buffer"},
    Method.ADAM: {Role.STATE1: "exp_avg", Role.STATE2: "exp_avg_sq", Role.STEP_COUNT: "step"},
    Method.RMSPROP: _RMSPROP,
    Method.CENTERED_RMSPROP: _RMSPROP,
}
_RANDOM = "ipu_rng_state"


def plan(
    optimizer: Any,
    tensors: dict[str, torch.Tensor],
    capture: Capture,
    replica_groups: dict[str, tuple[int, ...]],
) -> tuple[Optimizer, list[int]]:
    """The core's optimizer, and for each of its groups the parameter group that it came from."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    sources: list[int] = []

    def split(index: int, values: dict[str, float]) -> Iterator[Group]:
        group, parts = optimizer.param_groups[index], dict[tuple[int, ...], list[Any]]()
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise Error(
                    f"group {index} of the optimizer has a tensor of shape {list(parameter.shape)} "
                    "that is no parameter of the model: make the optimizer after the model's last "
                    "change"
                )
            name = names[id(parameter)]
            if parameter.requires_grad and name in capture.variables:
                parts.setdefault(replica_groups.get(name, ()), []).append(capture.variables[name])
        for groups, weights in parts.items():
            sources.append(index)
            yield Group(weights, values, attributes.constants_of(optimizer, group), groups)

    return attributes.convert(optimizer, split), sources


class OptimizerLink:
    def __init__(
        self, executable: Executable, tensors: dict[str, torch.Tensor], sources: list[int]
    ) -> None:
        assert executable.optimizer
        self._executable, self._tensors, self._sources = executable, tensors, sources
        self._settings = executable.optimizer
        self._optimizer: Any = None
        self._hooks: list[Any] = []
        self._fetched_at = -1
        self._incoming: dict[str, torch.Tensor] = {}
        step, self._slots = executable.step, dict[str, Slot]()
        # Each state's weight and role, by its name.
        self._owners: dict[str, tuple[str, Role]] = {}
        for weight in (weight for group in self._settings.groups for weight in group.weights):
            for role, prefix in state_prefixes(self._settings.method).items():
                if variable := step.state(weight, role):
                    name = f"{prefix}___{weight.name}"
                    self._slots[name] = executable.slot(variable, weight.name)
                    self._owners[name] = weight.name, role
        for role, name in GLOBAL_STATE.items():
            if variable := step.state(None, role):
                self._slots[name] = executable.slot(variable, "")

    def use(self, optimizer: Any) -> None:
        """Sends the settings; and the state of a new optimizer, if it has any."""
        is_new = optimizer is not self._optimizer
        state = self._checked(optimizer, optimizer.state_dict()) if is_new else {}
        if is_new:
            self.fetch()
        self._send_settings(optimizer)
        self._fetched_at = -1
        if is_new:
            self.release()
            self._optimizer = optimizer
            self._send_state(*state)
            self._hooks = [
                optimizer.register_state_dict_pre_hook(lambda _: self.fetch()),
                optimizer.register_load_state_dict_pre_hook(self._before_load),
                optimizer.register_load_state_dict_post_hook(self._after_load),
            ]

    def share(self) -> None:
        """Starts every process from the first one's weights and optimizer state."""
        for slot in [*self._executable.weights.values(), *self._slots.values()]:
            slot.share()
        self._executable.session.share_random_state()

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._optimizer = None

    def _send_settings(self, optimizer: Any) -> None:
        def split(index: int, values: dict[str, float]) -> Iterator[Group]:
            for source, group in zip(self._sources, self._settings.groups, strict=True):
                if source == index:
                    yield group._replace(values=values)

        settings = attributes.convert(optimizer, split)
        self._executable.step.set_optimizer(self._executable.session, settings)
        self._settings = settings

    def _checked(self, optimizer: Any, saved: dict[str, Any]) -> Any:
        """The state in a `state_dict`, by our names, and its random state."""
        if isinstance(optimizer, optim.Optimizer):
            state, random = saved["ipu_state"] or {}, saved.get(_RANDOM)
            for name in state.keys() - self._slots.keys():
                if name.startswith("Accl"):
                    raise Error(f"the saved state has {name}, but this optimizer does not")
        else:
            indices = [index for group in saved["param_groups"] for index in group["params"]]
            weights = [id(x) for group in optimizer.param_groups for x in group["params"]]
            states = {w: saved["state"].get(i, {}) for w, i in zip(weights, indices, strict=False)}
            keys = _TORCH_NAMES.get(self._settings.method, {})
            state = {
                name: states.get(id(self._tensors[weight]), {}).get(keys.get(role))
                for name, (weight, role) in self._owners.items()
            }
            random = saved["param_groups"][0].get(_RANDOM)
        known = {k: v for k, v in state.items() if k in self._slots and v is not None}
        state = {name: torch.as_tensor(value) for name, value in known.items()}
        for name, value in state.items():
            self._slots[name].check(f"the saved state {name}", value)
        return state, random

    def _send_state(self, state: dict[str, torch.Tensor], random: list[int] | None) -> None:
        for name, value in state.items():
            self._slots[name].write(value)
        if random:
            self._executable.session.random_state = random[0], random[1]

    def _before_load(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self._incoming = self._checked(optimizer, saved)

    def _after_load(self, optimizer: Any) -> None:
        incoming, self._incoming = self._incoming, {}
        self._send_settings(optimizer)
        self._send_state(*incoming)  # type: ignore[arg-type]
        self._fetched_at = self._executable.transfers.runs

    def fetch(self) -> None:
        """Brings the optimizer object up to date."""
        optimizer, executable = self._optimizer, self._executable
        if optimizer is None or self._fetched_at == executable.transfers.runs:
            return
        state = {name: slot.read() for name, slot in self._slots.items()}
        random = list(executable.session.random_state)
        if isinstance(optimizer, optim.Optimizer):
            settings = {name: torch.tensor(value) for name, value in self.settings().items()}
            optimizer._state_dict = {"ipu_state": state, "ipu_param": settings, _RANDOM: random}
        else:
            keys = _TORCH_NAMES[self._settings.method]
            for name, (weight, role) in self._owners.items():
                entry = optimizer.state[self._tensors[weight]]
                entry[keys[role]] = state[name]
                if self._settings.method != Method.SGD:
                    entry.setdefault("step", torch.tensor(0.0))
            optimizer.param_groups[0][_RANDOM] = random
        self._fetched_at = executable.transfers.runs

    def settings(self) -> dict[str, float]:
        """The settings in force, as PopART names them. They are a report, and are never loaded."""
        scale = self._settings.loss_scale
        report = {"lossScaling_FLOAT": scale}
        for group in self._settings.groups:
            rate, decay = group.values["learning_rate"], group.values["weight_decay"]
            shown = {"learningRate": rate, "weightDecay": decay}
            if self._settings.method == Method.SGD:
                rate *= 1 - group.values["dampening"]
                shown |= {"scaledLearningRate0": rate / scale}
                shown |= {"weightDecayScaleFactor0": 1 - rate * decay}
            for weight in group.weights:
                report |= {f"{key}___specific___{weight.name}": x for key, x in shown.items()}
        return report
