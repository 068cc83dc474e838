"""What a front end adds to PyTorch's own vocabulary while it captures a model."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple


class Dialect(NamedTuple):
    devices: Collection[str] = ()  # Further names for the device that the graph runs on.
    calls: Mapping[Any, Callable[..., Any]] = {}  # What to do in place of these PyTorch functions.
    slices_wrap: bool = False  # A moving slice that passes the end goes on at the start.
    has_fixed_lengths: bool = False  # Data that would lengthen a result is an error.
    # What errors advise.
    for_unsupported_op: str = "call it outside the model"
    for_loop: str = "write a Python loop"
    for_data_dependence: str = "torch.where or torch.cond"


_PYTORCH = Dialect()
_current = contextvars.ContextVar("dialect", default=_PYTORCH)
current = _current.get


@contextlib.contextmanager
def using(dialect: Dialect) -> Iterator[None]:
    token = _current.set(dialect)
    try:
        yield
    finally:
        _current.reset(token)
