"""ONNX import, for the front ends. `tremula/onnx.h` documents the calls."""

import copy
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tremula import _core
from tremula._ir import Graph, Kind, Module, Tensor
from tremula._types import NAMES, dtype_code, dtype_of

Path = str | os.PathLike[str]
_INPUTS, _INITIALIZERS, _OUTPUTS, _OPTIONAL_INPUTS = range(4)


class Value(NamedTuple):
    """As declared. An unknown size is its symbol, or None; so is an unknown dtype or shape."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    type_name: str | None


class About(NamedTuple):
    producer_name: str
    domain: str
    description: str
    graph_name: str
    graph_description: str
    version: int


class OpUse(NamedTuple):
    domain: str
    type: str
    nodes: int
    refusal: str | None


class Model:
    """A file, or serialised bytes whose external data lies in `folder`."""

    def __init__(self, source: Path | bytes, folder: Path | None = None) -> None:
        if isinstance(source, bytes):
            where = None if folder is None else os.fsencode(folder)
            self.handle = _core.onnx_parse(source, where)
        else:
            self.handle = _core.onnx_open(source)

    def _values(self, which: int) -> list[Value]:
        found = _core.onnx_values(self.handle, which)
        return [
            Value(name, dtype_of(code) if code in NAMES else None, shape, type_name)
            for name, code, shape, type_name in found
        ]

    @property
    def inputs(self) -> list[Value]:
        """Those that have no initializer."""
        return self._values(_INPUTS)

    @property
    def optional_inputs(self) -> list[Value]:
        return self._values(_OPTIONAL_INPUTS)

    def overriding(self, name: str) -> "Model":
        """The model with this optional input as its last input."""
        other = copy.copy(self)
        other.handle = _core.onnx_override(self.handle, name)
        return other

    @property
    def about(self) -> About:
        return About(*_core.onnx_about(self.handle))

    @property
    def initializers(self) -> list[Value]:
        return self._values(_INITIALIZERS)

    @property
    def outputs(self) -> list[Value]:
        return self._values(_OUTPUTS)

    @property
    def ops(self) -> list[OpUse]:
        return [OpUse(*use) for use in _core.onnx_ops(self.handle)]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(_core.onnx_properties(self.handle))

    def content(self, location: str | None = None) -> memoryview:
        """The serialised model, or a file of its external data, as it was when opened.

        The view must not outlive the model.
        """
        return _core.onnx_content(self.handle, location)

    def set_input_type(
        self, name: str, shape: Iterable[int], dtype: DTypeLike | None = None
    ) -> None:
        code = 0 if dtype is None else dtype_code(dtype)
        _core.onnx_set_input_type(self.handle, name, (code, tuple(shape)))

    def add_initializer(self, graph: Graph, name: str, kind: Kind = Kind.VARIABLE) -> Tensor:
        module = graph.module
        index = _core.onnx_add_initializer(self.handle, name, module.handle, graph.id, kind)
        return Tensor(module, index)

    def to_module(self) -> Module:
        return Module(_core.onnx_to_module(self.handle))


class Scope:
    """The tensors of one graph, by their ONNX names."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.handle = _core.onnx_scope_create(graph.module.handle, graph.id)

    def get(self, name: str) -> Tensor | None:
        index = _core.onnx_scope_find(self.handle, name)
        return None if index < 0 else Tensor(self.graph.module, index)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> Tensor:
        if (tensor := self.get(name)) is None:
            raise KeyError(name)
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        _core.onnx_scope_bind(self.handle, name, *self.graph._own_ids([tensor]))

    def load(self, model: Model, *, training: bool = False, replicas: int = 1) -> None:
        """Adds the nodes. Unbound inputs and initializers become inputs and constants."""
        _core.onnx_import(self.handle, model.handle, training, replicas)
