"""Weights that are private mappings of a file, as safetensors and `torch.load(mmap=True)` give.

Writes to such memory cannot be watched, so nothing prepared from it could be kept. And the file may
be overwritten. A private mapping is only a lazy copy, so we complete it in PyTorch's own memory.
"""

import bisect
import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from tremula.torch.layouts import address_of, storage_address

_MAPPING = re.compile(rb"^(\w+)-(\w+) ...p \S+ \S+ [1-9].*?^Anonymous: +(\d+)", re.M | re.S)


def _private_file_mappings() -> tuple[list[int], list[bool]]:
    """The start and the end of each, in order, and whether it is still as the file is.

    None are known where /proc is not mounted.
    """
    maps = Path("/proc/self/smaps")
    found = _MAPPING.findall(maps.read_bytes()) if maps.exists() else []
    return [int(x, 16) for each in found for x in each[:2]], [not int(each[2]) for each in found]


def _release(x: Tensor) -> None:
    """Takes its pages out of the process's memory, so that a model is never held twice."""
    storage = x.untyped_storage()
    skipped = -storage_address(x) % mmap.PAGESIZE
    length = max(storage.nbytes() - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    start = ctypes.c_void_p(storage_address(x) + skipped)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _is_sole_user(x: Tensor) -> bool:
    storage = x.untyped_storage()
    users = 2 + (x._base is not None)  # With the storage's Python object.
    return bool(torch._C._storage_Use_Count(storage._cdata) <= users)


def finish_loading(tensors: Iterable[Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        foreign = [x for x in tensors if x.is_cpu and not x.untyped_storage().resizable()]
        bounds, are_clean = _private_file_mappings() if foreign else ([], [])
        for x in foreign:
            mapping, is_inside = divmod(bisect.bisect_right(bounds, address_of(x)), 2)
            if is_inside and _is_sole_user(x):
                with torch.inference_mode(x.is_inference()):
                    copy = x.detach().clone()
                if copy.stride() == x.stride():
                    if are_clean[mapping]:
                        _release(x)
                    x.data = copy
