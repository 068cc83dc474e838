"""The host's copy of weights and optimizer state, and checkpoints of it.

A checkpoint is the ONNX model with its current weights. Optimizer state is added as initializers
under PopART's names, and the format's version and the random state as metadata.
"""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from popart._errors import popart_exception
from popart._names import CHECKPOINT_KEY, PREFIXES
from popart._source import ModelSource, Path, weight_files
from popart._stepio import PyWeightsIO
from tremula import _replicas
from tremula._ir import Tensor
from tremula._replicas import Grouping, HostValue
from tremula._session import Session
from tremula._types import Array, Shape

_VERSION = 1
_STATE_PREFIXES = tuple(PREFIXES[x] for x in ("Accl", "Accl1", "Accl2", "Accl3", "Accum", "Step"))


@dataclass
class Weight:
    """`host` has an entry per group of replicas. None stands for the variable's first value."""

    variable: Tensor
    grouping: Grouping
    returns_all: bool  # Whether reading it gives each replica's value.
    owner: str
    host: Array | None = None
    per_replica: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.grouping.host_shape(self.variable.shape)

    def values(self) -> Array:
        data = self.variable.data if self.host is None else self.host
        if data is None:
            data = np.zeros((), self.variable.dtype)
        return np.broadcast_to(data, (self.grouping.count, *self.variable.shape))

    def set(self, data: Array) -> Array:
        self.host = np.array(data, self.variable.dtype, order="C").reshape(
            self.grouping.count, *self.variable.shape
        )
        self.per_replica = None
        return self.host

    def returned(self) -> Array:
        if not self.returns_all:
            return self.values()
        if self.per_replica is None:
            return self.values()[list(self.grouping.assignment)]
        return self.per_replica

    def fetched(self, session: Session, grouping: Grouping) -> Array:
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
    def __init__(self, source: ModelSource, weights: dict[str, Weight]) -> None:
        self.source, self.weights = source, weights
        self.random_state: tuple[int, int] | None = None
        self.moved_files: dict[str, str] = {}
        # Those whose host copy is not what a newly compiled session holds.
        grouped_or_state = [x for x, w in weights.items() if w.grouping.count > 1 or w.owner != x]
        self._take(source, [name for name in grouped_or_state if name in source.initializers])

    def _take(self, source: ModelSource, names: list[str]) -> None:
        note = source.note(CHECKPOINT_KEY) or {"version": _VERSION}
        try:
            version, random_state = note["version"], note.get("random_state")
            if version == _VERSION and random_state is not None:
                seed, draws = (int(number) % 2**64 for number in random_state)
                random_state = seed, draws
        except (KeyError, TypeError, ValueError):
            raise popart_exception(f"the model's metadata '{CHECKPOINT_KEY}' is damaged") from None
        if version != _VERSION:
            raise popart_exception(
                f"the checkpoint has format version {version}; this release reads {_VERSION}"
            )
        for name in names:
            _require_fit(name, *source.initializers[name][1:], self.weights[name], "the checkpoint")
        for name, data in {name: source.array(name) for name in names}.items():
            self.weights[name].set(data)
        self.random_state = random_state

    def reset(self, source: ModelSource, ignore_unknown: bool) -> None:
        """Changes nothing unless all of the checkpoint fits."""
        state = {name for name, weight in self.weights.items() if name != weight.owner}
        spare = ("Accum___", "lossScale", *(() if state else _STATE_PREFIXES))
        for name in () if ignore_unknown else source.initializers:
            is_known = name in self.weights or name in self.source.initializers
            if not is_known and not name.startswith(spare):
                raise popart_exception(f"the checkpoint has '{name}', which the session has not")
        # Any other model may supply just some of the weights.
        missing = self.weights.keys() - state - source.initializers.keys()
        if missing and not ignore_unknown and source.note(CHECKPOINT_KEY):
            raise popart_exception(f"the checkpoint lacks '{min(missing)}'")
        self._take(source, [name for name in self.weights if name in source.initializers])

    def upload(self, session: Session, only_changed: bool) -> None:
        for weight in self.weights.values():
            if weight.host is not None or not only_changed:
                _replicas.send(
                    session, weight.variable, HostValue(weight.grouping, weight.values())
                )
        if self.random_state:
            session.random_state, self.random_state = self.random_state, None

    def share(self, session: Session, replica: int | None) -> None:
        """Takes the host values of the process that has `replica`, or each group's first one."""
        for weight in self.weights.values():
            rows = weight.set(weight.values())
            _replicas.share(session, HostValue(weight.grouping, rows), replica)

    def download(self, session: Session) -> None:
        for weight in self.weights.values():
            weight.host = weight.fetched(session, weight.grouping)
            if weight.returns_all:
                alone = Grouping.regular(weight.grouping.replicas, size=1)
                weight.per_replica = weight.fetched(session, alone)

    def _require_known(self, name: str) -> None:
        if name not in self.weights and name not in self.source.initializers:
            raise popart_exception(f"the session has no weight '{name}'")

    def read(self, io: PyWeightsIO) -> None:
        for name, out in io._arrays.items():
            self._require_known(name)
            data = (
                self.weights[name].returned() if name in self.weights else self.source.array(name)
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
            self.weights[name].set(data)

    def save(self, filename: Path, random_state: tuple[int, int], with_state: bool) -> None:
        from popart import _files

        model = _files.parse(self.source)
        held = {data.name: data for data in model.graph.initializer}
        homes = {
            name: self.moved_files.get(path, path)
            for name, data in held.items()
            if (path := os.path.join(self.source.folder, _files.location(data))) in weight_files
            or path in self.moved_files
        }
        for name, weight in self.weights.items():
            if with_state or name == weight.owner:
                data = held[name] if name in held else model.graph.initializer.add()
                typed = weight.owner not in homes and not (
                    weight.owner in held and held[weight.owner].HasField("raw_data")
                )
                data.CopyFrom(
                    _files.initializer(weight.values().reshape(weight.shape), name, typed)
                )
                homes |= {name: homes[weight.owner]} if weight.owner in homes else {}
        if len(model.graph.initializer) > len(held):
            # Before version 4, each initializer had to be an input too.
            model.ir_version = max(model.ir_version, 4)
        notes = model.metadata_props
        note = next((x for x in notes if x.key == CHECKPOINT_KEY), None) or notes.add()
        note.key = CHECKPOINT_KEY
        note.value = json.dumps({"version": _VERSION, "random_state": random_state})
        _files.save(_files.load(self.source, model), filename, homes)
