"""Random ops. Each is a function of its uint32[2] seed, so give each a seed of its own."""

from collections.abc import Sequence

import numpy as np

from popxl import dtypes
from popxl.ops.utils import add_op, emit, ints
from popxl.tensor import Tensor


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` independent seeds."""
    if (seed.shape, seed.dtype) != ((2,), dtypes.uint32):
        raise ValueError(f"a seed has type uint32 and shape (2,), unlike {seed}")
    return tuple(add_op("SplitSeed", [seed], {}, ["seed"] * n)[1])


def random_uniform(
    seed_tensor: Tensor,
    shape: Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return emit(
        "RandomUniform",
        seed_tensor,
        shape=ints(shape),
        low=float(low),
        high=float(high),
        dtype=dtype._core,
    )


def random_normal(
    seed_tensor: Tensor,
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return emit(
        "RandomNormal",
        seed_tensor,
        shape=ints(shape),
        mean=float(mean),
        scale=float(std),
        dtype=dtype._core,
    )


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    """Zeroes each element with probability `p`, and divides the rest by `1 - p`."""
    return emit("Dropout", t, np.array(p, np.float32), np.array(True), seed_tensor)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Sequence[int], ratio: float) -> Tensor:
    """`dropout` with a mask of this shape, which broadcasts to that of `t`."""
    return emit("ShapedDropout", t, seed_tensor, shape=ints(shape), ratio=float(ratio))
