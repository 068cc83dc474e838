"""Steps and gradient graphs. `tremula/step.h` and `tremula/autodiff.h` document the calls."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from tremula import _core
from tremula._ir import NONE, Graph, Module, Op, Tensor
from tremula._session import Session
from tremula._types import dtype_code

# Each trm_hyperparameter, with its value where a Group does not give one.
HYPERPARAMETERS = {
    "learning_rate": 0.0,
    "weight_decay": 0.0,
    "momentum": 0.0,
    "dampening": 0.0,
    "velocity_scaling": 1.0,
    "nesterov": 0.0,
    "beta1": 0.9,
    "beta2": 0.999,
    "epsilon": 1e-6,
    "max_weight_norm": 10.0,
    "alpha": 0.99,
}
_SLOTS: dict[str, int] = {name: getattr(_core, f"TRM_{name.upper()}") for name in HYPERPARAMETERS}


class Method(enum.IntEnum):
    SGD = _core.TRM_SGD
    ADAM = _core.TRM_ADAM
    ADAM_NO_BIAS = _core.TRM_ADAM_NO_BIAS
    ADAMAX = _core.TRM_ADAMAX
    LAMB = _core.TRM_LAMB
    LAMB_NO_BIAS = _core.TRM_LAMB_NO_BIAS
    ADAGRAD = _core.TRM_ADAGRAD
    RMSPROP = _core.TRM_RMSPROP
    CENTERED_RMSPROP = _core.TRM_CENTERED_RMSPROP
    ADADELTA = _core.TRM_ADADELTA


class Role(enum.IntEnum):
    VALUE = _core.TRM_ROLE_VALUE
    GRADIENT = _core.TRM_ROLE_GRADIENT
    ACCUMULATOR = _core.TRM_ROLE_ACCUMULATOR
    UPDATED = _core.TRM_ROLE_UPDATED
    STATE1 = _core.TRM_ROLE_STATE1
    STATE2 = _core.TRM_ROLE_STATE2
    STATE3 = _core.TRM_ROLE_STATE3
    STEP_COUNT = _core.TRM_ROLE_STEP_COUNT
    LOSS_SCALE = _core.TRM_ROLE_LOSS_SCALE
    LOSS_SCALE_FACTOR = _core.TRM_ROLE_LOSS_SCALE_FACTOR
    LOSS_SCALE_PHASE = _core.TRM_ROLE_LOSS_SCALE_PHASE
    LOSS_SCALE_STATISTICS = _core.TRM_ROLE_LOSS_SCALE_STATISTICS
    FIXED_LOSS_SCALE = _core.TRM_ROLE_FIXED_LOSS_SCALE
    STEP_SIZE = _core.TRM_ROLE_STEP_SIZE
    DECAY_FACTOR = _core.TRM_ROLE_DECAY_FACTOR
    LEARNING_RATE = _core.TRM_ROLE_SETTING + _core.TRM_LEARNING_RATE
    WEIGHT_DECAY = _core.TRM_ROLE_SETTING + _core.TRM_WEIGHT_DECAY
    BETA1 = _core.TRM_ROLE_SETTING + _core.TRM_BETA1
    BETA2 = _core.TRM_ROLE_SETTING + _core.TRM_BETA2
    EPSILON = _core.TRM_ROLE_SETTING + _core.TRM_EPSILON
    MAX_WEIGHT_NORM = _core.TRM_ROLE_SETTING + _core.TRM_MAX_WEIGHT_NORM


class Returns(enum.IntEnum):
    ALL = _core.TRM_RETURN_ALL
    FINAL = _core.TRM_RETURN_FINAL
    EVERY_N = _core.TRM_RETURN_EVERY_N
    SUM = _core.TRM_RETURN_SUM


class Reduction(enum.IntEnum):
    SUM = _core.TRM_REDUCE_SUM
    MEAN = _core.TRM_REDUCE_MEAN
    RUNNING_MEAN = _core.TRM_REDUCE_RUNNING_MEAN


class Recompute(enum.IntEnum):
    LISTED = _core.TRM_RECOMPUTE_LISTED
    SEGMENTS = _core.TRM_RECOMPUTE_SEGMENTS
    NORMS = _core.TRM_RECOMPUTE_NORMS
    STAGES = _core.TRM_RECOMPUTE_STAGES


def _ids(handles: Iterable[Tensor | Op]) -> tuple[int, ...]:
    return tuple(handle.id for handle in handles)


def _id(tensor: Tensor | None) -> int:
    return NONE if tensor is None else tensor.id


class Anchor(NamedTuple):
    name: str
    tensor: Tensor | None
    role: Role = Role.VALUE
    returns: Returns = Returns.ALL
    period: int = 1


class Group(NamedTuple):
    """`values` has keys of HYPERPARAMETERS. One that it leaves out is constant."""

    weights: Sequence[Tensor]
    values: Mapping[str, float]
    constant: Collection[str] = ()
    replica_groups: Sequence[int] = ()

    def pack(self) -> tuple[Any, ...]:
        if unknown := self.values.keys() - HYPERPARAMETERS.keys():
            raise ValueError(f"there is no hyperparameter '{min(unknown)}'")
        values, constant = [0.0] * _core.TRM_HYPERPARAMETER_SLOTS, 0
        for name, slot in _SLOTS.items():
            values[slot] = self.values.get(name, HYPERPARAMETERS[name])
            constant |= (name in self.constant or name not in self.values) << slot
        return _ids(self.weights), tuple(values), constant, tuple(self.replica_groups)


class Clipping(NamedTuple):
    max_norm: float
    weights: Sequence[Tensor] = ()


class Optimizer(NamedTuple):
    method: Method
    groups: Sequence[Group]
    loss_scale: float = 1.0
    clippings: Sequence[Clipping] = ()
    l2_decay: bool = False
    combined_velocity: bool = False
    tensorflow_rmsprop: bool = False
    scaled_state: bool = False
    undampened_start: bool = False
    accumulator_type: DTypeLike | None = None
    state_types: Sequence[DTypeLike | None] = ()

    def pack(self) -> tuple[Any, ...]:
        flags = {
            _core.TRM_L2_DECAY: self.l2_decay,
            _core.TRM_COMBINED_VELOCITY: self.combined_velocity,
            _core.TRM_TENSORFLOW_RMSPROP: self.tensorflow_rmsprop,
            _core.TRM_SCALED_STATE: self.scaled_state,
            _core.TRM_UNDAMPENED_START: self.undampened_start,
        }
        types = (self.accumulator_type, *self.state_types, None, None, None)[:4]
        return (
            self.method,
            sum(flag for flag, is_set in flags.items() if is_set),
            tuple(group.pack() for group in self.groups),
            tuple((_ids(clipping.weights), clipping.max_norm) for clipping in self.clippings),
            self.loss_scale,
            tuple(0 if dtype is None else dtype_code(dtype) for dtype in types),
        )


class LossScaling(NamedTuple):
    bin_edge: float = 0.125
    threshold: float = 1e-7
    period: int = 1
    products_only: bool = False
    tracked: Sequence[Tensor] = ()


class Step:
    """Compile `module` in a Session. Its streams have the names of the inputs and the anchors."""

    def __init__(
        self,
        forward: Module,
        anchors: Iterable[Anchor],
        *,
        iterations: int = 1,
        accumulation: int = 1,
        replicas: int = 1,
        optimizer: Optimizer | None = None,
        loss: Tensor | None = None,
        reduction: Reduction = Reduction.SUM,
        automatic_loss_scaling: LossScaling | None = None,
        recompute: Recompute = Recompute.LISTED,
        recomputed: Iterable[Op] = (),
        checkpoints: Iterable[Tensor] = (),
    ) -> None:
        scaling = automatic_loss_scaling
        handle, self._handle = _core.step_create(
            forward.handle,
            (iterations, accumulation, replicas),
            tuple((a.name, _id(a.tensor), a.role, a.returns, a.period) for a in anchors),
            optimizer and optimizer.pack(),
            _id(loss),
            reduction,
            scaling and (*scaling[:4], _ids(scaling.tracked)),
            (recompute, _ids(recomputed), _ids(checkpoints)),
        )
        self.module = Module(handle)

    def variable(self, tensor: Tensor) -> Tensor:
        """What a Session knows a variable of the forward graph as."""
        found = self.state(tensor, Role.VALUE)
        if found is None:
            raise ValueError(f"'{tensor.name}' is not a variable of the forward graph")
        return found

    def state(self, weight: Tensor | None, role: Role) -> Tensor | None:
        """The variable in which the optimizer keeps this, if it does."""
        index = _core.step_variable(self._handle, _id(weight), role)
        return None if index == NONE else Tensor(self.module, index)

    def set_optimizer(self, session: Session, optimizer: Optimizer) -> None:
        _core.step_set_optimizer(self._handle, session.handle, optimizer.pack())

    def start_state(
        self, session: Session, optimizer: Optimizer, weights: Iterable[Tensor]
    ) -> None:
        _core.step_start_state(self._handle, session.handle, optimizer.pack(), _ids(weights))


class GradientGraph(NamedTuple):
    forward: Graph
    gradient: Graph
    provided: Sequence[Tensor]
    saved: Sequence[Tensor]
    required: Sequence[Tensor]

    def pack(self) -> tuple[Any, ...]:
        lists = self.provided, self.saved, self.required
        return self.forward.id, self.gradient.id, *map(_ids, lists)


def differentiate(
    graph: Graph,
    provided: Sequence[Tensor],
    required: Sequence[Tensor],
    known: Iterable[GradientGraph] = (),
) -> list[GradientGraph]:
    """The gradient graphs of the graphs that `graph` calls, and last its own."""
    module = graph.module
    request = GradientGraph(graph, graph, provided, (), required)
    results = _core.differentiate(module.handle, request.pack(), tuple(k.pack() for k in known))
    return [
        GradientGraph(
            Graph(module, forward),
            Graph(module, gradient),
            *([Tensor(module, index) for index in ids] for ids in lists),
        )
        for forward, gradient, *lists in results
    ]


def both_passes(forward: Module, provided: Iterable[int], required: Iterable[int]) -> Module:
    """A program for `Session.run_pass`. `tremula/autodiff.h` documents its streams."""
    return Module(_core.passes_create(forward.handle, tuple(provided), tuple(required)))
