"""Random graphs that are valid at several sizes.

A value has a twin for each run. The usual steps build for the first run, and each node is then
tried on the twins. One that does not fit them is taken back.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from random_graphs.generate import Generator
from random_graphs.model import Case, Node, Oracle, Value, is_float

RUNS = 6
PRIMES = [2, 3, 5, 7, 11, 13, 17, 31, 37, 67]
WITH_ONE, WITH_ZERO = RUNS - 2, RUNS - 1
MISFITS = ValueError, IndexError


class Size(int):
    """Its value in the first run, which knows those in all."""

    def __new__(cls, runs):
        if len(set(runs)) == 1:
            return int(runs[0])
        size = super().__new__(cls, runs[0])
        size.runs = tuple(map(int, runs))
        return size

    def __eq__(self, other):
        return self.runs == getattr(other, "runs", None)

    def __ne__(self, other):
        return not self == other

    def __hash__(self):
        return hash(self.runs)


def at_run(shape, run):
    return tuple(n.runs[run] if isinstance(n, Size) else int(n) for n in shape)


def varies(shape):
    return any(isinstance(n, Size) for n in shape)


@dataclass(eq=False)
class Sized(Value):
    twins: list = field(default_factory=list)

    @property
    def shape(self):
        return tuple(map(Size, zip(*(x.shape for x in self.twins), strict=True)))


def joined(twins):
    return Sized(twins[0].dtype, twins[0].cells, twins[0].data, twins)


class SizedGenerator(Generator):
    def __init__(self, seed, smooth):
        super().__init__(seed, smooth)
        self.sizes = [n for n in self.sizes if n]
        self.symbols = [self.symbol() for _ in range(self.between(1, 3))]
        self.has_zero = True  # Otherwise that run repeats the first.

    def symbol(self):
        usual = [n for n in self.sizes if 1 < n < 300]
        first, second = self.pick(usual + PRIMES[:4]), self.pick(PRIMES)
        others = [self.pick([*usual, first + 1, 2 * first, 2]) for _ in range(RUNS - 4)]
        return Size([first, second, *others, self.pick([1, 1, first]), self.pick([0, 0, second])])

    def is_small(self, shape):
        return all(math.prod(at_run(shape, run)) <= 4 * self.most for run in range(RUNS))

    def shape(self):
        for _ in range(100):
            shape = [
                self.pick(self.symbols if self.chance(0.55) else self.sizes)
                for _ in range(self.between(1, 4))
            ]
            if varies(shape) and self.is_small(shape):
                return shape
        return [min(self.symbols, key=lambda n: max(getattr(n, "runs", [n])))]

    def image(self, x):
        """Channels and kernels are fixed, as in networks."""
        if len(x.shape) >= 3 and not varies(x.shape[1:2]):
            return super().image(x)
        sizes = [self.pick([*self.symbols, 5]) for _ in range(self.between(2, 3))]
        return self.like([sizes[0], self.pick([1, 3, 8, 16, 32]), *sizes[1:]], x.dtype)

    def fresh(self, shape, dtype, data=None):
        if not self.is_small(shape) or (data is not None and varies(shape)):
            raise ValueError("too large, or a constant whose size varies")
        one = super().fresh
        return joined([one(at_run(shape, run), dtype, data) for run in range(RUNS)])

    def is_writable(self, *values):
        check = super().is_writable
        return all(check(*twins) for twins in zip(*(x.twins for x in values), strict=True))

    def results(self, node):
        """For each run: the cells of a view, or else the result for zeros."""

        def operand(x):
            kind = float if is_float(x.dtype) else x.dtype
            zeros = np.zeros(x.shape, kind)
            return x.cells if node.is_view else zeros if x.data is None else x.data.astype(kind)

        found = []
        for run in range(RUNS):
            try:
                found.append(
                    np.asarray(node.compute(*(operand(x.twins[run]) for x in node.inputs)))
                )
            except MISFITS:
                if run != WITH_ZERO or (self.has_zero and self.chance(0.6)):
                    raise
                self.has_zero = False
                found.append(found[0])
        return found

    def add(self, node, like=None, pools=True):
        first, results = node.inputs[0], self.results(node)
        shape = tuple(map(Size, zip(*(y.shape for y in results), strict=True)))
        y = self.fresh(shape, node.dtype or first.dtype)
        if node.is_view and self.chance(0.6):
            node.in_place, y = True, joined([Value(y.dtype, cells) for cells in results])
        fits = not node.is_view and (shape, y.dtype) == (first.shape, first.dtype)
        if fits and self.chance(0.35) and self.is_writable(first):
            node.in_place, y = True, joined([Value(y.dtype, x.cells) for x in first.twins])
        node.outputs = [y]
        self.block.nodes.append(node)
        if pools and y.cells.size <= self.most:
            self.pool.append(y)
        return y

    def of_sizes(self, op, inputs, compute, **attrs):
        """Arithmetic on shapes, whose values are known for each run."""
        node = Node(op, inputs, compute, attrs)
        one = super().fresh
        node.outputs = [joined([one(y.shape, np.int64, y) for y in self.results(node)])]
        self.block.nodes.append(node)
        return node.outputs[0]

    def size(self, n):
        """A vector of that one size."""
        if not isinstance(n, Size):
            return self.constant(np.array([n], np.int64))
        for x in self.pool:
            if n in x.shape:
                at = x.shape.index(n)
                return self.of_sizes(
                    "Shape",
                    [x],
                    lambda a, at=at: np.int64(a.shape[at : at + 1]),
                    start=at,
                    end=at + 1,
                )
        raise ValueError("no value here has that size")

    def vector(self, sizes):
        parts = [n if isinstance(n, Value) else self.size(n) for n in sizes]
        return self.of_sizes("Concat", parts, lambda *a: np.concatenate(a), axis=0)

    def expanded(self, x, shape):
        return self.add(Node("Expand", [x, self.vector(shape)], lambda a, s: np.broadcast_to(a, s)))

    def like(self, shape, dtype, broadcasts=False):
        shape = tuple(shape)
        if broadcasts and self.chance(0.5):
            shape = tuple(self.pick([n, n, 1]) for n in shape[self.between(0, len(shape)) :])
        if not varies(shape):
            return super().like(shape, dtype)
        same = [x for x in self.pool if (x.shape, x.dtype) == (shape, dtype)]
        if same and self.chance(0.7):
            return self.pick(same)
        if self.depth == 1 and dtype in self.dtypes and self.chance(0.8):
            self.block.inputs.append(self.fresh(shape, dtype))
            return self.block.inputs[-1]
        return self.expanded(super().like(fixed_part(shape), dtype), shape)

    def drawn_from(self, x, shape):
        y = super().drawn_from(x, fixed_part(shape))
        return self.expanded(y, shape) if varies(shape) else y

    def indices(self, shape, low, high):
        """They are in range for sizes of 1 and more, or the run is left out."""
        if self.chance(0.7):
            low, high = max(low, -1), min(high, 0)
        at = super().indices(fixed_part(shape), low, high)
        return self.expanded(at, shape) if varies(shape) else at

    def step_reshape(self, x):
        order = self.rng.permutation(len(x.shape)) if self.chance(0.3) else range(len(x.shape))
        sizes = [self.size(x.shape[axis]) for axis in order]
        if len(sizes) > 1:
            at = self.between(0, len(sizes) - 2)
            product = self.of_sizes("Mul", sizes[at : at + 2], np.multiply)
            sizes[at : at + 2] = self.pick([[product], [product], sizes[at : at + 2][::-1]])
        operands = [x, self.vector([*sizes, *[1] * (len(sizes) < 4)])]
        self.add(Node("Reshape", operands, np.reshape, {"allowzero": 1}))

    def step_expand(self, x):
        more = [self.pick([2, *self.symbols])] * (len(x.shape) < 4)
        self.expanded(x, more + [self.pick(self.symbols) if n == 1 else n for n in x.shape])

    def along_computed_slice(self, x, axis):
        two, size = self.size(2), self.size(self.pick([x.shape[axis], *self.symbols]))
        op, fn = self.pick([("Div", np.floor_divide), ("Sub", np.subtract), ("Mod", np.mod)])
        bounds = [
            self.of_sizes(op, [size, two], fn),
            self.pick([size, self.size(-1), self.size(0)]),
        ]
        operands = [x, *bounds[:: self.pick([1, -1])], self.size(axis)]

        def take(a, start, end, _):
            return a[(*[slice(None)] * axis, slice(start[0], end[0]))]

        self.add(Node("Slice", operands, take))

    def along_positions(self, x, axis):
        """Adds each element's position, or the axis's size."""
        if x.dtype in (np.float32, np.float64, np.int32, np.int64):
            size = self.of_sizes("Squeeze", [self.size(x.shape[axis])], np.squeeze)
            bounds = [self.constant(np.int64(0)), size, self.constant(np.int64(1))]
            y = self.of_sizes("Range", bounds, np.arange) if axis == len(x.shape) - 1 else size
            y = self.add(Node("Cast", [y], np.asarray, {"to": x.dtype}, dtype=x.dtype), pools=False)
            self.add(Node("Add", [x, y], np.add, error=lambda y, *_: abs(np.nan_to_num(y))))

    def grow(self, steps):
        for _ in range(2 * steps):
            block, pool, depth = self.block, self.pool, self.depth
            counts = len(block.nodes), len(block.inputs), len(pool)
            try:
                super().grow(min(steps, 1))
                steps = max(steps - 1, 0)
            except MISFITS:
                self.block, self.pool, self.depth = block, pool, depth
                for items, count in zip((block.nodes, block.inputs, pool), counts, strict=True):
                    del items[count:]


def fixed_part(shape):
    return tuple(1 if isinstance(n, Size) else n for n in shape)


@np.errstate(all="ignore")
def generate(seed):
    """One graph, as a case for each run that it is valid in, by the run's number."""
    g = SizedGenerator(seed, smooth=seed % 4 == 3)
    shapes = [g.shape(), g.shape()][: g.between(1, 2)]
    inputs = [g.fresh(g.pick(shapes), g.pick(g.dtypes)) for _ in range(g.between(1, 4))]
    block = g.body(inputs, None, g.between(1, 12))
    variables = {i for i, x in enumerate(block.inputs) if not varies(x.shape) and g.chance(0.5)}
    if g.smooth:
        block.outputs = [y for y in dict.fromkeys(block.outputs) if is_float(y.dtype)]
        block.outputs = block.outputs or block.inputs[:1]
    cases = {}
    for run in range(RUNS if g.has_zero else WITH_ZERO):
        feeds = [g.data(at_run(x.shape, run), x.dtype) for x in block.inputs]
        try:
            outputs, _ = Oracle().run(block, feeds)
        except MISFITS:  # An index is out of range.
            continue
        cotangents = [g.data(y.shape, x.dtype) for x, y in zip(block.outputs, outputs, strict=True)]
        cases[run] = Case(
            seed, block, [feeds], variables, variables, cotangents if g.smooth else None
        )
    return cases
