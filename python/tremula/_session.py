"""A compiled module, for the front ends. `tremula/session.h` documents the calls."""

import enum
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from tremula import _core, _processes
from tremula._ir import Module, Tensor
from tremula._types import Array, Shape, dtype_of

if (_nvidia := importlib.util.find_spec("nvidia")) and _nvidia.submodule_search_locations:
    _core.use_nvidia_packages(os.fsencode(_nvidia.submodule_search_locations[0]))

ALL_REPLICAS = -1

# A row-major array in native byte order, or (address, bytes). Only its size is checked.
Memory = Array | tuple[int, int]
# Or a function of the replica and of the bytes to fill or to read, which it must not keep.
Binding = Memory | Callable[[int, memoryview], object]


def _turn_at_gpus(device: str | None) -> int:
    """A launcher's processes take GPUs in turn, even where they share no session."""
    if (os.getenv("TREMULA_DEVICE") or device) != "cuda":
        return 0
    return _processes.announced_local_index() or 0


class Stream(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    is_output: bool


class Weight:
    """A variable's value, which sessions can share. `tremula/weights.h` documents the calls."""

    __slots__ = "handle", "keeper"

    def __init__(self, handle: object, keeper: object = None) -> None:
        self.handle, self.keeper = handle, keeper

    @classmethod
    def borrow(cls, address: int, size: int, keeper: object) -> Self:
        """`keeper` owns the memory."""
        return cls(_core.weight_borrow(address, size), keeper)

    def touch(self) -> None:
        _core.weight_touch(self.handle)


class VariableInfo(NamedTuple):
    is_written: bool
    is_prepared: bool
    is_on_device: bool


class Call(NamedTuple):
    """One call of a function that has variants. `tremula/sizes.h` documents it."""

    variants: object
    kind: bytes
    given: tuple[int, ...]

    def find(self, after: int = 0) -> int:
        """Resizes the next variant that serves it, and gives its number; or 0."""
        return int(_core.variants_find(self, after))


def new_variants() -> object:
    return _core.variants_create()


class Direction(enum.IntEnum):
    FORWARD = _core.TRM_FORWARD
    BACKWARD = _core.TRM_BACKWARD


def new_tape() -> object:
    return _core.tape_create()


class Overflow(enum.IntEnum):
    INFINITY = _core.TRM_OVERFLOW_INFINITY
    SATURATE = _core.TRM_OVERFLOW_SATURATE
    NAN = _core.TRM_OVERFLOW_NAN


class Session:
    """`run` takes a tuple with a binding for each of `streams`.

    Of `total_replicas` in all processes, this one has those numbered `local`. Variables and
    streams count only these, from 0.
    """

    def __init__(
        self,
        module: Module,
        *,
        device: str | None = None,
        replicas: int = 1,
        first_replica: int = 0,
        total_replicas: int | None = None,
        check_floating_point: bool = False,
        stochastic_rounding: bool = False,
        refuse_ambiguous_writes: bool = False,
        float16_overflow: Overflow = Overflow.INFINITY,
        disabled_passes: Iterable[str] = (),
        volatile: Iterable[Tensor] = (),
        cache_dir: str | os.PathLike[str] | None = None,
        profile_dir: str | os.PathLike[str] | None = None,
        on_progress: Callable[[int], object] | None = None,
        on_program: Callable[[str, str], object] | None = None,
        on_source: Callable[[str], object] | None = None,
        call: Call | None = None,
    ) -> None:
        """With `call` it is variant `number`, and the one numbered `dropped`, unless 0, is gone."""
        self.local = range(first_replica, first_replica + replicas)
        self.total_replicas = total_replicas or replicas
        self.transport = link = _processes.join(first_replica, replicas, self.total_replicas)
        disabled = ",".join(disabled_passes)
        # What an export compiles it with again.
        self.compiled_with = (
            self.total_replicas,
            check_floating_point,
            stochastic_rounding,
            float16_overflow,
            disabled,
        )
        self.handle, self.number, self.dropped = _core.session_create(
            module.handle,
            device,
            replicas,
            link.local_process if link else _turn_at_gpus(device),
            (link.process, link.processes, link) if link else (0, 1, None),
            check_floating_point,
            stochastic_rounding,
            refuse_ambiguous_writes,
            float16_overflow,
            disabled,
            tuple(variable.id for variable in volatile),
            os.fsencode(cache_dir or ""),
            os.fsencode(profile_dir or ""),
            on_progress,
            on_program,
            on_source,
            call,
        )
        info = _core.describe_session(self.handle)
        self.device: str = info[0]
        self.replicas: int = info[1]
        self.threads: int = info[2]
        self.launch_count: int = info[3]
        self.working_bytes: int = info[4]
        self.streams = [
            Stream(name, dtype_of(code), shape, out) for name, (code, shape), out in info[5]
        ]
        self.is_random: bool = info[6]
        self.guards: str = info[7]
        self._attached: dict[tuple[int, int], Weight] = {}
        self.run: Callable[[tuple[Binding, ...]], None] = functools.partial(_core.run, self.handle)

    def run_pass(self, direction: Direction, tape: object, bindings: Iterable[Binding]) -> None:
        _core.run_pass(self.handle, direction, tape, tuple(bindings))

    def shapes(self, first: int, count: int) -> list[Shape]:
        """Those that these streams have now. `streams` has the first call's."""
        return [shape for _, shape in _core.stream_types(self.handle, first, count)]

    def describe(self, variable: Tensor) -> VariableInfo:
        return VariableInfo(*_core.describe_variable(self.handle, variable.id))

    def attach(self, variable: Tensor, weight: Weight, replica: int = ALL_REPLICAS) -> None:
        for each in range(self.replicas) if replica == ALL_REPLICAS else [replica]:
            former = self._attached.get((variable.id, each))
            # Were this interrupted, both memories would have to stay.
            self._attached[variable.id, each] = Weight(weight.handle, (weight, former))
            _core.session_attach(self.handle, variable.id, each, weight.handle)
            self._attached[variable.id, each] = weight

    def weight(self, variable: Tensor, replica: int = 0) -> Weight:
        handle = _core.session_weight(self.handle, variable.id, replica)
        return Weight(handle, self._attached.get((variable.id, replica)))

    def fetch(self) -> None:
        _core.session_fetch(self.handle)

    def write_variable(self, variable: Tensor, data: Memory, replica: int = ALL_REPLICAS) -> None:
        _core.copy_variable(self.handle, variable.id, replica, data, False)

    def read_variable_into(self, variable: Tensor, out: Memory, replica: int = 0) -> None:
        _core.copy_variable(self.handle, variable.id, replica, out, True)

    def read_variable(self, variable: Tensor, replica: int = 0) -> Array:
        out = np.empty(variable.shape, variable.dtype)
        self.read_variable_into(variable, out, replica)
        return out

    def share(self, data: Array, replica: int = 0) -> None:
        """Gives every process the array of the one that has `replica`. All must call it."""
        if self.transport:
            self.transport.broadcast(data, replica // self.replicas)

    def share_random_state(self) -> None:
        """Gives every process that of the first. All must call it."""
        state = np.array(self.random_state, np.uint64)
        self.share(state)
        self.random_state = int(state[0]), int(state[1])

    @property
    def random_state(self) -> tuple[int, int]:
        """The seed, and how many times it has been drawn from."""
        seed, draws = _core.random_state(self.handle)
        return seed, draws

    @random_state.setter
    def random_state(self, state: tuple[int, int]) -> None:
        _core.random_state(self.handle, state)
