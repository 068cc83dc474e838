"""The values of a random graph while it is being made."""

import math

import ml_dtypes
import numpy as np

from random_graphs.model import Node, Value, is_float

FLOATS = [np.float32] * 6 + [np.float64, np.float16, ml_dtypes.bfloat16]
OTHERS = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
OTHERS += [np.int32, np.bool_, np.bool_]
SMALL, LARGE = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8], [1, 3, 15, 16, 17, 33, 64, 70]
HUGE = [1, 2, 3, 6, 32, 48, 130, 257, 1030, 4100]  # Past the CPU back end's blocks and thresholds.
COMPARISONS = {"Less": np.less, "Equal": np.equal, "GreaterOrEqual": np.greater_equal}


class Values:
    """A `smooth` one keeps to one float type and to ops that have a gradient."""

    def __init__(self, seed, smooth):
        self.rng, self.smooth = np.random.default_rng(seed), smooth
        self.sizes = self.pick([SMALL] * 15 + [LARGE] * 4 + [HUGE])
        self.most = (
            (40000 if smooth else 100000) if self.sizes is HUGE else 2000 if smooth else 10000
        )
        self.sizes = self.sizes + [0] * self.chance(0.1)
        types = [np.float32, np.float64] if smooth else FLOATS + OTHERS
        self.dtypes = [np.dtype(self.pick(types)) for _ in range(1 if smooth else 2)]
        self.has_specials = not smooth and self.chance(0.25)
        self.next_cell, self.depth = 0, 0
        self.block, self.pool = None, []

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def shape(self):
        shape = [self.pick(self.sizes) for _ in range(self.between(0, 4))]
        return shape if math.prod(filter(None, shape)) <= self.most else self.shape()

    def data(self, shape, dtype):
        if not is_float(dtype):
            wide = self.has_specials and dtype != np.bool_
            low, high = (-(2**63), 2**63) if wide else (0, 2) if dtype == np.bool_ else (-4, 9)
            return self.rng.integers(low, high, shape).astype(dtype)
        x = self.rng.uniform(-2, 2, shape)
        if not self.smooth and self.chance(0.3):
            x = self.rng.choice([0.0, 1.0, -1.0, 2.0], shape if self.chance(0.6) else ()) + 0 * x
        specials = self.rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
        return np.where(self.rng.random(shape) < 0.05 * self.has_specials, specials, x).astype(
            dtype
        )

    def fresh(self, shape, dtype, data=None):
        first, self.next_cell = self.next_cell, self.next_cell + math.prod(shape)
        return Value(np.dtype(dtype), np.arange(first, self.next_cell).reshape(shape), data)

    def constant(self, data):
        return self.fresh(data.shape, data.dtype, np.asarray(data))

    def value(self):
        return self.pick(self.pool[-3:] if self.chance(0.5) else self.pool)

    def like(self, shape, dtype, broadcasts=False):
        """A value of this type, or that broadcasts to it; computed from others, if that is easy."""
        shape = tuple(shape)
        if broadcasts and self.chance(0.5):
            shape = tuple(self.pick([n, n, 1]) for n in shape[self.between(0, len(shape)) :])
        same = [x for x in self.pool if (x.shape, x.dtype) == (shape, dtype)]
        if same and self.chance(0.85):
            return self.pick(same)
        if len(shape) > 1 and self.chance(0.25):
            order = self.rng.permutation(len(shape))
            x = self.like([shape[axis] for axis in np.argsort(order)], dtype)
            return self.view("Transpose", [x], lambda a: a.transpose(order), perm=order.tolist())
        if self.depth == 1 and dtype in self.dtypes and self.chance(0.6):
            self.block.inputs.append(self.fresh(shape, dtype))
            return self.block.inputs[-1]
        sources = [x for x in self.pool if x.dtype == dtype and x.cells.size]
        if not sources or self.chance(0.3):
            return self.constant(self.data(shape, dtype))
        return self.drawn_from(self.pick(sources), shape)

    def drawn_from(self, x, shape):
        x = self.reshaped(x, [-1])
        if x.cells.size >= math.prod(shape) and self.chance(0.7):
            count = math.prod(shape)
            start = self.between(0, x.cells.size - count)
            x = self.view(
                "Slice", [x], lambda a: a[start : start + count], [start], [start + count]
            )
            return self.reshaped(x, shape)
        indices = self.constant(self.rng.integers(0, x.cells.size, shape))
        return self.add(Node("Gather", [x, indices], np.take), like=shape)

    def is_writable(self, *values):
        cells = np.concatenate([x.cells.reshape(-1) for x in values])
        return np.unique(cells).size == cells.size

    def add(self, node, like=None, pools=True):
        first = node.inputs[0]
        if node.is_view:
            cells = np.asarray(node.compute(*(x.cells for x in node.inputs)))
            node.in_place = self.chance(0.6)
            y = Value(first.dtype, cells) if node.in_place else self.fresh(cells.shape, first.dtype)
        else:
            zeros = (
                np.zeros(x.shape, float if is_float(x.dtype) else x.dtype) for x in node.inputs
            )
            shape = np.shape(node.compute(*zeros)) if like is None else like
            y = self.fresh(shape, node.dtype or first.dtype)
            fits = (y.shape, y.dtype) == (first.shape, first.dtype)
            node.in_place = fits and self.chance(0.35) and self.is_writable(first)
            y = Value(first.dtype, first.cells) if node.in_place else y
        node.outputs = [y]
        self.block.nodes.append(node)
        if pools and y.cells.size <= self.most:
            self.pool.append(y)
        return y

    def view(self, op, inputs, compute, *settings, **attrs):
        settings = tuple(np.array(x, np.int64) for x in settings)
        return self.add(Node(op, inputs, compute, attrs, settings, is_view=True))

    def reshaped(self, x, shape):
        return self.view(
            "Reshape", [x], lambda a: a.reshape(shape), shape, allowzero=int(0 in shape)
        )

    def compared(self, x):
        if x.dtype == np.bool_:
            return x
        name, fn = self.pick(COMPARISONS.items())
        other = (
            self.constant(self.data((), x.dtype))
            if self.smooth
            else self.like(x.shape, x.dtype, True)
        )
        return self.add(Node(name, [x, other], fn, dtype=np.bool_))

    def condition(self, x):
        if not x.cells.size or self.chance(0.1):
            return self.constant(np.array(self.chance(0.5)))
        first = self.view("Slice", [self.reshaped(x, [-1])], lambda a: a[:1], [0], [1])
        return self.reshaped(self.compared(first), [])

    def indices(self, shape, low, high):
        """Integers from `low` to `high`, which may be known only at run time."""
        dtype = self.pick([np.int32, np.int64])
        options = [self.constant(self.rng.integers(low, high + 1, shape, dtype)) for _ in range(2)]
        if self.chance(0.5):
            return options[0]
        choice = Node("Where", [self.condition(self.value()), *options], np.where, dtype=dtype)
        return self.add(choice, pools=False)
