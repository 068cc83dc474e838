"""Checks before a run that what the capture read of Python's state is still so."""

import copy
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tremula.torch.places import Contents, Place, Snapshot, items_of
from tremula.torch.reads import Read, Reads
from tremula.torch.tensors import are_alike, same_bits

Replacements = dict[int, Any]  # By the id of what each replaces.
_VALUES = bool, int, float, complex, str, bytes, np.generic, torch.device, range, slice
_autograd_state = operator.attrgetter(
    "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)


def replaced(place: Place, replacements: Replacements) -> Place:
    return place._replace(holder=replacements.get(id(place.holder), place.holder))


class _Matcher:
    """Finds whether new objects can take the places of old ones, with no new capture."""

    def __init__(self, contents: dict[int, Any]) -> None:
        self._contents = contents  # What each container held, by its id.
        self.replacements: Replacements = {}

    def match(self, old: Any, new: Any) -> bool:
        if isinstance(old, _VALUES):
            return old is new or (type(old) is type(new) and repr(old) == repr(new))
        if id(old) in self.replacements:  # What was one object must still be one.
            return self.replacements[id(old)] is new
        self.replacements[id(old)] = new
        if isinstance(old, Tensor):
            return old is new or (isinstance(new, Tensor) and are_alike(old, new))
        if type(old) is not type(new):
            return False
        if isinstance(old, tuple):
            return self._match_all(list(old), list(new))
        if id(old) in self._contents:
            return self._match_all(items_of(self._contents[id(old)]), items_of(Contents(new).get()))
        return old is new

    def _match_all(self, old: list[Any], new: list[Any]) -> bool:
        return len(old) == len(new) and all(map(self.match, old, new))


class Guards:
    def __init__(self, reads: Reads, graded: Collection[Tensor], inspected: Collection[Tensor]):
        """The graph depends on how autograd treats the `graded`, and on `inspected`'s values."""
        self._reads, self._arrays = list(reads.reads.values()), reads.arrays
        self._snapshot = Snapshot(read.place for read in self._reads)
        self._graded = list(graded)
        with torch._C.DisableTorchFunction():
            self._flags = [tuple(map(copy.copy, _autograd_state(x))) for x in graded]
        self._inspected = [(x, x.detach().clone()) for x in inspected]
        self._drawn_from = reads.drawn_from
        self.is_spent = False  # A capture that drew random numbers in Python serves one run.
        self.cause = ""  # Of the last failure.
        self._has_values = bool(graded or self._arrays or self._inspected or self._drawn_from)

    def as_one_test(self) -> Callable[[], bool] | None:
        """What can stand for `check` until that is next called, if no values are compared."""
        return None if self._has_values else self._snapshot.holds

    def check(self) -> Replacements | None:
        """None if the model must be captured again; else what has been replaced by its like."""
        holds = self._snapshot.holds()
        if holds and not self._has_values:
            return {}
        with torch._C.DisableTorchFunction():
            replacements = {} if holds else self._match()
            if replacements is None:
                return None
            graded, inspected = self._graded, self._inspected
            if replacements:
                graded = [replacements.get(id(x), x) for x in graded]
                inspected = [(replacements.get(id(x), x), old) for x, old in inspected]
            if cause := self._changed_value(graded, inspected):
                self.cause = cause
                return None
        if not holds:
            self._graded, self._inspected = graded, inspected
            self._retarget(replacements)
        return replacements

    def _changed_value(
        self, graded: list[Tensor], inspected: list[tuple[Tensor, Tensor]]
    ) -> str | None:
        if list(map(_autograd_state, graded)) != self._flags:
            return "a tensor's requires_grad or hooks changed"
        if self._drawn_from and self.is_spent:
            return f"the model draws from {self._drawn_from}"
        for place, old, label in self._arrays:
            new = np.asarray(place.holder)
            if (new.shape, new.dtype) != (old.shape, old.dtype) or new.tobytes() != old.tobytes():
                return f"{label} changed"
        for x, old in inspected:
            if (x.shape, x.dtype) != (old.shape, old.dtype) or not same_bits(x, old):
                return "a tensor changed whose values the model looks at"
        return None

    def _retarget(self, replacements: Replacements) -> None:
        places = [replaced(read.place, replacements) for read in self._reads]
        self._reads = [
            Read(place, place.get(), read.label)
            for place, read in zip(places, self._reads, strict=True)
        ]
        self._snapshot = Snapshot(places)

    def _match(self) -> Replacements | None:
        whole = [read for read in self._reads if isinstance(read.place, Contents)]
        matcher = _Matcher({id(read.place.holder): read.value for read in whole})
        for place, old, label in self._reads:  # A container comes after the place that holds it.
            if isinstance(place, Contents):
                holder = place.holder
                fits = id(holder) in matcher.replacements or matcher.match(holder, holder)
            else:
                fits = matcher.match(old, place.get())
            if not fits:
                self.cause = f"{label} changed"
                return None
        return matcher.replacements
