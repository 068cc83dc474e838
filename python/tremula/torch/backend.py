"""The back end behind `torch.compile(model, backend="tremula")`, for inference."""

import functools
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tremula
from tremula import _ir
from tremula._session import Call, Session, new_variants
from tremula.torch import dynamo
from tremula.torch.capture import capture
from tremula.torch.errors import Error
from tremula.torch.inputs import write_back
from tremula.torch.layouts import Layout
from tremula.torch.results import Gradients, Results, refusing_backward
from tremula.torch.seeds import draw_seed
from tremula.torch.signatures import Signature, Varying, is_weight
from tremula.torch.symbols import Symbols
from tremula.torch.tensors import torch_dtype
from tremula.torch.weights import Weights, volatile_variables

_log = logging.getLogger("tremula")


def _memory(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.nbytes


class _Bound(torch.nn.Module):
    """A function, with the weights and numbers among its arguments filled in."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        floats: Callable[[list[Any]], list[Any]],
    ) -> None:
        super().__init__()
        self.call = [function]  # In a list, so that it is no submodule.
        self.args, self.floats = list(args), floats

    def forward(self, given: dict[int, Tensor]) -> Any:
        args = [given.get(i, item) for i, item in enumerate(self.args)]
        self.results = Results(args, self.call[0](*self.floats(args)))
        return self.results.take_computed()


class _Executable:
    """The function, compiled for the calls that pass one set of guards."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        signature: Signature,
        call: Call,
        *,
        varies: bool,
    ) -> None:
        """If not `varies`, every size and float is fixed."""
        if elsewhere := {str(x.device) for x in args if isinstance(x, Tensor) and not x.is_cpu}:
            raise Error(f"the tremula back end takes CPU tensors, not ones on {elsewhere.pop()}")
        self.key, self.kind = signature.key, call.kind
        # A tensor that comes twice may be two in the next call, so it is one weight at most.
        weights = {id(x): i for i, x in enumerate(args) if is_weight(x)}
        state = {str(i): args[i] for i in weights.values()}
        given = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and str(i) not in state}
        self._positions = list(given)
        self._symbols = symbols = Symbols(_ir.Module()) if call.given or signature.floats else None
        varying = signature.symbolic(symbols, varies=varies) if symbols else {}

        def with_floats(stand_ins: list[Any]) -> list[Any]:
            return (
                signature.with_floats(stand_ins, symbols, varies=varies) if symbols else stand_ins
            )

        numbers = [x if i in given else varying.get(i, x) for i, x in enumerate(args)]
        bound = _Bound(function, numbers, with_floats)
        layouts = [varying.get(i) or Layout.of(x) for i, x in given.items()] if varying else None
        self._capture = captured = capture(
            bound,
            [given],
            {},
            state=state,
            narrow=False,
            in_memory_order=True,
            symbols=symbols,
            layouts=layouts,
        )
        if symbols:
            symbols.tensors.clear()
        self._layouts = captured.layouts._replace(strides=())  # The key has those.
        self._returned = bound.results
        results = [*captured.outputs, *captured.changed_inputs.values()]
        captured.module.main.set_outputs(results)
        volatile = [captured.variables[name] for name in volatile_variables(captured)]
        self.session = Session(captured.module, volatile=volatile, call=call)
        first = len(captured.inputs)
        self._dtypes = [torch_dtype(y.dtype) for y in results]
        self._shapes = None if call.given else self.session.shapes(first, len(results))
        self._callbacks = [
            captured.callbacks[stream.name, stream.is_output]
            for stream in self.session.streams[first + len(results) :]
        ]
        self._weights = Weights(self.session)
        self._weight_positions = [int(name) for name in captured.variables if name in state]
        self._bind(args)

    def _bind(self, args: Sequence[Any]) -> None:
        captured = self._capture
        captured.tensors.update((str(i), args[i]) for i in self._weight_positions)
        apart = captured.sharing.names() if captured.sharing else ()
        self._weights.bind(captured.variables, captured.tensors, apart=apart)
        self._bound = [args[i] for i in self._weight_positions]

    def prepare(self, args: Sequence[Any], floats: Sequence[float]) -> list[Tensor] | None:
        """The graph's inputs, or None if it assumes other floats, or other places in memory."""
        captured, layouts = self._capture, self._layouts
        inputs = [args[position] for position in self._positions]
        if floats and self._symbols and not self._symbols.fit(floats):
            return None
        if (layouts.offsets or layouts.changed) and not layouts.fit(inputs):
            return None
        if not all(map(operator.is_, map(args.__getitem__, self._weight_positions), self._bound)):
            self._bind(args)
        inputs = layouts.for_graph(inputs)
        is_ready = self._weights.prepare() and self._weights.fit(captured, inputs)
        return inputs if is_ready else None

    def run(self, args: Sequence[Any], given: list[Tensor], gradients: Gradients) -> Any:
        captured = self._capture
        inputs = [x.contiguous() for x in given]
        shapes = self._shapes or self.session.shapes(len(inputs), len(self._dtypes))
        results = [
            torch.empty(shape, dtype=dtype)
            for shape, dtype in zip(shapes, self._dtypes, strict=True)
        ]
        if self.session.is_random:
            self.session.random_state = draw_seed(), 0
        self._weights.run((*map(_memory, (*inputs, *results)), *self._callbacks))
        count = len(captured.outputs)
        for index, value in zip(captured.changed_inputs, results[count:], strict=True):
            graded = index < len(self._positions) and self._positions[index] in gradients.arguments
            write_back(given[index], refusing_backward(value, args) if graded else value)
        return self._returned.build(args, results[:count], gradients)


class Compiled:
    """A function of tensors and numbers, with a bounded number of executables."""

    def __init__(
        self,
        function: Callable[..., Any],
        gradients: Gradients | None = None,
        varying: Varying | None = None,
    ) -> None:
        self.function, self.gradients = function, gradients or Gradients()
        self._varying = varying or Varying()
        self._variants = new_variants()
        self._executables: dict[int, _Executable] = {}  # By their numbers as variants.
        self._kinds: dict[tuple[Any, ...], bytes] = {}  # A short name for each key that they have.
        self._takes_symbols = True
        self.compilations = 0
        self._lock = threading.RLock()

    def __call__(self, *args: Any) -> Any:
        signature = Signature(args, self._varying)
        try:
            with self._lock:
                kind = self._kinds.get(signature.key) or str(self.compilations).encode()
                call, number = Call(self._variants, kind, signature.given), 0
                while number := call.find(number):
                    executable = self._executables.get(number)
                    if (
                        executable
                        and (inputs := executable.prepare(args, signature.floats)) is not None
                    ):
                        return executable.run(args, inputs, self.gradients)
                executable = self._compile(args, signature, call)
                inputs = executable.prepare(args, signature.floats)
                assert inputs is not None
                return executable.run(args, inputs, self.gradients)
        except tremula.Error as failure:
            raise Error(str(failure)) from None

    def _compile(self, args: Sequence[Any], signature: Signature, call: Call) -> _Executable:
        self.compilations += 1
        make = functools.partial(_Executable, self.function, args, signature, call)
        executable = reason = None
        if self._takes_symbols and (signature.given or signature.floats):
            # Many of PyTorch's own kernels refuse a symbolic size, each with an error of its own.
            try:
                executable = make(varies=True)
            except Exception as failure:
                reason = str(failure)
        executable = executable or make(varies=False)
        if reason is not None:
            self._takes_symbols = False
            _log.info("a graph is compiled again for each size and float, since: %s", reason)
        _log.debug("executable %d of a graph:\n%s", self.compilations, executable.session.guards)
        self._executables[executable.session.number] = executable
        self._executables.pop(executable.session.dropped, None)
        self._kinds = {each.key: each.kind for each in self._executables.values()}
        return executable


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
