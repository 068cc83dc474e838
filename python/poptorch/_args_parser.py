"""Matching a call's arguments with `forward`, and with those that it was compiled for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from poptorch.poptorch_core import Error
from tremula.torch.structure import children, flatten, parser_of, unflatten


def _mismatch(name: str, what: str, compiled: object, given: object) -> Error:
    return Error(
        f"{name} has {what} {given}, but the model was compiled for {compiled}. Pad the input or "
        "drop the last batch; or wrap the model again, or call destroy(), to compile for this one"
    )


def _gather(name: str, compiled: Any, given: Any, found: list[torch.Tensor]) -> None:
    """Appends the tensors of `given`, in the order that `compiled` has them."""
    if isinstance(compiled, torch.Tensor) and isinstance(given, torch.Tensor):
        if given.dtype != compiled.dtype:
            raise _mismatch(name, "type", compiled.dtype, given.dtype)
        if given.shape != compiled.shape:
            raise _mismatch(name, "shape", list(compiled.shape), list(given.shape))
        found.append(given)
    elif type(given) is not type(compiled) and {type(given), type(compiled)} != {list, tuple}:
        raise _mismatch(name, "class", type(compiled).__name__, type(given).__name__)
    elif parser_of(compiled):
        _gather(name, flatten(compiled)[0], flatten(given)[0], found)
    elif (parts := _parts(compiled)) is not None:
        others = _parts(given) or {}
        if parts.keys() != others.keys():
            raise _mismatch(name, "the entries", list(parts), list(others))
        for key, part in parts.items():
            _gather(f"{name}[{key!r}]", part, others[key], found)
    elif given is not compiled and not _equal(given, compiled):
        raise _mismatch(name, "the value", repr(compiled), repr(given))


def _parts(value: Any) -> dict[Any, Any] | None:
    parts = children(value)
    return vars(value) if parts is None and flatten(value)[0] else parts


def _equal(first: Any, second: Any) -> bool:
    if getattr(first, "shape", None) != getattr(second, "shape", None):
        return False
    same = first == second
    return bool(same.all() if hasattr(same, "all") else same)


class Call(NamedTuple):
    tensors: list[torch.Tensor]
    arguments: tuple[list[Any], dict[str, Any]]


class ArgsParser:
    @dataclass
    class Args:
        """The arguments given, those that can be positional first."""

        args: list[Any]
        kwargs: dict[str, Any]
        arg_names: list[str]

        def clone(self) -> "ArgsParser.Args":
            return ArgsParser.Args(list(self.args), dict(self.kwargs), self.arg_names)

        def forEach(self, fn: Callable[[torch.Tensor], Any]) -> None:
            tensors, structure = flatten((self.args, self.kwargs))
            self.args, self.kwargs = unflatten(structure, map(fn, tensors))

        def asPackedFlatTuple(self) -> tuple[torch.Tensor, ...]:
            return tuple(flatten((self.args, self.kwargs))[0])

        def named(self) -> dict[str, Any]:
            return dict(zip(self.arg_names, self.args, strict=True)) | self.kwargs

    def __init__(self, model: Any) -> None:
        try:
            self._signature = inspect.signature(getattr(model, "forward", model))
        except ValueError:  # PyTorch's built-in functions have no signature.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters
        self._varnames = list(parameters)
        self._defaults = {k: p.default for k, p in parameters.items() if p.default is not p.empty}
        self._positional = [k for k, p in parameters.items() if p.kind < p.VAR_POSITIONAL]

    def __call__(self, args: Any, kwargs: dict[str, Any], fast_path: bool = False) -> Args:
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise AssertionError(f"forward takes {self._varnames}: {error}") from None
        for name in self._positional:
            if name not in bound.arguments and name not in self._defaults:
                raise Error(f"forward needs the argument {name!r}")
        extra = [f"*args[{i}]" for i in range(len(bound.args) - len(self._positional))]
        names = self._positional[: len(bound.args)] + extra
        return self.Args(list(bound.args), bound.kwargs, names)

    def match(self, compiled: Args, args: Any, kwargs: dict[str, Any]) -> Call | None:
        """A call's arguments, in the compiled order. They must differ only in tensors' values.

        None if the call gives a tensor for which the compiled one took the default.
        """
        expected, given = compiled.named(), self(args, kwargs).named()
        added = {k: v for k, v in self._defaults.items() if k in given and k not in expected}
        given |= {k: v for k, v in self._defaults.items() if k in expected and k not in given}
        if expected.keys() | added.keys() != given.keys():
            raise _mismatch("the call", "the arguments", list(expected), list(given))
        found: list[torch.Tensor] = []
        for name, value in expected.items():
            _gather(f"input {name}", value, given[name], found)
        for name, default in added.items():
            if flatten(default)[0]:
                return None
            _gather(f"input {name}", default, given[name], found)
        positional = [given[name] for name in compiled.arg_names]
        return Call(found, (positional, {name: given[name] for name in compiled.kwargs}))
