"""Tremula as a standard ONNX back end.

    outputs = tremula.onnx_backend.prepare(model).run(inputs)

A model is compiled when it is first run, for the shapes of those inputs. Where the value of an
input decides a shape (the target of a Reshape, say), it is compiled for that value too.
"""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend import base

from tremula._errors import Code, Error
from tremula._ir import Module
from tremula._onnx import Model, Scope
from tremula._session import Session
from tremula._types import Array, dense

__all__ = [
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

_Source = onnx.ModelProto | str | os.PathLike[str] | bytes
_Feeds = dict[str, Array]
_KEPT_SESSIONS = 16


def _open(model: _Source) -> Model:
    return Model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def _refuse_unknown(keywords: Collection[str], *known: str) -> None:
    """ONNX's test runner passes its tolerances on to the back end."""
    if unknown := set(keywords) - {"rtol", "atol", *known}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


class _Compiled(NamedTuple):
    types: list[tuple[Any, ...]]
    constants: dict[str, bytes]
    session: Session


class PreparedModel(base.BackendRep):
    """A model, and the executables that were last compiled from it."""

    def __init__(self, model: _Source) -> None:
        self._model = _open(model)
        self._inputs = [value.name for value in self._model.inputs]
        self._outputs = [value.name for value in self._model.outputs]
        self._result = base.namedtupledict("Outputs", self._outputs)
        self._compiled: collections.deque[_Compiled] = collections.deque(maxlen=_KEPT_SESSIONS)
        self._lock = threading.Lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name. The result can be indexed by output name too."""
        _refuse_unknown(kwargs)
        feeds = self._feeds(inputs)
        with self._lock:
            compiled = self._compiled_for(feeds)
        session = compiled.session
        outputs = [np.empty(s.shape, s.dtype) for s in session.streams if s.is_output]
        session.run((*(x for name, x in feeds.items() if name not in compiled.constants), *outputs))
        return self._result(*outputs)

    def _feeds(self, inputs: Any) -> _Feeds:
        if isinstance(inputs, Mapping):
            if set(inputs) != set(self._inputs):
                raise Error(f"the model's inputs are {self._inputs}, not {list(inputs)}")
            inputs = [inputs[name] for name in self._inputs]
        arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
        if len(arrays) != len(self._inputs):
            raise Error(f"the model's inputs are {self._inputs}, but {len(arrays)} are given")
        return {name: dense(x) for name, x in zip(self._inputs, arrays, strict=True)}

    def _compiled_for(self, feeds: _Feeds) -> _Compiled:
        types = [(x.dtype, x.shape) for x in feeds.values()]
        for compiled in self._compiled:
            if compiled.types == types and all(
                feeds[name].tobytes() == value for name, value in compiled.constants.items()
            ):
                return compiled
        for name, x in feeds.items():
            self._model.set_input_type(name, x.shape, x.dtype)
        module, constants = self._specialise(feeds)
        values = {name: feeds[name].tobytes() for name in constants}
        self._compiled.appendleft(_Compiled(types, values, Session(module)))
        return self._compiled[0]

    def _specialise(self, feeds: _Feeds) -> tuple[Module, set[str]]:
        """Imports the model with as few of its inputs made constant as it allows."""
        if module := self._try_import(feeds, ()):
            return module, set()
        constants = set(feeds)
        module = self._import(feeds, constants)
        for name in sorted(feeds, key=lambda name: -feeds[name].size):
            if more_general := self._try_import(feeds, constants - {name}):
                module, constants = more_general, constants - {name}
        return module, constants

    def _try_import(self, feeds: _Feeds, constants: Collection[str]) -> Module | None:
        try:
            return self._import(feeds, constants)
        except Error as error:
            # A branch that these values do not take may be invalid for these shapes.
            if error.code not in (Code.UNSUPPORTED, Code.INVALID):
                raise
            return None

    def _import(self, feeds: _Feeds, constants: Collection[str]) -> Module:
        module = Module()
        scope = Scope(module.main)
        for name in constants:
            scope[name] = module.main.add_constant(feeds[name], name=name)
        scope.load(self._model)
        if missing := [name for name in self._outputs if name not in scope]:
            raise Error(f"no node makes the outputs {missing}")
        module.main.set_outputs([scope[name] for name in self._outputs])
        return module


class Backend(base.Backend):
    """Each `model` is a ModelProto, its bytes, or a path."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: _Source, device: str = "CPU", **kwargs: Any) -> bool:
        _refuse_unknown(kwargs)
        return cls.supports_device(device) and not any(use.refusal for use in _open(model).ops)

    @classmethod
    def prepare(cls, model: _Source, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        _refuse_unknown(kwargs)
        if not cls.supports_device(device):
            raise Error(f"device '{device}' is not supported; use 'CPU'", Code.UNSUPPORTED)
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The keyword `opset_version` picks an opset other than the newest."""
        _refuse_unknown(kwargs, "opset_version")
        given, made = (
            [onnx.ValueInfoProto(name=name) for name in names if name]
            for names in (dict.fromkeys(node.input), node.output)
        )
        if isinstance(inputs, list | tuple):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, given, made),
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
        return cls.prepare(model, device).run(inputs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
