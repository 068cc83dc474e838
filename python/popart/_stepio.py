"""The host's side of a run: arrays or callbacks, checked and turned into the core's bindings."""

from __future__ import annotations

import functools
import math
import warnings
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from popart._enums import SyntheticDataMode
from popart._errors import popart_exception, popart_runtime_error, translated
from popart._source import ModelSource
from tremula._session import Binding
from tremula._types import Array, Shape, require_fit


@dataclass
class Port:
    """An input or an anchor. `leading` counts its transfers: steps, micro-batches, replicas."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    is_output: bool
    leading: Shape
    replicas: int
    is_broadcast: bool = False
    is_needed: bool = True
    has_warned: bool = False

    def __str__(self) -> str:
        return f"{'anchor' if self.is_output else 'input'} '{self.name}'"

    @functools.cached_property
    def whole_shape(self) -> Shape:
        return (*(size for size in self.leading if size != 1), *self.shape)

    def require_type(self, array: Array) -> None:
        """An input may also have the other byte order, or the other of 32 and 64 bit integers."""
        if array.dtype == self.dtype:
            return
        given = array.dtype.newbyteorder("=")
        converts = {given.str[1:], self.dtype.str[1:]} in ({"i4", "i8"}, {"u4", "u8"})
        if self.is_output or not (converts or given == self.dtype):
            raise popart_exception(f"{self} is {self.dtype}, but its array is {array.dtype}")
        if given.itemsize > self.dtype.itemsize and not self.has_warned:
            self.has_warned = True
            warnings.warn(f"{self} is {self.dtype}; its {given} data is narrowed", stacklevel=6)

    def require_shape(self, array: Array, shape: Shape) -> None:
        """Any shape of the right size will do, unless it is plainly the transposed one."""
        own, rank = array.shape, len(self.shape)
        if own == shape:
            return
        last = own[max(len(own) - rank, 0) :]
        long_axes = [[size for size in sizes if size != 1] for sizes in (last, self.shape)]
        is_transposed = long_axes[0] != long_axes[1] and sorted(last) == sorted(self.shape)
        if array.size != math.prod(shape) or is_transposed:
            raise popart_exception(f"{self} needs shape {list(shape)}, not {list(own)}")

    def view(self, memory: memoryview) -> Array:
        return np.frombuffer(memory, self.dtype)

    def zeros(self) -> Array:
        return np.zeros((self.replicas, *self.shape), self.dtype)


class Names(NamedTuple):
    """What a session may be given arrays for."""

    model: ModelSource
    anchors: Collection[str]


def contiguous(name: str, data: ArrayLike, is_written: bool) -> Array:
    array = np.asarray(data)
    if not array.flags.c_contiguous:
        raise popart_exception(
            f"the array for '{name}' is not contiguous in row-major order; "
            "pass it through numpy.ascontiguousarray"
        )
    if is_written and (not array.flags.writeable or isinstance(data, list | np.generic)):
        raise popart_exception(f"the array for '{name}' cannot be written to")
    return array


def _transfer(port: Port, host: Array, device: Array) -> None:
    if port.is_output:
        return np.copyto(host, device)
    if host.itemsize > device.itemsize:
        with translated():
            require_fit(host, device.dtype, str(port))
    return np.copyto(device, host)


def _require_default(name: str, given: Array, default: Array) -> None:
    """ONNX lets an array override an initializer, which a session has compiled in or trains."""
    if given.size != default.size or not np.array_equal(
        given.reshape(default.shape), default, equal_nan=True
    ):
        raise popart_runtime_error(
            f"'{name}' is a weight, and cannot be fed another value than the model gives it; "
            "set it with writeWeights, or remove its initializer from the model"
        )


def _in_order(port: Port, exchange: Callable[[Array], None]) -> Binding:
    """Replicas may run ahead of each other; `exchange` meets them in turn all the same."""
    if port.replicas == 1:
        return lambda _, memory: exchange(port.view(memory))
    queues: list[deque[Array]] = [deque() for _ in range(port.replicas)]

    def load(replica: int, memory: memoryview) -> None:
        for index, queue in enumerate(() if queues[replica] else queues):
            if not (index and port.is_broadcast):
                exchange(data := np.empty_like(port.view(memory)))
            queue.append(data)
        port.view(memory)[:] = queues[replica].popleft()

    def store(replica: int, memory: memoryview) -> None:
        queues[replica].append(port.view(memory).copy())
        for queue in queues if all(queues) else ():
            exchange(queue.popleft())

    return store if port.is_output else load


class IStepIO:
    def __init__(self) -> None:
        # Bindings that stay valid, under a token of each session that has checked them.
        self._bound: dict[object, tuple[Binding, ...]] = {}

    def _bind(self, ports: Sequence[Port], names: Names, token: object) -> tuple[Binding, ...]:
        raise NotImplementedError


class PyStepIO(IStepIO):
    """Each run reads and writes the arrays themselves, so they can be refilled between runs."""

    def __init__(self, inputs: Mapping[str, ArrayLike], outputs: Mapping[str, Array]) -> None:
        super().__init__()
        self._arrays = {
            (name, is_output): contiguous(name, data, is_output)
            for is_output, arrays in ((False, inputs), (True, outputs))
            for name, data in arrays.items()
        }
        self._checks_sizes = True
        # Bindings that stay valid too, with the copies and checks that come before each run.
        self._staged: dict[object, tuple[tuple[Binding, ...], list[Callable[[], None]]]] = {}
        self._offsets: dict[tuple[str, bool], int] = {}

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """When off, spare arrays are allowed, and so are spare tensors, which runs take in turn."""
        self._checks_sizes = enable
        self._bound.clear()
        self._staged.clear()

    def _binding(self, port: Port, before_run: list[Callable[[], None]]) -> Binding:
        key = port.name, port.is_output
        if key not in self._arrays and port.is_needed:
            given = [name for name, is_output in self._arrays if is_output == port.is_output]
            raise popart_exception(
                f"{port} ({port.dtype}, shape {list(port.whole_shape)}) has no array; "
                f"the PyStepIO has {given}"
            )
        if not port.is_needed:
            return port.zeros()
        array, size = self._arrays[key], math.prod(port.shape)
        port.require_type(array)
        if self._checks_sizes or not size or not array.size or array.size % size:
            port.require_shape(array, port.whole_shape)
        if array.size == math.prod(port.whole_shape):
            if array.dtype == port.dtype and not port.is_broadcast:
                return array
            count, sharing = math.prod(port.leading), port.replicas if port.is_broadcast else 1
            staged = np.empty((count, sharing, size), port.dtype)
            before_run.append(
                functools.partial(_transfer, port, array.reshape(count, 1, size), staged)
            )
            return staged

        def exchange(data: Array) -> None:
            start = self._offsets.get(key, 0)
            part = array.reshape(-1)[start : start + size]
            _transfer(port, part, data)
            self._offsets[key] = (start + size) % array.size

        return _in_order(port, exchange)

    def _check_names(self, names: Names, before_run: list[Callable[[], None]]) -> None:
        inputs = [value.name for value in names.model.model.inputs]
        for (name, is_output), array in self._arrays.items():
            known, role = (names.anchors, "anchors") if is_output else (inputs, "inputs")
            if not is_output and name in names.model.initializers:
                default = names.model.array(name)
                before_run.append(functools.partial(_require_default, name, array, default))
            elif name not in known and self._checks_sizes:
                raise popart_runtime_error(
                    f"the PyStepIO has an array for '{name}', but the {role} are {list(known)}"
                )

    def _bind(self, ports: Sequence[Port], names: Names, token: object) -> tuple[Binding, ...]:
        if token not in self._staged:
            before_run: list[Callable[[], None]] = []
            bindings = tuple(map(self._binding, ports, [before_run] * len(ports)))
            self._check_names(names, before_run)
            # A function holds queues, which a run that fails may leave half full.
            if not any(map(callable, bindings)):
                self._staged[token] = bindings, before_run
                self._bound |= {} if before_run else {token: bindings}
        else:
            bindings, before_run = self._staged[token]
        for action in before_run:
            action()
        return bindings


class PyStepIOCallback(IStepIO):
    """Asks for one tensor at a time, replica after replica. Nothing is prefetched."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], ArrayLike],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Array],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        super().__init__()
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _binding(self, port: Port) -> Binding:
        def exchange(data: Array) -> None:
            given = self._output(port.name) if port.is_output else self._input(port.name, False)
            if given is None:
                raise popart_exception(f"the callback gave no array for {port}")
            port.require_type(array := contiguous(port.name, given, port.is_output))
            port.require_shape(array, port.shape)
            _transfer(port, array.reshape(-1), data)
            (self._output_complete if port.is_output else self._input_complete)(port.name)

        return _in_order(port, exchange) if port.is_needed else port.zeros()

    def _bind(self, ports: Sequence[Port], names: Names, token: object) -> tuple[Binding, ...]:
        return tuple(map(self._binding, ports))


def synthetic(ports: Sequence[Port], mode: SyntheticDataMode, seed: int) -> tuple[Array, ...]:
    """Data that stands in for the user's at every transfer."""
    random = np.random.default_rng(seed)
    return tuple(_synthetic(port, mode, random) for port in ports)


def _synthetic(port: Port, mode: SyntheticDataMode, random: np.random.Generator) -> Array:
    data = port.zeros()
    if port.is_output or mode == SyntheticDataMode.Zeros:
        return data
    if mode == SyntheticDataMode.RandomUniform and port.dtype.kind in "iub":
        low, high = (
            (0, 1)
            if port.dtype.kind == "b"
            else (np.iinfo(port.dtype).min, np.iinfo(port.dtype).max)
        )
        return random.integers(low, high, data.shape, port.dtype, endpoint=True)
    is_normal = mode == SyntheticDataMode.RandomNormal
    values = random.normal(size=data.shape) if is_normal else random.random(data.shape)
    return (abs(values) if port.dtype.kind == "u" else values).astype(port.dtype)


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._arrays = {name: contiguous(name, data, False) for name, data in weights.items()}


IWeightsIO = PyWeightsIO
