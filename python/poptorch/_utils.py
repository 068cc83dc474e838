"""Checks, and parsers for the user's own containers."""

import abc
import copy
import dataclasses
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch

from poptorch.poptorch_core import Error


def require(condition: object, message: str) -> None:
    """PopTorch reports most misuse as AssertionError. Unlike `assert`, this survives `-O`."""
    if not condition:
        raise AssertionError(message)


class ICustomArgParser(abc.ABC):
    """Teaches PopTorch where the tensors are in a class of the user's."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """Gives the object's tensors, always in one order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Any]) -> Any:
        """Makes a like object whose tensors are the next ones from the iterator."""


custom_arg_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Sets the parser for a class and its subclasses. None removes it."""
    if arg_parser is None:
        custom_arg_parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        custom_arg_parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"{type(arg_parser).__name__} does not derive from poptorch.ICustomArgParser")


def getCustomParser(value: Any) -> ICustomArgParser | None:
    if not custom_arg_parsers:
        return None
    return next(filter(None, map(custom_arg_parsers.get, type(value).__mro__)), None)


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container, by index, key or field; None for anything else."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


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
