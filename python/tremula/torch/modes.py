"""Intercepts PyTorch's calls, and finds for each op the way to write it in the graph.

Autograd's dispatch keys are off, so composite ops such as linear and lstm arrive whole.
"""

import contextlib
import functools
import gc
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from tremula import _ir
from tremula.torch import dialect, gradients, strides, views
from tremula.torch.calls import Calls
from tremula.torch.control import cond, while_loop
from tremula.torch.diagnosis import refusal
from tremula.torch.layouts import Layout
from tremula.torch.rules import RULES, complexes
from tremula.torch.rules.table import assign, become
from tremula.torch.structure import flatten, unflatten
from tremula.torch.tracer import BadOperands, Tracer, activated, active, current, error

aten = torch.ops.aten
Handler = Callable[..., Any]
_Key = torch._C.DispatchKey

# Their kernels do nothing but call other ops.
_FORWARDING = frozenset(
    ["rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "_convolution"]
)
# PyTorch's decomposition of an op that has none leads back to the op.
_MAX_DEPTH = 40
one_at_a_time = threading.RLock()  # A capture sets flags that all threads share.
_capturing = threading.local()
_VIEWS_OR_COPIES = views.RESHAPES | {"contiguous"}
_RESIZES: dict[str, Handler] = {
    "resize_": views.resized,
    "resize_as_": lambda x, like, **options: views.resized(x, like.shape, **options),
}
# With `out=`, these compute in its type.
_ACCUMULATING = frozenset({"sum", "nansum", "prod", "mean", "cumsum", "cumprod"})


class _Plan(NamedTuple):
    """How to capture an op."""

    handler: Handler
    calls_ops: bool = True
    # Whether the ops that it calls are those that PyTorch would, so that their strides carry over.
    is_faithful: bool = False
    makes_tensors: bool = False  # New ones, which must be given their strides.


def _in_place(pure: Handler, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = pure(x, *args, **kwargs)
    if not torch.can_cast(result.dtype, x.dtype):
        raise error(f"a result of type {result.dtype} cannot be written in place to {x.dtype}")
    if current().alias(x).detached and torch.is_grad_enabled() and result.requires_grad:
        raise error("a detached tensor cannot gain a gradient in place; clone() it first")
    return assign(x, result)


def _into(pure: Handler, names: list[str], *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    if pure.__name__ in _ACCUMULATING and not kwargs.get("dtype"):
        kwargs["dtype"] = targets[0].dtype
    results = pure(*args, **kwargs)
    for x, y in zip(targets, results if len(names) > 1 else [results], strict=True):
        if x.shape != y.shape:
            become(x, views.resized(x, [y.numel()]).as_strided(y.shape, Layout.of(y).strides))
        assign(x, y)
    return tuple(targets) if len(names) > 1 else targets[0]


def _unsupported(func: Any, case: str, *args: Any, **kwargs: Any) -> None:
    raise error(
        f"the op {func._opname} is not supported{case}. Write it with other ops, or "
        f"{dialect.current().for_unsupported_op}."
    )


def _kernel(func: Any, key: Any) -> Handler | None:
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key):
        return functools.partial(func._op_dk, key)
    return None


@functools.cache
def _plan(func: Any) -> _Plan:
    name, unsupported = func._opname, functools.partial(_unsupported, func, "")
    new = not any(result.alias_info for result in func._schema.returns)
    if func.namespace == "prims":
        return _Plan(getattr(func, "impl_aten", None) or unsupported, is_faithful=True)
    packets = getattr(torch.ops, func.namespace)
    outs = [argument.name for argument in func._schema.arguments if argument.is_out]
    if outs:
        return _Plan(functools.partial(_into, getattr(packets, name), outs), is_faithful=True)
    key = name if func.namespace == "aten" else f"{func.namespace}::{name}"
    if rule := RULES.get(f"{key}.{func._overloadname}") or RULES.get(key):
        return _Plan(rule, makes_tensors=new)
    pure = name.endswith("_") and not name.endswith("__") and getattr(packets, name[:-1], None)
    if pure and torch.Tag.inplace_view in func.tags:
        pure = _RESIZES.get(name, pure)
        return _Plan(lambda x, *args, **kwargs: become(x, pure(x, *args, **kwargs)))
    if pure:
        return _Plan(functools.partial(_in_place, pure))
    if func.namespace != "aten" and _kernel(func, _Key.Autograd):
        return _Plan(unsupported)  # Its steps would not have its own gradient.
    if composite := _kernel(func, _Key.CompositeImplicitAutograd):
        return _Plan(composite, is_faithful=True)
    if func.is_view or name in views.UNMARKED:
        return _Plan(functools.partial(views.view, func), calls_ops=False, is_faithful=True)
    if name in _FORWARDING and (forwarding := _kernel(func, _Key.CompositeExplicitAutograd)):
        return _Plan(forwarding, is_faithful=True)
    return _Plan(decomposition_table.get(func) or unsupported, makes_tensors=new)


@functools.cache
def _complex_plan(func: Any) -> _Plan:
    handler = complexes.rule_for(func) or _kernel(func, _Key.CompositeImplicitAutograd)
    return _Plan(
        handler or functools.partial(_unsupported, func, " on complex numbers"), is_faithful=True
    )


def _run(tracer: Tracer, plan: _Plan, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    follows = tracer.follows_strides
    generator = kwargs.get("generator")
    if generator is not None and generator._cdata != torch.default_generator._cdata:  # type: ignore[attr-defined]
        raise error("a compiled model cannot draw from a generator of its own; leave it out")
    tracer.follows_strides = follows and plan.is_faithful
    try:
        results = plan.handler(*args, **kwargs)
    finally:
        tracer.follows_strides = follows
    if follows and plan.makes_tensors:
        results = strides.settle(tracer, func, args, kwargs, results)
    chooses = kwargs.get("memory_format") not in (None, torch.preserve_format)
    if follows and (chooses or func._opname in _VIEWS_OR_COPIES):
        tracer.mark_incidental(*args[:1], results)
    return results


def _cond(condition: Any, then: Handler, otherwise: Handler, operands: Any) -> Any:
    def branch(function: Handler) -> list[torch.Tensor]:
        results, structure = flatten(function(*operands))
        structures.append(structure)
        return results

    structures: list[Any] = []
    results = cond(condition, lambda: branch(then), [], lambda: branch(otherwise), [])
    return unflatten(structures[0], results)


_CONTROL: dict[str, Handler] = {"cond": _cond, "while_loop": while_loop}


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes longer than most captures.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = current()
        if isinstance(func, torch._ops.HigherOrderOperator):
            if func.name() not in _CONTROL:
                advice = dialect.current().for_loop
                raise error(f"{func.name()} is not supported; for a loop, {advice}")
            with Calls(), self:
                return _CONTROL[func.name()](*args)
        outer = tracer.line
        tracer.line = outer or _ir.user_line()
        if tracer.depth > _MAX_DEPTH:
            _unsupported(func, "")
        tracer.depth += 1
        try:
            # An autograd.Function detaches the results that it saves before it has returned.
            if tracer.ungraded and torch.is_grad_enabled() and func is not aten.detach.default:
                with self:
                    gradients.attach_functions(tracer)
            is_complex = complexes.concerns(func, types, args, kwargs or {})
            plan = _complex_plan(func) if is_complex else _plan(func)
            with self if plan.calls_ops else contextlib.nullcontext():
                return _run(tracer, plan, func, args, kwargs or {})
        except (BadOperands, RuntimeError, LookupError, ValueError, TypeError):
            if tracer.depth == 1:
                with suspended():
                    if failure := refusal(func, args, kwargs or {}):
                        raise failure from None
            raise
        finally:
            tracer.line = outer
            tracer.depth -= 1


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _compiling() -> contextlib.AbstractContextManager[object]:
    """Makes `torch.compiler.is_compiling()` true. Older PyTorch keeps it in a plain flag."""
    session = getattr(torch.compiler, "_compile_session_context", None)
    return session() if session else patched(torch.compiler, "_is_compiling_flag", True)


def _no_dynamo() -> contextlib.AbstractContextManager[object]:
    """The parts of a model that are under `torch.compile` are captured like the rest."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext()


@contextlib.contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """It would freeze a weight into the graph, or keep a stand-in after the capture."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextlib.contextmanager
def _finalisers_outside() -> Iterator[None]:
    """What the garbage collector runs is no part of the model."""
    thread, stack = threading.get_ident(), contextlib.ExitStack()

    def on_collection(phase: str, info: object) -> None:
        if threading.get_ident() == thread:
            if phase == "start":
                stack.enter_context(suspended())
            else:
                stack.close()

    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)


@contextlib.contextmanager
def _signal_handlers_outside() -> Iterator[None]:
    """Nor is a signal's handler, which may well save the model."""

    def restore(number: int, ours: Handler, theirs: Handler) -> None:
        if signal.getsignal(number) is ours:
            signal.signal(number, theirs)

    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in signal.valid_signals() if is_main else ():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                wrapped = suspended()(handler)
                stack.callback(restore, number, wrapped, handler)
                signal.signal(number, wrapped)
        yield


@contextlib.contextmanager
def _noting_seeds() -> Iterator[None]:
    manual_seed = torch.manual_seed

    def note(seed: int) -> torch.Generator:
        if not (tracer := active()):
            return manual_seed(seed)
        tracer.seed = int(seed)
        return torch.default_generator

    with patched(torch, "manual_seed", note), patched(torch.random, "manual_seed", note):
        yield


@contextlib.contextmanager
def _outermost() -> Iterator[None]:
    if getattr(_capturing, "keys", None):
        raise error("a model cannot be compiled in the middle of compiling another")
    _capturing.keys = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    try:
        yield
    finally:
        _capturing.keys = None


@contextlib.contextmanager
def intercepting(tracer: Tracer) -> Iterator[None]:
    with (
        one_at_a_time,
        _outermost(),
        _finalisers_outside(),
        _signal_handlers_outside(),
        # These two keep libraries from checks that branch on data.
        patched(torch.distributions.Distribution, "_validate_args", False),
        _compiling(),
        _no_dynamo(),
        _no_autocast_cache(),
        _noting_seeds(),
        activated(tracer),
        torch.inference_mode(False),
        torch.set_grad_enabled(tracer.training),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        Calls(),
        _Ops(),
    ):
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """PyTorch computes as usual, even in the middle of a capture."""
    if not (keys := getattr(_capturing, "keys", None)):
        yield
        return
    with (
        activated(None),
        torch._C._ForceDispatchKeyGuard(*keys),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        yield
