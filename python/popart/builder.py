"""Builder, which writes an ONNX model op by op."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from popart import _files
from popart._annotations import Annotations
from popart._dataflow import InputSettings
from popart._enums import RecomputeType, ReplicatedStreamMode
from popart._groups import VariableSettings
from popart._names import BROADCAST_KEY, FILE, GROUPS_KEY, LINE, RECOMPUTE
from popart._nodes import DEFAULT_OPSET, Document, attribute, value_info
from popart._opsets import AiGraphcoreOpset1, AiOnnx
from popart._source import ModelSource, Source
from popart.tensorinfo import DebugContext, TensorInfo
from tremula._ir import user_line
from tremula._types import dense

_OLDEST_OPSET, _POPARTS_NEWEST = 6, 11


class Builder(Annotations):
    """Starts an empty model, or continues one given as bytes or as a path."""

    def __init__(
        self, modelProtoOrFilename: Source | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        if modelProtoOrFilename is None:
            model = onnx.ModelProto(producer_name="tremula", graph=onnx.GraphProto(name="main"))
        else:
            model = _files.load(ModelSource(modelProtoOrFilename))
        self._start(Document(model), model.graph, [])
        self._replicas, self._opset = 0, self._document.opset
        for value in self._graph.input:
            if not self.isInitializer(value.name):
                self._document.declare(value)
        for data in self._graph.initializer:
            declared = helper.make_tensor_value_info(data.name, data.data_type, data.dims)
            self._document.declare(declared, data)
        for node in self._graph.node:
            self._register(node)
        if opsets and opsets.get("ai.graphcore", 1) != 1:
            raise ValueError(f"ai.graphcore has only version 1, not {opsets['ai.graphcore']}")
        if opsets and "ai.onnx" in opsets:
            self.aiOnnxOpsetVersion(opsets["ai.onnx"])

    def _start(self, document: Document, graph: onnx.GraphProto, scopes: list[str]) -> None:
        super().__init__()
        self._document, self._graph, self._scopes = document, graph, scopes
        self._initializers = {data.name: data for data in graph.initializer}

    def createSubgraphBuilder(self) -> Builder:
        child = object.__new__(Builder)
        self._document.graph_count += 1
        graph = onnx.GraphProto(name=f"subgraph_{self._document.graph_count}")
        child._start(self._document, graph, [])
        child._replicas, child._opset = self._replicas, 0
        return child

    def aiOnnxOpsetVersion(self, version: int) -> None:
        """As in PopART, a subgraph's builder may choose another opset than the model has."""
        newest, document = onnx.defs.onnx_opset_version(), self._document
        # Later opsets give some ops a new meaning under the same signature.
        chosen = document.opset if max(version, document.opset) > _POPARTS_NEWEST else self._opset
        if not _OLDEST_OPSET <= version <= newest:
            raise ValueError(f"ONNX opsets run from {_OLDEST_OPSET} to {newest}, not to {version}")
        if chosen not in (0, version):
            raise RuntimeError(f"this model uses ONNX opset {chosen}, so it cannot use {version}")
        self._opset = version
        if self._graph is document.model.graph or not document.opset:
            document.opset = version

    @property
    def aiOnnx(self) -> AiOnnx:
        if not self._opset:
            self.aiOnnxOpsetVersion(self._document.opset or DEFAULT_OPSET)
        return AiOnnx(self, self._opset)

    @property
    def aiGraphcore(self) -> AiGraphcoreOpset1:
        return AiGraphcoreOpset1(self)

    aiGraphcoreOpset1 = aiGraphcore

    @property
    def aiOnnxMlOpset1(self) -> AiOnnx:
        return AiOnnx(self, 1, "ai.onnx.ml")

    def __getattr__(self, name: str) -> AiOnnx:
        if not (match := re.fullmatch(r"aiOnnxOpset(\d+)", name)):
            raise AttributeError(f"Builder has no attribute '{name}'")
        self.aiOnnxOpsetVersion(int(match[1]))
        return self.aiOnnx

    def _register(self, node: onnx.NodeProto) -> None:
        self._producers.update(dict.fromkeys(node.output, node))
        self._document.add(node)

    def _add_node(
        self,
        op_type: str,
        domain: str,
        inputs: Sequence[str],
        output_count: int,
        attributes: Iterable[onnx.AttributeProto],
        context: str | DebugContext,
        version: int = 1,
    ) -> list[str]:
        if isinstance(inputs, str):
            raise TypeError(f"{op_type} takes a list of tensor names; write [{inputs!r}]")
        self._document.require_known(inputs, op_type)
        self._document.use_domain(domain, version)
        file, line = context.location[1:] if isinstance(context, DebugContext) else user_line()
        marks = {**self._current, "__debug_info_id": len(self._graph.node)}
        # Models are shared, so they name the user's file without its folders.
        marks |= {FILE: os.path.basename(file or ""), LINE: line}
        merged = {x.name: x for x in (*map(attribute, marks, marks.values()), *attributes)}
        outputs = [self._new_name(f"{op_type}:{index}") for index in range(output_count)]
        node = self._graph.node.add(op_type=op_type, domain=domain, input=inputs, output=outputs)
        node.attribute.extend(merged.values())
        if str(context):
            node.name = self._document.node_names.new(self.getNameScope(str(context)))
        self._register(node)
        return outputs

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        given = [attribute(key, value) for key, value in attributes.items()]
        domain = "" if domain == "ai.onnx" else domain
        return self._add_node(opName, domain, inputs, numOutputs, given, name, opVersion)

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Iterable[int], debugContext: str = ""
    ) -> str:
        target = aiOnnx.constant(np.array(list(shape), np.int64))
        return str(aiOnnx.reshape([args[0], target], debugContext=debugContext))

    def checkpointOutput(self, nodeOutputNames: Iterable[str]) -> list[str]:
        kept = [attribute(RECOMPUTE, RecomputeType.Checkpoint)]
        return [self._add_node("Identity", "", [x], 1, kept, "")[0] for x in nodeOutputNames]

    @contextlib.contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def getNameScope(self, name: str = "") -> str:
        return "/".join([*self._scopes, name])

    def _new_name(self, name: str) -> str:
        return self._document.names.new(self.getNameScope(name))

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        self._replicas = replicationFactor

    def _note(self, key: str, value: Any) -> None:
        self._document.model.metadata_props.add(key=key, value=json.dumps(value))

    def addInputTensor(self, *values: Any, **named: Any) -> str:
        """Takes a TensorInfo, or a type and a shape; then InputSettings and a name, if wanted."""
        rest = [*values, *(named.pop(k) for k in ("tensorInfo", "dataType", "shape") if k in named)]
        info = rest.pop(0)
        if not isinstance(info, TensorInfo):
            info = TensorInfo(info, rest.pop(0) if rest else None)
        settings, name = _settings_and_name(InputSettings, rest, named)
        value = value_info(self._new_name(name or "input"), info)
        self._graph.input.append(value)
        self._document.declare(value)
        if settings.replicatedStreamMode() == ReplicatedStreamMode.Broadcast:
            self._note(BROADCAST_KEY + value.name, True)
        return value.name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        value = self._graph.input.add(name=self._new_name(str(debugContext) or "input"))
        self._document.declare(value)
        return str(value.name)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        self._document.require_known([tensorId], "addInputTensorFromParentGraph")
        self._graph.input.add(name=tensorId)

    def addInitializedInputTensor(self, initVal: ArrayLike, *values: Any, **named: Any) -> str:
        """After the value come VariableSettings and a name, if wanted."""
        settings, name = _settings_and_name(VariableSettings, values, named)
        array, name = dense(initVal), self._new_name(name or "init_input")
        data = self._initializers[name] = self._graph.initializer.add()
        data.CopyFrom(_files.initializer(array, name))
        self._graph.input.append(value_info(name, TensorInfo(array)))
        shape: Sequence[int] = array.shape
        if settings.encoded() != VariableSettings().encoded():
            self._note(GROUPS_KEY + name, settings.encoded())
            if self._replicas:
                shape = settings.shapeOnReplica(shape, self._replicas, name)
        is_whole = len(shape) == array.ndim
        self._document.declare(
            value_info(name, TensorInfo(array.dtype, shape)), data if is_whole else None
        )
        return name

    def addOutputTensor(self, outputName: str) -> None:
        is_main = self._graph is self._document.model.graph
        self._document.require_known([outputName], "addOutputTensor")
        if is_main and self._document.find(outputName):
            self._graph.output.append(value_info(outputName, self._document.info(outputName)))
        else:
            self._graph.output.add(name=outputName)

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._graph.output]

    def getValueTensorIds(self) -> list[str]:
        return list(self._producers)

    def getTrainableTensorIds(self) -> list[str]:
        return list(self._initializers)

    def isInitializer(self, id: str) -> bool:
        return id in self._initializers

    def getTensorShape(self, id: str) -> list[int]:
        return self._document.info(id).shape()

    def getTensorDtypeString(self, id: str) -> str:
        return self._document.info(id).data_type_lcase()

    def getModelProto(self) -> bytes:
        return _files.serialised(self._document.header())

    def saveModelProto(self, filename: _files.Path) -> None:
        _files.save_copy(self._document.header(), filename)

    def saveInitializersExternally(self, ids: Iterable[str], filename: _files.Path) -> None:
        _files.move_out(self._graph, ids, filename)


def _settings_and_name(kind: type, values: Sequence[Any], named: dict[str, Any]) -> tuple[Any, str]:
    given = [*values, *named.values()]
    names = [x for x in given if not isinstance(x, kind)]
    keys = {"settings", "variableSettings", "debugContext", "debugPrefix"}
    if names[1:] or set(named) - keys or not all(isinstance(x, str | DebugContext) for x in names):
        raise TypeError(f"expected {kind.__name__} and a debugContext, not {values} and {named}")
    return next((x for x in given if isinstance(x, kind)), kind()), str(names[0]) if names else ""
