"""Trace points. They show as ranges in PyTorch's profiler."""

import contextlib
from typing import Any, TypeVar

import torch

_Object = TypeVar("_Object")


class Channel:
    def __init__(self, name: str) -> None:
        self._name = name

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return torch.profiler.record_function(f"{self._name}.{name}")

    def instrument(self, obj: _Object, *methods: str) -> _Object:
        """Puts a trace point round each call of these methods."""
        for method in methods:
            mark = torch.profiler.record_function(f"{self._name}.{method}")
            setattr(obj, method, mark(getattr(obj, method)))
        return obj
