"""The train or eval mode of each wrapper.

A wrapper keeps the modes that its model's modules had when it was compiled, so that a training and
an inference wrapper can share a model.
"""

import weakref

import torch
from torch.utils.weak import WeakIdKeyDictionary

_wrappers = WeakIdKeyDictionary()  # For each model, the `Modes` of its wrappers.


def _current(model: torch.nn.Module) -> list[tuple[torch.nn.Module, bool]]:
    return [(module, module.training) for module in model.modules()]


class Modes:
    def __init__(self, model: torch.nn.Module, for_training: bool) -> None:
        self._model, self._for_training = model, for_training
        self._at_wrapping = _current(model)
        self._kept: list[tuple[torch.nn.Module, bool]] | None = None
        self.flags: list[bool] = []  # The model's own comes first. Empty until they are kept.
        _wrappers.setdefault(model, weakref.WeakSet()).add(self)

    def _was_natural(self) -> bool:
        return self._at_wrapping[0][1] == self._for_training

    def keep(self) -> None:
        """Takes the model's modes, unless it has some already.

        A program may wrap its model for training, call `eval()`, wrap it for inference, and only
        then run both. Each of the two then takes the modes that it was wrapped in.
        """
        if self._kept is None:
            siblings = _wrappers.get(self._model, ())
            is_paired = self._was_natural() and any(
                other._for_training != self._for_training and other._was_natural()
                for other in siblings
            )
            is_switched = self._model.training != self._for_training
            self.take(self._at_wrapping if is_paired and is_switched else None)

    def take(self, modes: list[tuple[torch.nn.Module, bool]] | None = None) -> None:
        self._kept = modes or _current(self._model)
        self.flags = [flag for _, flag in self._kept]

    def forget(self) -> None:
        self._kept, self.flags = None, []

    def by_id(self) -> dict[int, bool]:
        """A module that has joined the model since trains only if the wrapper does."""
        self.keep()
        new = {id(module): flag and self.flags[0] for module, flag in _current(self._model)}
        return new | {id(module): flag for module, flag in self._kept or ()}

    def by_name(self) -> dict[str, bool]:
        flags = self.by_id()
        return {name: flags[id(module)] for name, module in self._model.named_modules()}

    def take_named(self, flags: dict[str, bool]) -> None:
        self.take(
            [(part, flags.get(name, part.training)) for name, part in self._model.named_modules()]
        )
