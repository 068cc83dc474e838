"""What `forward` leaves in Python's state and in its arguments, done again after every run.

A tensor that it stores is a further result of the graph. But one that takes the place of its like,
as a recurrent state does, is *carried*: the graph assigns it to that one's variable, so that each
batch of a run sees it, and each run works on a new copy of the old tensor.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula import _ir
from tremula.torch.guards import Replacements, replaced
from tremula.torch.places import ABSENT, Contents, Entry, Place, are_identical, items_of
from tremula.torch.reads import Change, Reads
from tremula.torch.rules.table import assign
from tremula.torch.structure import flatten, parts_of, unflatten
from tremula.torch.tensors import StandIn
from tremula.torch.tracer import Tracer, error

Path = tuple[Any, ...]  # The keys that lead from a call's (args, kwargs) to a part of them.
# A result's index, a carried variable's name, or a tensor that is stored as it is.
Source = int | str | Tensor


class Stored(NamedTuple):
    value: _ir.Tensor
    dtype: torch.dtype
    is_per_batch: bool  # It goes into an argument, which holds all batches.
    is_known: bool


class _Effect(NamedTuple):
    place: Place
    path: Path | None  # If the place is in an argument.
    structure: Any
    sources: list[Source]


def _nodes(copy: Any, given: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    yield path, copy, given
    if copy is not given:
        originals = parts_of(given) or {}
        for key, part in (parts_of(copy) or {}).items():
            yield from _nodes(part, originals.get(key, part), (*path, key))


def _holder(node: Any) -> Any:
    return node if isinstance(node, list | MutableMapping) else getattr(node, "__dict__", None)


class Arguments:
    """The model gets copies of the arguments that hold tensors, and the others as they are."""

    def __init__(self, copies: Any, given: Any, reads: Reads) -> None:
        self._before = []
        for path, node, original in _nodes(copies, given):
            if isinstance(node, Tensor) or len(path) < 2:
                continue
            if node is original:
                reads.follow(node, f"the argument {path[1]!r}")
            elif (holder := _holder(node)) is not None:
                self._before.append((path, Contents(holder), Contents(holder).get()))

    def changes(self) -> Iterator[tuple[Path, Place, Any]]:
        for path, place, old in self._before:
            new = place.get()
            if isinstance(old, dict):
                for key in {**old, **new}:
                    if old.get(key, ABSENT) is not (value := new.get(key, ABSENT)):
                        yield path, Entry(None, key), value
            elif not are_identical(old, new):
                yield path, Contents(None), new


class Effects:
    def __init__(self) -> None:
        self._effects: list[_Effect] = []
        self.stored: list[Stored] = []
        self.carried: list[str] = []
        # State that the model reads and changes, and that the graph does not carry.
        self.uncarried: list[Change] = []

    def __bool__(self) -> bool:
        return bool(self._effects)

    def record(self, tracer: Tracer, reads: Reads, arguments: Arguments) -> None:
        """Call it at the end of the capture, after the results have been read."""
        names = {id(x): name for name, x in tracer.tensors.items()}
        uses = _uses(reads)
        carried: list[tuple[Tensor, Tensor]] = []
        for change in reads.changes:
            (olds, _), (news, structure) = flatten(change.old), flatten(change.new)
            if any(_is_lost(tracer, x) for x in news) and any(id(x) in names for x in olds):
                raise error(
                    f"{change.label} cannot be assigned in a for_loop, a cond or a backward"
                )
            is_paired = change.was_read and len(olds) == len(news)
            sources: list[Source] = []
            for index, new in enumerate(news):
                old = olds[index] if is_paired else new
                is_like = (old.shape, old.dtype) == (new.shape, new.dtype) and old is not new
                if is_like and id(old) in names and uses[id(old)] == 1 and not old.requires_grad:
                    carried.append((old, tracer.copy(new.detach(), new.dtype)))
                    sources.append(names[id(old)])
                else:
                    sources.append(self._source(tracer, new, is_per_batch=False))
            self._effects.append(_Effect(change.place, None, structure, sources))
            is_carried = (
                is_paired
                and news
                and all(
                    isinstance(source, str) or source is old
                    for source, old in zip(sources, olds, strict=True)
                )
            )
            if change.was_read and not (
                is_carried and _plain_values(change.old) == _plain_values(change.new)
            ):
                self.uncarried.append(change)
        for path, place, value in arguments.changes():
            news, structure = flatten(value)
            sources = [self._source(tracer, x, is_per_batch=True) for x in news]
            self._effects.append(_Effect(place, path, structure, sources))
        with torch.no_grad():
            for old, new in carried:
                assign(old, new)
                self.carried.append(names[id(old)])

    def _source(self, tracer: Tracer, x: Tensor, is_per_batch: bool) -> Source:
        if not isinstance(x, StandIn) or _is_lost(tracer, x):
            return x
        self.stored.append(Stored(tracer.read(x), x.dtype, is_per_batch, tracer.is_known(x)))
        return len(self.stored) - 1

    def replace(self, replacements: Replacements) -> None:
        self._effects = [
            effect._replace(
                place=replaced(effect.place, replacements),
                sources=[
                    replacements.get(id(x), x) if isinstance(x, Tensor) else x
                    for x in effect.sources
                ],
            )
            for effect in self._effects
        ]

    def apply(
        self, stored: Sequence[Tensor], carried: Mapping[str, Tensor], arguments: Any
    ) -> None:
        """`arguments` are the call's (args, kwargs), or None to leave those alone."""
        for place, path, structure, sources in self._effects:
            if path is not None:
                if arguments is None:
                    continue
                node = arguments
                for key in path:
                    node = (parts_of(node) or {})[key]
                place = place._replace(holder=_holder(node))
            tensors = [
                stored[x] if isinstance(x, int) else carried[x] if isinstance(x, str) else x
                for x in sources
            ]
            place.set(unflatten(structure, tensors))

    @contextlib.contextmanager
    def rehearsed(self, carried: Mapping[str, Tensor]) -> Iterator[None]:
        """For a while, the state is as after a run, with zeros for what that would compute."""
        before = [(x.place, x.place.get()) for x in self._effects if x.path is None]
        try:
            self.apply(
                [torch.zeros(x.value.shape, dtype=x.dtype) for x in self.stored], carried, None
            )
            yield
        finally:
            for place, value in before:
                place.set(value)


def _is_lost(tracer: Tracer, x: Tensor) -> bool:
    """Made in a subgraph, or by another capture. It stays a stand-in, whose use is an error."""
    return isinstance(x, StandIn) and x.alias.storage.scope is not tracer.main


def _leaves(item: Any) -> list[Any]:
    parts = parts_of(item) if isinstance(item, tuple | list | dict) else None
    return [item] if parts is None else [x for part in parts.values() for x in _leaves(part)]


def _plain_values(item: Any) -> list[int | None]:
    return [None if isinstance(x, Tensor) else id(x) for x in _leaves(item)]


def _uses(reads: Reads) -> collections.Counter[int]:
    """In how many places the model found each tensor."""

    def within(item: Any) -> list[Any]:
        return [x for part in item for x in within(part)] if isinstance(item, tuple) else [item]

    whole = {key for key, name in reads.reads if name is None}
    return collections.Counter(
        id(x)
        for (key, name), read in reads.reads.items()
        if name is None or key not in whole
        for x in within(tuple(items_of(read.value)) if name is None else read.value)
        if isinstance(x, Tensor)
    )
