"""Intercepts the calls that do not reach PyTorch's dispatcher as the user wrote them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tremula.torch import dialect, gradients
from tremula.torch.rules.table import assign, become, cast, common_type
from tremula.torch.subscripts import subscript
from tremula.torch.symbols import SYMBOLIC
from tremula.torch.tensors import StandIn
from tremula.torch.tracer import current, error

Handler = Callable[..., Any]
_LOSSES = frozenset(
    {"cross_entropy", "kl_div", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
    | {name for name in dir(torch.nn.functional) if name.endswith("_loss")}
)
_STRIDE_READERS = torch.Tensor.stride, torch.Tensor.is_contiguous, torch.Tensor.dim_order


def _is_device(item: Any) -> bool:
    names = dialect.current().devices
    return isinstance(item, str | torch.device) and str(item).partition(":")[0] in names


def _set_data(x: torch.Tensor, value: torch.Tensor) -> None:
    if x.shape == value.shape:
        assign(x.detach(), value.detach())
    else:
        become(x, current().copy(value.detach(), value.dtype))


def _register_hook(x: torch.Tensor, hook: Callable[..., Any]) -> Any:
    gradients.add_hooks(current(), x, [hook])
    return torch.utils.hooks.RemovableHandle(torch.nn.Module()._backward_hooks)


def _from_data(make: Handler, data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch would read the scalar tensors in a list, and fix symbolic numbers."""
    if type(data) in SYMBOLIC:
        return cast(data, (args[0] if args else kwargs.get("dtype")) or common_type(data))
    is_list = isinstance(data, list | tuple)
    if not is_list or {StandIn, *SYMBOLIC}.isdisjoint(map(type, tree_leaves(data))):
        return make(data, *args, **kwargs)
    parts = [_from_data(make, item, *args, **kwargs) for item in data]
    return torch.stack(parts).detach()


def _gaussian_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    var: torch.Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> torch.Tensor:
    """PyTorch's own branches on the values of `var`, to check them."""
    var = torch.as_tensor(var).clone()
    var = var.unsqueeze(-1) if var.dim() == x.dim() - 1 else var
    var.detach().clamp_(min=eps)
    losses = (var.log() + (x - target).square() / var + full * math.log(2 * math.pi)) / 2
    return {"mean": losses.mean, "sum": losses.sum, "none": losses.clone}[reduction]()  # type: ignore[operator]


def _contiguous(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The dispatcher hears nothing of a call that copies nothing."""
    current().mark_incidental(x)
    return x.contiguous(*args, **kwargs)


def _reading_strides(method: Handler, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    current().strides_matter |= isinstance(x, StandIn)
    return method(x, *args, **kwargs)


def _storage_offset(x: torch.Tensor) -> Any:
    if isinstance(x, StandIn):
        current().offsets_used.add(x.alias.storage)
    return _reading_strides(torch.Tensor.storage_offset, x)


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise error("a model cannot run autograd itself; return its loss, and use trainingModel")


_METHODS: dict[Any, Handler] = {
    torch.Tensor.__getitem__: functools.partial(subscript, torch.Tensor.__getitem__),
    torch.Tensor.__setitem__: functools.partial(subscript, torch.Tensor.__setitem__),
    torch.Tensor.tolist: lambda x: current().elements(x, "tolist()").tolist(),
    torch.Tensor.numpy: lambda x, force=False: current().elements(x, "numpy()"),
    torch.Tensor.__array__: lambda x, *a, **k: current().elements(x, "NumPy").__array__(*a, **k),
    torch.Tensor.__deepcopy__: lambda x, memo: x.detach().clone(),
    torch.tensor: functools.partial(_from_data, torch.tensor),
    torch.as_tensor: functools.partial(_from_data, torch.as_tensor),
    torch.nn.functional.gaussian_nll_loss: _gaussian_loss,
    torch.Tensor.contiguous: _contiguous,
    torch.Tensor.storage_offset: _storage_offset,
    **{method: functools.partial(_reading_strides, method) for method in _STRIDE_READERS},
    torch.Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    torch.Tensor.register_hook: _register_hook,
    torch.Tensor.backward: _refuse_backward,
    torch.autograd.grad: _refuse_backward,
}


class Calls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_device(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        if func is torch.Tensor.to:
            args = ["cpu" if _is_device(item) else item for item in args]
        result = (_METHODS.get(func) or dialect.current().calls.get(func, func))(*args, **kwargs)
        if getattr(func, "__name__", None) in _LOSSES and isinstance(result, torch.Tensor):
            current().mark_loss(result, is_declared=False)
        return result
