import numpy as np

from harness import random
from ops.table import Case, Known

X, SEED = random(4, 3, 5), np.uint32([7, 2**31 + 5])
TRAINING = Known(True)


def threefry(key, count):
    """The first words of Threefry-2x32-13 for the counters (0, 0), (1, 0)..., from the paper."""
    keys = [*map(int, key), int(key[0] ^ key[1]) ^ 0x1BD11BDA]
    a, b = np.arange(count, dtype=np.uint32) + keys[0], np.full(count, keys[1], np.uint32)
    for turn in range(13):
        distance = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = a + b
        b = (b << distance | b >> 32 - distance) ^ a
        if turn % 4 == 3:
            injection = turn // 4 + 1
            a, b = a + keys[injection % 3], b + keys[(injection + 1) % 3] + injection
    return a


def dropped(x, ratio, shape):
    draws = (threefry(SEED, np.prod(shape)) >> 8).reshape(shape) / 2**24
    mask = np.broadcast_to(draws >= ratio, x.shape)
    return (x * mask / (1 - ratio)).astype(x.dtype), mask


def unchanged(x, *_):
    return x, np.full(x.shape, True)


CASES = [
    *(
        Case("Dropout", [x, ratio, TRAINING, SEED], {}, lambda x, *_: dropped(x, 0.25, x.shape), 2)
        for x, ratio in [(X, Known(0.25, np.float32)), (np.float16([3] * 9), np.float16([0.25]))]
    ),
    Case("Dropout", [X, None, np.array(True), SEED], {}, lambda x, *_: dropped(x, 0.5, x.shape), 2),
    Case("Dropout", [X, None, np.array(False), SEED], {}, unchanged, 2),
    Case("Dropout", [X, Known(0.9, np.float32)], {}, unchanged, 2),
    Case("Dropout", [X, Known(0, np.float32), TRAINING], {}, unchanged, 2),
    Case("Dropout", [X, Known(1, np.float32), TRAINING, SEED], {}, lambda x, *_: 0 * x),
    Case(
        "ShapedDropout",
        [X, SEED],
        {"shape": [4, 1, 5], "ratio": 0.4},
        lambda x, _: dropped(x, 0.4, (4, 1, 5))[0],
    ),
]
