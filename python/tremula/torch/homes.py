"""Where a PyTorch tensor lives for sessions, and how a change to it is noticed.

PyTorch's version counter misses writes through `.data`, NumPy and fused optimizers. Its
copy-on-write mark misses none: any request for a writable pointer clears it. With one owner the
mark costs no copy, so it serves as a tripwire. A pointer that was taken earlier escapes it, so a
storage that has tensors we do not know of is left unmarked, and counts as changed at every look.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from tremula._session import Weight
from tremula.torch.errors import Error
from tremula.torch.inputs import write_back
from tremula.torch.layouts import address_of, storage_address
from tremula.torch.tensors import same_bits

is_marked = torch._C._is_cow_tensor
lock = threading.RLock()  # For all but the checks that find nothing changed.


class changes:
    """Counts the changes to all storages that clear no mark, or whose mark is set again."""

    count = 0


class Writer:
    """Stands for a session that writes storages in place."""

    runs = 0


def _mark(x: Tensor) -> bool:
    try:
        torch._lazy_clone(x)
    except RuntimeError:  # The memory is not PyTorch's own: NumPy's, a file's, or shared.
        return False
    return True


def can_be_watched(x: Tensor) -> bool:
    with lock, torch._C.DisableTorchFunction():
        storage = x.untyped_storage()
        if storage.resizable() and not storage.is_shared():
            return True
        was_marked = is_marked(x)
        is_possible = _mark(x.detach())
        if not was_marked:
            storage.data_ptr()  # Clears the mark, which would hide a change.
        return is_possible


class Watch:
    """Counts the changes to one storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.probe = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self.homes = weakref.WeakValueDictionary[tuple[Any, ...], Home]()
        self.edits = 0
        self.writers: set[Writer] = set()

    @property
    def version(self) -> int:
        return self.edits + sum(writer.runs for writer in self.writers)

    def has_strangers(self) -> bool:
        """Whether anything but the homes' tensors may hold a pointer into it."""
        known = {id(self.storage), id(self.probe)}
        for home in self.homes.values():
            known.add(id(home.alias))
            if home.is_current():
                x = home.tensor
                known.update(id(part) for part in (x, x._base) if part is not None)
                if not x.requires_grad and x._use_count() > 1:  # As DLPack holds it.
                    return True
        return bool(torch._C._storage_Use_Count(self.storage._cdata) > len(known))

    def poll(self) -> None:
        if not is_marked(self.probe):
            self.edits += 1
            if not self.has_strangers():
                changes.count += 1
                _mark(self.probe)


_watches = weakref.WeakValueDictionary[int, Watch]()


class Home:
    """The core's weights for a tensor, one for each of its `rows`.

    They are the tensor's own memory if that is as the graph holds it. Otherwise they are *staged*:
    a copy, which `refresh` and `publish` keep in step with the tensor.
    """

    def __init__(
        self, tensor: Tensor, watch: Watch, dtype: torch.dtype, rows: int, is_apart: bool
    ) -> None:
        self.tensor, self.alias, self.watch = tensor, tensor.detach(), watch
        self.address = storage_address(tensor)
        is_usable = tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()
        self.is_staged = is_apart or not is_usable or bool(address_of(tensor) % dtype.itemsize)
        self._memory = self.alias
        if self.is_staged:
            self._memory = self.alias.to(
                "cpu", dtype, copy=True, memory_format=torch.contiguous_format
            )
        start, size = address_of(self._memory), self._memory.nbytes // rows
        self.rows = [(start + row * size, size) for row in range(rows)]
        self.weights = [Weight.borrow(*row, self._memory) for row in self.rows]
        self.version = 0  # Of the weights' values.
        self._watched_version = -1

    @classmethod
    def of(cls, name: str, tensor: Tensor, dtype: torch.dtype, rows: int, is_apart: bool) -> Home:
        """Sessions that ask alike get one home, and so share what they prepare from it."""
        storage = tensor.untyped_storage()
        if tensor.is_meta or (tensor.numel() and not storage_address(tensor)):
            raise Error(f"{name} has no values: it is a meta tensor, or its storage was freed")
        watch = _watches.get(storage._cdata) or _watches.setdefault(storage._cdata, Watch(storage))
        key = id(tensor), dtype, rows, is_apart
        home = watch.homes.get(key)
        if home is None or not home.is_current():
            home = watch.homes[key] = cls(tensor, watch, dtype, rows, is_apart)
        return home

    def has_moved(self) -> bool:
        """Whether the memory that it had is gone, as after `share_memory_`."""
        return bool(storage_address(self.alias) != self.address)

    def is_current(self) -> bool:
        return self.tensor.is_set_to(self.alias) and not self.has_moved()

    def equals(self, other: Home) -> bool:
        return same_bits(self._memory, other._memory)

    def refresh(self) -> None:
        """Takes in any change to the tensor."""
        self.watch.poll()
        version = self.watch.version
        if self._watched_version != version:
            # The mark is also cleared by some reads. Those must not replace what a device or
            # another replica has computed since.
            if not self.is_staged or not same_bits(
                self.alias.to("cpu", self._memory.dtype), self._memory
            ):
                self.touch()
            self._watched_version = version

    def touch(self) -> None:
        """Makes the tensor's value the one in force."""
        if self.is_staged:
            with torch.inference_mode():
                self._memory.copy_(self.alias)
        for weight in self.weights:
            weight.touch()
        self.version += 1

    def publish(self) -> None:
        """Gives the tensor what a session has written to its staged copy."""
        with torch.inference_mode():
            write_back(self.alias, self._memory)
        self.watch.edits += 1
        self.watch.poll()
        self._watched_version = self.watch.version
        self.version += 1
