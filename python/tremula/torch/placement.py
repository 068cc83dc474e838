"""Which nodes of a graph must run in PyTorch, whether or not their ops could be compiled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from tremula.torch.dynamo import example, name_of
from tremula.torch.tensors import is_supported

SET_GRAD_ENABLED = torch._C._set_grad_enabled
# Each function that opens a context, and the one that closes it.
CONTEXTS: dict[Any, Any] = {
    torch.amp._enter_autocast: torch.amp._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}
_FOLLOWED = {SET_GRAD_ENABLED, *CONTEXTS, *CONTEXTS.values()}
_CHECKS = {"_check", "_check_is_size", "_assert", "_assert_scalar", "sym_constrain_range_for_size"}
_TRANSFORMS = "torch._C._functorch", "torch._functorch", "torch.autograd.forward_ad"
_AUTOGRAD_METHODS = {
    "requires_grad_",
    "register_hook",
    "retain_grad",
    "detach_",
    "backward",
    "grad",
}
_CONSTANTS = int, float, str, torch.dtype, torch.device, torch.Size, torch.memory_format, type(None)
_SPARSE_FLAG = 6  # Its position among the arguments of `embedding`.


def can_be_passed(value: Any) -> bool:
    """Whether compiled code can take it as an argument."""
    if not isinstance(value, Tensor):
        return isinstance(value, _CONSTANTS)
    with torch._C.DisableTorchFunctionSubclass():
        return (
            value.layout == torch.strided
            and (is_supported(value.dtype) or value.dtype in (torch.complex64, torch.complex128))
            and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
            and not (
                value.is_nested
                or value.is_conj()
                or value.is_neg()
                or value.is_meta
                or value._is_zerotensor()
            )
        )


def holds_tensors(node: fx.Node) -> bool:
    return any(isinstance(x, Tensor) for x in tree_leaves(example(node)))


def computes_tensors(node: fx.Node) -> bool:
    """Whether it makes one or, like `setitem`, may change one."""
    takes_one = any(map(holds_tensors, node.all_input_nodes))
    return holds_tensors(node) or (takes_one and example(node) is None)


def needs_gradient(node: fx.Node) -> bool:
    """Whether its result does or, if it has none, a tensor that it may change."""
    made = example(node)
    tensors = tree_leaves(list(map(example, node.all_input_nodes)) if made is None else made)
    return any(isinstance(x, Tensor) and x.requires_grad for x in tensors)


def transforms_functions(nodes: Sequence[fx.Node]) -> bool:
    """Whether it has `vmap`, `grad` or the like, which change what all other nodes mean."""
    return any(
        str(getattr(node.target, "__module__", "")).startswith(_TRANSFORMS)
        or name_of(node) == "grad"
        for node in nodes
        if node.op == "call_function"
    )


def _sets_state(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target in _FOLLOWED or example(node) is not None:
        return False
    name = getattr(node.target, "_opname", name_of(node))
    return name not in _CHECKS and not any(map(holds_tensors, node.all_input_nodes))


def _has_sparse_gradient(node: fx.Node) -> bool:
    is_embedding = node.target is torch.nn.functional.embedding
    flags = node.args[_SPARSE_FLAG : _SPARSE_FLAG + is_embedding]
    asks = any(flags) or node.kwargs.get("sparse") or node.kwargs.get("sparse_grad")
    return bool(asks) and needs_gradient(node)


def left_at_sight(nodes: Sequence[fx.Node]) -> Iterator[tuple[fx.Node, str]]:
    """Each with the reason."""
    for node in nodes:
        if _sets_state(node):
            yield node, "it sets PyTorch's own state"
        elif name_of(node) in _AUTOGRAD_METHODS or node.kwargs.get("requires_grad"):
            yield node, "it works on autograd's own graph"
        elif _has_sparse_gradient(node):
            yield node, "its gradient is sparse"
        elif any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(example(node))):
            yield node, "its result is a meta tensor"


def _storages(node: fx.Node, *, only_complex: bool = False) -> list[int]:
    return [
        x.untyped_storage()._cdata
        for x in tree_leaves(example(node))
        if isinstance(x, Tensor)
        and x.layout == torch.strided
        and (x.is_complex() or not only_complex)
    ]


def left_at_the_ends(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Iterator[tuple[fx.Node, str]]:
    """Those of a part's outputs that cannot leave compiled code, each with the reason."""
    complexes = {x for node in (*inputs, *nodes) for x in _storages(node, only_complex=True)}
    sharers = (
        Counter(x for node in (*inputs, *outputs) for x in _storages(node)) if complexes else {}
    )
    for node in outputs:
        if node.target in CONTEXTS or isinstance(example(node), torch.SymFloat | torch.SymBool):
            yield node, "its value is needed outside compiled code"
        elif complexes and any(x in complexes and sharers[x] > 1 for x in _storages(node)):
            yield node, "it gives a view of complex numbers"
