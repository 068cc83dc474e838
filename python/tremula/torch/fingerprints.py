"""Tells in nanoseconds that nothing has happened to some tensors, but to their elements.

Asking PyTorch takes half a microsecond for each tensor, which is more than a small model can spare.
So this compares the bytes of PyTorch's own records of a tensor and of its storage, and interprets
none. If they are the same, so are its storage, shape, strides and offset, and the storage's address
and copy-on-write mark. If they differ, the caller asks PyTorch.
"""

import array
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tremula import _core

# A record starts with its class and its reference counts. What matters ends before these offsets.
_HEADER_BYTES, _TENSOR_BYTES, _STORAGE_BYTES = 16, 160, 48
_MOST_INLINE_AXES = 5  # A tensor with more keeps its sizes elsewhere.
_HANDLE_BYTES = 16  # Of a Python tensor's own fields, which point to the record.


def _take(tensors: list[Tensor]) -> Callable[[], bool]:
    # Each region holds the pointer to the next, so none is read after it has been freed.
    regions = array.array("Q")
    for x in tensors:
        regions.extend((id(x) + object.__basicsize__, _HANDLE_BYTES))
        for record, size in (x._cdata, _TENSOR_BYTES), (x.untyped_storage()._cdata, _STORAGE_BYTES):
            regions.extend((record + _HEADER_BYTES, size - _HEADER_BYTES))
    packed = regions.tobytes()
    return functools.partial(_core.same_regions, (packed, _core.read_regions(packed)))


@functools.cache
def _shows_every_change() -> bool:
    """Whether this release of PyTorch lays out its records as is assumed."""
    with torch.inference_mode(False):
        whole = torch.zeros([2] * (_MOST_INLINE_AXES + 1), device="cpu")
        x, other = whole[0].detach(), torch.zeros(1, device="cpu")
        for change in (
            lambda: torch._lazy_clone(x),
            lambda: x.data_ptr(),
            lambda: x.as_strided_(x.shape, x.stride(), 1),
            lambda: x.as_strided_(x.shape, (*x.stride()[:-1], 0)),
            lambda: x.as_strided_((*x.shape[:-1], 1), x.stride()),
            lambda: x.untyped_storage().resize_(2 * whole.nbytes),
            lambda: x.set_(whole.clone().untyped_storage(), 1, x.shape, x.stride()),
            lambda: torch.utils.swap_tensors(x, other),
        ):
            is_unchanged = _take([x])
            change()
            if is_unchanged():
                return False
    return True


def take_fingerprint(tensors: list[Tensor]) -> Callable[[], bool]:
    """Gives a test that is true only while they are unchanged. The caller keeps them alive."""
    if _shows_every_change() and all(x.dim() <= _MOST_INLINE_AXES for x in tensors):
        return _take(tensors)
    return lambda: False
