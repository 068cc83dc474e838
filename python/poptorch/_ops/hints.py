"""Helpers that tune the IPU's use of memory and tiles. They check their arguments, and no more."""

from typing import Any, Self

import torch
from torch import Tensor

from poptorch import enums
from poptorch._utils import require
from tremula.torch.tracer import error


def require_tensors(function: str, *items: Any) -> None:
    for item in items:
        if not isinstance(item, Tensor):
            raise error(f"{function} needs a tensor, but was given {type(item).__name__}")


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: enums.MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """The matrix product. It is never split, and its sums are always float32 or wider."""
    require(isinstance(mode, enums.MatMulSerializationMode), "mode is no MatMulSerializationMode")
    require(isinstance(factor, int), "factor must be an integer")
    require(isinstance(keep_precision, bool), "keep_precision must be True or False")
    return torch.matmul(lhs, rhs)


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Returns `tensor`."""
    require_tensors("set_available_memory", tensor)
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: enums.OverlapMode) -> Any:
    """Returns `input_tensors`."""
    require(isinstance(mode, enums.OverlapMode), "mode is no OverlapMode")
    return input_tensors


def set_overlap_for_output(output_tensors: Any, mode: enums.OverlapMode) -> Any:
    """Returns `output_tensors`."""
    return set_overlap_for_input(output_tensors, mode)


def _each(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


class MultiConv:
    """A scope for independent convolutions. Each runs as it would outside the scope."""

    def availableMemoryProportions(self, value: float | list[float]) -> Self:
        require(all(isinstance(x, float) for x in _each(value)), "proportions must be floats")
        return self

    def partialsTypes(self, value: torch.dtype | list[torch.dtype]) -> Self:
        if not all(x in (torch.float32, torch.float16) for x in _each(value)):
            raise ValueError("a partials type must be torch.float32 or torch.float16")
        return self

    def enableConvDithering(self, value: bool | list[bool]) -> Self:
        if not all(isinstance(x, bool) for x in _each(value)):
            raise ValueError("dithering takes True or False, or a list of them")
        return self

    def planType(self, value: enums.MultiConvPlanType | None) -> Self:
        require(isinstance(value, enums.MultiConvPlanType | None), "value is no MultiConvPlanType")
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        require(isinstance(value, int), "the number of tiles must be an integer")
        return self

    def cycleBackOff(self, value: float) -> Self:
        require(isinstance(value, float), "the back-off must be a float")
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass
