"""Capturing a model for an executor: one micro batch, with blocks, name scopes and hooks."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch.utils.hooks import RemovableHandle

from poptorch import _blocks, _settings, _wrapping
from poptorch._args_parser import ArgsParser
from poptorch._ops import collectives
from poptorch._ops.dialect import POPTORCH
from poptorch._transfers import first_batch, narrow_results
from poptorch.options import Options
from poptorch.poptorch_core import Error
from tremula.torch import dialect, modes
from tremula.torch.capture import Capture, capture
from tremula.torch.guards import Guards
from tremula.torch.reads import Reads
from tremula.torch.sharing import Spans
from tremula.torch.tracer import active

_Hook = Callable[[], object]
_before = OrderedDict[int, _Hook]()
_after = OrderedDict[int, _Hook]()


def _register(hooks: OrderedDict[int, _Hook], hook: _Hook) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a compile hook must be callable, and {hook!r} is not")
    handle = RemovableHandle(hooks)
    hooks.update({handle.id: hook})
    return handle


def registerPreCompileHook(hook: _Hook) -> RemovableHandle:
    """Calls `hook()` before any model is traced, until the handle is removed."""
    return _register(_before, hook)


def registerPostCompileHook(hook: _Hook) -> RemovableHandle:
    """Calls `hook()` after any model is traced, until the handle is removed."""
    return _register(_after, hook)


class _OverwriteContextManager(contextlib.ExitStack):
    """Lets libraries replace functions while a model is traced. The spelling is PopTorch's."""

    _subsitution_manager_types: ClassVar[list[type]] = []

    @classmethod
    def registerSubsitutionManager(cls, type: type) -> None:
        """Each trace makes one, calls its `replace()` first, and its `restore()` last."""
        if type not in cls._subsitution_manager_types:
            cls._subsitution_manager_types.append(type)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for manager in [kind() for kind in self._subsitution_manager_types]:
                manager.replace()
                stack.callback(manager.restore)
            self.push(stack.pop_all())
        return self


@contextlib.contextmanager
def _name_scopes(model: torch.nn.Module) -> Iterator[None]:
    """Each submodule's name starts those of its ops."""
    names = {id(part): path.rpartition(".")[2] for path, part in model.named_modules() if path}
    call = torch.nn.Module._call_impl

    def call_in_scope(part: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (tracer := active()) or id(part) not in names:
            return call(part, *args, **kwargs)
        tracer.name_scopes.append(names[id(part)])
        try:
            return call(part, *args, **kwargs)
        finally:
            tracer.name_scopes.pop()

    with modes.patched(torch.nn.Module, "_call_impl", call_in_scope):
        yield


@contextlib.contextmanager
def _compile_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in list(_before.values()):
            hook()
        for hook in reversed(_after.values()):
            stack.callback(hook)
        yield


@dataclass
class Tracing:
    model: torch.nn.Module
    options: Options
    training: bool
    modes: Mapping[int, bool]  # Each module's `training`, by its id.
    grouped: Collection[str]  # The model sees one row of each of these parameters.

    def trace(self, inputs: ArgsParser.Args) -> tuple[Capture, Guards]:
        batch, options = inputs.clone(), self.options
        batch.forEach(lambda x: first_batch(x, options))
        with modes.one_at_a_time, _wrapping.unwrapped(self.model), _compile_hooks():
            captured, reads = self._capture(batch)
            if options.device_iterations * options.Training.gradient_accumulation > 1:
                self._require_like_batches(batch, captured, reads)
        if captured.sharing is not None:  # Of whole inputs, and of whole grouped parameters.
            views = captured.layouts.for_graph(inputs.asPackedFlatTuple())
            captured.sharing = Spans(captured.tensors).sharing(views)
        narrow_results(captured, options)
        _settings.apply_to_graph(captured, options)
        graded = list(captured.tensors.values()) if self.training else []
        return captured, Guards(reads, graded, captured.inspected)

    def _capture(self, batch: ArgsParser.Args) -> tuple[Capture, Reads]:
        model, options = self.model, self.options
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        wholes = {name: state[name] for name in self.grouped}
        state |= {k: x.detach()[0].requires_grad_(x.requires_grad) for k, x in wholes.items()}
        processes = options.Distributed.numProcesses if self.training else 1
        reads = Reads(self.modes, {id(x): state[name] for name, x in wholes.items()})
        with (
            _name_scopes(model) if options._module_namescope_enabled else contextlib.nullcontext(),
            _OverwriteContextManager(),
            dialect.using(POPTORCH),
            _blocks.placing(options._execution_strategy),
            collectives.among(options.replication_factor * processes),
        ):
            captured = capture(
                model, batch.args, batch.kwargs, state=state, reads=reads, training=self.training
            )
        captured.tensors |= {name: x for name, x in wholes.items() if name in captured.tensors}
        return captured, reads

    def _require_like_batches(self, batch: ArgsParser.Args, first: Capture, reads: Reads) -> None:
        """All batches of a call run one graph, so each must leave the state fit for that graph.

        It does if a capture from that state gives the same graph, as when hooks keep activations.
        So does a cache that the first batch fills with constants, and the others only read.
        """
        effects = first.effects
        looked_at = {id(x) for x in first.inspected}
        cause = next((name for name in first.updated if id(first.tensors[name]) in looked_at), None)
        if not cause and (effects.uncarried or reads.drawn_from):
            with effects.rehearsed(first.tensors):
                second, _ = self._capture(batch)
            again = second.effects.uncarried
            counts = any(isinstance(change.new, int | float) for change in again)
            fills = effects.stored and all(x.is_known for x in effects.stored)
            is_cache = fills and not again and first.updated == second.updated
            if not is_cache and (counts or first.digest != second.digest):
                cause = effects.uncarried[0].label if effects.uncarried else reads.drawn_from
        if cause:
            raise Error(
                f"forward both reads and changes {cause}, so each batch would need a graph of its "
                "own, but a call has several batches. Keep the state in a tensor of fixed shape "
                "that exists before the first call, or use no device iterations or accumulation"
            )
