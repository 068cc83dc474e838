"""Modules, graphs, ops and tensors. Each view reads or edits the core's own, and copies nothing."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import popart
import tremula
from popart._errors import popart_exception, translated
from popart._internal.ir._names import class_name, type_of
from popart._internal.ir.view import Region
from popart.tensorinfo import data_type
from tremula import _ir

ExecutionContext = enum.Enum(
    "ExecutionContext",
    "Normal AccumulateOuterFragment WeightsFromHostFragment WeightsToHostFragment "
    "OptimizerFromHostFragment Subgraph",
)
TensorType = enum.Enum("TensorType", "ActGrad Const Stream Unknown Variable")
_TENSOR_TYPES = {_ir.Kind.CONSTANT: TensorType.Const, _ir.Kind.VARIABLE: TensorType.Variable}
_FIRST_OP_ID = 100
_SETTING_KINDS = _ir.Kind.CONSTANT, _ir.Kind.VARIABLE


def is_setting(x: _ir.Tensor) -> bool:
    """A nameless constant or variable stands for what is an attribute of an op in PopART."""
    return not x.name and x.kind in _SETTING_KINDS


class GraphId(str):
    def str(self) -> GraphId:
        return self


class Ir:
    """`owner` is the front end's object for the same module. It names tensors."""

    def __init__(self, owner: Any = None) -> None:
        self.owner, self.module = owner, _ir.Module()
        self.tensors: dict[str, _ir.Tensor] = {}  # By id.
        # What PopART keeps on an op and the core has no use for, such as hints for an IPU.
        self.notes: dict[_ir.Op, dict[str, Any]] = {}
        self.unfinished: dict[object, str] = {}  # Edits that were begun, and what each lacks.
        self.erased: dict[_ir.Op, list[_ir.Op]] = {}  # Each with the ops that it came after.
        self.only_given_gradient: set[_ir.Graph] = set()
        self._options, self._patterns = popart.SessionOptions(), popart.Patterns()
        self._graph_ids = {self.module.main: GraphId("")}
        self._graph_names: collections.Counter[str] = collections.Counter()

    def graph_id(self, graph: _ir.Graph) -> GraphId:
        if graph not in self._graph_ids:
            repeats = self._graph_names[graph.name]
            self._graph_names[graph.name] += 1
            self._graph_ids[graph] = GraphId(f"{graph.name}_{repeats}" if repeats else graph.name)
        return self._graph_ids[graph]

    def in_place_of(self, op: _ir.Op) -> set[_ir.Op]:
        """What to order an op after, to put it after one that may have been erased."""
        found, waiting, seen = set(), [op], set()
        while waiting:
            if (each := waiting.pop()) not in self.erased:
                found.add(each)
            elif each not in seen:
                seen.add(each)
                waiting += self.erased[each]
        return found

    def require_finished(self) -> None:
        for lack in self.unfinished.values():
            raise popart_exception(lack)

    def setPatterns(self, patterns: popart.Patterns) -> None:
        self._patterns = patterns

    def getPatterns(self) -> popart.Patterns:
        return self._patterns

    def applyPreAliasPatterns(self, graph: Graph) -> None:
        """Patterns change no result. Their like runs when a session compiles, on its own copy."""

    applyInplacePattern = applyPreAliasPatterns

    def getGraph(self, id: str) -> Graph:
        for graph in self.getAllGraphs():
            if graph.id == id:
                return graph
        raise popart_exception(f"there is no graph '{id}'")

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
        return str(self.ir.owner._tensor_id(self.handle))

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
        op: Op = Op.of(self.ir, producer)
        return op

    def getConsumers(self) -> list[Op]:
        return [Op.of(self.ir, op) for op in self.handle.consumers]

    @property
    def consumers(self) -> Consumers:
        return Consumers(self)

    def modifiedRegionsByOps(self, ops: Iterable[Op]) -> list[Region]:
        """The whole tensor, if one of `ops` may write to any of it or of a view of it."""
        aliases, ops = {self.handle}, sorted(ops, key=lambda op: op.id)
        for op in ops:
            for index, x in op.getInputIndexMap().items():
                if x.handle in aliases and op.modifiesIndex(index):
                    return [Region.getFull(self.handle.shape)]
                if (
                    x.handle in aliases
                    and op.handle.in_place
                    and _ir.Trait.VIEW in op.handle.traits
                ):
                    aliases.update(op.handle.outputs)
        return []


class Consumers(NamedTuple):
    tensor: Tensor

    def getOps(self) -> list[Op]:
        return self.tensor.getConsumers()


@dataclass(frozen=True)
class Op:
    ir: Ir
    handle: _ir.Op

    omitted: ClassVar[int] = 0  # Inputs that PopART's op starts with, and that the core's lacks.
    bases: ClassVar[dict[str, type[Op]]] = {}  # For the types that have methods of their own.

    def __init_subclass__(cls, types: Iterable[str] = ()) -> None:
        Op.bases.update(dict.fromkeys(types, cls))

    @staticmethod
    def of(ir: Ir, handle: _ir.Op) -> Any:
        return op_class(Op(ir, handle).opType())(ir, handle)

    @property
    def id(self) -> int:
        return self.handle.id + _FIRST_OP_ID

    @property
    def notes(self) -> dict[str, Any]:
        return self.ir.notes.setdefault(self.handle, {})

    def opType(self) -> str:
        return self.ir.notes.get(self.handle, {}).get("type") or type_of(self.handle)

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
        inputs = enumerate(self.handle.inputs, self.omitted)
        return {index: Tensor(self.ir, x) for index, x in inputs if x and not is_setting(x)}

    def getOutputIndexMap(self) -> dict[int, Tensor]:
        return dict(enumerate(self.getOutputTensors()))

    def hasInputTensor(self, tensor: Tensor) -> bool:
        return tensor.handle in self.handle.inputs

    def inIndex(self, tensor: Tensor) -> int:
        if not self.hasInputTensor(tensor):
            raise popart_exception(f"'{tensor.id}' is no input of {self.debugName()}")
        return self.handle.inputs.index(tensor.handle) + self.omitted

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
            self.handle.set_input(index - self.omitted, self.getGraph().getTensor(id).handle)

    def setup(self) -> None:
        """Each edit has already checked the op and worked out its outputs."""

    def disconnectAllInputs(self) -> None:
        """The op must then be erased. Its outputs outlive it."""
        self.ir.unfinished[self.handle] = f"{self.debugName()} is disconnected, but not erased"

    disconnectAllOutputs = disconnectAllInputs

    def cloneIntoGraph(self, graph: Graph) -> Clone:
        return Clone(self, graph)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph(self.ir, x) for x in self.handle.attrs.values() if isinstance(x, _ir.Graph)]

    def modifiesIndex(self, index: int) -> bool:
        if self.handle.in_place:
            return index == 0 and _ir.Trait.VIEW not in self.handle.traits
        return index - self.omitted in self.handle.attrs.get("modifies", ())


@functools.cache
def op_class(name: str) -> type[Op]:
    return type(class_name(name), (Op.bases.get(name, Op),), {})


class Clone:
    """A copy of an op for another graph. Its first use after connecting its inputs adds it."""

    def __init__(self, original: Op, graph: Graph) -> None:
        self._original, self._graph = original, graph
        self._inputs: dict[int, _ir.Tensor] = {}
        self._notes = dict(original.notes)
        graph.ir.unfinished[self] = f"a clone of {original.debugName()} was never set up"

    def connectInTensor(self, index: int, id: str, source_ipu: int | None = None) -> None:
        if "_op" in vars(self):
            self._op.connectInTensor(index, id)
        self._inputs[index] = self._graph.getTensor(id).handle
        if source_ipu is not None:
            self._notes["source_ipu"] = source_ipu

    def createAndConnectOutTensor(self, index: int, id: str) -> None:
        made, original = self._op.handle.outputs[index], self._original.handle.outputs[index]
        self._graph.ir.owner._adopt(made, id, like=original)

    def _operand(self, index: int, x: _ir.Tensor | None) -> _ir.Tensor | None:
        if x is None or index in self._inputs:
            return self._inputs.get(index)
        if not is_setting(x) or x.data is None:
            raise popart_exception(
                f"connect input {index} of the clone of {self._original.debugName()}"
            )
        return self._graph.handle.add_constant(x.data)

    @functools.cached_property
    def _op(self) -> Op:
        ir, op = self._graph.ir, self._original.handle
        inputs = [self._operand(*pair) for pair in enumerate(op.inputs, self._original.omitted)]
        with translated():
            handle = self._graph.handle.add_op(
                op.type,
                inputs,
                op.attrs,
                outputs=len(op.outputs),
                in_place=op.in_place,
                origin=op.origin,
            )
        ir.notes[handle] = self._notes
        del ir.unfinished[self]
        made: Op = Op.of(ir, handle)
        return made

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)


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

    def transferToSubgraph(
        self, replacement: Op, clones: Mapping[Op, Sequence[Op]], removeOld: bool = True
    ) -> None:
        """Orders clones as their originals are, and `replacement` as those are among other ops."""
        for later in self.graph.getOps():
            for earlier in self.getBefores(later):
                if earlier in clones and later in clones:
                    for pair in itertools.product(clones[earlier], clones[later]):
                        self.insert(*pair)
                elif earlier in clones and later != replacement:
                    self.insert(replacement, later)
                elif later in clones and earlier != replacement:
                    self.insert(earlier, replacement)


@dataclass(frozen=True)
class Graph:
    ir: Ir
    handle: _ir.Graph

    @property
    def id(self) -> GraphId:
        return self.ir.graph_id(self.handle)

    def getIr(self) -> Ir:
        return self.ir

    def getOps(self) -> list[Op]:
        return [Op.of(self.ir, op) for op in self.handle.ops]

    def getOpSchedule(self, requireOptimalSchedule: bool = True) -> list[Op]:
        with translated():
            return [Op.of(self.ir, op) for op in self.handle.schedule]

    def getOpIds(self) -> list[int]:
        return [op.id for op in self.getOps()]

    def getOp(self, id: int) -> Op:
        with translated():
            op: Op = Op.of(self.ir, _ir.Op(self.ir.module, id - _FIRST_OP_ID))
        return op

    def eraseOp(self, id: int) -> None:
        op = self.getOp(id).handle
        with translated():
            earlier = op.ordered_after
            if self.ir.unfinished.pop(op, None):
                op.withdraw()
            else:
                op.erase()
        self.ir.erased[op] = earlier

    def topoCons(self) -> TopoCons:
        return TopoCons(self)

    def getCalledGraphs(self) -> list[Graph]:
        return list(dict.fromkeys(graph for op in self.getOps() for graph in op.getCalledGraphs()))

    def getTensors(self) -> list[Tensor]:
        return [Tensor(self.ir, x) for x in self.handle.tensors if not is_setting(x)]

    def getTensorsOfType(self, kind: TensorType) -> list[Tensor]:
        return [x for x in self.getTensors() if x.tensorType() == kind]

    def getTensor(self, id: str) -> Tensor:
        if id not in self:
            raise popart_exception(f"graph '{self.handle.name}' has no tensor '{id}'")
        return Tensor(self.ir, self.ir.tensors[id])

    def getInputIds(self) -> list[str]:
        return [Tensor(self.ir, x).id for x in self.handle.inputs]

    def getOutputIds(self) -> list[str]:
        return [Tensor(self.ir, y).id for y in self.handle.outputs]

    def getInputTensor(self, index: int) -> Tensor:
        return Tensor(self.ir, self.handle.inputs[index])

    def getOutputTensor(self, index: int) -> Tensor:
        return Tensor(self.ir, self.handle.outputs[index])

    def getInputId(self, index: int) -> str:
        return self.getInputTensor(index).id

    def getOutputId(self, index: int) -> str:
        return self.getOutputTensor(index).id

    def _position(self, id: str, tensors: list[_ir.Tensor], kind: str) -> int:
        if (x := self.getTensor(id).handle) not in tensors:
            raise popart_exception(f"'{id}' is no {kind} of graph '{self.id}'")
        return tensors.index(x)

    def getInputIndex(self, id: str) -> int:
        return self._position(id, self.handle.inputs, "input")

    def getOutputIndex(self, id: str) -> int:
        return self._position(id, self.handle.outputs, "output")

    def markAsOutput(self, id: str) -> None:
        self.handle.set_outputs([*self.handle.outputs, self.getTensor(id).handle])

    def removeOutput(self, output: int | str) -> None:
        """An index past the end removes the last. PopART does that, and popxl-addons needs it."""
        outputs = self.handle.outputs
        index = self.getOutputIndex(output) if isinstance(output, str) else output
        del outputs[min(index, len(outputs) - 1)]
        self.handle.set_outputs(outputs)

    def setCanBeRecursivelyAutodiffed(self, value: bool) -> None:
        (self.ir.only_given_gradient.discard if value else self.ir.only_given_gradient.add)(
            self.handle
        )

    def canBeRecursivelyAutodiffed(self) -> bool:
        return self.handle not in self.ir.only_given_gradient

    def __contains__(self, id: str) -> bool:
        try:
            return id in self.ir.tensors and self.ir.tensors[id].graph == self.handle
        except tremula.Error:  # It was erased.
            return False
