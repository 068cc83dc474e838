"""torchvision's `nms`. The length of its result depends on data, so it is compiled on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from tremula.torch.compiled import Compiled
from tremula.torch.control import while_loop
from tremula.torch.executables import Options
from tremula.torch.signatures import Axes, Varying


def _padded(boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The boxes that are kept, followed by zeros, and how many they are."""
    order = scores.argsort(descending=True, stable=True)
    corners = boxes[order].t().contiguous()
    starts, ends = corners[:2], corners[2:]
    areas = (ends[0] - starts[0]) * (ends[1] - starts[1])
    places = torch.arange(order.shape[0])

    def keep_best(is_left: Tensor, kept: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        best = is_left.to(torch.int32).argmax(0, keepdim=True)
        sides = (ends.minimum(ends[:, best]) - starts.maximum(starts[:, best])).clamp(min=0)
        shared = sides[0] * sides[1]
        overlaps = (shared / (areas[best] + areas - shared)).double() > threshold
        return (
            is_left & ~overlaps & (places != best),
            kept.where(places != count, order[best]),
            count + 1,
        )

    start = torch.ones_like(order, dtype=torch.bool), torch.zeros_like(order), torch.tensor(0)
    _, kept, count = while_loop(lambda is_left, *_: is_left.any(), keep_best, start, ())
    return kept, count


def compile_nms(options: Options) -> Callable[[Tensor, Tensor, float], Tensor]:
    rows = Axes(frozenset({0}), frozenset())
    compiled = Compiled(_padded, Varying({0: rows, 1: rows}), options)

    def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
        if not len(boxes):
            return torch.empty(0, dtype=torch.int64, device="cpu")
        kept, count = compiled(boxes.detach().contiguous(), scores.detach().contiguous(), threshold)
        found: Tensor = kept[: int(count)]
        return found

    return nms
