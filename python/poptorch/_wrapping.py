"""Implicit weight copies.

While a model trains, its current weights are in the session. The model's own tensors get a class
that fetches them when anything first looks at their values, so a training step does no work here.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Trainer(Protocol):
    def copyWeightsToHostIfNeeded(self) -> bool: ...
    def destroy(self) -> None: ...


# For each watched model or tensor, a weak reference to the executor that trains it.
_trainers = WeakIdKeyDictionary()


class _Changes:
    """Lets an inference model see at a glance whether any weights have been trained."""

    def __init__(self) -> None:
        self.count = 0
        # For each tensor, the count when a training model last changed it on the host.
        self.stamps = WeakIdKeyDictionary()

    def note(self, tensors: Iterable[torch.Tensor]) -> None:
        self.count += 1
        self.stamps.update((tensor, self.count) for tensor in tensors)


changes = _Changes()
_METADATA = frozenset(
    [
        *(
            getattr(torch.Tensor, name).__get__
            for name in ("shape", "dtype", "device", "ndim", "requires_grad", "grad", "is_leaf")
        ),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    ]
)


def trainer_of(thing: object) -> Trainer | None:
    reference = _trainers.get(thing)
    return reference() if reference else None


def refresh(things: Iterable[object]) -> None:
    """Brings home the weights of whichever executors train these tensors."""
    for thing in things:
        if isinstance(thing, _Watched) and (trainer := trainer_of(thing)):
            trainer.copyWeightsToHostIfNeeded()


class _Watched:
    """Copies and pickles of a watched object are of its plain class, and need no PopTorch."""

    _plain: type


class _WatchedTensor(_Watched):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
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
        trainer = trainer_of(self)
        return trainer is not None and trainer.copyWeightsToHostIfNeeded()

    def destroy(self) -> None:
        """Ends training, and makes the model plain again."""
        if trainer := trainer_of(self):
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


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Undoes `unwrapModelIfNecessary`."""
    for part in _parts(model):
        if not isWrapped(part) and trainer_of(part):
            plain: type = type(part)
            part.__class__ = _watched_class(plain)


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Gives the model and its tensors their current values and their plain classes."""
    refresh(_parts(model))
    for part in _parts(model):
        if isWrapped(part):
            part.__class__ = part._plain


def watch(model: torch.nn.Module, trainer: Trainer) -> None:
    refresh(_parts(model))
    _trainers.update((part, weakref.ref(trainer)) for part in _parts(model))
    rewrapModelIfNecessary(model)


def release(model: torch.nn.Module, trainer: Trainer) -> None:
    for part in _parts(model):
        if trainer_of(part) in (trainer, None):
            _trainers.pop(part, None)
            if isWrapped(part):
                part.__class__ = part._plain
