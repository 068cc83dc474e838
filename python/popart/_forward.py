"""A session's model, imported into the core as a forward graph."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from popart._errors import popart_exception
from popart._groups import VariableSettings
from popart._names import GROUPS_KEY
from popart._options import SessionOptions
from popart._source import ModelSource
from popart.tensorinfo import InputShapeInfo, numpy_type
from tremula import Error, _onnx
from tremula._ir import Kind, Module, Tensor, Trait

# Operands that say what an op does, and that the core may need to know while compiling.
_SETTINGS = {"Clip": 1, "Dropout": 1, "OneHot": 1, "Pad": 1, "Range": 0, "Resize": 1}
_LONGEST_SETTING = 24
_INTEGERS = {np.dtype(letter) for letter in "?bhilBHIL"}


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.kind not in "iub"


def _is_operand(tensor: Tensor, first_index: dict[str, int]) -> bool:
    return any(
        op.type in first_index and tensor in op.inputs[first_index[op.type] :]
        for op in tensor.consumers
    )


def _written_by(graph: Any) -> set[str]:
    """The targets of CopyVarUpdate, also where a call passes them in."""
    names = {node.input[0] for node in graph.node if node.op_type == "CopyVarUpdate" and node.input}
    for node in graph.node:
        for body in (x.g for x in node.attribute if x.HasField("g")):
            names |= (inner := _written_by(body))
            passed = zip(node.input, body.input, strict=False) if node.op_type == "Call" else ()
            names |= {outer for outer, own in passed if own.name in inner}
    return names


class Forward:
    def __init__(
        self, source: ModelSource, shapes: InputShapeInfo, options: SessionOptions, training: bool
    ) -> None:
        self.source, self._training = source, training
        self._replicas = options.getGlobalReplicationFactor()
        open_inputs = {value.name for value in source.model.inputs}
        for name in options.updatableNamedBuffers:
            if name not in source.initializers:
                raise popart_exception(f"updatableNamedBuffers: the model has no weight '{name}'")
        for name, info in shapes._infos.items():
            if name not in open_inputs and name not in source.initializers:
                raise popart_exception(
                    f"the InputShapeInfo has '{name}', but the inputs are {sorted(open_inputs)}"
                )
            if name in open_inputs:
                source.model.set_input_type(name, info.shape(), numpy_type(info.dataType()))
        self.settings = {
            name: VariableSettings.decoded(*note)
            for name in source.initializers
            if (note := source.note(GROUPS_KEY + name))
        }
        self._import(
            variables := {*self.settings, *options.updatableNamedBuffers, *self._written()}
        )
        if training or not options.constantWeights:
            variables |= set(filter(self._can_vary, source.initializers))
            integers = {
                name for name, value in source.initializers.items() if value.dtype in _INTEGERS
            } - variables
            if training or not integers or not self._tries({*variables, *integers}):
                self._import(variables)
        if options.groupNormStridedChannelGrouping:
            for op in (op for graph in self.module.graphs for op in graph.ops):
                if op.type == "GroupNormalization":
                    op.set_attr("strided", 1)

    def _written(self) -> set[str]:
        if all(use.type != "CopyVarUpdate" for use in self.source.model.ops):
            return set()
        from popart import _files

        return _written_by(_files.parse(self.source).graph)

    def _tries(self, variables: Iterable[str]) -> bool:
        """Fails if one of them decides a shape."""
        try:
            self._import(variables)
        except Error:
            return False
        return True

    def _import(self, variables: Iterable[str]) -> None:
        self.module, model, wanted = Module(), self.source.model, set(variables)
        self.scope, main = _onnx.Scope(self.module.main), self.module.main
        self.variables: dict[str, Tensor] = {}
        for name in (x for x in self.source.initializers if x in wanted):
            if name in self.settings and self.settings[name].getGroupCount(self._replicas) > 1:
                data = self.source.array(name)
                shape = self.settings[name].shapeOnReplica(data.shape, self._replicas, name)
                tensor = main.add_variable(shape, data.dtype, name, data[0])
            else:
                tensor = model.add_initializer(main, name, Kind.VARIABLE)
            self.scope[name] = self.variables[name] = tensor
        self.scope.load(model, training=self._training, replicas=self._replicas)

    def _can_vary(self, name: str) -> bool:
        tensor = self.scope.get(name)
        if tensor is None or ("___" in name and not tensor.consumers):
            return False
        if math.prod(tensor.shape) > _LONGEST_SETTING:
            return True
        return is_float(tensor) and not _is_operand(tensor, _SETTINGS)

    @functools.cached_property
    def trained(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self.variables.items()
            if is_float(tensor) and not _is_operand(tensor, {"BatchNormalization": 3})
        }

    def tensor(self, name: str, role: str) -> Tensor:
        if (tensor := self.scope.get(name)) is None:
            outputs = [value.name for value in self.source.model.outputs]
            raise popart_exception(
                f"the {role} '{name}' is not a tensor of the model, whose outputs are {outputs}"
            )
        return tensor

    def inputs_behind(self, results: Iterable[Tensor]) -> set[str]:
        """The inputs on which these tensors, or any op with an effect, depend."""
        acts = Trait.EFFECT | Trait.SUBGRAPHS
        ops = [op for op in self.module.main.ops if op.in_place or op.traits & acts]
        waiting, seen = [*results, *(x for op in ops for x in op.inputs)], set()
        while waiting:
            if (tensor := waiting.pop()) is not None and tensor not in seen:
                seen.add(tensor)
                waiting += producer.inputs if (producer := tensor.producer) else ()
        return {tensor.name for tensor in self.module.main.inputs if tensor in seen}
