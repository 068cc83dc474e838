"""PopTorch's ops for use inside a model. Each also works when PyTorch itself runs the model."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from poptorch._ops.hints import require_tensors
from poptorch._utils import require
from tremula.torch.compiled import Compiled
from tremula.torch.control import for_loop
from tremula.torch.rules.table import op, ops
from tremula.torch.tracer import active, error


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Marks the loss. `reduction` is "sum", "mean" or "none"."""
    require(reduction in ("sum", "mean", "none"), f"{reduction!r} is not sum, mean or none")
    require_tensors("identity_loss", x)
    loss = x.sum() if reduction == "sum" else x.mean() if reduction == "mean" else x.clone()
    if tracer := active():
        tracer.mark_loss(loss, is_declared=True)
    return loss


def nop(tensor: Tensor) -> Tensor:
    """Gives the tensor's values unchanged."""
    require_tensors("nop", tensor)
    return tensor.clone()


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """Prints the tensor each time the compiled model runs, and the gradient of the result."""
    require_tensors("ipu_print_tensor", tensor)
    if not active():
        return tensor
    return op(
        "PrintTensor",
        tensor.clone(),
        title=title,
        print_gradient=print_gradient,
        summarise_threshold=summarise_threshold,
        edge_items=edge_items,
        max_line_width=max_line_width,
        digits=digits,
        float_format=float_format,
        separator=separator[:1],
        open_bracket=open_bracket[:1],
        close_bracket=close_bracket[:1],
    )


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keeps these values for the backward pass, which computes the ones between them again."""
    if len(tensors) == 1 and isinstance(tensors[0], tuple | list):
        return type(tensors[0])(map(recomputationCheckpoint, tensors[0]))
    if not all(isinstance(x, Tensor) for x in tensors):
        raise ValueError("recomputationCheckpoint takes tensors only")
    tracer = active()
    kept = tuple(op("Checkpoint", x.clone()) if tracer and tracer.training else x for x in tensors)
    return kept[0] if len(kept) == 1 else kept


def _positions(function: str, dim: int, start: Tensor, size: int, step: int = 1) -> Tensor:
    if not all(isinstance(n, int) for n in (dim, size, step)):
        raise error(f"{function} needs Python integers for the dimension, size and step")
    return start.reshape(1).long() + torch.arange(0, size, step)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """`start : start + size : step` along `dim`, where `start` is a tensor."""
    require_tensors("dynamic_slice", tensor, start)
    return tensor.index_select(dim, _positions("dynamic_slice", dim, start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """A copy of `input` that has `src` at `start : start + size` along `dim`."""
    require_tensors("dynamic_update", input, src, start)
    if (input.dim(), input.dtype) != (src.dim(), src.dtype):
        raise error(
            f"dynamic_update needs one rank and type, but input is {tuple(input.shape)} "
            f"{input.dtype} and src is {tuple(src.shape)} {src.dtype}"
        )
    return input.index_copy(dim, _positions("dynamic_update", dim, start, size), src)


def _core_op(count: int, op_type: str, *operands: Tensor, **attrs: Any) -> list[Tensor]:
    """PyTorch has no such op, so outside a model it is compiled alone."""
    if active():
        return ops(count, op_type, *operands, **attrs)
    alone = Compiled(lambda *given: ops(count, op_type, *given, **attrs))
    return list(alone(*(x.detach() for x in operands)))


def ctc_beam_search_decoder(
    probs: Tensor, lengths: Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[Tensor]:
    """The best paths through log-probabilities [time, batch, class]: scores, lengths, labels."""
    require_tensors("ctc_beam_search_decoder", probs, lengths)
    attrs = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
    scores, *paths = _core_op(3, "CtcBeamSearchDecoder", probs, lengths, **attrs)
    return [scores, *(x.int() for x in paths)]


def nearest(
    x: Tensor,
    y: Tensor,
    batch_x: list[int] | Tensor | None = None,
    batch_y: list[int] | Tensor | None = None,
) -> Tensor:
    """For each point of `x`, the index of the nearest point of `y` in the same sample."""
    require_tensors("nearest", x, y)
    batches = [
        torch.zeros(len(points)) if batch is None or not len(batch) else torch.as_tensor(batch)
        for points, batch in ((x, batch_x), (y, batch_y))
    ]
    points = (p.reshape(len(p), -1) for p in (x, y))
    return _core_op(1, "Nearest", *points, *(batch.int() for batch in batches))[0]


def _farthest_points(points: Tensor, count: int, random_start: bool) -> Tensor:
    def step(chosen: Tensor, last: Tensor, gaps: Tensor) -> list[Tensor]:
        gaps = gaps.minimum((points - points.index_select(0, last)).square().sum(1))
        return [torch.cat([chosen[1:], last]), gaps.argmax(0, keepdim=True), gaps]

    first = torch.randint(len(points) if random_start else 1, [1])
    state = [first.new_zeros(count), first, points.new_full([len(points)], math.inf)]
    return for_loop(count, step, state)[0]


def fps(src: Tensor, ptr: list[int], ratio: float = 0.5, random_start: bool = False) -> Tensor:
    """Farthest point sampling: the indices of `ratio` of the points between each two of `ptr`."""
    require_tensors("fps", src)
    if not isinstance(ptr, list) or len(ptr) < 2 or not 0 < ratio <= 1:
        raise error("fps needs a list of at least two offsets, and a ratio above 0 and at most 1")
    points = src.detach().reshape(len(src), -1)
    return torch.cat(
        [
            a + _farthest_points(points[a:b], math.ceil((b - a) * ratio), random_start)
            for a, b in itertools.pairwise(ptr)
            if b > a
        ]
    )


class NameScope:
    """A scope whose name starts those of the ops in it, in errors and reports."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), "a NameScope's name must be a string")
        self.name = name

    def __enter__(self) -> None:
        if tracer := active():
            tracer.name_scopes.append(self.name)

    def __exit__(self, *exception: object) -> None:
        if tracer := active():
            tracer.name_scopes.pop()
