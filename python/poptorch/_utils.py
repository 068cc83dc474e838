"""Checks, and parsers for the user's own containers."""

import abc
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from poptorch.poptorch_core import Error
from tremula.torch.structure import parsers as custom_arg_parsers


def require(condition: object, message: str) -> None:
    """PopTorch reports most misuse as AssertionError. Unlike `assert`, this survives `-O`."""
    if not condition:
        raise AssertionError(message)


def combine_batch_tensors_gen(tensors: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Joins the first tensors of all the batches, then the second ones, and so on."""
    return map(torch.cat, zip(*tensors, strict=True))


def load_geometric() -> None:
    """Programs pass PyTorch Geometric's batches without importing the library that parses them."""
    if "torch_geometric" in sys.modules and importlib.util.find_spec("poptorch_geometric"):
        importlib.import_module("poptorch_geometric")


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
