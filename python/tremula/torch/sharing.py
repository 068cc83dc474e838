"""Which weights share memory with each other, or with a call's inputs.

A capture that writes anything is right only for the sharing that it was made with.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tremula.torch.layouts import Layout, address_of


class Sharing(NamedTuple):
    """Each entry ends with the distance in bytes from its first tensor to its second."""

    weights: list[tuple[str, str, int]]
    inputs: list[tuple[str, int, int]]

    def names(self) -> set[str]:
        return {name for pair in self.weights for name in pair[:2]} | {x[0] for x in self.inputs}


def _span(x: Tensor) -> tuple[int, int]:
    start = 0 if x.is_meta else address_of(x)
    size = x.nbytes if x.is_contiguous() else Layout.of(x).extent * x.itemsize
    return start, start and start + size


class Spans:
    """The addresses from each weight's first element to its last."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        spans = sorted((*_span(x), name) for name, x in tensors.items())
        self._spans = [span for span in spans if span[0] < span[1]]
        self._reach = list(itertools.accumulate((end for _, end, _ in self._spans), max))
        self._pairs = sorted(
            (name, other, other_start - start)
            for start, end, name in self._spans
            for other, other_start in self._overlapping(start, end)
            if name < other
        )

    def _overlapping(self, start: int, end: int) -> list[tuple[str, int]]:
        found, index = [], bisect.bisect_right(self._reach, start)
        while index < len(self._spans) and (span := self._spans[index])[0] < end:
            if start < min(end, span[1]):
                found.append((span[2], span[0]))
            index += 1
        return found

    def are_apart(self, others: list[tuple[int, int]]) -> bool:
        """Whether the weights overlap neither each other nor these addresses and sizes."""
        for start, size in others:
            index = bisect.bisect_right(self._reach, start)
            if index < len(self._spans) and self._spans[index][0] < start + size:
                return False
        return not self._pairs

    def sharing(self, inputs: Sequence[Tensor]) -> Sharing:
        found = []
        for index, x in enumerate(inputs):
            start, end = _span(x)
            found += [(name, index, start - at) for name, at in self._overlapping(start, end)]
        return Sharing(self._pairs, found)


def share_elements(first: Tensor, second: Tensor) -> bool:
    """Tensors whose spans overlap need not: they may be two blocks of columns."""
    ours, theirs = [
        Layout.of(x).in_bytes(x.itemsize)._replace(offset=address_of(x)).positions()
        for x in (first, second)
    ]
    return bool(np.isin(ours, theirs, assume_unique=True).any())
