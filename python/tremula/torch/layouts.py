"""Where a tensor's elements lie in its storage: a shape, strides and an offset, as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tremula._types import Shape


def dense_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def address_of(x: torch.Tensor) -> int:
    """Of its first element. Unlike `data_ptr`, this does not count as a write."""
    with torch._C.DisableTorchFunction():
        return int(storage_address(x) + x.storage_offset() * x.itemsize)


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, x: torch.Tensor) -> Layout:
        with torch._C.DisableTorchFunction():  # It is not the model that asks.
            return cls(tuple(x.shape), x.stride(), x.storage_offset())  # type: ignore[arg-type]

    @classmethod
    def row_major(cls, shape: Sequence[int]) -> Layout:
        return cls(tuple(shape), dense_strides(shape), 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """How many positions there are from its first element to its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 if self.size else 0

    @property
    def order(self) -> Shape:
        """The axes, from the largest stride to the smallest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def permuted(self, order: Sequence[int]) -> Layout:
        shape, strides = (tuple(values[axis] for axis in order) for values in self[:2])
        return Layout(shape, strides, self.offset)

    def moved(self, distance: int) -> Layout:
        return self._replace(offset=self.offset + distance)

    def in_bytes(self, itemsize: int) -> Layout:
        """With a new last axis that runs through the bytes of an element."""
        strides = (stride * itemsize for stride in self.strides)
        return Layout((*self.shape, itemsize), (*strides, 1), self.offset * itemsize)

    def covers(self, elements: int) -> bool:
        """Whether it reads that many elements from the first, in order."""
        step = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return step == elements and not self.offset

    def may_repeat(self) -> bool:
        """Whether two elements may have one position, as after `expand`. True when in doubt."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return bool(self.size)
            reach += (size - 1) * stride
        return False

    def is_dense(self) -> bool:
        """Whether its elements fill their extent, each once, in any order of the axes."""
        return self.extent == self.size and not self.may_repeat()

    def _runs(self) -> list[tuple[int, int, int]]:
        """Each axis as its stride, size and row-major stride. Neighbours that can be are joined."""
        runs: list[tuple[int, int, int]] = []
        for stride, size, step in zip(
            self.strides, self.shape, dense_strides(self.shape), strict=True
        ):
            if size != 1:
                joins = runs and runs[-1][0] == stride * size
                runs.append((stride, size * runs.pop()[1] if joins else size, step))
        return sorted((run for run in runs if run[0]), reverse=True)

    def within(self, home: Layout) -> Layout | None:
        """The same elements, as a layout over a row-major copy of the tensor that lies at `home`.

        A distance in storage is written in digits, one for each of `home`'s axes. The layout exists
        if no sum of the offset and steps along the axes carries from one digit to the next.
        """
        if not self.size:
            return Layout.row_major(self.shape)
        if self.offset < home.offset or not home.size:
            return None
        runs = home._runs()
        reached, steps = [0] * len(runs), []
        moves = [(self.offset - home.offset, 1)]
        moves += [(stride, n - 1) for stride, n in zip(self.strides, self.shape, strict=True)]
        for distance, times in moves:
            total = 0
            for index, (stride, _, step) in enumerate(runs):
                digit = 0 if distance < stride else distance // stride
                distance -= digit * stride
                reached[index] += digit * times
                total += digit * step
            if distance and times:
                return None
            steps.append(total)
        if any(digit >= size for digit, (_, size, _) in zip(reached, runs, strict=True)):
            return None
        return Layout(self.shape, tuple(steps[1:]), steps[0])

    def positions(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        positions = np.array([int(self.offset)], np.int64)
        for size, stride in zip(map(int, self.shape), map(int, self.strides), strict=True):
            positions = np.unique(np.add.outer(positions, np.arange(size) * stride))
        return positions

    def is_inside(self, home: Layout) -> bool:
        """Whether each of its elements is one of `home`'s."""
        if self.within(home.permuted(home.order)):
            return True
        bounded = home.offset <= self.offset <= home.offset + home.extent - self.extent
        return bounded and bool(np.isin(self.positions(), home.positions()).all())
