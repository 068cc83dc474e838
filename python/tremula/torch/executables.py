"""A function of tensors and numbers, compiled for the calls that pass one set of guards."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula import _ir
from tremula._session import Call, Direction, Session
from tremula._step import both_passes
from tremula.torch import gradients
from tremula.torch.capture import capture
from tremula.torch.errors import Error
from tremula.torch.inputs import write_back
from tremula.torch.layouts import Layout
from tremula.torch.mappings import finish_loading
from tremula.torch.recycling import Recycler
from tremula.torch.results import Results
from tremula.torch.seeds import draw_seed
from tremula.torch.signatures import Signature, is_weight
from tremula.torch.symbols import Symbols
from tremula.torch.tensors import torch_dtype
from tremula.torch.tracer import current
from tremula.torch.weights import Weights, volatile_variables

# Packed copies of a model's matrices are kept only while they take no more than this. Products with
# few rows are as fast without them, and large models are the ones that run out of memory.
MOST_PACKED_BYTES = 256 << 20
_UNBOUND = 0, 0


class Options(NamedTuple):
    check_floating_point: bool = False
    freezing: bool = False  # Weights whose changes cannot be noticed are taken not to change.


class Training(NamedTuple):
    """What a backward pass needs to know of a call, besides its arguments."""

    graded: frozenset[int]  # The arguments that need gradients.
    is_grad_enabled: bool
    autocast: torch.dtype | None
    # The results that will get cotangents. With None, a guess: the scalars, or else all.
    provided: frozenset[int] | None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with (
            torch.set_grad_enabled(self.is_grad_enabled),
            torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
        ):
            yield


class Request(NamedTuple):
    """The call for which an executable is made."""

    function: Callable[..., Any]
    args: Sequence[Any]
    signature: Signature
    call: Call
    options: Options
    training: Training | None


def _memory(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.nbytes


class _Bound(torch.nn.Module):
    """A function, with the weights and numbers among its arguments filled in."""

    def __init__(
        self, request: Request, args: Sequence[Any], floats: Callable[[list[Any]], list[Any]]
    ) -> None:
        super().__init__()
        self.request, self.args, self.floats = request, args, floats

    def forward(self, given: dict[int, Tensor]) -> Any:
        args = [given.get(i, item) for i, item in enumerate(self.args)]
        tracer, training = current(), self.request.training
        aliases = [tracer.alias(x) for x in given.values()]
        with training.restored() if training else contextlib.nullcontext():
            returned = self.request.function(*self.floats(args))
        if any(map(operator.is_not, map(tracer.alias, given.values()), aliases)):
            raise Error("an argument's shape or strides are changed in place")
        with torch.enable_grad() if training else contextlib.nullcontext():
            gradients.attach_functions(tracer)
            self.results = Results(args, returned)
        return self.results.take_computed()


class Executable:
    session: Session

    def __init__(self, request: Request, state: Mapping[str, Tensor], *, varies: bool) -> None:
        """Captures the function. If not `varies`, every size and float is fixed."""
        args, signature, training = request.args, request.signature, request.training
        self.key, self.kind = (signature.key, training), request.call.kind
        given = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and str(i) not in state}
        self._positions = list(given)
        has_symbols = request.call.given or signature.floats
        self._symbols = symbols = Symbols(_ir.Module()) if has_symbols else None
        varying = signature.symbolic(symbols, varies=varies) if symbols else {}

        def with_floats(stand_ins: list[Any]) -> list[Any]:
            return (
                signature.with_floats(stand_ins, symbols, varies=varies) if symbols else stand_ins
            )

        numbers = [x if i in given else varying.get(i, x) for i, x in enumerate(args)]
        bound = _Bound(request, numbers, with_floats)
        layouts = [varying.get(i) or Layout.of(x) for i, x in given.items()] if varying else None
        self._graded = [n for n, i in enumerate(given) if training and i in training.graded]
        self._capture = captured = capture(
            bound,
            [given],
            {},
            state=state,
            narrow=False,
            in_memory_order=True,
            symbols=symbols,
            layouts=layouts,
            graded=frozenset(self._graded),
        )
        if symbols:
            symbols.tensors.clear()
        self.layouts = captured.layouts._replace(strides=())  # The key has those.
        self._returned = bound.results
        self._results = [*captured.outputs, *captured.changed_inputs.values()]
        captured.module.main.set_outputs(self._results)
        self._dtypes = [torch_dtype(y.dtype) for y in self._results]

    def prepare(self, args: Sequence[Any], floats: Sequence[float]) -> list[Tensor] | None:
        """The graph's inputs, or None if it assumes other floats, or other places in memory."""
        inputs, layouts = [args[position] for position in self._positions], self.layouts
        if floats and self._symbols and not self._symbols.fit(floats):
            return None
        if (layouts.offsets or layouts.changed) and not layouts.fit(inputs):
            return None
        return layouts.for_graph(inputs)

    def inputs_of(self, args: Sequence[Any]) -> list[Tensor]:
        return self.layouts.for_graph([args[position] for position in self._positions])

    def _new_results(self, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        return [
            torch.empty(shape, dtype=dtype, device="cpu")
            for shape, dtype in zip(shapes, self._dtypes, strict=True)
        ]

    def finish(self, args: Sequence[Any], inputs: list[Tensor], results: list[Tensor]) -> Any:
        """Makes the function's changes to its arguments, and gives what it returns."""
        count = len(self._capture.outputs)
        for index, value in zip(self._capture.changed_inputs, results[count:], strict=True):
            write_back(inputs[index], value)
        return self._returned.build(args, results[:count])


class Inference(Executable):
    """Weights are variables of the session, so what is derived from them alone is kept."""

    def __init__(self, request: Request, *, varies: bool) -> None:
        args, options = request.args, request.options
        # A tensor that comes twice may be two in the next call, so it is one weight at most.
        weights = {id(x): i for i, x in enumerate(args) if is_weight(x)}
        state = {str(i): args[i] for i in weights.values()}
        super().__init__(request, state, varies=varies)
        captured = self._capture
        matrices = {name: x.nbytes for name, x in captured.tensors.items() if x.dim() == 2}
        volatile = set(matrices if sum(matrices.values()) > MOST_PACKED_BYTES else ())
        unwatched = volatile_variables(captured)
        volatile.update(() if options.freezing else unwatched)
        self.session = Session(
            captured.module,
            volatile=[captured.variables[name] for name in volatile],
            check_floating_point=options.check_floating_point,
            call=request.call,
        )
        first, count = len(captured.inputs), len(self._results)
        self._shapes = None if request.call.given else self.session.shapes(first, count)
        self._callbacks = [
            captured.callbacks[stream.name, stream.is_output]
            for stream in self.session.streams[first + count :]
        ]
        self._weights = Weights(self.session, is_frozen=options.freezing)
        self._weight_positions = [int(name) for name in captured.variables if name in state]
        self._bind(args)

    def _bind(self, args: Sequence[Any]) -> None:
        captured = self._capture
        captured.tensors.update((str(i), args[i]) for i in self._weight_positions)
        apart = captured.sharing.names() if captured.sharing else ()
        self._weights.bind(captured.variables, captured.tensors, apart=apart)
        self._bound = [args[i] for i in self._weight_positions]

    def prepare(self, args: Sequence[Any], floats: Sequence[float]) -> list[Tensor] | None:
        if (inputs := super().prepare(args, floats)) is None:
            return None
        if not all(map(operator.is_, map(args.__getitem__, self._weight_positions), self._bound)):
            self._bind(args)
        is_ready = self._weights.prepare() and self._weights.fit(self._capture, inputs)
        return inputs if is_ready else None

    def run(self, args: Sequence[Any], inputs: list[Tensor]) -> Any:
        dense = [x.contiguous() for x in inputs]
        shapes = self._shapes or self.session.shapes(len(inputs), len(self._dtypes))
        results = self._new_results(shapes)
        if self.session.is_random:
            self.session.random_state = draw_seed(), 0
        self._weights.run((*map(_memory, (*dense, *results)), *self._callbacks))
        return self.finish(args, inputs, results)


class Passes(Executable):
    """A forward and a backward pass. Weights change at every step, so they are plain inputs."""

    def __init__(self, request: Request, *, varies: bool) -> None:
        finish_loading(x for x in request.args if isinstance(x, torch.nn.Parameter))
        super().__init__(request, {}, varies=varies)
        assert request.training
        captured, count = self._capture, len(self._capture.outputs)
        if captured.callbacks:
            raise Error("an op that calls the host cannot run in a graph that needs gradients")
        self.changed = {
            self._positions[i] for i in captured.changed_inputs if i < len(self._positions)
        }
        changes = enumerate(captured.changed_inputs, count)
        # The positions of the results that have gradients, and of the inputs that need them.
        self.graded = sorted(
            {*self._returned.graded, *(i for i, x in changes if x in captured.graded_changes)}
        )
        windows = enumerate(self.layouts.windows, len(self._positions))
        self.required = [*self._graded, *(i for i, x in windows if x.input in self._graded)]
        scalars = frozenset(i for i in self.graded if not self._results[i].shape)
        self.guess = scalars or frozenset(self.graded)
        self.provided = (request.training.provided or frozenset()).intersection(
            self.graded
        ) or self.guess
        self.session = Session(
            both_passes(captured.module, sorted(self.provided), self.required),
            check_floating_point=request.options.check_floating_point,
            call=request.call,
        )
        self._streams: dict[str, dict[int, int]] = {"result": {}, "cotangent": {}, "gradient": {}}
        for index, stream in enumerate(self.session.streams):
            role, _, position = stream.name.partition("/")
            self._streams.get(role, {})[int(position)] = index

    def _run(
        self,
        direction: Direction,
        tape: object,
        inputs: Sequence[Tensor],
        others: Mapping[int, Tensor],
    ) -> None:
        dense = [x.contiguous() for x in inputs]
        bindings = [*map(_memory, dense), *[_UNBOUND] * (len(self.session.streams) - len(dense))]
        for index, x in others.items():
            bindings[index] = _memory(x)
        self.session.run_pass(direction, tape, bindings)

    def forward(self, inputs: Sequence[Tensor], seed: int, tape: object) -> list[Tensor]:
        results = self._new_results(self.session.shapes(len(inputs), len(self._dtypes)))
        self.session.random_state = seed, 0
        streams = self._streams["result"]
        self._run(Direction.FORWARD, tape, inputs, {streams[i]: y for i, y in enumerate(results)})
        return results

    def backward(
        self,
        inputs: Sequence[Tensor],
        cotangents: Mapping[int, Tensor],
        tape: object,
        memory: Recycler,
    ) -> list[Tensor | None]:
        """The gradient of each required input; None where no cotangent reaches it."""
        stores = self._streams["gradient"]
        found = {i: memory.empty_like(i, inputs[i]) for i in stores}
        others = {stores[i]: dx for i, dx in found.items()}
        for position, index in self._streams["cotangent"].items():
            others[index] = cotangents[position].to_dense().resolve_neg().contiguous()
        self._run(Direction.BACKWARD, tape, inputs, others)
        return [found.get(i) for i in self.required]
