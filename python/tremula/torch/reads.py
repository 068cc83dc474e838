"""Records the Python state that a model reads while it is captured, and what it changes there.

Attributes are recorded as they are read, through a `__getattribute__` that the objects' classes
have for the time being. Containers and arrays count whole. A function's globals and closure are
found from its code, whether or not the lines that use them run.
"""

import argparse
import contextlib
import dis
import functools
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tremula.torch.places import (
    ABSENT,
    CONTAINERS,
    Attribute,
    Contents,
    Elements,
    Entry,
    Place,
    are_identical,
    items_of,
)
from tremula.torch.tracer import active, current

# Packages whose own globals and helper objects are no part of a model.
_PLUMBING = sys.stdlib_module_names - {"__main__"} | {"numpy", "tremula", "poptorch", "tqdm"}
_PLAIN_RECORDS = types.SimpleNamespace, argparse.Namespace
_IMMUTABLE = type(None), int, float, complex, str, bytes, torch.Tensor, torch.dtype, torch.device
_MODULE_TABLES = "_parameters", "_buffers", "_modules"
_MODULE_CODE = vars(nn.modules.module)
_GLOBAL_HOOKS = "_global_forward_hooks", "_global_forward_pre_hooks"
# The methods that run when an object or a class is used, though no code names them.
_OPERATORS = "__call__", "__getitem__", "__getattr__"
_IMPLICIT_METHODS = *_OPERATORS, "__init__", "forward", "backward"
_GLOBAL_ACCESSES = "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"
_CODE = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type


class Read(NamedTuple):
    place: Place
    value: Any
    label: str  # For messages.


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any
    label: str
    was_read: bool


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _is_library(thing: Any) -> bool:
    """For a function, a class or a module."""
    if isinstance(thing, types.FunctionType):  # `wraps` copies `__module__`.
        package = thing.__globals__.get("__name__", "").partition(".")[0]
    else:
        package = _package(thing)
    return package == "torch" or package in _PLUMBING


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> frozenset[str]:
    steps = (step for part in _with_nested(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname in _GLOBAL_ACCESSES)


def _random_state(source: Any) -> Callable[[], object] | None:
    if isinstance(source, np.random.Generator):
        return lambda: repr(source.bit_generator.state)
    if isinstance(source, np.random.RandomState):
        return lambda: [np.asarray(part).tobytes() for part in source.get_state()]
    return source.getstate if type(source) is random.Random else None


class Reads:
    """Use it as a context manager round the model's call, and `follow` the model first.

    This thread then sees `modes` as the modules' `training`, and `substitutes` in place of tensors.
    Both are by id.
    """

    def __init__(self, modes: Mapping[int, bool], substitutes: Mapping[int, torch.Tensor]) -> None:
        self._modes, self._substitutes = dict(modes), substitutes
        self.reads: dict[tuple[int, Any], Read] = {}
        self.arrays: list[Read] = []  # Each with a copy.
        self.changes: list[Change] = []
        self.drawn_from: str | None = None  # A random generator that the model used.
        self._seen: dict[int, Any] = {}
        # The label and the tables of each object whose attributes are recorded.
        self._objects: dict[int, tuple[str, list[dict[str, Any]]]] = {}
        self._before: dict[int, Read] = {}  # The contents of containers and of objects' dicts.
        self._generators: list[tuple[Callable[[], object], object, str]] = []
        self._methods: set[tuple[type, str]] = set()
        self._patches = contextlib.ExitStack()
        self._patched: set[Any] = set()
        self._pending: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        self.follow(random.random.__self__, "random")  # type: ignore[attr-defined]
        self.follow(np.random.random.__self__, "numpy.random")  # type: ignore[attr-defined]
        for name in _GLOBAL_HOOKS:
            self.follow(_MODULE_CODE[name], "the hooks of all modules")

    def __exit__(self, *failure: object) -> None:
        """Lists the changes, and undoes them."""
        self._patches.close()
        self.drawn_from = next(
            (label for read, was, label in self._generators if read() != was), None
        )
        for key, (place, old, label) in self._before.items():
            new = place.get()
            if are_identical(items_of(old), items_of(new)):
                continue
            if (key, None) in self.reads:
                self.changes.append(Change(place, old, new, label, True))
                continue
            for name in {**old, **new}:
                was, now = old.get(name, ABSENT), new.get(name, ABSENT)
                if was is not now:
                    entry, was_read = Entry(place.holder, name), (key, name) in self.reads
                    self.changes.append(Change(entry, was, now, f"{label}.{name}", was_read))
        for (key, _), (place, old, label) in self.reads.items():
            if key not in self._before and (new := place.get()) is not old:
                self.changes.append(Change(place, old, new, label, True))
        for change in self.changes:
            change.place.set(change.old)
        for place, old, label in self.arrays:
            if (new := place.get()).tobytes() != old.tobytes():
                self.changes.append(Change(place, old, new, label, True))
                place.set(old)

    def follow(self, value: Any, label: str) -> None:
        """Takes in an object that the model has reached."""
        is_outermost = not self._pending
        self._pending.append((value, label))
        if not is_outermost:
            return
        try:
            for item, name in self._pending:  # It grows meanwhile.
                if not isinstance(item, _IMMUTABLE) and id(item) not in self._seen:
                    self._seen[id(item)] = item
                    self._take_in(item, name)
        finally:
            self._pending.clear()

    def _take_in(self, value: Any, label: str) -> None:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            for item in value:
                self.follow(item, label)
        elif issubclass(kind, CONTAINERS):
            self._read_contents(value, label)
        elif issubclass(kind, np.ndarray):
            self.arrays.append(Read(Elements(value), np.array(value), label))
        elif kind is types.FunctionType:
            self._follow_function(value)
        elif kind is types.MethodType:
            self.follow((value.__func__, value.__self__), label)
        elif kind is functools.partial:
            self.follow((value.func, value.args, value.keywords), label)
        elif read_state := _random_state(value):
            self._generators.append((read_state, read_state(), label))
        elif not issubclass(kind, type | types.ModuleType) and (
            issubclass(kind, (nn.Module, *_PLAIN_RECORDS)) or _package(kind) not in _PLUMBING
        ):
            self._follow_object(value, label)

    def _note_contents(self, container: Any, label: str) -> Any:
        if id(container) not in self._before:
            place = Contents(container)
            self._before[id(container)] = Read(place, place.get(), label)
        return self._before[id(container)].value

    def _read_contents(self, container: Any, label: str) -> None:
        contents = self._note_contents(container, label)
        self.reads[id(container), None] = Read(Contents(container), contents, label)
        entries = contents.items() if isinstance(contents, dict) else enumerate(contents)
        for key, item in entries:
            if not isinstance(item, _IMMUTABLE):
                self.follow(item, f"{label}[{key!r}]")

    def _read(self, place: Entry | Attribute, label: str) -> Any:
        """What the model has itself just put there is not state."""
        key, value = (id(place.holder), place.key), place.get()
        before = self._before.get(key[0])
        if key not in self.reads and (not before or before.value.get(place.key, ABSENT) is value):
            self.reads[key] = Read(place, value, label)
            self.follow(value, label)
        return value

    # Objects.

    def _follow_object(self, value: Any, label: str) -> None:
        kind, attributes = type(value), _own_attributes(value)
        if not self._patch(kind):
            if attributes is not None:
                self._read_contents(attributes, label)
        else:
            self._objects[id(value)] = label, _tables(value)
            for table in _tables(value):
                self._note_contents(table, label)
        if not _is_library(kind):
            for name in _OPERATORS:
                self._follow_class_attribute(kind, name)

    def _patch(self, kind: Any) -> bool:
        """False if the class cannot be changed, or looks its attributes up in a way of its own."""
        if kind.__getattribute__ in self._patched:
            return True
        if kind.__getattribute__ is not object.__getattribute__:
            return False

        def getattribute(instance: Any, name: str) -> Any:
            if id(instance) in self._objects and not self._pending and active():
                value = self._read_attribute(instance, name)
                if value is not ABSENT:
                    return value
            return object.__getattribute__(instance, name)

        try:
            type.__setattr__(kind, "__getattribute__", getattribute)
        except TypeError:
            return False
        self._patches.callback(type.__delattr__, kind, "__getattribute__")
        self._patched.add(getattribute)
        return True

    def _read_attribute(self, instance: Any, name: str) -> Any:
        """Gives what to use in place of the attribute, or ABSENT."""
        kind, (owner_label, tables) = type(instance), self._objects[id(instance)]
        label = f"{owner_label}.{name}"
        if name == "train":  # The model sets the mode itself.
            self._modes.pop(id(instance), None)
        if name == "training" and issubclass(kind, nn.Module):
            is_set = tables[0].get(name) is not self._before[id(tables[0])].value.get(name)
            return ABSENT if is_set else self._modes.get(id(instance), ABSENT)
        if name == "__dict__" and sys._getframe(2).f_globals is not _MODULE_CODE and tables:
            self._read_contents(tables[0], label)
        if name.startswith("__"):
            return ABSENT
        for table in tables:
            if name in table:
                if name.endswith("_hooks") and issubclass(kind, nn.Module):
                    if current().training or not name.startswith("_backward"):
                        self.follow(table[name], label)  # PyTorch never replaces these.
                    return ABSENT
                return self._substitutes.get(id(self._read(Entry(table, name), label)), ABSENT)
        owner = next((base for base in kind.__mro__ if name in vars(base)), None)
        if owner and type(vars(owner)[name]) is types.MemberDescriptorType:
            place, value = Attribute(instance, name), ABSENT
            with contextlib.suppress(AttributeError):
                value = object.__getattribute__(instance, name)
            self.reads.setdefault((id(instance), name), Read(place, value, label))
            self.follow(value, label)
        elif not owner or not _is_library(owner) or name == "forward":
            for table in tables[:1] if owner else tables:
                self._read(Entry(table, name), label)
            self._follow_class_attribute(kind, name)
        return ABSENT

    def _follow_class_attribute(self, kind: type, name: str) -> None:
        """In the base classes too, which `super()` reaches unseen."""
        if (kind, name) in self._methods:
            return
        self._methods.add((kind, name))
        for base in kind.__mro__:
            if name in vars(base) and not _is_library(base):
                value, label = vars(base)[name], f"{base.__name__}.{name}"
                if type(value) is types.FunctionType or not hasattr(type(value), "__get__"):
                    self._read(Attribute(base, name), label)
                for part in "__func__", "fget", "func":  # Of static methods and properties.
                    self.follow(getattr(value, part, None), label)

    # Functions.

    def _follow_function(self, function: types.FunctionType) -> None:
        code, is_library = function.__code__, _is_library(function)
        cells = [Attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        if is_library:  # It may be a decorator's, round the user's own.
            self.follow(tuple(x for cell in cells if type(x := cell.get()) is type(function)), "")
            return
        names = [name for part in _with_nested(code) for name in part.co_names]
        found = [self._read(cell, name) for cell, name in zip(cells, code.co_freevars, strict=True)]
        for name in names:
            value = function.__globals__.get(name, ABSENT)
            if isinstance(value, _CODE):
                if _is_library(value):
                    continue
            elif value is ABSENT or name not in _global_names(code):
                continue
            found.append(self._read(Entry(function.__globals__, name), name))
        self.follow(
            (function.__defaults__, *(function.__kwdefaults__ or {}).values()), code.co_name
        )
        self._follow_namespaces(found, names)

    def _follow_namespaces(self, found: list[Any], names: list[str]) -> None:
        """The classes and modules that a function uses may be asked for any of its names."""
        done: set[int] = set()
        for value in found:  # It grows meanwhile.
            if id(value) in done or not isinstance(value, type | types.ModuleType):
                continue
            done.add(id(value))
            if _is_library(value):
                continue
            if isinstance(value, type):
                for name in (*names, *_IMPLICIT_METHODS):
                    self._follow_class_attribute(value, name)
                continue
            for name in vars(value).keys() & names:
                found.append(self._read(Entry(vars(value), name), f"{value.__name__}.{name}"))


def _own_attributes(instance: Any) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def _tables(instance: Any) -> list[dict[str, Any]]:
    """The dicts that its attributes are looked for in."""
    attributes = _own_attributes(instance)
    if attributes is None:
        return []
    more = map(attributes.get, _MODULE_TABLES) if issubclass(type(instance), nn.Module) else ()
    return [attributes, *(table for table in more if isinstance(table, dict))]
