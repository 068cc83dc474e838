"""Times large single ops beside PyTorch, forwards and with their gradients, to find cliffs.

python bench/sweep.py [REGEX]
"""

import ctypes
import re
import statistics
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

CLIFF = 0.5  # Ratios under it are listed.
SECONDS, FEWEST_STEPS = 0.04, 12
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def square():
    return [rand(1024, 1024) * 0.9 + 0.05]


def pair():
    return square() + square()


def image():
    return [randn(8, 32, 64, 64)]


def volume():
    return [randn(2, 16, 24, 32, 32)]


def classes():
    return [randn(2048, 1000), randint(1000, (2048,))]


def rows():
    return [randn(4096, 256), randint(4096, (4096,))]


def elements():
    return [*square(), randint(1024, (1024, 1024))]


def weighted(*shape, operand=image):
    return lambda: [*operand(), randn(*shape)]


def named(module, names, inputs):
    return {name: (getattr(module, name), inputs) for name in names.split()}


def along(names, *axes):
    return {
        f"{name} {axis}": (lambda x, name=name, axis=axis: getattr(torch, name)(x, axis), square)
        for name in names.split()
        for axis in axes
    }


CASES = {
    **named(
        torch,
        "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan",
        square,
    ),
    **named(
        torch,
        "sinh cosh tanh asinh atanh erf erfc erfinv lgamma digamma sigmoid logit round sign",
        square,
    ),
    **named(F, "gelu silu mish elu softplus logsigmoid hardswish glu normalize", square),
    **named(
        torch, "add div pow atan2 fmod remainder floor_divide hypot logaddexp xlogy maximum", pair
    ),
    **named(
        F,
        "mse_loss smooth_l1_loss binary_cross_entropy cosine_similarity",
        pair,
    ),
    **named(torch, "sum std max argmax median tril", square),
    **along("sum prod var amax max argmin logsumexp softmax log_softmax", 0, 1),
    **along("cumsum cumprod cummax logcumsumexp sort median mode", 0, 1),
    "topk": (lambda x: x.topk(10), square),
    "searchsorted": (torch.searchsorted, lambda: [rand(10_000).sort()[0], rand(200_000)]),
    "histc": (lambda x: x.detach().histc(100, 0, 1), square),
    "transpose": (lambda x: x.t().contiguous(), square),
    "channels last": (lambda x: x.permute(0, 2, 3, 1).contiguous(), image),
    "flip": (lambda x: x.flip(1), square),
    "roll": (lambda x: x.roll(5, 1), square),
    "cat": (lambda x, y: torch.cat([x, y], 1), pair),
    "stack": (lambda x, y: torch.stack([x, y], -1), pair),
    "repeat": (lambda x: x.repeat(1, 2), square),
    "reflect": (lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), image),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), image),
    "unfold": (lambda x: F.unfold(x, 3), image),
    "fold": (lambda x: F.fold(x, 34, 3), lambda: [randn(8, 288, 1024)]),
    "gather 0": (lambda x, i: x.gather(0, i), elements),
    "gather 1": (lambda x, i: x.gather(1, i), elements),
    "scatter 1": (lambda x, i: x.scatter(1, i, 0.0), elements),
    "scatter_add 0": (lambda x, i: x.scatter_add(0, i, x), elements),
    "scatter_reduce 1": (lambda x, i: x.scatter_reduce(1, i, x, "amax"), elements),
    "index_select": (lambda x, i: x.index_select(0, i), rows),
    "index_add": (lambda x, i: x.index_add(0, i, x), rows),
    "index_put": (lambda x, i: x.index_put((i,), x, True), rows),
    "embedding_bag": (lambda x, i: F.embedding_bag(i, x, torch.arange(64) ** 2), rows),
    "one_hot": (lambda x, i: F.one_hot(i, 1000), classes),
    "masked_scatter": (lambda x, y: x.masked_scatter(x > 0.5, y), pair),
    "cross_entropy": (F.cross_entropy, classes),
    "ctc_loss": (
        lambda x, y: F.ctc_loss(x.log_softmax(2), y, [200] * 16, [30] * 16),
        lambda: [randn(200, 16, 64), randint(1, 64, (16, 30))],
    ),
    "dropout": (F.dropout, square),
    "randn": (lambda x: x + torch.randn_like(x), square),
    "layer_norm": (lambda x: F.layer_norm(x, [1024]), square),
    "group_norm": (lambda x: F.group_norm(x, 8), image),
    "instance_norm": (F.instance_norm, image),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), image),
    "local_response_norm": (lambda x: F.local_response_norm(x, 5), image),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), image),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), volume),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 1, 1), image),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 7), image),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 7), image),
    **{
        mode: (lambda x, mode=mode: F.interpolate(x, 96, mode=mode), image)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda: [*image(), rand(8, 64, 64, 2) * 2 - 1],
    ),
    "conv1d": (F.conv1d, lambda: [randn(8, 64, 2048), randn(64, 64, 5)]),
    "conv2d": (F.conv2d, weighted(32, 32, 5, 5)),
    "conv2d grouped": (lambda x, w: F.conv2d(x, w, groups=8), weighted(32, 4, 3, 3)),
    "conv2d depthwise": (lambda x, w: F.conv2d(x, w, padding=3, groups=32), weighted(32, 1, 7, 7)),
    "conv3d": (F.conv3d, weighted(16, 16, 3, 3, 3, operand=volume)),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, stride=2), weighted(32, 16, 4, 4)),
    "matmul": (torch.matmul, pair),
    "matmul float64": (torch.matmul, lambda: [randn(384, 384).double() for _ in range(2)]),
    "mv": (torch.mv, weighted(1024, operand=square)),
    "outer": (torch.outer, lambda: [randn(1024), randn(1024)]),
    "bmm small": (torch.bmm, lambda: [randn(16384, 8, 8), randn(16384, 8, 8)]),
    "cdist": (torch.cdist, lambda: [randn(512, 128), randn(512, 128)]),
    "rfft": (lambda x: torch.view_as_real(torch.fft.rfft(x)), square),
    "attention": (
        lambda q: F.scaled_dot_product_attention(q, q, q),
        lambda: [randn(4, 8, 256, 64)],
    ),
}


def fastest(step):
    step()
    time.sleep(0.1)  # The other side's spinning threads fall asleep.
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end or len(times) < FEWEST_STEPS:
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def first(results):
    return results if isinstance(results, torch.Tensor) else results[0]


def compare(function, inputs, gradient):
    """Eager's time and ours. Given the result's gradient, a step also goes backwards."""
    leaves = [x.requires_grad_(gradient is not None) for x in inputs if x.is_floating_point()]

    def step(run):
        y = first(run(*inputs))
        if gradient is not None:
            torch.autograd.grad(y, leaves, gradient, allow_unused=True)

    torch.compiler.reset()
    compiled = torch.compile(lambda *operands: first(function(*operands)), backend="tremula")
    ours = fastest(lambda: step(compiled))
    return fastest(lambda: step(function)), ours


def keep_freed_memory():
    """Faults on a result's fresh pages cost more than most of these ops, and fall by chance."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def main():
    keep_freed_memory()
    warnings.simplefilter("ignore")
    ratios = {}
    for name, (function, make) in CASES.items():
        if not re.search(sys.argv[1] if sys.argv[1:] else "", name):
            continue
        inputs = [x.requires_grad_(x.is_floating_point()) for x in make()]
        y = first(function(*inputs))
        gradients = {name: None}
        if y.requires_grad and name != "floor_divide":
            gradients[f"{name}, with gradient"] = torch.randn_like(y)
        for label, gradient in gradients.items():
            eager, ours = compare(function, inputs, gradient)
            ratios[label] = eager / ours
            print(
                f"{label:48} {eager * 1e3:8.2f} ms {ours * 1e3:8.2f} ms {eager / ours:6.2f}x",
                flush=True,
            )
    print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x of {len(ratios)}")
    print(f"under {CLIFF}x:", "; ".join(name for name, ratio in ratios.items() if ratio < CLIFF))


if __name__ == "__main__":
    main()
