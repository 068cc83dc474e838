"""The host's copy of weights and optimizer state, and keeping it in step with the device's."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart._checkpoints import header_of, is_state
from popart._errors import popart_exception
from popart._source import ModelSource
from popart._stepio import PyWeightsIO
from tremula import _replicas
from tremula._ir import Tensor
from tremula._replicas import Grouping, HostValue
from tremula._session import Session
from tremula._types import Array, Shape


@dataclass
class Weight:
    """`host` has an entry per group of replicas. None stands for the variable's first value."""

    variable: Tensor
    grouping: Grouping
    returns_all: bool  # Whether reading it gives each replica's value.
    owner: str
    host: Array | None = None
    per_replica: Array | None = None
    runs: int = 0  # How many the session had made when the host last had the newest value.

    @property
    def shape(self) -> Shape:
        return self.grouping.host_shape(self.variable.shape)

    def values(self) -> Array:
        data = self.variable.data if self.host is None else self.host
        if data is None:
            data = np.zeros((), self.variable.dtype)
        return np.broadcast_to(data, (self.grouping.count, *self.variable.shape))

    def returned(self) -> Array:
        if not self.returns_all:
            return self.values()
        if self.per_replica is None:
            return self.values()[list(self.grouping.assignment)]
        return self.per_replica

    def fetched(self, session: Session, runs: int) -> "Weight":
        """A copy that has the device's values."""
        alone = Grouping.regular(self.grouping.replicas, size=1)
        return dataclasses.replace(
            self,
            host=self._rows(session, self.grouping),
            per_replica=self._rows(session, alone) if self.returns_all else None,
            runs=runs,
        )

    def _rows(self, session: Session, grouping: Grouping) -> Array:
        rows = np.empty((grouping.count, *self.variable.shape), self.variable.dtype)
        _replicas.fetch(session, self.variable, HostValue(grouping, rows))
        return rows


def _require_fit(name: str, dtype: Any, shape: Any, wanted: Weight, where: str) -> None:
    if dtype != wanted.variable.dtype or tuple(shape) != wanted.shape:
        raise popart_exception(
            f"'{name}' is {wanted.variable.dtype} {list(wanted.shape)} in the session, "
            f"but {dtype} {list(shape)} in {where}"
        )


class Weights:
    """Of each weight, the host or the device has the newest value, and every reader gets that.

    The session counts its `runs`, and calls `send` before one if any weight is `unsent`.
    """

    def __init__(self, source: ModelSource, weights: dict[str, Weight], kind: str | None) -> None:
        """`kind` is that of the optimizer's state."""
        self.source, self.weights, self.kind = source, weights, kind
        self.device: Session | None = None
        self.runs = 0
        self.unsent: set[str] = set()
        # The number of runs at which the host's copy became part new and part old.
        self._mixed_at: int | None = None
        # A newly compiled session holds the others already.
        grouped_or_state = [x for x, w in weights.items() if w.grouping.count > 1 or w.owner != x]
        self._take(source, grouped_or_state)

    def _is_stale(self, name: str) -> bool:
        return self.weights[name].runs != self.runs

    def _newest(self, name: str) -> Weight:
        if self.device and self._is_stale(name) and name not in self.unsent:
            return self.weights[name].fetched(self.device, self.runs)
        return self.weights[name]

    def _set(self, name: str, data: Array | None) -> None:
        """None stands for the variable's first value."""
        old = self.weights[name]
        if data is not None:
            data = np.array(data, old.variable.dtype, order="C")
            data = data.reshape(old.grouping.count, *old.variable.shape)
        self.unsent.add(name)
        self._mixed_at = self.runs
        self.weights[name] = dataclasses.replace(old, host=data, per_replica=None, runs=self.runs)

    def _take(self, source: ModelSource, wanted: list[str]) -> None:
        """Takes those that the model has, but not the state of another kind of optimizer."""
        header = header_of(source)
        is_foreign = header is not None and header.optimizer not in (None, self.kind)
        names = [x for x in wanted if x in source.initializers and not (is_foreign and is_state(x))]
        for name in names:
            stored = source.initializers[name]
            _require_fit(name, stored.dtype, stored.shape, self.weights[name], "the checkpoint")
        arrays = {name: source.array(name) for name in names}
        for name, weight in self.weights.items():
            if name in arrays:
                self._set(name, arrays[name])
            elif weight.owner in arrays and (is_foreign or self._is_stale(name)):
                self._set(name, None)

    def _require_same_constant(self, source: ModelSource, name: str) -> None:
        if name not in self.source.initializers:
            raise popart_exception(f"the checkpoint has '{name}', which the session has not")
        own, given = self.source.array(name), source.array(name)
        if (own.dtype, own.shape, own.tobytes()) != (given.dtype, given.shape, given.tobytes()):
            raise popart_exception(
                f"'{name}' is compiled in as a constant, and cannot take another model's value"
            )

    def reset(self, source: ModelSource, ignore_unknown: bool) -> None:
        """Changes nothing unless all of the checkpoint fits."""
        header = header_of(source)
        state = {name for name, weight in self.weights.items() if name != weight.owner}
        for name in () if ignore_unknown else source.initializers:
            if name not in self.weights and not is_state(name):
                self._require_same_constant(source, name)
        # Where the optimizer is not recorded, state that is left over tells of another kind.
        if state and not ignore_unknown and not (header and header.optimizer):
            for name in source.initializers.keys() - state:
                if is_state(name) and not name.startswith(("Accum___", "lossScale")):
                    raise popart_exception(
                        f"the checkpoint has '{name}', which the session has not"
                    )
        # Any other model may supply just some of the weights.
        missing = self.weights.keys() - state - source.initializers.keys()
        if missing and not ignore_unknown and header:
            raise popart_exception(f"the checkpoint lacks '{min(missing)}'")
        self._take(source, list(self.weights))

    def send(self, device: Session) -> None:
        """Gives the device the values that were set on the host."""
        for name, weight in self.weights.items():
            if name in self.unsent:
                _replicas.send(device, weight.variable, HostValue(weight.grouping, weight.values()))
                self.weights[name].runs = self.runs
                self.unsent.remove(name)

    def upload(self, device: Session) -> None:
        """Puts the device back to the host's copy, unless only a part of that was just set."""
        if self.runs:
            is_mixed = self._mixed_at == self.runs
            self.unsent |= {x for x in self.weights if not (is_mixed and self._is_stale(x))}
        self.send(device)

    def download(self) -> None:
        self._mixed_at = self.runs
        for name in self.weights:
            self.weights[name] = self._newest(name)

    def share(self, device: Session, replica: int | None) -> None:
        """Takes the values of the process that has `replica`, or each group's first one."""
        self.download()
        for name, weight in self.weights.items():
            rows = np.array(weight.values(), order="C")
            _replicas.share(device, HostValue(weight.grouping, rows), replica)
            self._set(name, rows)

    def for_checkpoint(self, with_state: bool) -> Iterator[tuple[str, str, Array]]:
        """The name, owner and value of each."""
        self.download()
        for name, weight in self.weights.items():
            if with_state or name == weight.owner:
                yield name, weight.owner, weight.values().reshape(weight.shape)

    def _require_known(self, name: str) -> None:
        if name not in self.weights and name not in self.source.initializers:
            raise popart_exception(f"the session has no weight '{name}'")

    def read(self, io: PyWeightsIO) -> None:
        for name, out in io._arrays.items():
            self._require_known(name)
            data = (
                self._newest(name).returned() if name in self.weights else self.source.array(name)
            )
            if (
                out.dtype.newbyteorder("=") != data.dtype
                or out.size != data.size
                or not out.flags.writeable
            ):
                raise popart_exception(
                    f"'{name}' needs a writable array of {data.size} {data.dtype} elements, "
                    f"not {out.dtype} {list(out.shape)}"
                )
            out[...] = data.reshape(out.shape)

    def write(self, io: PyWeightsIO) -> None:
        for name, data in io._arrays.items():
            self._require_known(name)
            if name not in self.weights:
                raise popart_exception(
                    f"'{name}' is compiled in as a constant; "
                    "turn constantWeights off, or list it in updatableNamedBuffers"
                )
            weight = self.weights[name]
            shape = weight.shape if data.size == math.prod(weight.shape) else data.shape
            _require_fit(name, data.dtype.newbyteorder("="), shape, weight, "the PyWeightsIO")
        for name, data in io._arrays.items():
            self._set(name, data)
