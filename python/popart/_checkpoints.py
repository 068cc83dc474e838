"""The format of checkpoints, and writing them.

A checkpoint is the ONNX model with its current weights. Optimizer state is added as initializers
under PopART's names. The metadata holds the format's version, the random state and the kind of
optimizer that the state belongs to.
"""

import json
import os
import shutil
from collections.abc import Iterable
from typing import NamedTuple

from popart._errors import popart_exception
from popart._names import CHECKPOINT_KEY, PREFIXES, SCALING_FACTOR, SCALING_PHASE
from popart._source import ModelSource, Path
from tremula._types import Array

_VERSION = 1
_STATE_PREFIXES = tuple(PREFIXES[x] for x in ("Accl", "Accl1", "Accl2", "Accl3", "Accum", "Step"))


def is_state(name: str) -> bool:
    """Whether an initializer is the optimizer's, and no part of the model."""
    return name.startswith(_STATE_PREFIXES) or name in (SCALING_FACTOR, SCALING_PHASE)


class Header(NamedTuple):
    random_state: tuple[int, int] | None = None
    optimizer: str | None = None


def header_of(source: ModelSource) -> Header | None:
    """None for a model that is no checkpoint."""
    if not (note := source.note(CHECKPOINT_KEY)):
        return None
    try:
        if note["version"] != _VERSION:
            raise popart_exception(
                f"the checkpoint has format version {note['version']}; "
                f"this release reads {_VERSION}"
            )
        if (random_state := note.get("random_state")) is not None:
            seed, draws = (int(number) % 2**64 for number in random_state)
            random_state = seed, draws
        return Header(random_state, note.get("optimizer"))
    except (KeyError, TypeError, ValueError):
        raise popart_exception(f"the model's metadata '{CHECKPOINT_KEY}' is damaged") from None


class Writer:
    """Saves a session's checkpoints. None shares a file with another, or with the source."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._homes: dict[str, str] = {}  # The file that each external weight was last given.
        self._unwritten: set[str] = set()

    def move(self, old: Path, new: Path) -> None:
        """Copies the first file to the second, in which the next checkpoint puts its weights."""
        from popart import _files

        self._homes = self._homes or {
            data.name: os.path.realpath(os.path.join(self._source.folder, location))
            for data in _files.parse(self._source).graph.initializer
            if (location := _files.location(data))
        }
        names = [name for name, path in self._homes.items() if path == os.path.realpath(old)]
        if not names:
            raise popart_exception(f"the model keeps no weights in '{old}'")
        _files.require_new(new)
        if not os.path.isfile(old):
            raise popart_exception(f"'{old}' does not exist")
        with _files.replacing(new) as target, open(old, "rb") as source:
            shutil.copyfileobj(source, target)
        self._homes |= dict.fromkeys(names, os.path.realpath(new))
        self._unwritten.add(os.path.realpath(new))

    def save(
        self, filename: Path, values: Iterable[tuple[str, str, Array]], header: Header
    ) -> None:
        """Each value comes with its name, and that of the weight it belongs to."""
        from popart import _files

        model, homes = _files.parse(self._source), {}
        initializers = model.graph.initializer
        # The source's optimizer state belongs to weights that are no more.
        _files.keep(initializers, [not is_state(data.name) for data in initializers])
        held = {data.name: data for data in initializers}
        raw = {name for name, x in held.items() if x.HasField("raw_data") or _files.location(x)}
        owners = {name: name for name in held}
        for name, owner, value in values:
            data = held[name] if name in held else initializers.add()
            data.CopyFrom(_files.initializer(value, name, typed=owner not in raw))
            owners[name] = owner
        for name, owner in owners.items():
            if self._homes.get(owner) in self._unwritten:
                homes[name] = self._homes[owner]
        if len(initializers) > len(held):
            # Before version 4, each initializer had to be an input too.
            model.ir_version = max(model.ir_version, 4)
        names, inputs = {data.name for data in initializers}, model.graph.input
        gone = self._source.initializers.keys() - names
        _files.keep(inputs, [value.name not in gone for value in inputs])
        notes = model.metadata_props
        note = next((x for x in notes if x.key == CHECKPOINT_KEY), None) or notes.add()
        note.key, note.value = CHECKPOINT_KEY, json.dumps({"version": _VERSION, **header._asdict()})
        _files.save(_files.load(self._source, model), filename, homes)
        self._unwritten.clear()
