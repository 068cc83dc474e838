"""Comparing results."""

from typing import Any

import torch


def allclose(ref: Any, other: Any) -> bool:
    """Whether two nests of lists and tuples have one structure and close tensors."""
    if not isinstance(ref, list | tuple):
        return torch.allclose(other, ref)
    alike = isinstance(other, list if isinstance(ref, list) else tuple) and len(ref) == len(other)
    return alike and all(map(allclose, ref, other))
