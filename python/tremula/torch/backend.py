"""The back end behind `torch.compile(model, backend="tremula")`, for inference."""

import operator
import threading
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
from tremula.torch.seeds import draw_seed
from tremula.torch.tensors import torch_dtype
from tremula.torch.weights import Weights, volatile_variables


def _memory(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.nbytes


def _is_weight(item: Any) -> bool:
    """Weights are variables of the session, which can keep them packed while they stay the same."""
    return isinstance(item, torch.nn.Parameter) or hasattr(item, "_dynamo_static_input_type")


class _Bound(torch.nn.Module):
    """A function, with the weights and numbers among its arguments filled in."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__()
        self.call = [function]  # In a list, so that it is no submodule.
        self.args = list(args)

    def forward(self, given: dict[int, Tensor]) -> Any:
        args = [given.get(i, item) for i, item in enumerate(self.args)]
        self.results = Results(args, self.call[0](*args))
        return self.results.take_computed()


class _Executable:
    """The function compiled for one set of shapes and numbers."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        if elsewhere := {str(x.device) for x in args if isinstance(x, Tensor) and not x.is_cpu}:
            raise Error(f"the tremula back end takes CPU tensors, not ones on {elsewhere.pop()}")
        # A tensor that comes twice may be two in the next call, so it is one weight at most.
        weights = {id(x): i for i, x in enumerate(args) if _is_weight(x)}
        state = {str(i): args[i] for i in weights.values()}
        given = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and str(i) not in state}
        self._positions = list(given)
        bound = _Bound(function, args)
        self._capture = captured = capture(
            bound, [given], {}, state=state, narrow=False, in_memory_order=True
        )
        self._returned = bound.results
        self._results = [*captured.outputs, *captured.changed_inputs.values()]
        captured.module.main.set_outputs(self._results)
        volatile = [captured.variables[name] for name in volatile_variables(captured)]
        self._session = Session(captured.module, volatile=volatile)
        self._callbacks = [
            captured.callbacks[stream.name, stream.is_output]
            for stream in self._session.streams[len(captured.inputs) + len(self._results) :]
        ]
        self._weights = Weights(self._session)
        self._weight_positions = [int(name) for name in captured.variables if name in state]
        self._bind(args)

    def _bind(self, args: Sequence[Any]) -> None:
        captured = self._capture
        captured.tensors.update((str(i), args[i]) for i in self._weight_positions)
        apart = captured.sharing.names() if captured.sharing else ()
        self._weights.bind(captured.variables, captured.tensors, apart=apart)
        self._bound = [args[i] for i in self._weight_positions]

    def prepare(self, args: Sequence[Any]) -> list[Tensor] | None:
        """The graph's inputs, or None if the tensors do not lie in memory as it assumes."""
        captured = self._capture
        inputs = [args[position] for position in self._positions]
        layouts = captured.layouts
        if (layouts.offsets or layouts.changed) and not layouts.fit(
            inputs
        ):  # Strides are in the key.
            return None
        if not all(map(operator.is_, map(args.__getitem__, self._weight_positions), self._bound)):
            self._bind(args)
        inputs = layouts.for_graph(inputs)
        is_ready = self._weights.prepare() and self._weights.fit(captured, inputs)
        return inputs if is_ready else None

    def run(self, args: Sequence[Any], given: list[Tensor], gradients: Gradients) -> Any:
        captured = self._capture
        inputs = [x.contiguous() for x in given]
        results = [torch.empty(y.shape, dtype=torch_dtype(y.dtype)) for y in self._results]
        if self._session.is_random:
            self._session.random_state = draw_seed(), 0
        self._weights.run((*map(_memory, (*inputs, *results)), *self._callbacks))
        count = len(captured.outputs)
        for index, value in zip(captured.changed_inputs, results[count:], strict=True):
            graded = index < len(self._positions) and self._positions[index] in gradients.arguments
            write_back(given[index], refusing_backward(value, args) if graded else value)
        return self._returned.build(args, results[:count], gradients)


class Compiled:
    """A function of tensors and numbers, compiled for each set of shapes and numbers it meets."""

    def __init__(self, function: Callable[..., Any], gradients: Gradients | None = None) -> None:
        self.function, self.gradients = function, gradients or Gradients()
        self.executables: dict[tuple[Any, ...], list[_Executable]] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            key = tuple(
                (x.shape, x.dtype, x.stride()) if isinstance(x, Tensor) else (type(x), repr(x))
                for x in args
            )
        try:
            with self._lock:
                variants = self.executables.setdefault(key, [])
                for executable in variants:
                    if (inputs := executable.prepare(args)) is not None:
                        return executable.run(args, inputs, self.gradients)
                variants.append(executable := _Executable(self.function, args))
                inputs = executable.prepare(args)
                assert inputs is not None
                return executable.run(args, inputs, self.gradients)
        except tremula.Error as failure:
            raise Error(str(failure)) from None


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` tune Inductor. They are checked, and have no effect."""
    if mode or options:
        from torch import _inductor

        _inductor.list_mode_options(mode)
        known = _inductor.list_options()
        if unknown := [name for name in options or () if name.replace("-", "_") not in known]:
            raise Error(f"torch.compile has no option {unknown[0]!r}")
    return dynamo.adapt(graph, Compiled)
