"""Memory for gradients. Fresh pages cost more than filling them, so the last step's are reused."""

import sys

import torch
from torch import Tensor


def _holders(x: Tensor) -> tuple[int, int, int, bool]:
    """Changes while anything else, here or in another process, can see the tensor's memory."""
    storage = x.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    return users, sys.getrefcount(storage), storage.nbytes(), storage.is_shared()


class Recycler:
    def __init__(self) -> None:
        self._given: dict[int, tuple[Tensor, tuple[int, int, int, bool]]] = {}

    def empty_like(self, slot: int, like: Tensor) -> Tensor:
        """Contiguous. It has the memory that this slot had, if nothing else holds that any more."""
        if slot in self._given:
            kept, alone = self._given[slot]
            if (kept.shape, kept.dtype) == (like.shape, like.dtype) and _holders(kept) == alone:
                return kept.data
        kept = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        self._given[slot] = kept, _holders(kept)
        return kept.data
