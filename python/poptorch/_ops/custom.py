"""The user's own ops: Python functions that run on the host, or that stand for a Poplar op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from poptorch._ops import collectives
from poptorch.poptorch_core import Error
from tremula import _ir
from tremula.torch import modes
from tremula.torch.control import as_list
from tremula.torch.rules.table import ops
from tremula.torch.tensors import numpy_dtype, to_array, torch_dtype
from tremula.torch.tracer import active, current, error

_Spec = tuple[torch.Size, torch.dtype, torch.dtype]  # A shape, its type, and the graph's type.


@dataclass
class _HostCall:
    """One call site's streams. The function runs when its first result is asked for."""

    name: str
    function: Callable[..., Any]
    inputs: list[_Spec]
    outputs: list[_Spec]
    values: dict[int, list[Tensor]] = field(default_factory=dict)  # By replica.

    def receive(self, index: int, replica: int, data: memoryview) -> None:
        shape, dtype, held = self.inputs[index]
        x = torch.frombuffer(bytearray(data), dtype=held) if shape.numel() else torch.empty(0)
        self.values[replica] = [*self.values.get(replica, [])[:index], x.to(dtype).view(shape)]

    def send(self, index: int, replica: int, data: memoryview) -> None:
        if not index:
            with torch.no_grad():
                arguments = self.values.get(replica, [])[: len(self.inputs)]
                self.values[replica] = as_list(self.function(*arguments))
        shape, _, held = self.outputs[index]
        y = self.values[replica][index]
        if y.shape != shape:
            raise Error(
                f"result {index} of the CPU op '{self.name}' has shape {tuple(y.shape)}, but had "
                f"{tuple(shape)} when the model was compiled"
            )
        data[:] = to_array(y, numpy_dtype(held, narrow=False)).tobytes()


class CPU:
    """Calls a Python function of tensors in the middle of a compiled model.

    It is called once on zeros to learn the shapes of its results. No gradient passes through it.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._name = layer_to_call, ID

    def __call__(self, *input: Tensor, **kwargs: Any) -> Any:
        tracer = active()
        function = partial(self._function, **kwargs)
        if not tracer:
            return function(*input)
        if any(map(tracer.needs_gradient, input)):
            raise error(f"the CPU op '{self._name}' has no gradient; detach its inputs")
        with modes.suspended():
            example = function(*(torch.zeros(x.shape, dtype=x.dtype) for x in input))
        inputs, outputs = (
            [(x.shape, x.dtype, torch_dtype(tracer.dtype(x.dtype))) for x in tensors]
            for tensors in (input, as_list(example))
        )
        call = _HostCall(self._name, function, inputs, outputs)
        site = f"cpu/{self._name}/{len(tracer.callbacks)}"
        for index, x in enumerate(input):
            tracer.add("HostStore", [tracer.read(x)], 0, stream=f"{site}/in{index}")
            tracer.callbacks[f"{site}/in{index}", True] = partial(call.receive, index)
        results = []
        for index, (shape, dtype, _) in enumerate(outputs):
            stream = f"{site}/out{index}"
            [y] = tracer.add("HostLoad", [], stream=stream, shape=shape, dtype=tracer.dtype(dtype))
            tracer.callbacks[stream, False] = partial(call.send, index)
            results.append(tracer.wrap(y, dtype))
        return results if isinstance(example, tuple | list) else results[0]


_registered: dict[tuple[str, str], Callable[..., Any]] = {
    ("poptorch.custom_ops", "FastGatherLastDim"): lambda x, at: x.gather(-1, at.long()),
}
_BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.graphcore")


def register_custom_op(name: str, domain: str, function: Callable[..., Any]) -> None:
    """Makes `custom_op` call `function(*inputs, **attributes)`, compiled with the model."""
    if not callable(function):
        raise TypeError(f"the custom op '{name}' needs a function, not {type(function).__name__}")
    _registered[domain, name] = function


def _check_attributes(attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        kinds = {type(item) for item in as_list(value)}
        if not isinstance(key, str) or len(kinds) > 1 or not kinds <= {bool, int, float, str}:
            raise ValueError(
                f"the attribute {key!r} must be named by a string, and be a number, a string, or "
                "a list of one of these"
            )


def _as_operand(x: Tensor) -> Tensor:
    """An op may need integers such as a shape while it is compiled."""
    tracer = current()
    if x.is_floating_point() or not tracer.is_known(x):
        return x.clone()
    return tracer.wrap(tracer.literal(tracer.elements(x, "custom_op")), x.dtype, known=True)


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[Tensor]:
    """Applies a function given to `register_custom_op`, or one of ONNX's or Graphcore's ops."""
    attributes = attributes or {}
    _check_attributes(attributes)
    if (domain, name) in _registered:
        results = as_list(_registered[domain, name](*inputs, **attributes))
    elif domain in _BUILT_IN_DOMAINS and name in collectives.NAMES and active():
        y = collectives.collective(name, *inputs, **attributes)
        fits = y.numel() == example_outputs[0].numel()
        results = [y.reshape(example_outputs[0].shape) if fits else y]
    elif domain in _BUILT_IN_DOMAINS and name in _ir.op_types() and active():
        results = ops(len(example_outputs), name, *map(_as_operand, inputs), **attributes)
    else:
        raise error(
            f"the custom op '{name}' of domain '{domain}' is not known, and a library built for "
            "Poplar cannot be loaded. Write the op as a PyTorch function, and call "
            f"poptorch.register_custom_op({name!r}, {domain!r}, function) first."
        )
    given, expected = ([tuple(y.shape) for y in ys] for ys in (results, example_outputs))
    if given != expected:
        raise error(f"the custom op '{name}' gave shapes {given}, but its examples have {expected}")
    return [y.to(example.dtype) for y, example in zip(results, example_outputs, strict=True)]
