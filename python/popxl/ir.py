"""The container of a program's graphs."""

from __future__ import annotations

import collections
import importlib
import inspect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import popart
import popart._internal.ir as views
from popxl._fragments import Fragments
from popxl.graph import Graph
from popxl.module import Module
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Tensor, TensorByRef, TensorSpec, graph_input, graph_output
from tremula import _ir
from tremula._replicas import Grouping

if TYPE_CHECKING:
    from popxl._storage import Storage
    from popxl.remote_buffer import RemoteBuffer

_numbers = itertools.count()
_OPTIONS_ON = (
    "useHostCopyOps aliasZeroCopy enableExplicitMainLoops explicitRecomputation "
    "enableInplaceAmbiguityChecking decomposeGradSum"
)


def _is_by_ref(annotation: Any) -> bool:
    if isinstance(annotation, str):  # As `from __future__ import annotations` leaves it.
        return bool(re.search(r"\bTensorByRef\b", annotation))
    return annotation is TensorByRef or any(map(_is_by_ref, get_args(annotation)))


def _as_inputs(parameter: inspect.Parameter, value: Any) -> Any:
    """An argument of `create_graph`, with an input of the current graph in place of each tensor."""

    def make(name: str, like: Tensor | TensorSpec) -> Tensor:
        by_ref = _is_by_ref(parameter.annotation)
        return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)

    if isinstance(value, Tensor | TensorSpec):
        return make(parameter.name, value)
    if parameter.kind is parameter.VAR_KEYWORD:
        named = value
    elif isinstance(value, list | tuple):
        named = {f"{parameter.name}_{index}": item for index, item in enumerate(value)}
    else:
        return value
    are_tensors = {isinstance(item, Tensor | TensorSpec) for item in named.values()}
    if len(are_tensors) == 2:
        raise TypeError(f"argument '{parameter.name}' mixes tensors with other values")
    if True not in are_tensors:
        return value
    inputs = {name: make(name, item) for name, item in named.items()}
    return inputs if named is value else list(inputs.values())


class Ir:
    """A main graph and the graphs that it calls.

    `replication` is a number of replicas, or "popdist" to take it from the launcher.
    """

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        self.id = next(_numbers)
        self.num_host_transfers = 1
        self._pb_ir = views.Ir(self)
        self._graphs: dict[int, Graph] = {}
        self._tensors: dict[int, Tensor] = {}
        self._graph_names: collections.Counter[str] = collections.Counter()
        self._streams: dict[str, Stream] = {}  # Those in use.
        self._remote_buffers: list[RemoteBuffer] = []
        self._storages: list[Storage] = []
        self._fragments = Fragments()
        # By Abort op: a False for when the check is off, and its own condition.
        self._scale_checks: dict[_ir.Op, tuple[_ir.Tensor, Any]] = {}
        self.main_graph = Graph._wrap(self, self._pb_ir.module.main)
        options = self._pb_ir.getSessionOptions()
        options.virtualGraphMode = popart.VirtualGraphMode.Manual
        options.enableVariablesCaching = False
        for name in _OPTIONS_ON.split():
            setattr(options, name, True)
        if cache := os.environ.get("POPXL_CACHE_DIR"):
            options.enableEngineCaching, options.cachePath = True, cache
        if replication == "popdist":
            importlib.import_module("popdist.popart").configureSessionOptions(options)
        else:
            self.replication_factor = replication

    @property
    def replication_factor(self) -> int:
        """The number of replicas, in all processes together."""
        return int(self._pb_ir.getSessionOptions().getGlobalReplicationFactor())

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if value < 1:
            raise ValueError(f"there must be at least one replica, not {value}")
        options = self._pb_ir.getSessionOptions()
        options.enableReplicatedGraphs, options.replicatedGraphCount = value > 1, value

    @property
    def instance_replication_factor(self) -> int:
        """The number of replicas in this process."""
        return int(self._pb_ir.getSessionOptions().replicatedGraphCount)

    def _switch_scale_checks(self, are_on: bool) -> None:
        for op, notes in self._pb_ir.notes.items():
            if notes.get("is_scale_check") and op not in self._pb_ir.erased:
                if op not in self._scale_checks:
                    self._scale_checks[op] = op.graph.add_constant(False), op.inputs[0]
                op.set_input(0, self._scale_checks[op][are_on])

    def _graph_of(self, handle: _ir.Tensor) -> Graph:
        return Graph._wrap(self, handle.graph)

    def _tensor_id(self, handle: _ir.Tensor) -> str:
        return Tensor._wrap(self._graph_of(handle), handle).id

    def _adopt(self, handle: _ir.Tensor, id: str, like: _ir.Tensor) -> None:
        """Names a tensor that an edit made. `id` is from `_create_tensor_id`, or a bare name."""
        graph, model = self._graph_of(handle), Tensor._wrap(self._graph_of(like), like)
        is_reserved = id in graph._names and id not in self._pb_ir.tensors
        made = Tensor._with_id(graph, handle, id if is_reserved else graph._create_tensor_id(id))
        made._place, made.meta_shape = model._place, model.meta_shape

    def create_empty_graph(self, name: str | None = None) -> Graph:
        stem = (name or "graph").replace(".<locals>", "") + "_subgraph"
        self._graph_names[stem] += 1
        unique = f"{stem}({self._graph_names[stem] - 1})"
        return Graph._wrap(self, self._pb_ir.module.create_graph(unique))

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Records what `fn` does as a graph.

        Each tensor or `TensorSpec` among the arguments, alone or in a list, becomes an input, and
        each tensor that `fn` returns an output. Other arguments are passed as they are.
        """
        name = getattr(type(fn) if isinstance(fn, Module) else fn, "__qualname__", None)
        if name is None or not callable(fn):
            raise TypeError(f"create_graph needs a function or a popxl.Module, not {fn!r}")
        signature = inspect.signature(fn.build if isinstance(fn, Module) else fn)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"the arguments do not fit {name}{signature}: {error}") from error
        bound.apply_defaults()
        with self.create_empty_graph(name) as graph:
            for key, value in bound.arguments.items():
                bound.arguments[key] = _as_inputs(signature.parameters[key], value)
            result = fn(*bound.args, **bound.kwargs)
            is_many = isinstance(result, Iterable) and not isinstance(result, Tensor)
            for output in result if is_many else [] if result is None else [result]:
                if not isinstance(output, Tensor):
                    raise ValueError(f"{name} must return tensors or None, not {output!r}")
                graph_output(output)
        return graph

    def dot_checkpoint(self, check: str, save_dir: str | Path | None = None) -> None:
        """Writes the graphs as they are now to `check`.dot, for Graphviz."""
        options = self._pb_ir.getSessionOptions()
        if save_dir is not None:
            options.logDir = str(save_dir)
        wanted = {
            *options.dotChecks,
            *filter(None, os.environ.get("POPART_DOT_CHECKS", "").split(":")),
        }
        if not wanted or wanted & {"ALL", check}:
            folder = Path(options.logDir)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{check}.dot").write_text(self._pb_ir.dot(), encoding="utf-8")

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return {s for s in self._streams.values() if isinstance(s, DeviceToHostStream)}

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return {s for s in self._streams.values() if isinstance(s, HostToDeviceStream)}

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups of `group_size` replicas, whose members are `stride` apart."""
        return ReplicaGrouping._wrap(
            self, Grouping.regular(self.replication_factor, stride, group_size)
        )

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """Groups given by each replica's group number, such as [0, 0, 1, 1]."""
        given = [int(group) for group in assignment]
        if len(given) != self.replication_factor:
            raise ValueError(
                f"{given} needs an entry for each of {self.replication_factor} replicas"
            )
        return ReplicaGrouping._wrap(self, Grouping(tuple(given)))

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"
