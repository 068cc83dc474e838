"""Tremula as a standard ONNX back end.

    outputs = tremula.onnx_backend.prepare(model).run(inputs)

A model is compiled when it is first run, for the sizes of those inputs. Once a size has changed, one
executable serves all its values.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tremula._errors import Code, Error
from tremula._onnx import Model
from tremula._runner import Runner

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


def _open(model: _Source) -> Model:
    return Model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)


def _refuse_unknown(keywords: Collection[str], *known: str) -> None:
    """ONNX's test runner passes its tolerances on to the back end."""
    if unknown := set(keywords) - {"rtol", "atol", *known}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


class PreparedModel(base.BackendRep):
    """A model, and the executables that it has needed so far."""

    def __init__(self, model: _Source) -> None:
        opened = _open(model)
        self._inputs = [value.name for value in opened.inputs]
        self._result = base.namedtupledict("Outputs", [value.name for value in opened.outputs])
        self._runner = Runner(opened)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes values in order or by name. The result can be indexed by output name too.

        A sequence is a list of arrays, and an optional value that is absent is None.
        """
        _refuse_unknown(kwargs)
        if isinstance(inputs, Mapping):
            if set(inputs) != set(self._inputs):
                raise Error(f"the model's inputs are {self._inputs}, not {list(inputs)}")
            inputs = [inputs[name] for name in self._inputs]
        values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
        if len(values) != len(self._inputs):
            raise Error(f"the model's inputs are {self._inputs}, but {len(values)} are given")
        return self._result(*self._runner.run(values))

    def explain(self) -> str:
        """Each executable's symbols and guards, and why no earlier one served."""
        return self._runner.explain()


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
