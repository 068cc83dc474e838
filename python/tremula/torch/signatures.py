"""Splits a call's arguments into what a variant must share with it, and the sizes that may differ.

Sizes that are equal in a call are one symbol, so that a model's layers need not prove them equal.
Which are equal is part of the key.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula._types import Shape
from tremula.torch.layouts import Layout
from tremula.torch.symbols import Symbols


def is_weight(item: Any) -> bool:
    """Weights are variables of the session, which can keep them packed while they stay the same."""
    return isinstance(item, torch.nn.Parameter) or hasattr(item, "_dynamo_static_input_type")


class Axes(NamedTuple):
    """Those of a tensor whose sizes may change, and those whose strides may."""

    sizes: frozenset[int]
    strides: frozenset[int]


class Varying(NamedTuple):
    """The arguments that change from call to call, by position."""

    tensors: Mapping[int, Axes] = {}  # None is a weight.
    integers: Collection[int] = ()
    floats: Sequence[int] = ()  # Each is passed as a float64 scalar, and used as a number.
    # Those to look at, if not all. The others are weights, which are checked faster elsewhere.
    unchecked: Sequence[int] | None = None


class _Pattern(NamedTuple):
    """A layout, with None for each number that may change."""

    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    spans: tuple[tuple[int, int], ...]  # An axis, and the inner one that its stride steps over.


@functools.lru_cache(maxsize=256)
def _split(shape: Shape, strides: Shape, axes: Axes) -> tuple[_Pattern, Shape]:
    """The pattern, and the numbers for its Nones, but for the strides that follow from others."""
    spans, ends = {}, dict[int, int]()
    for axis in sorted(
        range(len(shape)), key=lambda axis: (strides[axis], shape[axis] != 1, -axis)
    ):
        if strides[axis] in ends:
            spans[axis] = ends[strides[axis]]
        if strides[axis] and shape[axis]:
            ends[strides[axis] * shape[axis]] = axis
    pattern = _Pattern(
        tuple(None if axis in axes.sizes else n for axis, n in enumerate(shape)),
        tuple(
            None if axis in axes.strides or axis in spans else n for axis, n in enumerate(strides)
        ),
        tuple(spans.items()),
    )
    free = [strides[axis] for axis in sorted(axes.strides - spans.keys())]
    return pattern, (*(shape[axis] for axis in sorted(axes.sizes)), *free)


class Signature:
    """Of one call. `key` and `given` describe it; `floats` are left to each variant's guards."""

    def __init__(self, args: Sequence[Any], varying: Varying) -> None:
        self._args, self._varying = args, varying
        parts: list[Any] = []
        numbers: list[int] = []
        with torch._C.DisableTorchFunctionSubclass():
            for position in range(len(args)) if varying.unchecked is None else varying.unchecked:
                x = args[position]
                if position in varying.tensors:
                    pattern, own = _split(x.shape, x.stride(), varying.tensors[position])
                    parts.append((pattern, x.dtype))
                    numbers += own
                elif isinstance(x, Tensor):
                    parts.append((x.shape, x.dtype, x.stride()))
                elif position in varying.integers:
                    parts.append(x < 0)  # A symbol is positive.
                    numbers.append(abs(x))
                else:
                    parts.append((type(x), repr(x)))
        self._slots: dict[int, int] = {}
        slots = tuple(self._slots.setdefault(n, len(self._slots)) for n in numbers)
        self.key, self.given = (*parts, slots), tuple(self._slots)
        self.floats: list[float] = [args[position].item() for position in varying.floats]

    def symbolic(self, symbols: Symbols, *, varies: bool) -> dict[int, Any]:
        """The layout or value of each argument that changes. If not `varies`, it is fixed."""
        module, varying = symbols.module, self._varying
        sizes = {
            n: symbols.wrap(module.give_size(slot, n, varies, f"s{slot}"))
            for n, slot in self._slots.items()
        }
        found = {i: sizes[abs(n := self._args[i])] * (-1 if n < 0 else 1) for i in varying.integers}
        for position, axes in varying.tensors.items():
            layout = Layout.of(self._args[position])
            pattern, _ = _split(layout.shape, layout.strides, axes)
            shape = [sizes[n] if axis in axes.sizes else n for axis, n in enumerate(layout.shape)]
            free = axes.strides - dict(pattern.spans).keys()
            strides = [sizes[n] if axis in free else n for axis, n in enumerate(layout.strides)]
            for axis, inner in pattern.spans:
                strides[axis] = strides[inner] * shape[inner]
            found[position] = Layout(tuple(shape), tuple(strides), layout.offset)
        return found

    def with_floats(self, args: Sequence[Any], symbols: Symbols, *, varies: bool) -> list[Any]:
        """The arguments in a capture, with a number in place of each float's tensor."""
        args = list(args)
        for position, value in zip(self._varying.floats, self.floats, strict=True):
            number = symbols.give_float(value, args[position])
            args[position] = number if varies else float(number)
        return args
