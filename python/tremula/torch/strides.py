"""Gives the results of an op the strides that they have in PyTorch.

Rules compute values and know nothing of strides. From row-major operands nearly every op gives a
row-major result. Otherwise only PyTorch's CPU kernel knows (its meta kernels often differ), so it
is asked, once, on operands that are made as small as the op allows. No value is taken from it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tremula._types import Shape
from tremula.torch.layouts import Layout, dense_strides
from tremula.torch.symbols import SYMBOLIC, are_identical, fixed, hint, is_symbolic
from tremula.torch.tracer import Tracer

# Costly ops whose results are row-major whatever the operands.
_ROW_MAJOR = frozenset(
    {"mm", "bmm", "addmm", "linear", "layer_norm", "embedding", "softmax", "log_softmax"}
    | {"cross_entropy_loss", "nll_loss_nd", "ctc_loss"}
)
# Ops that may give other strides even from row-major operands.
_PERMUTING = frozenset(
    {"empty_strided", "new_empty_strided", "empty_permuted", "nonzero", "nonzero_static"}
    | {"scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"}
)
# Their rules give PyTorch's strides themselves.
_EXACT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_SMALL = 2  # The least size at which an axis's stride matters.


class _Operand(NamedTuple):
    layout: Layout
    dtype: torch.dtype


def _mapped(change: Callable[[Any], Any], kind: type | tuple[type, ...], item: Any) -> Any:
    if isinstance(item, kind):
        return change(item)
    if type(item) in (list, tuple):
        return type(item)(_mapped(change, kind, part) for part in item)
    return item


def _tensors(item: Any) -> list[Tensor]:
    if isinstance(item, list | tuple):
        return [x for part in item for x in _tensors(part)]
    return [item] if isinstance(item, Tensor) else []


def _shrunk(layout: Layout, axes: int) -> Layout:
    """Small along its first `axes` axes, with the same order of strides, gaps and broadcasts."""
    shape = tuple(min(n, _SMALL) if i < axes else n for i, n in enumerate(layout.shape))
    small = {0: 0, 1: 1}  # By the real distance.
    for axis in reversed(layout.order):
        stride = layout.strides[axis]
        if stride not in small:
            # A result may inherit any stride along an axis of size 1, and it can sway `cat`.
            if stride < max(small) or layout.shape[axis] == 1:
                return layout
            small[stride] = small[max(small)] + 1
        elif layout.shape[axis] > 1 and 0 < stride < max(small):
            return layout
        small.setdefault(stride * layout.shape[axis], small[stride] * shape[axis])
    return Layout(shape, tuple(small[stride] for stride in layout.strides), 0)


def _grown(small: Layout, shape: Shape) -> Shape:
    """The strides of a dense tensor of `shape`, whose axes are in the order of `small`'s."""
    axes = list(zip(shape, small.strides, strict=True))
    return tuple(math.prod(n for n, inner in axes if inner < outer) for outer in small.strides)


def _attempts(operands: Any, rank: int) -> Iterator[Any]:
    """All the operands shrunk; only the first one's batch axis; and the real sizes."""
    yield _mapped(lambda x: x._replace(layout=_shrunk(x.layout, rank)), _Operand, operands)
    if operands and isinstance(first := operands[0], _Operand):
        yield (first._replace(layout=_shrunk(first.layout, 1)), *operands[1:])
    yield operands


def _try(func: Any, operands: Any, names: list[str]) -> list[Layout]:
    """The layouts of the results, or none if PyTorch refuses. The last operands have `names`."""
    fill = torch.ones if torch.Tag.pointwise in func.tags else torch.zeros  # Divisors; indices.

    def make(x: _Operand) -> Tensor:
        return fill(x.layout.extent, dtype=x.dtype, device="cpu").as_strided(*x.layout[:2])

    draws = torch.Tag.nondeterministic_seeded in func.tags
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch.random.fork_rng([], device_type="cpu") if draws else contextlib.nullcontext(),
        contextlib.suppress(RuntimeError, IndexError, ValueError),
    ):
        values, count = _mapped(make, _Operand, operands), len(operands) - len(names)
        results = func(*values[:count], **dict(zip(names, values[count:], strict=True)))
        return [Layout.of(y) for y in _tensors(results)]
    return []


def _operand(x: Tensor) -> _Operand:
    """Asking for the order of its axes, and whether it has gaps, makes guards of the answers."""
    layout = Layout.of(x)
    if is_symbolic(layout):
        layout.permuted(layout.order).is_dense()
    return _Operand(Layout(*hint(layout)), x.dtype)


def _asked(tracer: Tracer, func: Any, args: Any, kwargs: Any, shapes: list[Shape]) -> list[Shape]:
    names = [name for name in kwargs if name not in ("device", "pin_memory", "generator")]
    given = (*args, *(kwargs[name] for name in names))
    operands = _mapped(_operand, Tensor, _mapped(hint, SYMBOLIC, given))
    rank = max((x.dim() for x in _tensors(given)), default=0)
    for attempt in _attempts(operands, rank):
        key = repr((func, attempt, names))
        if key not in tracer.probed:
            tracer.probed[key] = _try(func, attempt, names)
        found = tracer.probed[key]
        if found and [_kinds(y.shape) for y in found[:1]] == [_kinds(s) for s in shapes[:1]]:
            break
    strides = [dense_strides(shape) for shape in shapes]
    for index, (y, shape) in enumerate(zip(found, shapes, strict=False)):
        if y.shape == hint(shape):
            is_dense = is_symbolic(shape) and hint(grown := _grown(y, shape)) == y.strides
            strides[index] = grown if is_dense else y.strides
            if not is_dense:
                fixed(shape)
        elif _kinds(y.shape) == _kinds(shape) and y.size:
            strides[index] = _grown(y, shape)
    return strides


def _kinds(shape: Shape) -> list[int]:
    return [_SMALL if size >= _SMALL else size for size in shape]


def settle(tracer: Tracer, func: Any, args: Any, kwargs: dict[str, Any], results: Any) -> Any:
    """What a rule returned for an op that makes new tensors, as new tensors with their strides."""
    name, made = func._opname, _tensors(results)
    if not made or name in _EXACT or (name == "dropout" and results is args[0]):
        return results
    operands = _tensors((args, tuple(kwargs.values())))
    shapes = [tuple(y.shape) for y in made]
    usual = name in _ROW_MAJOR or (
        name not in _PERMUTING
        and kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        and all(Layout.of(x).strides == dense_strides(x.shape) for x in operands)
    )
    if usual or all(not shape for shape in shapes):
        wanted = iter([dense_strides(shape) for shape in shapes])
    else:
        wanted = iter(_asked(tracer, func, args, kwargs, shapes))
    taken = {tracer.real[id(x)][1].storage for x in operands if id(x) in tracer.real}
    taken |= {x.alias.storage for x in operands if hasattr(x, "alias")}

    def place(y: Tensor) -> Tensor:
        alias, layout = tracer.alias(y), Layout(tuple(y.shape), next(wanted), 0)
        storage = alias.storage
        is_own = storage not in taken and storage.placed.size == layout.size and not storage.base
        taken.add(storage)
        if is_own and are_identical(alias.placed, layout) and not alias.detached:
            return y
        flags = tracer.is_known(y), tracer.needs_gradient(y)
        return tracer.stand_in(
            tracer.laid_out(tracer.read(y), layout, tracer.scope, *flags), y.dtype
        )

    return _mapped(place, Tensor, tuple(results) if isinstance(results, tuple) else results)
