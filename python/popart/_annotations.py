"""The builder's methods that put attributes on nodes: on one node, or on all made in a block."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import AttributeProto, NodeProto, helper

from popart._enums import RecomputeType
from popart._errors import popart_exception
from popart._names import FILE, IPU, LINE, PHASE, RECOMPUTE, STAGE
from popart._nodes import attribute
from popart._settings import TensorLocation

Outputs = str | Iterable[str]


def _getter(kind: int) -> Any:
    def get(self: "Annotations", attributeName: str, nodeOutputNames: Outputs) -> Any:
        found = self._attribute(attributeName, nodeOutputNames)
        if found.type != kind:
            name = AttributeProto.AttributeType.Name
            raise popart_exception(
                f"attribute '{attributeName}' holds {name(found.type)}, not {name(kind)}"
            )
        if kind == AttributeProto.STRINGS:
            return [text.decode() for text in found.strings]
        value = helper.get_attribute_value(found)
        return value.decode() if isinstance(value, bytes) else value

    return get


class Annotations:
    def __init__(self) -> None:
        self._producers: dict[str, NodeProto] = {}
        self._current: dict[str, Any] = {}

    def _node(self, outputs: Outputs) -> NodeProto:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        node = self._producers.get(names[0]) if names else None
        if node is None or not set(names) <= set(node.output):
            raise popart_exception(f"no node of this graph has the outputs {names}")
        return node

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        for found in self._node(outputs).attribute:
            if found.name == name:
                return found
        raise popart_exception(f"the node that makes {outputs!r} has no attribute '{name}'")

    def _set(self, name: str, value: Any, outputs: Outputs) -> None:
        if self.nodeHasAttribute(name, outputs):
            self.removeNodeAttribute(name, outputs)
        self.addNodeAttribute(name, value, outputs)

    @contextlib.contextmanager
    def _within(self, name: str, value: Any) -> Iterator[None]:
        outer, self._current = self._current, {**self._current, name: value}
        try:
            yield
        finally:
            self._current = outer

    def _place(self, name: str, outputs: Any, value: Any) -> Any:
        """Marks the node that makes `outputs`; given only a value, the nodes made in a block."""
        if isinstance(outputs, str | list | tuple | set):
            return self._set(name, value, outputs)
        return self._within(name, value if outputs is None else outputs)

    def _in_force(self, name: str) -> int:
        if name not in self._current:
            raise popart_exception(f"no enclosing block sets {name.strip('_').replace('_', ' ')}")
        return operator.index(self._current[name])

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"the node already has an attribute '{attributeName}'")
        self._node(nodeOutputNames).attribute.append(attribute(attributeName, attributeValue))

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        found = self._attribute(attributeName, nodeOutputNames)
        self._node(nodeOutputNames).attribute.remove(found)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        return [x.name for x in self._node(nodeOutputNames).attribute if x.name not in (FILE, LINE)]

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    getInt64NodeAttribute = _getter(AttributeProto.INT)
    getInt64VectorNodeAttribute = _getter(AttributeProto.INTS)
    getFloatNodeAttribute = _getter(AttributeProto.FLOAT)
    getFloatVectorNodeAttribute = _getter(AttributeProto.FLOATS)
    getStringNodeAttribute = _getter(AttributeProto.STRING)
    getStringVectorNodeAttribute = _getter(AttributeProto.STRINGS)

    def virtualGraph(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._place(IPU, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._place(STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._place(PHASE, nodeOutputNames, value)

    def recomputeOutput(
        self, nodeOutputNames: Any = None, value: RecomputeType = RecomputeType.Undefined
    ) -> Any:
        return self._place(RECOMPUTE, nodeOutputNames, value)

    def recomputeOutputInBackwardPass(
        self,
        nodeOutputName: Outputs = (),
        value: RecomputeType = RecomputeType.Recompute,
        nodeOutputNames: Outputs = (),
    ) -> None:
        self._set(RECOMPUTE, value, nodeOutputName or nodeOutputNames)

    def getRecomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs = (), nodeOutputNames: Outputs = ()
    ) -> bool:
        return bool(self._attribute(RECOMPUTE, nodeOutputName or nodeOutputNames).i)

    def outputTensorLocation(self, nodeOutputNames: Any = None, value: Any = None) -> Any:
        if isinstance(nodeOutputNames, TensorLocation):
            nodeOutputNames, value = None, nodeOutputNames
        storage = (value or TensorLocation()).storage
        return self._place("__output_tensor_location", nodeOutputNames, storage)

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        if nodeOutputNames is None:
            return self._in_force(IPU)
        return self._attribute(IPU, nodeOutputNames).i

    def getPipelineStage(self) -> int:
        return self._in_force(STAGE)

    def getExecutionPhase(self) -> int:
        return self._in_force(PHASE)

    def hasVirtualGraph(self) -> bool:
        return IPU in self._current

    def hasPipelineStage(self) -> bool:
        return STAGE in self._current

    def hasExecutionPhase(self) -> bool:
        return PHASE in self._current

    def commGroup(self, type: Any = 0, groupSize: int = 0) -> Any:
        return self._within("__collectiveCommGroup", [operator.index(type), groupSize])

    def schedulePriority(self, value: float) -> Any:
        return self._within("__schedule_priority", float(value))

    def outlineAttributes(self, attributes: Mapping[Any, Any]) -> Any:
        added = [str(part) for pair in attributes.items() for part in pair]
        return self._within("__outline", self._current.get("__outline", []) + added)

    def excludePatterns(self, nodeOutputName: str, patternNames: Iterable[str]) -> None:
        self._set("__exclude_patterns", list(patternNames), nodeOutputName)

    def setInplacePreferences(self, nodeOutputName: str, prefs: Mapping[str, float]) -> None:
        self._set("__inplace_op_names", list(prefs), nodeOutputName)
        self._set("__inplace_op_priorities", [float(x) for x in prefs.values()], nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        if partialsType.lower() not in ("half", "float"):
            raise popart_exception(f"partials are 'half' or 'float', not {partialsType!r}")
        self._set("__partials_type", partialsType, nodeOutputName)

    def getPartialsType(self, nodeOutputName: str) -> str:
        is_set = self.nodeHasAttribute("__partials_type", nodeOutputName)
        return self._attribute("__partials_type", nodeOutputName).s.decode() if is_set else "FLOAT"

    def setAvailableMemoryProportion(
        self,
        nodeOutputName: Outputs = (),
        availableMemoryProportion: float = 0.0,
        nodeOutputNames: Outputs = (),
    ) -> None:
        share = float(availableMemoryProportion)
        if not 0 < share <= 1:
            raise popart_exception(f"availableMemoryProportion must be in (0, 1], not {share}")
        self._set("__available_memory", share, nodeOutputName or nodeOutputNames)

    def setEnableConvDithering(self, nodeOutputName: str, enableConvDithering: int) -> None:
        if enableConvDithering not in (0, 1):
            raise popart_exception(f"enableConvDithering is 0 or 1, not {enableConvDithering}")
        self._set("__enable_conv_dithering", enableConvDithering, nodeOutputName)

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        modes = ("none", "input_channels", "reducing_dim", "output_channels")
        if mode not in modes:
            raise popart_exception(f"{mode!r} is not one of the modes {', '.join(modes)}")
        for name, value in (("mode", mode), ("factor", factor), ("precision", keep_precision)):
            self._set(f"__serialize_matmul_{name}", value, nodeOutputName)
