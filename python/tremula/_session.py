"""A compiled module, for the front ends. `tremula/session.h` documents the calls."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tremula import _core, _processes
from tremula._ir import Module, Tensor
from tremula._types import Array, Shape, dtype_of

ALL_REPLICAS = -1

# A row-major array in native byte order, or (address, bytes). Only its size is checked.
Memory = Array | tuple[int, int]
# Or a function of the replica and of the bytes to fill or to read, which it must not keep.
Binding = Memory | Callable[[int, memoryview], object]


class Stream(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    is_output: bool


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
        disabled_passes: Iterable[str] = (),
        cache_dir: str | os.PathLike[str] | None = None,
        profile_dir: str | os.PathLike[str] | None = None,
        on_progress: Callable[[int], object] | None = None,
        on_program: Callable[[str, str], object] | None = None,
        on_source: Callable[[str], object] | None = None,
    ) -> None:
        self.local = range(first_replica, first_replica + replicas)
        self.transport = link = _processes.join(first_replica, replicas, total_replicas or replicas)
        self.handle = _core.session_create(
            module.handle,
            device,
            replicas,
            (link.process, link.processes, link) if link else (0, 1, None),
            check_floating_point,
            stochastic_rounding,
            refuse_ambiguous_writes,
            ",".join(disabled_passes),
            os.fsencode(cache_dir or ""),
            os.fsencode(profile_dir or ""),
            on_progress,
            on_program,
            on_source,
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
        self.run: Callable[[tuple[Binding, ...]], None] = functools.partial(_core.run, self.handle)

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
