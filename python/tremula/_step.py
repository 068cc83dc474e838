"""Steps and gradient graphs. `tremula/step.h` and `tremula/autodiff.h` document the calls."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from tremula import _core
from tremula._ir import Graph, Module, Op, Tensor
from tremula._session import Session
from tremula._types import dtype_code

# In the order of trm_hyperparameter, each with its value where a Group does not give one.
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


class Method(enum.IntEnum):
    SGD = 0
    ADAM = 1
    ADAM_NO_BIAS = 2
    ADAMAX = 3
    LAMB = 4
    LAMB_NO_BIAS = 5
    ADAGRAD = 6
    RMSPROP = 7
    CENTERED_RMSPROP = 8
    ADADELTA = 9


class Role(enum.IntEnum):
    VALUE = 0
    GRADIENT = 1
    ACCUMULATOR = 2
    UPDATED = 3
    STATE1 = 4
    STATE2 = 5
    STATE3 = 6
    STEP_COUNT = 7
    LOSS_SCALE = 8
    LOSS_SCALE_FACTOR = 9
    LOSS_SCALE_PHASE = 10
    LOSS_SCALE_STATISTICS = 11
    FIXED_LOSS_SCALE = 12
    STEP_SIZE = 13
    DECAY_FACTOR = 14
    LEARNING_RATE, WEIGHT_DECAY = 16, 17
    BETA1, BETA2, EPSILON, MAX_WEIGHT_NORM = range(22, 26)


class Returns(enum.IntEnum):
    ALL = 0
    FINAL = 1
    EVERY_N = 2
    SUM = 3


class Reduction(enum.IntEnum):
    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2


class Recompute(enum.IntEnum):
    LISTED = 0
    SEGMENTS = 1
    NORMS = 2
    STAGES = 3


def _ids(handles: Iterable[Tensor | Op]) -> tuple[int, ...]:
    return tuple(handle.id for handle in handles)


def _id(tensor: Tensor | None) -> int:
    return -1 if tensor is None else tensor.id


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
        fixed = (name in self.constant or name not in self.values for name in HYPERPARAMETERS)
        return (
            _ids(self.weights),
            tuple({**HYPERPARAMETERS, **self.values}.values()),
            sum(bit << index for index, bit in enumerate(fixed)),
            tuple(self.replica_groups),
        )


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
    accumulator_type: DTypeLike | None = None
    state_types: Sequence[DTypeLike | None] = ()

    def pack(self) -> tuple[Any, ...]:
        flags = self.l2_decay, self.combined_velocity, self.tensorflow_rmsprop, self.scaled_state
        types = (self.accumulator_type, *self.state_types, None, None, None)[:4]
        return (
            self.method,
            sum(bool(bit) << index for index, bit in enumerate(flags)),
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
        return None if index < 0 else Tensor(self.module, index)

    def set_optimizer(self, session: Session, optimizer: Optimizer) -> None:
        _core.step_set_optimizer(self._handle, session.handle, optimizer.pack())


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
