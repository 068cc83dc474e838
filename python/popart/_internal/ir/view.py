"""Parts of tensors."""

from collections.abc import Sequence
from typing import NamedTuple


class Region(NamedTuple):
    """A whole tensor, or none of it: a call passes no part of one by reference."""

    is_full: bool

    @staticmethod
    def getFull(shape: Sequence[int]) -> "Region":
        return Region(True)

    @staticmethod
    def getEmpty(rank: int) -> "Region":
        return Region(False)

    def isEmpty(self) -> bool:
        return not self.is_full
