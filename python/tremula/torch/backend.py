"""The back end behind `torch.compile(model, backend="tremula")`, for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tremula
from tremula._session import Session
from tremula.torch import dynamo
from tremula.torch.capture import capture
from tremula.torch.errors import Error
from tremula.torch.inputs import write_back
from tremula.torch.results import Gradients, Results, refusing_backward
from tremula.torch.tensors import torch_dtype


def _memory(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.nbytes


def _is_weight(item: Any) -> bool:
    """Weights stay in the session, where they can be packed, until their version changes."""
    static = isinstance(item, torch.nn.Parameter) or hasattr(item, "_dynamo_static_input_type")
    return static and not item.is_inference()


class _Bound(torch.nn.Module):
    """A function, with the weights and numbers among its arguments filled in."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__()
        self.call = [function]  # In a list, so that it is no submodule.
        self.args = list(args)
        for position, item in enumerate(args):
            if _is_weight(item):
                self.register_buffer(str(position), item)

    def forward(self, given: dict[int, Tensor]) -> Any:
        args = [given.get(i, item) for i, item in enumerate(self.args)]
        self.results = Results(args, self.call[0](*args))
        return self.results.take_computed()


class _Executable:
    """The function compiled for one set of shapes and numbers."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        given = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and not _is_weight(x)}
        if elsewhere := {str(x.device) for x in args if isinstance(x, Tensor) and not x.is_cpu}:
            raise Error(f"the tremula back end takes CPU tensors, not ones on {elsewhere.pop()}")
        self.positions = list(given)
        bound = _Bound(function, args)
        self.capture = captured = capture(bound, [given], {}, narrow=False, in_memory_order=True)
        self.returned = bound.results
        self.results = [*captured.outputs, *captured.changed_inputs.values()]
        captured.module.main.set_outputs(self.results)
        self.session = Session(captured.module)
        self.session.random_state = torch.initial_seed(), 0
        self.extra_bindings = [
            captured.callbacks[stream.name, stream.is_output]
            for stream in self.session.streams[len(captured.inputs) + len(self.results) :]
        ]
        self.uploaded: dict[str, tuple[Tensor, int, int]] = {}

    def fits(self, args: Sequence[Any]) -> bool:
        layouts = self.capture.layouts
        if not layouts.offsets and not layouts.changed:  # Strides are in the key.
            return True
        return layouts.fit([args[position] for position in self.positions])

    def __call__(self, args: Sequence[Any], gradients: Gradients) -> Any:
        captured = self.capture
        for name, variable in captured.variables.items():
            weight, last = args[int(name)], self.uploaded.get(name)
            if (
                not last
                or last[0] is not weight
                or last[1:] != (weight._version, weight.data_ptr())
            ):
                dense = weight.contiguous()
                self.session.write_variable(variable, _memory(dense))
                self.uploaded[name] = weight, weight._version, weight.data_ptr()
        given = captured.layouts.for_graph([args[position] for position in self.positions])
        inputs = [x.contiguous() for x in given]
        results = [torch.empty(y.shape, dtype=torch_dtype(y.dtype)) for y in self.results]
        self.session.run((*map(_memory, (*inputs, *results)), *self.extra_bindings))
        count = len(captured.outputs)
        for index, value in zip(captured.changed_inputs, results[count:], strict=True):
            graded = index < len(self.positions) and self.positions[index] in gradients.arguments
            write_back(given[index], refusing_backward(value, args) if graded else value)
        for name in captured.updated:
            value = torch.empty_like(args[int(name)], memory_format=torch.contiguous_format)
            self.session.read_variable_into(captured.variables[name], _memory(value))
            write_back(args[int(name)], value)
        return self.returned.build(args, results[:count], gradients)


class Compiled:
    """A function of tensors and numbers, compiled for each set of shapes and numbers it meets."""

    def __init__(self, function: Callable[..., Any], gradients: Gradients | None = None) -> None:
        self.function, self.gradients = function, gradients or Gradients()
        self.executables: dict[tuple[Any, ...], list[_Executable]] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple((x.shape, x.dtype, x.stride()) if isinstance(x, Tensor) else x for x in args)
        variants = self.executables.setdefault(key, [])
        try:
            for executable in variants:
                if executable.fits(args):
                    break
            else:
                variants.append(executable := _Executable(self.function, args))
            return executable(args, self.gradients)
        except tremula.Error as failure:
            raise Error(str(failure)) from None


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **tuning: Any
) -> Callable[..., Any]:
    """`mode` and `options` tune PyTorch's own back end, and have no effect."""
    return dynamo.adapt(graph, Compiled)
