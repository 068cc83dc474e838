"""The places in which Python keeps a model's state: attributes, entries and whole containers."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from tremula import _core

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


def items_of(contents: Any) -> list[Any]:
    """The keys too."""
    return [*contents, *contents.values()] if isinstance(contents, dict) else list(contents)


def are_identical(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(
        itertools.starmap(operator.is_, itertools.zip_longest(first, second, fillvalue=ABSENT))
    )


class Snapshot:
    """`holds()` tells quickly whether some places still have the same objects."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._holders = []
        entries: list[Any] = []
        attributes: list[Any] = []
        contents: list[Any] = []
        for place in places:
            self._holders.append(holder := place.holder)
            if not isinstance(place, Contents):
                (entries if isinstance(place, Entry) else attributes).extend((*place, place.get()))
            elif isinstance(holder, dict) and holder:
                contents += holder, tuple(holder), holder.values(), tuple(holder.values())
            else:
                contents += holder, tuple(holder)
        record = tuple(entries), tuple(attributes), tuple(contents), ABSENT
        self.holds: Callable[[], bool] = functools.partial(_core.same_objects, record)

    def equals(self, other: Snapshot) -> bool:
        """Whether both are of the same containers."""
        return are_identical(self._holders, other._holders)
