"""Gives a call that PyTorch itself would refuse the exception that PyTorch would raise."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tremula.torch.errors import Error
from tremula.torch.tracer import error


@functools.cache
def _also_error(kind: type[Exception]) -> type[Error]:
    return type(kind.__name__, (Error, kind), {"__module__": Error.__module__})


def refusal(func: Any, args: Any, kwargs: Any) -> Error | None:
    """Tries an op that could not be captured on zeros. PyTorch must be computing as usual."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs)
    )
    try:
        func(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as failure:
        kind: type = type(failure)
        return error(f"{func._opname}: {failure}", _also_error(kind))
    return None
