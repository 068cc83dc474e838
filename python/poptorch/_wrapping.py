"""Implicit weight copies.

While a model trains on a GPU, its current weights are there. The model's own tensors get a class
that fetches them when anything first looks at their values, so a training step does no work here.
On the CPU there is nothing to copy, but programs that count PopTorch's copies see the same calls.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Trainer(Protocol):
    def copyWeightsToHostIfNeeded(self) -> bool: ...
    def destroy(self) -> None: ...


# For each watched model or tensor, the executors that train it.
_trainers = WeakIdKeyDictionary()
_METADATA = frozenset(
    [
        *(
            getattr(torch.Tensor, name).__get__
            for name in ("shape", "dtype", "device", "ndim", "requires_grad", "grad", "is_leaf")
        ),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    ]
)


def _trainers_of(thing: object) -> list[Trainer]:
    return list(_trainers.get(thing, ()))


def refresh(things: Iterable[object]) -> None:
    """Brings home the weights of whichever executors train these tensors."""
    for thing in things:
        if isinstance(thing, _Watched):
            for trainer in _trainers_of(thing):
                trainer.copyWeightsToHostIfNeeded()


class _Watched:
    """Copies and pickles of a watched object are of its plain class, and need no PopTorch."""

    _plain: type


class _WatchedTensor(_Watched):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func not in _METADATA:
            refresh(tree_leaves((args, kwargs)))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def _as_plain(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        refresh([self])
        watched, self.__class__ = type(self), self._plain
        try:
            return getattr(self, method)(*args, **kwargs)
        finally:
            self.__class__ = watched

    def __repr__(self) -> str:
        return str(self._as_plain("__repr__"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain("__reduce_ex__", protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._as_plain("__deepcopy__", memo)


class _WatchedModel(_Watched):
    def copyWeightsToHostIfNeeded(self) -> bool:
        return any(trainer.copyWeightsToHostIfNeeded() for trainer in _trainers_of(self))

    def destroy(self) -> None:
        """Ends training, and makes the model plain again."""
        for trainer in _trainers_of(self):
            trainer.destroy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (self._plain,), self.__getstate__()


@functools.cache
def _watched_class(plain: type) -> type:
    mixin = _WatchedTensor if issubclass(plain, torch.Tensor) else _WatchedModel
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    # The mixin comes second, as a class can be swapped only for one with the same first base.
    methods = {k: v for k, v in vars(mixin).items() if callable(v) or isinstance(v, classmethod)}
    return type(plain)(plain.__name__, (plain, mixin), {"_plain": plain, **names, **methods})


def _parts(model: torch.nn.Module) -> Iterable[Any]:
    return itertools.chain(model.parameters(), model.buffers(), [model])


def isWrapped(obj: object) -> bool:
    return isinstance(obj, _Watched)


def _wrap(parts: Iterable[Any]) -> None:
    for part in parts:
        if not isWrapped(part) and _trainers_of(part):
            plain: type = type(part)
            part.__class__ = _watched_class(plain)


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Undoes `unwrapModelIfNecessary`."""
    _wrap(_parts(model))


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Gives the model and its tensors their current values and their plain classes."""
    refresh(_parts(model))
    for part in _parts(model):
        if isWrapped(part):
            part.__class__ = part._plain


@contextlib.contextmanager
def unwrapped(model: torch.nn.Module) -> Iterator[None]:
    unwrapModelIfNecessary(model)
    try:
        yield
    finally:
        rewrapModelIfNecessary(model)


class Watcher:
    """Has a trainer called when its model, or another tensor that it writes, is looked at."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = weakref.ref(trainer)
        self._watched = WeakIdKeyDictionary()

    def watch_model(self, model: torch.nn.Module) -> None:
        self.watch(list(_parts(model)))

    def watch(self, parts: list[Any]) -> None:
        new = [part for part in parts if part not in self._watched]
        for part in new:
            _trainers.setdefault(part, weakref.WeakSet()).add(self._trainer())
            self._watched[part] = None
        _wrap(new)

    def release(self, trainer: Trainer, model: torch.nn.Module) -> None:
        """The model is named too, since the collector clears weak references before `__del__`."""
        for part in [*self._watched.keys(), *_parts(model)]:
            _trainers.get(part, set()).discard(trainer)
            if not _trainers_of(part):
                _trainers.pop(part, None)
                if isWrapped(part):
                    part.__class__ = part._plain
        self._watched.clear()
