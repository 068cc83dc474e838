"""Ops that give another view of a storage. A meta tensor works out the layout of each."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tremula.torch.layouts import Layout
from tremula.torch.tensors import Alias, StandIn
from tremula.torch.tracer import current, error

aten = torch.ops.aten
RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})
# Views that PyTorch hides from autograd, and so does not mark as views.
UNMARKED = RESHAPES | {"unsafe_split", "unsafe_split_with_sizes"}
_UNBOUNDED = 2**56


def _meta(x: Tensor) -> Tensor:
    whole = torch.empty(_UNBOUNDED, dtype=x.dtype, device="meta")
    return whole.as_strided(*current().alias(x).placed)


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
    base, meta = tracer.alias(x), _meta(x)
    if func is aten.view.dtype:
        result = func(meta, *args, **kwargs)
    elif func._opname in RESHAPES:
        result = meta.reshape(args[0])
        if result._cdata != meta._cdata and not torch._C._is_alias_of(result, meta):  # type: ignore[attr-defined]
            return _reshaped_copy(func, x, *args)
    else:
        result = func(meta, *args, **kwargs)
    unseen = func is aten.detach.default or not torch.is_grad_enabled()
    detached = base.detached or (unseen and base.storage.needs_gradient)

    def stand_in(y: Tensor) -> StandIn:
        if y.is_complex():
            raise error("complex numbers are not supported")
        layout, storage = Layout.of(y), base.storage
        if y.dtype != x.dtype:
            if y.itemsize > x.itemsize:  # The offset must be a multiple of the new size.
                tracer.offsets_used.add(storage)
            return tracer.stand_in(tracer.retyped(x, y.dtype, layout), y.dtype)
        if func is aten.as_strided.default:
            tracer.strides_matter = True
            if len(args) > 2 and args[2] is not None:
                tracer.offsets_used.add(storage)
            storage = tracer.reaching(storage, layout)
        return tracer.stand_in(Alias(storage, layout, detached), x.dtype)

    return stand_in(result) if isinstance(result, Tensor) else [stand_in(y) for y in result]


def resized(x: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    """What `resize_` makes of `x`: its storage from its first element on, grown if need be."""
    tracer = current()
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
