"""The places in which Python keeps a model's state: attributes, entries and whole containers."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
CONTAINERS = dict, list, set, collections.deque


class Entry(NamedTuple):
    holder: Any  # A mapping.
    key: Any

    def get(self) -> Any:
        return self.holder.get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class Attribute(NamedTuple):
    """One that is in no dict of its holder's own: that of a class, a slot or a closure's cell."""

    holder: Any
    key: str

    def get(self) -> Any:
        try:
            return getattr(self.holder, self.key, ABSENT)
        except ValueError:  # An empty cell.
            return ABSENT

    def set(self, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.holder, self.key, value)
        elif self.get() is not ABSENT:
            delattr(self.holder, self.key)


class Contents(NamedTuple):
    """All that is in a container, as a new dict or list."""

    holder: Any
    key: None = None

    def get(self) -> Any:
        holder = self.holder
        return dict(holder.items()) if isinstance(holder, Mapping) else list(holder)

    def set(self, value: Any) -> None:
        holder = self.holder
        holder.clear()
        (holder.update if isinstance(holder, MutableMapping | set) else holder.extend)(value)


class Elements(NamedTuple):
    holder: np.ndarray[Any, Any]
    key: None = None

    def get(self) -> Any:
        return np.array(self.holder)

    def set(self, value: Any) -> None:
        self.holder[...] = value


Place = Entry | Attribute | Contents | Elements


def _views(container: Any) -> list[Any]:
    return [container.keys(), container.values()] if isinstance(container, dict) else [container]


def items_of(contents: Any) -> list[Any]:
    """The keys too."""
    return [*contents, *contents.values()] if isinstance(contents, dict) else list(contents)


def are_identical(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(
        itertools.starmap(operator.is_, itertools.zip_longest(first, second, fillvalue=ABSENT))
    )


class Snapshot:
    """Tells quickly, with no loop in Python, whether some places still hold the same objects."""

    def __init__(self, places: Iterable[Place]) -> None:
        by_kind: dict[type, list[Any]] = {Entry: [], Attribute: [], Contents: []}
        for place in places:
            by_kind[type(place)].append(place)
        self._dicts = [place.holder for place in by_kind[Entry]]
        self._keys = [place.key for place in by_kind[Entry]]
        self._attributes = by_kind[Attribute]
        containers = [place.holder for place in by_kind[Contents]]
        self._empty = [container for container in containers if not len(container)]
        self._full = [container for container in containers if len(container)]
        self._lengths = list(map(len, self._full))
        self._views = [view for container in self._full for view in _views(container)]
        self._values = list(self._current())

    def _current(self) -> Iterable[Any]:
        entries = map(dict.get, self._dicts, self._keys, itertools.repeat(ABSENT))
        return itertools.chain(entries, map(Attribute.get, self._attributes), *self._views)

    def equals(self, other: Snapshot) -> bool:
        """Whether both are of the same containers."""
        return are_identical([*self._empty, *self._full], [*other._empty, *other._full])

    def holds(self) -> bool:
        return (
            not any(map(len, self._empty))
            and list(map(len, self._full)) == self._lengths
            and all(map(operator.is_, self._current(), self._values))
        )
