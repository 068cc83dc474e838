"""Keeping an optimizer object and a compiled training step in agreement.

The step works on the tensors in `optimizer.state`, under PyTorch's keys, so checkpoints and steps
with and without PopTorch can be mixed. A `state_dict` also carries the random state, so that a
resumed run draws the dropout masks that an unbroken one would.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch import optim
from poptorch._optimizer_attributes import plan, require_plain_step, structure_of
from poptorch._program import Program
from poptorch._tensor_names import GLOBAL_STATE, state_prefixes
from tremula import _ir
from tremula._step import Method, Optimizer, Role
from tremula.torch.places import Contents, Snapshot
from tremula.torch.seeds import Stream
from tremula.torch.tensors import torch_dtype

_ADAM = {Role.STATE1: "exp_avg", Role.STATE2: "exp_avg_sq", Role.STEP_COUNT: "step"}
_RMSPROP = {Role.STATE1: "square_avg", Role.STATE2: "grad_avg", Role.STATE3: "momentum_buffer"}
_KEYS = {
    Method.SGD: {Role.STATE1: "momentum_buffer"},
    Method.RMSPROP: _RMSPROP,
    Method.CENTERED_RMSPROP: _RMSPROP,
}
_RANDOM = "ipu_rng_state"


def _keys(method: Method) -> dict[Role, str]:
    return _KEYS.get(method, _ADAM)


def report(settings: Optimizer) -> dict[str, float]:
    """The settings in force, as PopART names them. They are never loaded."""
    scale = settings.loss_scale
    values = {"lossScaling_FLOAT": scale}
    for group in settings.groups:
        rate, decay = group.values["learning_rate"], group.values["weight_decay"]
        shown = {"learningRate": rate, "weightDecay": decay}
        if settings.method == Method.SGD:
            rate *= 1 - group.values["dampening"]
            shown |= {"scaledLearningRate0": rate / scale}
            shown |= {"weightDecayScaleFactor0": 1 - rate * decay}
        for weight in group.weights:
            values |= {f"{key}___specific___{weight.name}": x for key, x in shown.items()}
    return values


class _Synced(NamedTuple):
    program: Program
    tensors: dict[str, Tensor]
    state: Snapshot  # Of the optimizer's parameters and state.
    settings: Snapshot | None  # None if they are tensors, which can change in place.


class OptimizerLink:
    def __init__(self, optimizer: Any, random: Stream, fetch: Callable[[], object]) -> None:
        """`fetch` brings home what a device has."""
        self.optimizer, self._random, self._fetch = optimizer, random, fetch
        self._is_own = isinstance(optimizer, optim.Optimizer)
        self._synced: _Synced | None = None
        self._settings: Optimizer | None = None
        self._saved_random: object = None
        self._loaded: dict[str, Any] = {}
        self._scaling: dict[str, Tensor] = {}  # Automatic loss scaling's state, for `torch.optim`.
        # For PyTorch's SGD, each weight's velocity, and how many steps have gone into it.
        self._counts: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._fresh: dict[Tensor, Tensor] = {}  # First states that no step has used, by weight.
        self._hooks = [
            optimizer.register_state_dict_pre_hook(lambda _: self.update_optimizer()),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def release(self) -> None:
        self.update_optimizer()
        while self._hooks:
            self._hooks.pop().remove()

    # From the optimizer.

    def is_synced(self, program: Program, tensors: dict[str, Tensor]) -> bool:
        synced = self._synced
        if not synced or synced.program is not program or synced.tensors is not tensors:
            return False
        return bool(synced.settings and synced.settings.holds() and synced.state.holds())

    def sync(self, program: Program, tensors: dict[str, Tensor], names: Callable[[], Any]) -> bool:
        """Gives the program the settings and the state. False if it cannot take those settings.

        `names` gives those of all the model's parameters.
        """
        optimizer, synced = self.optimizer, self._synced
        require_plain_step(optimizer)
        settings = plan(optimizer, program.capture.variables, tensors, program.groupings)
        if structure_of(settings) != structure_of(program.optimizer):
            return False
        program.step.set_optimizer(program.session, settings)
        self._settings, self._synced = settings, None
        optimizer._opt_called = True  # Or a scheduler would warn that `step` was not called.
        self._resume_random_state()
        is_same = synced and synced.program is program and synced.tensors is tensors
        state = Snapshot(map(Contents, self._state_containers()))
        if not (synced and is_same and synced.state.holds() and state.equals(synced.state)):
            if self._is_own:
                prefixes = state_prefixes(settings.method)
                keys = {key: prefixes[role] for role, key in _keys(settings.method).items()}
                optimizer._adopt({x: name for name, x in [*tensors.items(), *names()]}, keys)
            with torch.inference_mode(False), torch._C.DisableTorchFunction():
                self._bind_state(program, tensors, settings)
            state = Snapshot(map(Contents, self._state_containers()))
        self._synced = _Synced(program, tensors, state, self._snapshot_of_settings())
        return True

    def _state_containers(self) -> Iterator[Any]:
        optimizer = self.optimizer
        yield from (optimizer.param_groups, optimizer.state, *optimizer.state.values())
        yield from (group["params"] for group in optimizer.param_groups)
        if self._is_own and optimizer.has_state():
            yield optimizer._state_dict["ipu_state"]

    def _snapshot_of_settings(self) -> Snapshot | None:
        groups = self.optimizer.param_groups
        betas = [group["betas"] for group in groups if "betas" in group]
        values = [x for part in (*betas, *(group.values() for group in groups)) for x in part]
        if any(isinstance(x, Tensor) for x in values):
            return None
        hooks = self.optimizer._optimizer_step_pre_hooks, self.optimizer._optimizer_step_post_hooks
        return Snapshot(map(Contents, [vars(self.optimizer), *groups, *betas, *hooks]))

    def _bind_state(
        self, program: Program, tensors: dict[str, Tensor], settings: Optimizer
    ) -> None:
        step, keys = program.step, _keys(settings.method)
        variables: dict[str, _ir.Tensor] = {}
        states: dict[str, Tensor] = {}
        groupings = {}
        for owner in program.trained:
            weight, forward = tensors[owner], program.capture.variables[owner]
            grouping = program.groupings.get(owner)
            for role in Role.STATE1, Role.STATE2, Role.STATE3, Role.STEP_COUNT:
                if not (variable := step.state(forward, role)):
                    continue
                name = f"the optimizer's {keys.get(role, 'step')} for {owner}"
                shape = (grouping.count, *variable.shape) if grouping else variable.shape
                if role in keys:
                    states[name] = self._state(weight, role, keys[role], variable, shape)
                else:
                    states[name] = self._count(weight, shape)
                variables[name] = variable
                if grouping:
                    groupings[name] = grouping
            if settings.method != Method.SGD:
                self.optimizer.state[weight].setdefault("step", torch.tensor(0.0))
        held = self.optimizer._state_dict["ipu_state"] if self._is_own else self._scaling
        for role, name in GLOBAL_STATE.items():
            if variable := step.state(None, role):
                first = torch.from_numpy(program.session.read_variable(variable)).clone()
                variables[name], states[name] = variable, held.setdefault(name, first)
        program.weights.bind(variables, states, groupings)

    def _state(
        self, weight: Tensor, role: Role, key: str, variable: _ir.Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        entries, dtype = self.optimizer.state[weight], torch_dtype(variable.dtype)
        if weight.dtype == torch.float64 and role != Role.STEP_COUNT and not self._is_own:
            dtype = weight.dtype  # As PyTorch's own step needs it.
        if entries.get(key) is None:
            entries[key] = torch.zeros(shape, dtype=dtype, device="cpu")
            if role == Role.STATE1:
                self._fresh[weight] = entries[key]
        elif not isinstance(entries[key], Tensor) or entries[key].dtype != dtype:
            entries[key] = torch.as_tensor(entries[key], dtype=dtype)
        state: Tensor = entries[key]
        return state

    def _count(self, weight: Tensor, shape: tuple[int, ...]) -> Tensor:
        """PyTorch keeps no count: a step is the first if there is no velocity yet."""
        velocity = self.optimizer.state[weight]["momentum_buffer"]
        if weight not in self._counts or self._counts[weight][0] is not velocity:
            steps = float(self._fresh.get(weight) is not velocity)
            self._counts[weight] = velocity, torch.full(shape, steps, dtype=torch.float32)
        return self._counts[weight][1]

    def start_fresh_state(self, is_final: bool) -> None:
        """Some first states depend on the weights, which may change until the first step."""
        if not self._fresh or not self._synced or not self._settings:
            return
        program, tensors = self._synced[:2]
        key = _keys(self._settings.method)[Role.STATE1]
        owners = [
            name
            for name in program.trained
            if (first := self._fresh.get(tensors[name])) is not None
            and first is self.optimizer.state[tensors[name]].get(key)
        ]
        if self._settings.combined_velocity or self._settings.tensorflow_rmsprop:
            weights = [program.capture.variables[name] for name in owners]
            with program.weights.writing():
                program.step.start_state(program.session, self._settings, weights)
        if is_final:
            self._fresh.clear()

    def _random_holder(self) -> dict[str, Any]:
        holder = self.optimizer._state_dict if self._is_own else self.optimizer.param_groups[0]
        return holder

    def _resume_random_state(self) -> None:
        saved = self._random_holder().get(_RANDOM)
        if saved and saved is not self._saved_random:
            self._random.resume(*saved)
        self._saved_random = saved

    def _before_load(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self._fetch()
        self._loaded = saved

    def _after_load(self, optimizer: Any) -> None:
        """Takes copies. PyTorch would have steps change the saved tensors, or has rounded them to
        the type of each weight, though the step keeps float32."""
        saved, self._loaded, self._saved_random, self._synced = self._loaded, {}, None, None
        indices = (index for group in saved["param_groups"] for index in group["params"])
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        for index, weight in zip(indices, weights, strict=True):
            for key, value in saved["state"].get(index, {}).items():
                if isinstance(value, Tensor):
                    with torch.inference_mode(False):
                        optimizer.state[weight][key] = value.to(weight.device, copy=True)

    # To the optimizer.

    def update_optimizer(self) -> None:
        """Gives the optimizer what a step does not write into it."""
        if not self._settings:
            return
        self._fetch()
        self._resume_random_state()
        if self._random.state:
            self._random_holder()[_RANDOM] = self._saved_random = list(self._random.state)
        if self._is_own and self._synced:
            values = report(self._settings).items()
            self.optimizer._state_dict["ipu_param"] = {k: torch.tensor(x) for k, x in values}
