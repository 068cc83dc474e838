"""Ops that give another view of a storage. A meta tensor works out the layout of each."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula.torch.layouts import Layout
from tremula.torch.symbolic_views import VIEWS
from tremula.torch.symbols import fixed, hint, is_symbolic
from tremula.torch.tensors import Alias, StandIn
from tremula.torch.tracer import current, error

aten = torch.ops.aten
RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
# Views that PyTorch hides from autograd, and so does not mark as views.
UNMARKED = RESHAPES | {"unsafe_split", "unsafe_split_with_sizes"}
_UNBOUNDED = 2**56


def _meta(layout: Layout, dtype: torch.dtype) -> Tensor:
    return torch.empty(_UNBOUNDED, dtype=dtype, device="meta").as_strided(*layout)


def _ask_pytorch(func: Any, meta: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """None for a reshape that the strides do not allow."""
    if func is aten.view.dtype or func._opname not in RESHAPES:
        return func(meta, *args, **kwargs)
    result = meta.reshape(args[0])
    is_view = result._cdata == meta._cdata or torch._C._is_alias_of(result, meta)  # type: ignore[attr-defined]
    return result if is_view else None


def _each(function: Callable[[Any], Any], results: Any) -> Any:
    return list(map(function, results)) if isinstance(results, list) else function(results)


def _layouts(func: Any, x: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[Any, torch.dtype]:
    """The layout of the view, or a list of them, or None as above; and their element type."""
    tracer = current()
    layout = tracer.alias(x).placed
    if tracer.symbols and is_symbolic([layout, args, *kwargs.values()]):
        function = None if func is aten.view.dtype or kwargs else VIEWS.get(func._opname)
        if function:
            wanted = _ask_pytorch(func, _meta(hint(layout), x.dtype), hint(args), {})
            if wanted is None:
                return None, x.dtype
            found = function(layout, *args)
            if _each(hint, found) == _each(Layout.of, wanted):
                return found, x.dtype
        layout, args = fixed(layout), fixed(args)
        kwargs = {name: fixed(value) for name, value in kwargs.items()}
    result = _ask_pytorch(func, _meta(layout, x.dtype), args, kwargs)
    if result is None:
        return None, x.dtype
    return _each(Layout.of, result), result.dtype if isinstance(result, Tensor) else x.dtype


def _reshaped_copy(func: Any, x: Tensor, *args: Any) -> Any:
    """Rules rely on it, and so do programs written for devices on which every tensor is dense."""
    tracer = current()
    copy = tracer.copy(x, x.dtype)
    if tracer.follows_strides:
        for storage in tracer.alias(x).storage, copy.alias.storage:
            storage.false_view = True
    return view(func, copy, *args)


def view(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    tracer = current()
    base, (layouts, dtype) = tracer.alias(x), _layouts(func, x, args, kwargs)
    if layouts is None:
        return _reshaped_copy(func, x, *args)
    unseen = func is aten.detach.default or not torch.is_grad_enabled()
    detached = base.detached or (unseen and base.storage.needs_gradient)

    def stand_in(layout: Layout) -> StandIn:
        storage = base.storage
        if dtype.is_complex:
            raise error("complex numbers are not supported")
        if dtype != x.dtype:
            if dtype.itemsize > x.itemsize:  # The offset must be a multiple of the new size.
                tracer.offsets_used.add(storage)
            return tracer.stand_in(tracer.retyped(x, dtype, layout), dtype)
        if func is aten.as_strided.default:
            tracer.strides_matter = True
            if len(args) > 2 and args[2] is not None:
                tracer.offsets_used.add(storage)
            storage = tracer.reaching(storage, layout)
        return tracer.stand_in(Alias(storage, layout, detached), x.dtype)

    return _each(stand_in, layouts)


def resized(x: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    """What `resize_` makes of `x`: its storage from its first element on, grown if need be."""
    tracer, size = current(), fixed(size)
    if x.shape == tuple(size) and memory_format is None:
        return x.detach() if not x.requires_grad else x.view(size)
    alias, count = tracer.alias(x), math.prod(size)
    like = torch.empty(size, device="meta", memory_format=memory_format)
    storage, layout = alias.storage, Layout(tuple(size), like.stride(), alias.placed.offset)
    tracer.strides_matter = True
    rest = storage.placed.offset + storage.placed.extent - layout.offset
    if count <= rest:
        return x.as_strided(size, layout.strides)
    kept = torch.constant_pad_nd(x.as_strided([rest], [1]), [0, count - rest])
    storage.false_view = True  # Its other views would follow it to the new memory.
    return kept.as_strided(size, layout.strides)
