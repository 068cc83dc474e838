"""Weights that are private mappings of a file, as safetensors and `torch.load(mmap=True)` give.

Writes to such memory cannot be watched, so nothing prepared from it could be kept. And the file may
be overwritten. A private mapping is only a lazy copy, so we complete it in PyTorch's own memory.
"""

import bisect
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from tremula.torch.layouts import address_of


def _private_file_mappings() -> list[int]:
    """The start and the end of each, in order. None are known where /proc is not mounted."""
    maps, bounds = Path("/proc/self/maps"), []
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        addresses, permissions, _, _, inode = line.split()[:5]
        if permissions.endswith(b"p") and int(inode):
            bounds += [int(address, 16) for address in addresses.split(b"-")]
    return bounds


def _is_sole_user(x: Tensor) -> bool:
    storage = x.untyped_storage()
    users = 2 + (x._base is not None)  # With the storage's Python object.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= users)


def finish_loading(tensors: Iterable[Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        foreign = [x for x in tensors if x.is_cpu and not x.untyped_storage().resizable()]
        bounds = _private_file_mappings() if foreign else []
        for x in foreign:
            if bisect.bisect_right(bounds, address_of(x)) % 2 and _is_sole_user(x):
                with torch.inference_mode(x.is_inference()):
                    copy = x.detach().clone()
                if copy.stride() == x.stride():
                    x.data = copy
