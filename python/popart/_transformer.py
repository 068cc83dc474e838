"""Tools that work on saved models: GraphTransformer and NumericsReport."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from popart import _files
from popart._errors import popart_exception, translated
from popart._source import ModelSource, Path, Source
from tremula._types import require_fit


def _converted(data: TensorProto, to: int, clip: bool) -> TensorProto:
    array, dtype = _files.array_of(data), helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind == "i" and clip:
        array = np.asarray(array.astype(np.int64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
    with translated():
        require_fit(array, dtype, f"'{data.name}'")
    return _files.initializer(array.astype(dtype), data.name, typed=to != TensorProto.FLOAT16)


def _conversion(old: int, new: int) -> Any:
    def convert(self: "GraphTransformer", clip: bool = False) -> None:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for graph in _files.graphs(model.graph):
            attributes = [x for node in graph.node for x in node.attribute]
            for data in (*graph.initializer, *(x.t for x in attributes if x.HasField("t"))):
                if data.data_type == old:
                    data.CopyFrom(_converted(data, new, clip))
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == old:
                    value.type.tensor_type.elem_type = new
            for item in attributes:
                if item.name in ("to", "dtype", "data_type") and item.i == old:
                    item.i = new
        self._model = model

    return convert


class GraphTransformer:
    def __init__(self, modelProtoOrFilename: Source) -> None:
        self._model = _files.load(ModelSource(modelProtoOrFilename))

    def getModelProto(self) -> bytes:
        return _files.serialised(self._model)

    convertFloatsToHalfs = _conversion(TensorProto.FLOAT, TensorProto.FLOAT16)
    convertDoublesToFloats = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT)
    convertDoublesToHalfs = _conversion(TensorProto.DOUBLE, TensorProto.FLOAT16)
    convertBFloats16ToFloat32 = _conversion(TensorProto.BFLOAT16, TensorProto.FLOAT)
    convertINT8ToINT32 = _conversion(TensorProto.INT8, TensorProto.INT32)
    convertINT16ToINT32 = _conversion(TensorProto.INT16, TensorProto.INT32)
    convertINT64ToINT32 = _conversion(TensorProto.INT64, TensorProto.INT32)
    convertUINT8ToINT32 = _conversion(TensorProto.UINT8, TensorProto.INT32)
    convertUINT16ToINT32 = _conversion(TensorProto.UINT16, TensorProto.INT32)

    def _drop(self, names: set[str]) -> None:
        for entries in (self._model.graph.input, self._model.graph.initializer):
            _files.keep(entries, [x.name not in names for x in entries])

    def removeUnusedInputs(self) -> None:
        graphs = list(_files.graphs(self._model.graph))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {value.name for graph in graphs for value in graph.output}
        self._drop({x.name for x in (*graphs[0].input, *graphs[0].initializer)} - used)

    def prepareNodesForTraining(self) -> None:
        """Makes each batch normalisation use the batch's statistics, and update its own."""
        opset = max(x.version for x in self._model.opset_import if x.domain in ("", "ai.onnx"))
        for node in (x for graph in _files.graphs(self._model.graph) for x in graph.node):
            if node.op_type == "BatchNormalization" and len(node.output) == 1:
                node.output.extend(
                    f"{node.output[0]}:{i}" for i in range(1, 5 if opset < 14 else 3)
                )
                if opset >= 14:
                    _files.keep(node.attribute, [x.name != "training_mode" for x in node.attribute])
                    node.attribute.append(helper.make_attribute("training_mode", 1))

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        known, ids = {data.name: data for data in self._model.graph.initializer}, list(ids)
        if unknown := set(ids) - set(known):
            raise popart_exception(f"the model has no initializer '{min(unknown)}'")
        for name in ids:
            self._model.graph.node.insert(
                0, helper.make_node("Constant", [], [name], value=known[name])
            )
        self._drop(set(ids))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        self.convertInitializersToConstants(
            data.name
            for data in self._model.graph.initializer
            if helper.tensor_dtype_to_np_dtype(data.data_type).kind in "iub"
        )

    def saveInitializersExternally(self, ids: Iterable[str], filename: Path) -> None:
        _files.move_out(self._model.graph, ids, filename)


class NumericsReport:
    """Compares how two runs, A and B, changed a model's weights from 0 to 1."""

    def __init__(self, A0: Source, A1: Source, B0: Source, B1: Source) -> None:
        models = [ModelSource(source) for source in (A0, A1, B0, B1)]
        self._errors: dict[str, float] = {}
        for name in models[0].initializers:
            a0, a1, b0, b1 = (model.array(name).astype(np.float64).ravel() for model in models)
            a, b, gap = (np.linalg.norm(x) for x in (a1 - a0, b1 - b0, a1 - a0 - b1 + b0))
            self._errors[name] = float(gap**2 / (a * b + 1e-8))

    def getRelativeErrors(self) -> dict[str, float]:
        return dict(self._errors)

    def report(self, name: str) -> str:
        if name not in self._errors:
            raise popart_exception(f"the models have no weight '{name}'")
        return f"{name}: the updates differ by {self._errors[name]:g}, squared and relative"

    def fullReport(self) -> str:
        return "\n".join(map(self.report, self._errors))
