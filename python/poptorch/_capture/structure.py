"""Takes the tensors out of a model's arguments and results, and puts others in their places."""

import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from poptorch._utils import _with_children, children, getCustomParser

_HOLE = torch.empty(0)


def _replace(item: Any, change: Callable[[torch.Tensor], Any], outer: tuple[int, ...] = ()) -> Any:
    """Also looks into plain objects, such as a transformer's cache, and copies those it changes."""
    if isinstance(item, torch.Tensor):
        return change(item)
    if parser := getCustomParser(item):
        return parser.reconstruct(item, map(change, parser.yieldTensors(item)))
    parts = children(item)
    if parts is None and not callable(item) and not isinstance(item, types.ModuleType):
        parts = getattr(item, "__dict__", None)
    if not parts or id(item) in outer:
        return item
    changed = {key: _replace(part, change, (*outer, id(item))) for key, part in parts.items()}
    if children(item) is None and all(changed[key] is part for key, part in parts.items()):
        return item
    return _with_children(item, changed)


def flatten(item: Any) -> tuple[list[torch.Tensor], Any]:
    """The tensors in `item`, and its structure without them."""
    tensors: list[torch.Tensor] = []

    def take(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return _HOLE

    return tensors, _replace(item, take)


def unflatten(structure: Any, tensors: Iterable[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return _replace(structure, lambda _: next(remaining))
