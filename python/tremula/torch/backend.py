"""The back end behind `torch.compile(model, backend="tremula")`, for inference."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tremula
from tremula._session import Session
from tremula.torch.capture import capture
from tremula.torch.errors import Error
from tremula.torch.structure import flatten, unflatten
from tremula.torch.tensors import Alias, Layout, torch_dtype
from tremula.torch.tracer import current


def _memory(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.nbytes


def _view(x: Tensor, layout: Layout | None) -> Tensor:
    if layout is None:
        return x
    return x.as_strided(layout.shape, layout.strides, x.storage_offset() + layout.offset)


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
        # For each result, its place among the arguments and then the computed tensors.
        self.views: list[tuple[int, Layout | None]] = []
        self.structure: Any = None
        for position, item in enumerate(args):
            if _is_weight(item):
                self.register_buffer(str(position), item)

    def forward(self, given: dict[int, Tensor]) -> Any:
        """Results that share a storage are returned once, whole, so that they still share it."""
        tracer = current()
        args = [given.get(i, item) for i, item in enumerate(self.args)]
        homes = {
            tracer.alias(x).storage: i
            for i, x in enumerate(args)
            if isinstance(x, Tensor) and self.args[i].is_contiguous()
        }
        results, self.structure = flatten(self.call[0](*args))
        aliases = [tracer.alias(y) for y in results]
        uses = Counter(alias.storage for alias in aliases)
        computed: list[Any] = []
        for y, alias in zip(results, aliases, strict=True):
            if alias.storage not in homes:
                homes[alias.storage] = len(args) + len(computed)
                if uses[alias.storage] == 1:
                    self.views.append((homes[alias.storage], None))
                    computed.append(y)
                    continue
                computed.append(tracer.stand_in(Alias(alias.storage), y.dtype))
            self.views.append((homes[alias.storage], alias.layout))
        return computed


class _Executable:
    """The function compiled for one set of shapes and numbers."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        given = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and not _is_weight(x)}
        if elsewhere := {str(x.device) for x in args if isinstance(x, Tensor) and not x.is_cpu}:
            raise Error(f"the tremula back end takes CPU tensors, not ones on {elsewhere.pop()}")
        self.positions = list(given)
        bound = _Bound(function, args)
        self.capture = captured = capture(bound, [given], {}, narrow=False)
        self.views, self.structure = bound.views, bound.structure
        self.results = [*captured.outputs, *captured.changed_inputs.values()]
        captured.module.main.set_outputs(self.results)
        self.session = Session(captured.module)
        self.session.random_state = torch.initial_seed(), 0
        self.extra_bindings = [
            captured.callbacks[stream.name, stream.is_output]
            for stream in self.session.streams[len(given) + len(self.results) :]
        ]
        self.uploaded: dict[str, tuple[Tensor, int, int]] = {}

    def __call__(self, args: Sequence[Any]) -> list[Tensor]:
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
        inputs = [args[position].contiguous() for position in self.positions]
        results = [torch.empty(y.shape, dtype=torch_dtype(y.dtype)) for y in self.results]
        self.session.run((*map(_memory, (*inputs, *results)), *self.extra_bindings))
        count = len(captured.outputs)
        for index, value in zip(captured.changed_inputs, results[count:], strict=True):
            args[self.positions[index]].copy_(value)
        for name in captured.updated:
            value = torch.empty_like(args[int(name)], memory_format=torch.contiguous_format)
            self.session.read_variable_into(captured.variables[name], _memory(value))
            args[int(name)].copy_(value)
        return results[:count]


class _NoBackward(torch.autograd.Function):
    """Makes a backward pass through the results fail, where it would silently skip them."""

    @staticmethod
    def forward(context: Any, executable: _Executable, *args: Any) -> tuple[Tensor, ...]:
        return tuple(executable(args))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise Error("the tremula back end is for inference; train with poptorch.trainingModel")


class Compiled:
    """A function of tensors and numbers, compiled for each set of shapes and numbers it meets."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.executables: dict[tuple[Any, ...], _Executable] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple(
            (x.shape, x.dtype, x.is_contiguous()) if isinstance(x, Tensor) else x for x in args
        )
        try:
            if key not in self.executables:
                self.executables[key] = _Executable(self.function, args)
            executable = self.executables[key]
            guarded = torch.is_grad_enabled()
            results = _NoBackward.apply(executable, *args) if guarded else executable(args)
        except tremula.Error as failure:
            raise Error(str(failure)) from None
        homes = *args, *results
        views = (_view(homes[place], layout) for place, layout in executable.views)
        return unflatten(executable.structure, views)


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **tuning: Any
) -> Callable[..., Any]:
    """`mode` and `options` tune PyTorch's own back end, and have no effect."""
    return Compiled(graph.forward).__call__
