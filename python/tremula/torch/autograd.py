"""A compiled function as one node of PyTorch's autograd.

A forward pass leaves its values on a tape, for a backward pass that was compiled with it, and which
expects cotangents for certain results. If others come, or the tape is used up or was not kept, the
forward pass runs again from the saved arguments and seed. So a result that is not used adds exactly
nothing to a gradient, and a parameter that only such results reach keeps None.
"""

import ctypes
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tremula.torch.errors import Error
from tremula.torch.inputs import InputLayouts, write_back
from tremula.torch.layouts import address_of

# Takes the saved arguments, and a cotangent or None for each result.
Backward = Callable[[list[Any], Sequence[Tensor | None]], list[Tensor | None]]


def hooks_saved_tensors() -> bool:
    """Whether something, such as a checkpoint, takes what is saved away to spare memory."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def preserved(args: Sequence[Any], layouts: InputLayouts, changed: Collection[int]) -> list[Any]:
    """The arguments, safe from later writes. Parameters are not copied: autograd checks those."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: Tensor) -> Tensor:
        if layouts.offsets or layouts.windows or layouts.overlaps:
            whole = x.untyped_storage()
            if whole._cdata not in storages:
                storages[whole._cdata] = whole.clone()
            return x.new_empty(0).set_(
                storages[whole._cdata], x.storage_offset(), x.shape, x.stride()
            )
        twin = x.new_empty_strided(x.shape, x.stride())
        if x.is_cpu and x.is_contiguous() and not (x.is_conj() or x.is_neg()):
            # PyTorch's copy would wake its threads, which would then spin beside ours.
            ctypes.memmove(twin.data_ptr(), address_of(x), x.nbytes)
        else:
            write_back(twin, x)
        return twin

    def is_shared(position: int, x: Tensor) -> bool:
        return (
            isinstance(x, torch.nn.Parameter)
            and position not in changed
            and not layouts.overlaps
            and not x.is_inference()
        )

    with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
        return [
            copy(x.detach()) if isinstance(x, Tensor) and not is_shared(position, x) else x
            for position, x in enumerate(args)
        ]


class _FirstDerivative(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, held: list[Any], *sources: Tensor) -> tuple[Any, ...]:
        return tuple(held)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> None:
        raise Error(
            "the tremula back end has no second derivatives; call that part of the model without "
            "torch.compile"
        )


class CompiledFunction(torch.autograd.Function):
    """Attaches results that are already computed. As operands, they would come back as views."""

    @staticmethod
    def forward(
        context: Any, held: tuple[list[Tensor], list[Any], Backward], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results, args, context.run_backward = held
        link = torch.empty(0, device="cpu")  # A further result, by which to depend on the node.
        context.numbers = [None if isinstance(x, Tensor) else x for x in args]
        context.save_for_backward(link, *(x if isinstance(x, Tensor) else None for x in args))
        context.set_materialize_grads(False)
        return link, *results

    @staticmethod
    def backward(context: Any, _: None, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        link, *saved = context.saved_tensors
        pairs = zip(saved, context.numbers, strict=True)
        args = [number if x is None else x for x, number in pairs]
        with torch.no_grad():
            gradients = context.run_backward(args, cotangents)
        if not torch.is_grad_enabled():
            return None, *gradients
        # Autograd would skip a derivative that did not seem to depend on what it is asked about.
        sources = [x for x in (link, *cotangents) if x is not None]
        return None, *_FirstDerivative.apply(gradients, *sources)
