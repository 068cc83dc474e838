"""Checks, and parsers for the user's own containers."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from poptorch.poptorch_core import Error
from tremula.torch.structure import parsers as custom_arg_parsers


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


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Sets the parser for a class and its subclasses. None removes it."""
    if arg_parser is None:
        custom_arg_parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        custom_arg_parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"{type(arg_parser).__name__} does not derive from poptorch.ICustomArgParser")
