"""Tremula as a standard ONNX back end.

    outputs = tremula.onnx_backend.prepare(model).run(inputs)

A model is compiled when it is first run, for the sizes of those inputs. Once a size has changed,
one executable serves all its values.

The classes have the methods of those in `onnx.backend.base`. They do not derive from them, since
importing `onnx` takes longer than compiling most models.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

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

if TYPE_CHECKING:
    import onnx

    _Source = onnx.ModelProto | str | os.PathLike[str] | bytes


def _open(model: _Source) -> Model:
    return Model(
        model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    )


def _refuse_unknown(keywords: Collection[str], *known: str) -> None:
    """ONNX's test runner passes its tolerances on to the back end."""
    if unknown := set(keywords) - {"rtol", "atol", *known}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def _outputs_class(names: list[str]) -> Any:
    """A named tuple that can also be indexed by name."""
    positions = {name: index for index, name in enumerate(names)}

    def item(self: tuple[Any, ...], key: Any) -> Any:
        return tuple.__getitem__(self, positions[key] if isinstance(key, str) else key)

    fields = collections.namedtuple("Outputs", names, rename=True)  # type: ignore[misc]
    return type("Outputs", (fields,), {"__slots__": (), "__getitem__": item})


class PreparedModel:
    """A model, and the executables that it has needed so far."""

    def __init__(self, model: _Source) -> None:
        opened = _open(model)
        self._inputs = [value.name for value in opened.inputs]
        self._result = _outputs_class([value.name for value in opened.outputs])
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
        outputs: tuple[Any, ...] = self._result(*self._runner.run(values))
        return outputs

    def explain(self) -> str:
        """Each executable's symbols and guards, and why no earlier one served."""
        return self._runner.explain()


class Backend:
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
    def run_model(
        cls, model: _Source, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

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
        import onnx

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
