"""Marking the blocks of a model, which an execution strategy places."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from poptorch._strategies import _IExecutionStrategy
from poptorch.poptorch_core import Error
from tremula.torch.tracer import active


@dataclass
class Placement:
    """Where a trace has got to."""

    strategy: _IExecutionStrategy
    next_id: int = 0
    ipus: dict[str, int] = field(default_factory=dict)

    def new_id(self) -> str:
        self.next_id += 1
        return str(self.next_id - 1)

    def begin(self, block_id: str, asked: int | None) -> None:
        if asked is not None and (not isinstance(asked, int) or asked < 0):
            raise Error(f"block {block_id!r} has ipu_id={asked!r}, but IPUs count from 0")
        position = [*self.ipus, block_id].index(block_id)
        self.ipus[block_id] = self.strategy._place(block_id, asked, position)
        if tracer := active():
            tracer.device = self.ipus[block_id]


_placement = contextvars.ContextVar[Placement | None]("placement", default=None)


@contextlib.contextmanager
def placing(strategy: _IExecutionStrategy) -> Iterator[Placement]:
    placement = Placement(strategy)
    token = _placement.set(placement)
    try:
        yield placement
    finally:
        _placement.reset(token)


class Block(torch.nn.Module):
    """A context manager round the layers of one block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Numbers the unnamed blocks that follow from "0"."""
        if placement := _placement.get():
            placement.next_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Starts a block that lasts until the next one."""
        if placement := _placement.get():
            placement.begin(user_id or placement.new_id(), ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *failure: object) -> None:
        """Later ops stay on this IPU until another block starts."""


class _BlockHook:
    """Pickled models name this class and its fields."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, *ignored: object) -> None:
        if self._user_id is None and (placement := _placement.get()):
            self._user_id = placement.new_id()
        Block.start(self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return "BeginBlock(user_id={_user_id}, ipu_id={_ipu_id})".format_map(vars(self))


class _FunctionBlock(Block):
    def __init__(self, function: Callable[..., Any], user_id: str | None, ipu_id: int | None):
        super().__init__(user_id, ipu_id)
        self.forward = function
        self.register_forward_pre_hook(_BlockHook(user_id, ipu_id))


def _hooks(module: torch.nn.Module) -> dict[int, _BlockHook]:
    return {k: v for k, v in module._forward_pre_hooks.items() if isinstance(v, _BlockHook)}


def BeginBlock(
    layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Makes a block start at a module, which is changed in place, or at a function."""
    if not callable(layer_to_call):
        raise Error(f"BeginBlock takes a module or a function, not {type(layer_to_call).__name__}")
    if not isinstance(layer_to_call, torch.nn.Module):
        return _FunctionBlock(layer_to_call, user_id, ipu_id)
    if _hooks(layer_to_call):
        raise Error("a block already begins at this module; poptorch.removeBlocks clears it")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    """A decorator that makes a function a block."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def block(*args: Any, **kwargs: Any) -> Any:
            Block.start(user_id, ipu_id)
            return function(*args, **kwargs)

        return block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    """Undoes BeginBlock throughout a model."""
    for part in module.modules():
        for key in _hooks(part):
            del part._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """Like `repr`, but it shows where blocks begin."""
    lines = m.extra_repr().splitlines()
    for name, child in m._modules.items():
        lines += f"({name}): {child if child is None else module_repr(child)}".splitlines()
    inside = "".join(lines)
    if m._modules or len(lines) > 1:
        inside = "".join(f"\n  {line}" for line in lines) + "\n"
    return " ".join([*map(repr, _hooks(m).values()), f"{m._get_name()}({inside})"])
