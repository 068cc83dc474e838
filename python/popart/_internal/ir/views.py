"""Modules, graphs, ops and tensors. Each view reads or edits the core's own, and copies nothing."""

from __future__ import annotations

import enum
import functools
import json
from dataclasses import dataclass
from typing import Any

import popart
from popart._errors import popart_exception, translated
from popart._internal.ir._names import class_name, type_of
from popart.tensorinfo import data_type
from tremula import _ir

ExecutionContext = enum.Enum(
    "ExecutionContext",
    "Normal AccumulateOuterFragment WeightsFromHostFragment WeightsToHostFragment "
    "OptimizerFromHostFragment Subgraph",
)
TensorType = enum.Enum("TensorType", "ActGrad Const Stream Unknown Variable")
_TENSOR_TYPES = {_ir.Kind.CONSTANT: TensorType.Const, _ir.Kind.VARIABLE: TensorType.Variable}


class Ir:
    """`owner` is the front end's object for the same module."""

    def __init__(self, owner: Any = None) -> None:
        self.owner, self.module = owner, _ir.Module()
        self._options = popart.SessionOptions()

    def getSessionOptions(self) -> popart.SessionOptions:
        return self._options

    def getMainGraph(self) -> Graph:
        return Graph(self, self.module.main)

    def getAllGraphs(self) -> list[Graph]:
        return [Graph(self, graph) for graph in self.module.graphs]

    def getTensor(self, id: str) -> Tensor:
        for graph in self.getAllGraphs():
            if id in graph:
                return graph.getTensor(id)
        raise popart_exception(f"there is no tensor '{id}'")

    def logIr(self) -> None:
        popart.getLogger("ir").debug(str(self.module))

    def dot(self) -> str:
        """The graphs in Graphviz's language."""
        quoted = functools.partial(json.dumps, ensure_ascii=False)
        lines = ["digraph {"]
        for graph in self.module.graphs:
            lines.append(f"subgraph cluster_{graph.id} {{ label={quoted(graph.name)};")
            for x in graph.tensors:
                lines.append(f"t{x.id} [label={quoted(f'{x.name} {x.dtype}{list(x.shape)}')}];")
            for op in graph.ops:
                lines.append(f"o{op.id} [shape=box, label={op.type}];")
                lines += [f"t{x.id} -> o{op.id};" for x in op.inputs if x]
                lines += [f"o{op.id} -> t{y.id};" for y in op.outputs]
            lines.append("}")
        return "\n".join([*lines, "}\n"])


@dataclass(frozen=True)
class Tensor:
    ir: Ir
    handle: _ir.Tensor

    @property
    def id(self) -> str:
        return self.handle.name

    @property
    def info(self) -> popart.TensorInfo:
        kind = data_type(self.handle.dtype)
        return popart.TensorInfo(kind, list(self.handle.shape))

    def tensorType(self) -> TensorType:
        return _TENSOR_TYPES.get(self.handle.kind, TensorType.ActGrad)

    def tensor_type(self) -> str:
        return self.tensorType().name

    def getIr(self) -> Ir:
        return self.ir

    def getGraph(self) -> Graph:
        return Graph(self.ir, self.handle.graph)

    def hasProducer(self) -> bool:
        return self.handle.producer is not None

    def getProducer(self) -> Op:
        if not (producer := self.handle.producer):
            raise popart_exception(f"no op produces '{self.id}'")
        return Op.of(self.ir, producer)

    def getConsumers(self) -> list[Op]:
        return [Op.of(self.ir, op) for op in self.handle.consumers]


@dataclass(frozen=True)
class Op:
    ir: Ir
    handle: _ir.Op

    @staticmethod
    def of(ir: Ir, handle: _ir.Op) -> Op:
        return op_class(type_of(handle))(ir, handle)

    @property
    def id(self) -> int:
        return self.handle.id

    def opType(self) -> str:
        return type_of(self.handle)

    def name(self) -> str:
        return self.handle.origin.name or ""

    def debugName(self) -> str:
        origin = self.handle.origin
        return f"{self.opType()} {self.id} at {origin.file}:{origin.line}"

    def getGraph(self) -> Graph:
        return Graph(self.ir, self.handle.graph)

    def getVirtualGraphId(self) -> int:
        return self.handle.origin.ipu

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return {index: Tensor(self.ir, x) for index, x in enumerate(self.handle.inputs) if x}

    def getInputTensors(self) -> list[Tensor]:
        return list(self.getInputIndexMap().values())

    def getOutputTensors(self) -> list[Tensor]:
        return [Tensor(self.ir, y) for y in self.handle.outputs]

    def hasInput(self, index: int) -> bool:
        return index in self.getInputIndexMap()

    def hasOutput(self, index: int) -> bool:
        return 0 <= index < len(self.handle.outputs)

    def inTensor(self, index: int) -> Tensor:
        if not self.hasInput(index):
            raise IndexError(f"{self.debugName()} has no input {index}")
        return self.getInputIndexMap()[index]

    def outTensor(self, index: int) -> Tensor:
        return self.getOutputTensors()[index]

    def inId(self, index: int) -> str:
        return self.inTensor(index).id

    def outId(self, index: int) -> str:
        return self.outTensor(index).id

    def connectInTensor(self, index: int, id: str) -> None:
        with translated():
            self.handle.set_input(index, self.getGraph().getTensor(id).handle)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph(self.ir, x) for x in self.handle.attrs.values() if isinstance(x, _ir.Graph)]

    def modifiesIndex(self, index: int) -> bool:
        if self.handle.in_place:
            return index == 0 and _ir.Trait.VIEW not in self.handle.traits
        return index in self.handle.attrs.get("modifies", ())


@functools.cache
def op_class(name: str) -> type[Op]:
    return type(class_name(name), (Op,), {})


@dataclass(frozen=True)
class TopoCons:
    """The orderings between a graph's ops, beyond data flow."""

    graph: Graph

    def insert(self, before: Op, after: Op, tied: bool = False) -> None:
        with translated():
            after.handle.order_after(before.handle)

    def contains(self, before: Op, after: Op) -> bool:
        return before.handle in after.handle.ordered_after

    def getBefores(self, op: Op) -> list[Op]:
        return [Op.of(op.ir, earlier) for earlier in op.handle.ordered_after]

    def getAfters(self, op: Op) -> list[Op]:
        return [later for later in self.graph.getOps() if self.contains(op, later)]


@dataclass(frozen=True)
class Graph:
    ir: Ir
    handle: _ir.Graph

    def getIr(self) -> Ir:
        return self.ir

    def getOps(self) -> list[Op]:
        return [Op.of(self.ir, op) for op in self.handle.ops]

    def getOpSchedule(self) -> list[Op]:
        with translated():
            return [Op.of(self.ir, op) for op in self.handle.schedule]

    def getOpIds(self) -> list[int]:
        return [op.id for op in self.handle.ops]

    def getOp(self, id: int) -> Op:
        with translated():
            return Op.of(self.ir, _ir.Op(self.ir.module, id))

    def eraseOp(self, id: int) -> None:
        with translated():
            _ir.Op(self.ir.module, id).erase()

    def topoCons(self) -> TopoCons:
        return TopoCons(self)

    def getCalledGraphs(self) -> list[Graph]:
        return list(dict.fromkeys(graph for op in self.getOps() for graph in op.getCalledGraphs()))

    def getTensors(self) -> list[Tensor]:
        """Leaves out nameless constants and variables, which are settings of ops."""
        settings = _ir.Kind.CONSTANT, _ir.Kind.VARIABLE
        return [Tensor(self.ir, x) for x in self.handle.tensors if x.name or x.kind not in settings]

    def getTensorsOfType(self, kind: TensorType) -> list[Tensor]:
        return [x for x in self.getTensors() if x.tensorType() == kind]

    def getTensor(self, id: str) -> Tensor:
        for x in self.handle.tensors:
            if x.name == id:
                return Tensor(self.ir, x)
        raise popart_exception(f"graph '{self.handle.name}' has no tensor '{id}'")

    def getInputIds(self) -> list[str]:
        return [x.name for x in self.handle.inputs]

    def getOutputIds(self) -> list[str]:
        return [y.name for y in self.handle.outputs]

    def __contains__(self, id: str) -> bool:
        return any(x.name == id for x in self.handle.tensors)
