"""Takes the tensors out of a model's arguments and results, and puts others in their places."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Protocol

import torch

_HOLE = torch.empty(0)


class Parser(Protocol):
    """Finds the tensors in a class of the user's, and makes a like object around others."""

    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]: ...
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any: ...


parsers: dict[type, Parser] = {}


def parser_of(value: Any) -> Parser | None:
    if not parsers:
        return None
    return next(filter(None, map(parsers.get, type(value).__mro__)), None)


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container, by index, key or field; None for anything else."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Those of a container or of a plain object, in which tensors are looked for."""
    if isinstance(value, torch.Tensor) or parser_of(value):
        return None
    parts = children(value)
    if parts is None and not callable(value) and not isinstance(value, types.ModuleType):
        return getattr(value, "__dict__", None)
    return parts


def _with_children(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(list(parts.values()))
    twin = copy.copy(value)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def _replace(item: Any, change: Callable[[torch.Tensor], Any], outer: tuple[int, ...] = ()) -> Any:
    """Also looks into plain objects, such as a transformer's cache, and copies those it changes."""
    if isinstance(item, torch.Tensor):
        return change(item)
    if parser := parser_of(item):
        return parser.reconstruct(item, map(change, parser.yieldTensors(item)))
    parts = parts_of(item)
    if parts is None or id(item) in outer:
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
