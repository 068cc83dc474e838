"""Seeds for random ops, made on the host."""

import numpy as np

from tremula._types import Array


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> Array:
    """Independent uint32[2] seeds, with a leading axis for each of the three counts above 1."""
    counts = batches_per_step, gradient_accumulation_factor, replicas
    shape = [count for count in counts if count != 1]
    wide = np.random.default_rng(seed + offset).integers(0, 2**64, shape, np.uint64)
    return np.stack(np.divmod(wide, np.uint64(2**32)), axis=-1).astype(np.uint32)


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high half, then the low one."""
    if not 0 <= num < 2**64:
        raise ValueError(f"{num} does not fit in 64 unsigned bits")
    return divmod(num, 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < 2**32 and 0 <= b < 2**32):
        raise ValueError(f"{a} and {b} must each fit in 32 unsigned bits")
    return int(a) << 32 | int(b)
