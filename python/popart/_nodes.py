"""The ONNX model that a builder and its subgraph builders write, and the types of its tensors."""

import operator
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from popart._errors import popart_exception
from popart._files import array_of
from popart.tensorinfo import TensorInfo, data_type, numpy_type
from tremula import Error, _onnx
from tremula._ir import Module, Tensor
from tremula._types import dense

DEFAULT_OPSET = 10
_LARGEST_SHAPE_OPERAND = 1024
_CONVERTERS: dict[int, Any] = {
    AttributeProto.FLOAT: float,
    AttributeProto.FLOATS: lambda values: [float(value) for value in values],
    AttributeProto.INT: operator.index,
    AttributeProto.INTS: lambda values: [operator.index(value) for value in values],
}


def element_type(value: Any) -> int:
    """ONNX's number for anything that names an element type."""
    return int(helper.np_dtype_to_tensor_dtype(numpy_type(data_type(value))))


def value_info(name: str, info: TensorInfo) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(info.dataType()), info.shape())


def attribute(name: str, value: Any, kind: Any = None) -> AttributeProto:
    """With no `kind`, the value's own type decides."""
    if kind == AttributeProto.TENSOR:
        value = numpy_helper.from_array(dense(value))
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if kind is None and hasattr(value, "__index__"):
        kind = AttributeProto.INT
    elif kind is None and isinstance(value, list | tuple) and not value:
        kind = AttributeProto.INTS
    try:
        value = _CONVERTERS[kind](value) if kind in _CONVERTERS else value
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        raise TypeError(f"attribute '{name}' cannot be {value!r}: {error}") from None


class Names(set[str]):
    def __init__(self) -> None:
        self._repeats: Counter[str] = Counter()

    def new(self, base: str) -> str:
        name = base
        while name in self:
            self._repeats[base] += 1
            name = f"{base}/{self._repeats[base]}"
        self.add(name)
        return name


class Document:
    """Types come from the core's importer, which is given the nodes when a type is asked for."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), 0)
        self.graph_count = 0
        self.names, self.node_names = Names(), Names()
        self._scope = _onnx.Scope(Module().main)
        self._pending: deque[onnx.NodeProto] = deque()
        self._unknown: dict[str, str] = {}

    def require_known(self, names: Iterable[str], user: str) -> None:
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"{user} takes tensor names, not {name!r}")
            if name and name not in self.names:
                raise popart_exception(f"{user}: the model has no tensor '{name}'")

    def use_domain(self, domain: str, version: int) -> None:
        if domain and all(x.domain != domain for x in self.model.opset_import):
            self.model.opset_import.add(domain=domain, version=version)

    def header(self) -> onnx.ModelProto:
        """The model, with the versions that its nodes need."""
        imports = self.model.opset_import
        own = next((x for x in imports if x.domain in ("", "ai.onnx")), None) or imports.add()
        own.version = self.opset or DEFAULT_OPSET
        needed = helper.find_min_ir_version_for([own], ignore_unknown=True)
        self.model.ir_version = max(self.model.ir_version, 4, needed)
        return self.model

    def declare(self, value: onnx.ValueInfoProto, data: onnx.TensorProto | None = None) -> None:
        self.names.add(value.name)
        declared, graph = value.type.tensor_type, self._scope.graph
        dims = [x.dim_value if x.HasField("dim_value") else -1 for x in declared.shape.dim]
        if not declared.HasField("shape") or min(dims, default=0) < 0:
            self._unknown[value.name] = f"the shape of input '{value.name}' is left open"
            return
        try:
            if data and not data.external_data and np.prod(dims) <= _LARGEST_SHAPE_OPERAND:
                self._scope[value.name] = graph.add_constant(array_of(data))
            else:
                dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
                self._scope[value.name] = graph.add_input(dims, dtype)
        except Error as error:
            self._unknown[value.name] = str(error)

    def add(self, node: onnx.NodeProto) -> None:
        self.names.update(node.output)
        self.node_names.add(node.name)
        self._pending.append(node)

    def _infer(self, node: onnx.NodeProto) -> None:
        cause = next((self._unknown[x] for x in node.input if x in self._unknown), None)
        if cause is None:
            model = self.header()
            piece = onnx.ModelProto(opset_import=model.opset_import, functions=model.functions)
            piece.graph.node.append(node)
            try:
                return self._scope.load(_onnx.Model(piece.SerializeToString()))
            except Error as error:
                cause = str(error)
        self._unknown.update(dict.fromkeys(node.output, cause))

    def find(self, name: str) -> Tensor | None:
        self.require_known([name], "Builder")
        while self._pending and name not in self._scope:
            self._infer(self._pending.popleft())
        return self._scope.get(name)

    def info(self, name: str) -> TensorInfo:
        if (tensor := self.find(name)) is None:
            raise popart_exception(f"the type of '{name}' is not known: {self._unknown.get(name)}")
        return TensorInfo(tensor.dtype, tensor.shape)
