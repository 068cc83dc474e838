"""Arrays of tensors that any graph can load from and store to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from popxl.context import get_ir
from popxl.dtypes import dtype
from tremula import _ir

if TYPE_CHECKING:
    from popxl.tensor import Tensor


class RemoteBuffer:
    """Holds `entries` tensors of one shape and type, in each replica, from one run to the next."""

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtype, entries: int) -> None:
        self._ir = get_ir()
        self._handle: _ir.Tensor | None = None
        self._shard_over: int | None = None
        self.meta_shape: tuple[int, ...] = ()
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self._ir._remote_buffers.append(self)
        self.remote_buffer_id = len(self._ir._remote_buffers)

    def set_remote_buffer_info(
        self, tensor_dtype: dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        self.entries = entries
        self.tensor_dtype, self.tensor_shape = tensor_dtype, tuple(map(int, tensor_shape))

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"a remote buffer needs at least one entry, not {count}")
        self._entries = count

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shape = self.tensor_shape if num_shards == 1 else tuple(self.meta_shape)
        if (t.shape, t.dtype) != (shape, self.tensor_dtype):
            raise ValueError(
                f"{t} does not match remote buffer {self.remote_buffer_id}, "
                f"which holds {self.tensor_dtype} {shape}"
            )

    def _variable(self) -> _ir.Tensor:
        """The core variable that holds the entries. If they were resized, ops move to a new one."""
        old, shape = self._handle, (self.entries, *self.tensor_shape)
        if old is not None and (old.shape, old.dtype) == (shape, self.tensor_dtype._core):
            return old
        module = self._ir._pb_ir.module
        self._handle = module.main.add_variable(shape, self.tensor_dtype._core)
        for op in (op for graph in module.graphs for op in graph.ops) if old else ():
            if old and op.attrs.get("buffer") == (old.id,):
                op.set_attr("buffer", self._handle.id)
        return self._handle


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
