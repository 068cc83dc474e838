"""Capturing a model for an executor: one micro batch, with blocks, name scopes and hooks."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

import torch
from torch.utils.hooks import RemovableHandle

from poptorch import _blocks, _wrapping
from poptorch._args_parser import ArgsParser
from poptorch._ops.dialect import POPTORCH
from poptorch._transfers import first_batch
from poptorch.options import Options
from tremula.torch import dialect
from tremula.torch.capture import Capture, capture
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


def _enter_scope(name: str, *ignored: object) -> None:
    if tracer := active():
        tracer.name_scopes.append(name)


def _leave_scope(*ignored: object) -> None:
    if tracer := active():
        tracer.name_scopes.pop()


@contextlib.contextmanager
def _name_scopes(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for path, part in model.named_modules():
            if path and not isinstance(part, torch.jit.ScriptModule):
                enter = functools.partial(_enter_scope, path.rpartition(".")[2])
                hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(part.register_forward_hook(_leave_scope, always_call=True))
        yield


def trace(
    model: torch.nn.Module,
    inputs: ArgsParser.Args,
    options: Options,
    training: bool,
    grouped: Collection[str],
) -> Capture:
    """The model sees one row of each `grouped` parameter."""
    batch = inputs.clone()
    batch.forEach(lambda x: first_batch(x, options))
    with contextlib.ExitStack() as stack:
        _wrapping.unwrapModelIfNecessary(model)
        stack.callback(_wrapping.rewrapModelIfNecessary, model)
        for parameter in map(model.get_parameter, grouped):
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = parameter.data[0]
        if options._module_namescope_enabled:
            stack.enter_context(_name_scopes(model))
        stack.enter_context(dialect.using(POPTORCH))
        stack.enter_context(_blocks.placing(options._execution_strategy))
        for hook in list(_before.values()):
            hook()
        for hook in reversed(_after.values()):
            stack.callback(hook)
        return capture(model, batch.args, batch.kwargs, training=training)
