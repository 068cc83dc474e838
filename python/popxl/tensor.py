"""Tensors, and the functions that make those which no op produces."""

from __future__ import annotations

import math
import numbers
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np

import popart._internal.ir as views
from popart._errors import translated
from popxl import dtypes
from popxl._storage import Storage
from popxl.context import get_current_graph, get_ir, get_main_graph
from popxl.dtypes import dtype as DType
from popxl.errors import UndefinedValue
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.utils import to_numpy
from tremula import _ir
from tremula._types import Array, Shape

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir

ScalarType: TypeAlias = int | float | bool
HostTensor: TypeAlias = Array | Iterable[Any]
HostScalarTensor: TypeAlias = ScalarType | HostTensor
RetrievalMode: TypeAlias = Literal["one_per_group", "all_replicas"] | None
host_tensor_types = (np.ndarray, Iterable)
# The functions behind a tensor's operators and methods. `popxl.ops`, which needs tensors, fills it.
ops = types.SimpleNamespace()


class TensorSpec(Mapping[str, Any]):
    """A shape and a type, which stand for a tensor in `Ir.create_graph`. It unpacks with `**`."""

    def __init__(self, shape: Shape, dtype: DType, meta_shape: Shape = ()) -> None:
        self.shape, self.dtype, self.meta_shape = shape, dtype, meta_shape

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __hash__(self) -> int:
        return hash((tuple(self.shape), self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec({', '.join(f'{key}={value}' for key, value in self.items())})"


def _operators(op: str) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    """The method for an op of two operands, and its reflected form."""
    return (
        lambda self, other: getattr(ops, op)(self, self._ensure_tensor(other)),
        lambda self, other: getattr(ops, op)(self._ensure_tensor(other), self),
    )


def _method(op: str) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: getattr(ops, op)(*args, **kwargs)


class LocationInfo(NamedTuple):
    """Where a tensor's value lives."""

    storage: Storage | None

    def isRemote(self) -> bool:
        return bool(self.storage and self.storage.buffer)

    def isSharded(self) -> bool:
        return bool(self.storage and self.storage.shard_over is not None)

    def getRemoteBufferInfo(self) -> tuple[int, int]:
        """The buffer's id, and the offset in it."""
        if not (self.storage and self.storage.buffer):
            raise ValueError("the tensor is not in a remote buffer")
        return self.storage.buffer.remote_buffer_id, self.storage.offset


class Tensor:
    """A value in a graph. Methods that end in `_` give a view that shares its storage."""

    id: str
    shape: Shape
    dtype: DType
    meta_shape: Shape  # Of the whole tensor, if this is one replica's shard of it.
    _graph: Graph
    _handle: _ir.Tensor
    _place: tuple[int, int] | None  # IPU and tile set: its producer's, or else its first user's.

    def __init__(self) -> None:
        raise RuntimeError("tensors come from popxl.variable, popxl.constant and popxl.ops")

    @classmethod
    def _new(cls, graph: Graph, handle: _ir.Tensor, name: str | None) -> Any:
        return cls._with_id(graph, handle, graph._create_tensor_id(name))

    @classmethod
    def _with_id(cls, graph: Graph, handle: _ir.Tensor, id: str) -> Any:
        made = graph.ir._tensors[handle.id] = object.__new__(cls)
        made._graph, made._handle, made._place, made.meta_shape = graph, handle, None, ()
        made.shape, made.dtype = handle.shape, dtypes._FROM_CORE[handle.dtype]
        made.id, graph.ir._pb_ir.tensors[id] = id, handle
        handle.rename(id)
        return made

    @staticmethod
    def _wrap(graph: Graph, handle: _ir.Tensor) -> Tensor:
        """The one object for a core tensor, which a transform may have made."""
        if handle.id not in graph.ir._tensors:
            kind = Constant if handle.kind == _ir.Kind.CONSTANT else Tensor
            made = kind._new(graph, handle, handle.name.rpartition(")/")[2])
            if producer := handle.producer:
                made._place = producer.origin.ipu, producer.origin.tile_set
        return graph.ir._tensors[handle.id]

    @staticmethod
    def _from_pb_tensor(pb_tensor: views.Tensor) -> Tensor:
        return Tensor._wrap(pb_tensor.ir.owner._graph_of(pb_tensor.handle), pb_tensor.handle)

    @property
    def _pb_tensor(self) -> views.Tensor:
        return views.Tensor(self.ir._pb_ir, self._handle)

    @property
    def ir(self) -> Ir:
        return self._graph.ir

    @property
    def scope(self) -> str:
        return self._graph.name

    @property
    def name(self) -> str:
        return self.id.removeprefix(f"{self.scope}/") if self.scope else self.id

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self.meta_shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    def strides(self, shape: Sequence[int] | None = None) -> Shape:
        """In bytes, as NumPy counts them."""
        sizes = self.shape if shape is None else shape
        return tuple(
            math.prod(sizes[i + 1 :]) * self.dtype._host.itemsize for i in range(len(sizes))
        )

    def _known_place(self) -> tuple[int, int]:
        if self._place is None:
            raise UndefinedValue(f"{self} has no place until an op uses it")
        return self._place

    @property
    def ipu(self) -> int:
        return self._known_place()[0]

    @property
    def tile_set(self) -> Literal["compute", "io"]:
        return "io" if self._known_place()[1] == _ir.TileSet.IO else "compute"

    @property
    def location_info(self) -> LocationInfo:
        return LocationInfo(getattr(self, "_storage", None))

    @property
    def in_sync_with_ipu(self) -> bool:
        """False for a variable that a run may have changed since the host last read it."""
        storage = self.location_info.storage
        return storage is None or storage.in_sync

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        return self.transpose_()

    transpose, transpose_ = _method("transpose"), _method("transpose_")
    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    detach, detach_ = _method("detach"), _method("detach_")
    copy_to_ipu = _method("ipu_copy")

    def diag(self) -> Tensor:
        if self.rank != 2:
            raise ValueError(f"diag needs a matrix, but {self} has rank {self.rank}")
        step = self.shape[1] + 1
        return self.flatten()[: min(self.shape) * step : step]

    def _ensure_tensor(self, value: Any, dtype: DType | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        made = constant(value, dtype or self.dtype)
        if not made.nelms:
            raise ValueError(f"{value!r} has no elements; if that is meant, use popxl.constant")
        return made

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __mod__, __rmod__ = _operators("fmod")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")
    __neg__, __invert__, __pow__ = _method("negate"), _method("logical_not"), _method("pow")

    def __rpow__(self, other: Any) -> Tensor:
        return ops.pow(constant(other, self.dtype if self.dtype.is_floating_point else None), self)

    def __iadd__(self, other: Any) -> Tensor:
        ops.add_(self, self._ensure_tensor(other))
        return self

    def _sliced(self, key: tuple[Any, ...]) -> Tensor:
        if len(key) > self.rank:
            raise IndexError(f"{len(key)} indices are too many for {self}")
        slices, dropped = list(key), []
        for axis, item in enumerate(key):
            if not isinstance(item, slice):
                index = range(self.shape[axis])[item]
                slices[axis] = slice(index, index + 1)
                dropped.append(axis)
        start, stop, step = (
            [getattr(s, part) for s in slices] for part in ("start", "stop", "step")
        )
        result = ops.slice(self, start, stop, step)
        return ops.squeeze(result, dropped) if dropped else result

    def __getitem__(self, key: Any) -> Tensor:
        """Slices and integers slice. Integer tensors gather rows; boolean ones are masks."""
        parts = key if isinstance(key, tuple) else (key,)
        if all(isinstance(x, slice | numbers.Integral) and not isinstance(x, bool) for x in parts):
            return self._sliced(parts)
        if isinstance(key, Iterable) and not isinstance(key, str | Tensor):
            if any(isinstance(x, slice) or x is None or x is ... for x in parts):
                raise TypeError(f"slices combine only with integers, not as in {key!r}")
            key = constant(key)
        if isinstance(key, Tensor) and key.dtype.is_int:
            return ops.gather(self, key)
        if isinstance(key, Tensor) and key.dtype is dtypes.bool:
            return ops.where(key, self, constant(0.0, self.dtype))
        raise TypeError(f"index with slices, integers, or integer or boolean tensors, not {key!r}")

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self} is a scalar, so it has no length")
        return self.shape[0]

    # Iterating would add ops without end, and NumPy must leave `array + tensor` to the tensor.
    __iter__ = __contains__ = __array_ufunc__ = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"


TensorLike: TypeAlias = Tensor | HostScalarTensor
# Annotates an argument of a graph's function whose changes in place reach the caller's tensor.
TensorByRef: TypeAlias = Annotated[Tensor, "by reference"]


class _Stored(Tensor):
    """A tensor that no op produces, so that it has no IPU of its own."""

    def copy_to_ipu(self, dst: int, src: int | None = None) -> Tensor:
        return ops.ipu_copy(self, dst, src)


class Constant(_Stored):
    """A tensor whose value is fixed when it is made."""


class Variable(_Stored):
    """A tensor that keeps its value from run to run, and that the host can read and write."""

    retrieval_mode: str
    _grouping: ReplicaGrouping | None
    _storage: Storage

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._grouping or self.ir.replica_grouping()

    @property
    def shape_on_replica(self) -> Shape:
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        return self._storage.host.shape

    @property
    def _memmap_arr(self) -> Array | None:
        return self._storage.host if isinstance(self._storage.host, np.memmap) else None

    @property
    def _retrieves_all(self) -> bool:
        return self.retrieval_mode == "all_replicas" and self.replica_grouping.group_size > 1


def constant(
    data: HostScalarTensor,
    dtype: DType | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A constant in the current graph. `to_numpy` describes the conversion."""
    graph = get_current_graph()
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    with translated():
        handle = graph._handle.add_constant(array.view(DType.as_dtype(array)._core))
    return Constant._new(graph, handle, name)


def variable(
    data: HostScalarTensor,
    dtype: DType | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable in the main graph.

    With several replica groups, `data` has a leading axis with a value for each. A `numpy.memmap`
    is not copied: it is the variable's value on the host, and updates reach its file.
    """
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise ValueError(f"variables belong in the main graph; give {graph} a graph_input instead")
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(
            f"retrieval_mode is 'one_per_group' or 'all_replicas', not {retrieval_mode!r}"
        )
    copy = not isinstance(data, np.memmap)
    array = to_numpy(data, dtype, downcast, copy, log2_scale, nan_on_overflow)
    groups = replica_grouping.num_groups if replica_grouping else 1
    if groups > 1 and array.shape[:1] != (groups,):
        raise ValueError(
            f"data of shape {array.shape} needs a first axis of {groups}, one per group"
        )
    with translated():
        handle = graph._handle.add_variable(array.shape[groups > 1 :], DType.as_dtype(array)._core)
    made: Variable = Variable._new(graph, handle, name)
    made._grouping, made.retrieval_mode = replica_grouping, retrieval_mode or "one_per_group"
    made._storage = Storage(made, array)
    graph.ir._storages.append(made._storage)
    return made


def remote_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: DType | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable that lives in an entry of a remote buffer."""
    made = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    made._storage.buffer, made._storage.offset = remote_buffer, offset
    return made


def _require_replicas() -> None:
    if get_ir().replication_factor == 1:
        raise ValueError("sharding a variable needs Ir.replication_factor above 1")


def remote_replica_sharded_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: DType | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A `remote_variable` of which each replica's buffer holds one flat shard."""
    _require_replicas()
    settings = dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    made = remote_variable(data, remote_buffer, offset, *settings)
    if remote_buffer.meta_shape and tuple(remote_buffer.meta_shape) != made.shape:
        made.ir._storages.remove(made._storage)
        raise ValueError(
            f"the buffer holds shards of shape {remote_buffer.meta_shape}, not of {made}"
        )
    remote_buffer.meta_shape = made.shape
    made._storage.shard_over = remote_buffer._shard_over or 0
    return made


def _shard_count(replica_grouping: ReplicaGrouping | None, shard_over: int | None) -> int:
    size = (replica_grouping or get_ir().replica_grouping()).const_rg.group_size
    if shard_over is not None and (shard_over < 1 or size % shard_over):
        raise ValueError(f"shard_over must divide the group size of {size}, but is {shard_over}")
    return shard_over or size


def replica_sharded_buffer(
    shape: Sequence[int],
    dtype: DType,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for `remote_replica_sharded_variable`s whose data has this shape."""
    count = _shard_count(replica_grouping, shard_over)
    whole = tuple(shape[bool(replica_grouping and replica_grouping.num_groups > 1) :])
    buffer = RemoteBuffer([-(-math.prod(whole) // count)], dtype, entries)
    buffer.meta_shape, buffer._shard_over = whole, count
    return buffer


def replica_sharded_variable(
    data: HostScalarTensor,
    dtype: DType | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """A variable for the host to read and write, and each replica's flat shard of it for ops."""
    _require_replicas()
    count = _shard_count(replica_grouping, shard_over)
    whole = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    graph = get_main_graph()
    handle = graph._handle.add_variable([-(-whole.nelms // count)], whole.dtype._core)
    shard = Tensor._new(graph, handle, f"{name or 't'}_rts")
    shard.meta_shape = whole.shape
    whole._storage.shard, whole._storage.shard_over = handle, count
    return whole, shard


def graph_input(
    shape: Iterable[int],
    dtype: DType,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """The next input of the current graph. With `by_ref`, changes to it reach the caller."""
    graph = get_current_graph()
    with translated():
        made: Tensor = Tensor._new(
            graph, graph._handle.add_input(map(int, shape), dtype._core), name
        )
    made.meta_shape = tuple(meta_shape or ())
    if by_ref:
        graph._by_ref_inputs.add(made)
    return made


def check_in_graph(graph: Graph, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a popxl.Tensor, not {type(tensor).__name__}")
        if tensor not in graph:
            raise ValueError(f"{name} is {tensor}, which is not in {graph}; pass it in as an input")


def graph_output(t: Tensor) -> None:
    """Makes `t` the next output of the current graph."""
    graph = get_current_graph()
    check_in_graph(graph, t=t)
    graph._handle.set_outputs([*graph._handle.outputs, t._handle])
