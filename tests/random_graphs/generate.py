"""Random valid graphs. The same seed gives the same graph."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np

from random_graphs.model import Block, Case, Node, Value, is_float

FLOATS = [np.float32] * 6 + [np.float64, np.float16, ml_dtypes.bfloat16]
OTHERS = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
OTHERS += [np.int32, np.bool_, np.bool_]
SMALL, LARGE = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8], [1, 3, 15, 16, 17, 33, 64, 70]


def own_size(y, *_):
    return np.abs(np.where(np.isnan(y), 0, y))


def no_rounding(y, *_):
    return np.zeros(y.shape)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def windows(x, kernel, strides, dilations, pads, fill):
    """[n, c, positions..., offsets...]"""
    rank = len(kernel)
    x = np.pad(
        x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill
    )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    x = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, 2 + rank)))
    return x[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


def convolve(x, w, group, **window):
    patches = windows(x, w.shape[2:], fill=0, **window)
    out, offsets = "xy"[: w.ndim - 2], "uv"[: w.ndim - 2]
    pairs = zip(np.split(patches, group, 1), np.split(w, group), strict=True)
    return np.concatenate(
        [np.einsum(f"nc{out}{offsets},mc{offsets}->nm{out}", *p) for p in pairs], 1
    )


UNARY = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda x: np.maximum(x, 0), "Floor": np.floor}
CURVES = {"Tanh": np.tanh, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sin": np.sin, "Exp": np.exp}
PARTIAL = {"Sqrt": np.sqrt, "Log": np.log}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
}
LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}
BITS = {"BitwiseAnd": np.bitwise_and, "BitwiseXor": np.bitwise_xor}
COMPARISONS = {"Less": np.less, "Equal": np.equal, "GreaterOrEqual": np.greater_equal}


class Generator:
    """A `smooth` one keeps to one float type and to ops that have a gradient."""

    def __init__(self, seed, smooth):
        self.rng, self.smooth = np.random.default_rng(seed), smooth
        self.sizes = (LARGE if self.chance(0.15) else SMALL) + [0] * self.chance(0.15)
        self.most = 1000 if smooth else 20000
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
        return shape if math.prod(shape) <= self.most else self.shape()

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
        sources = [x for x in self.pool if x.dtype == dtype and x.cells.size]
        if not sources or self.chance(0.3):
            return self.constant(self.data(shape, dtype))
        x = self.reshaped(self.pick(sources), [-1])
        indices = self.constant(self.rng.integers(0, x.cells.size, shape))
        return self.add(Node("Gather", [x, indices], np.take), like=shape)

    def is_writable(self, *values):
        cells = np.concatenate([x.cells.reshape(-1) for x in values])
        return np.unique(cells).size == cells.size

    def add(self, node, like=None):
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
        if y.cells.size <= self.most:
            self.pool.append(y)
        return y

    def view(self, op, inputs, compute, *settings, **attrs):
        settings = tuple(np.array(x, np.int64) for x in settings)
        return self.add(Node(op, inputs, compute, attrs, settings, is_view=True))

    def reshaped(self, x, shape):
        return self.view(
            "Reshape", [x], lambda a: a.reshape(shape), shape, allowzero=int(0 in shape)
        )

    def step_unary(self, x):
        if x.dtype == np.bool_:
            return self.add(Node("Not", [x], np.logical_not))
        if not is_float(x.dtype):
            return self.add(Node("BitwiseNot", [x], np.invert))
        name, fn = self.pick((UNARY | CURVES | ({} if self.smooth else PARTIAL)).items())

        def error(y, a):
            return 2 * own_size(y) + (name == "Sin") / 4

        return self.add(Node(name, [x], fn, error=no_rounding if name in UNARY else error))

    def step_binary(self, x):
        extras = ({} if self.smooth else {"Div": np.divide}) if is_float(x.dtype) else BITS
        name, fn = self.pick((LOGIC if x.dtype == np.bool_ else BINARY | extras).items())
        operands = [x, self.like(x.shape, x.dtype, True)][:: self.pick([1, 1, -1])]
        return self.add(
            Node(name, operands, fn, error=no_rounding if name in ("Max", "Min") else own_size)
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

    def step_where(self, x):
        operands = [self.compared(x), x, self.like(x.shape, x.dtype, True)]
        return self.add(Node("Where", operands, np.where, dtype=x.dtype))

    def step_assign(self, x):
        source = self.like(x.shape, x.dtype, True)
        return self.add(Node("Assign", [x, source], lambda a, b: np.broadcast_to(b, a.shape)))

    def step_cast(self, x):
        to = self.pick(
            self.dtypes if self.smooth or self.chance(0.7) else map(np.dtype, FLOATS + OTHERS)
        )
        rounds = x.dtype.itemsize > 2 and x.dtype != to
        return self.add(
            Node("Cast", [x], np.asarray, {"to": to}, error=own_size if rounds else None, dtype=to)
        )

    def step_reshape(self, x):
        shape = [*map(int, self.rng.permutation(x.shape))]
        at = self.between(0, len(shape))
        shape[at : at + 2] = [math.prod(shape[at : at + 2])] + [1] * (
            len(shape) < 4 and self.chance(0.3)
        )
        return self.reshaped(x, shape)

    def step_transpose(self, x):
        order = self.rng.permutation(len(x.shape)).tolist()
        return self.view("Transpose", [x], lambda a: a.transpose(order), perm=order)

    def step_expand(self, x):
        shape = [self.between(1, 3)] * (len(x.shape) < 4) + [3 if n == 1 else n for n in x.shape]
        return self.view("Expand", [x], lambda a: np.broadcast_to(a, shape), shape)

    def along_slice(self, x, axis):
        low = self.between(0, x.shape[axis] - 1)
        high, step = (
            self.between(low + (0 not in self.sizes), x.shape[axis]),
            self.pick([1, 1, 2, -1, -2]),
        )
        if step < 0 and high > low:
            low, high = high - 1, low - 1 if low else -x.shape[axis] - 1
        index = (*[slice(None)] * axis, slice(low, high, step))
        return self.view("Slice", [x], lambda a: a[index], [low], [high], [axis], [step])

    def along_concat(self, x, axis):
        shape = [*x.shape[:axis], self.pick([x.shape[axis], *self.sizes[:3]]), *x.shape[axis + 1 :]]
        parts = [x, self.like(shape, x.dtype)][:: self.pick([1, -1])]
        return self.view("Concat", parts, lambda *a: np.concatenate(a, axis), axis=axis)

    def along_pad(self, x, axis):
        pads = np.zeros((2, len(x.shape)), np.int64)
        pads[:, axis] = self.rng.integers(0, 3, 2)
        node = Node("Pad", [x], lambda a: np.pad(a, pads.T), settings=(pads.reshape(-1),))
        y = self.add(node)
        node.in_place = False  # In place, Pad is a view, which the oracle does not model.
        y.cells = self.fresh(y.shape, y.dtype).cells
        return y

    def along_gather(self, x, axis):
        indices = self.rng.integers(-x.shape[axis], x.shape[axis], self.pick([(), (1,), (5,)]))
        return self.add(
            Node(
                "Gather", [x, self.constant(indices)], lambda a, i: a.take(i, axis), {"axis": axis}
            )
        )

    def along_update(self, x, axis):
        size = self.between(1, x.shape[axis])
        start = self.between(0, x.shape[axis] - size)
        part = self.like([*x.shape[:axis], size, *x.shape[axis + 1 :]], x.dtype)

        def update(a, _, b):
            a = a.copy()
            a[(*[slice(None)] * axis, slice(start, start + size))] = b
            return a

        operands = [x, self.constant(np.array([start], np.int32)), part]
        return self.add(Node("DynamicUpdate", operands, update, {"axes": [axis], "sizes": [size]}))

    def along_reduce(self, x, axis):
        if x.dtype == np.bool_ or not x.cells.size:
            return None
        axes, keep = tuple({axis, self.between(0, len(x.shape) - 1)}), self.chance(0.5)
        name = self.pick(["Sum", "Max", "Min"] + ["Mean"] * is_float(x.dtype))
        fn = functools.partial(getattr(np, name.lower()), axis=axes, keepdims=keep)
        error = no_rounding if name in ("Max", "Min") else lambda y, a: 2 * fn(own_size(a))
        return self.add(
            Node(f"Reduce{name}", [x], fn, {"keepdims": keep}, (np.array(axes),), error)
        )

    def along_line(self, x, axis):
        if x.dtype == np.bool_:
            return None
        if not self.smooth and self.chance(0.3):
            fn = functools.partial(np.argmax, axis=axis, keepdims=True)
            return self.add(Node("ArgMax", [x], fn, {"axis": axis}, dtype=np.int64))
        if is_float(x.dtype) and self.chance(0.5):

            def error(y, a):
                return own_size(y) * (
                    4 + np.where(np.isfinite(a), abs(a), 0).max(axis, keepdims=True)
                )

            return self.add(
                Node("Softmax", [x], lambda a: softmax(a, axis), {"axis": axis}, error=error)
            )
        fn = functools.partial(np.cumsum, axis=axis)
        return self.add(
            Node("CumSum", [x], fn, {}, (np.array(axis),), lambda y, a: 2 * fn(own_size(a)))
        )

    def step_matmul(self, x):
        if not x.shape or not (is_float(x.dtype) or x.dtype.itemsize >= 4):
            return None
        batch = self.pick([(), x.shape[:-2]])
        other = self.like((*batch, x.shape[-1], self.pick(self.sizes)), x.dtype)

        def error(y, a, b):
            return 2 * np.where(np.isfinite(y), own_size(a) @ own_size(b), 0)

        return self.add(Node("MatMul", [x, other], np.matmul, error=error))

    def step_window(self, x):
        if not is_float(x.dtype):
            return None
        if len(x.shape) < 3 or not x.cells.size:
            sizes = [size for size in self.sizes if 0 < size < 20]
            x = self.like(
                [self.between(1, 2), *(self.pick(sizes) for _ in range(self.between(2, 3)))],
                x.dtype,
            )
        rank, channels = len(x.shape) - 2, x.shape[1]
        kernel = [self.pick([1, 2, 3, 3])] * rank
        window = {key: [self.pick([1, 1, 2])] * rank for key in ("strides", "dilations")}
        window["pads"] = [self.between(0, kernel[0] - 1) for _ in range(2 * rank)]
        span = (kernel[0] - 1) * window["dilations"][0] + 1
        if any(x.shape[2 + i] + sum(window["pads"][i::rank]) < span for i in range(rank)):
            return None
        if window["dilations"][0] == 1 and not self.has_specials and self.chance(0.25):

            def pool(a):
                return windows(a, kernel, fill=-np.inf, **window).max(tuple(range(-rank, 0)))

            return self.add(
                Node("MaxPool", [x], pool, window | {"kernel_shape": kernel}, error=no_rounding)
            )
        window["group"] = self.pick([1, 1, channels, math.gcd(channels, 2)])
        maps = window["group"] * self.pick([1, 2, 5, 16 if window["group"] == 1 else 1])
        w = self.like([maps, channels // window["group"], *kernel], x.dtype)

        def error(y, a, b):
            """Whether padding meets an infinity, and how far a NaN spreads, is left open."""
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                return -np.ones(y.shape)
            return np.full(y.shape, 2 * convolve(abs(a), abs(b), **window).max())

        return self.add(
            Node("Conv", [x, w], functools.partial(convolve, **window), window, error=error)
        )

    def body(self, arguments, results, steps):
        """A block whose outputs have the types of `results`; or any, if that is None."""
        outer = self.block, self.pool
        self.block = Block([self.fresh(x.shape, x.dtype) for x in arguments])
        self.pool, self.depth = list(self.block.inputs), self.depth + 1
        self.grow(steps)
        if results is None:
            self.block.outputs = [self.pool[-1], *(self.value() for _ in range(self.between(0, 3)))]
        else:
            self.block.outputs = [self.like(y.shape, y.dtype) for y in results]
        made, (self.block, self.pool), self.depth = self.block, outer, self.depth - 1
        return made

    def count_up(self, body, limit):
        """Gives a loop's body a condition and a counter, ahead of its other inputs and outputs."""
        going, count = self.fresh((), np.bool_), self.fresh((), np.int32)
        more, following = self.fresh((), np.bool_), self.fresh((), np.int32)
        one, end = self.constant(np.int32(1)), self.constant(np.int32(limit))
        body.nodes.append(Node("Add", [count, one], np.add, outputs=[following]))
        body.nodes.append(Node("Less", [following, end], np.less, outputs=[more]))
        body.inputs[:0], body.outputs[:0] = [going, count], [more, following]

    def condition(self, x):
        if not x.cells.size or self.chance(0.1):
            return self.constant(np.array(self.chance(0.5)))
        first = self.view("Slice", [self.reshaped(x, [-1])], lambda a: a[:1], [0], [1])
        return self.reshaped(self.compared(first), [])

    def step_control(self, x):
        if self.depth > 3:
            return
        op, steps = self.pick(["Call", "If", "Repeat", "Repeat"]), self.between(0, 5)
        arguments, attrs, first = [x, *(self.value() for _ in range(self.between(0, 3)))], {}, 0
        if op == "If":
            others = self.pick([arguments, [self.value(), x]])
            bodies = {"then_branch": self.body(arguments, None, steps)}
            bodies["else_branch"] = self.body(others, bodies["then_branch"].outputs, steps)
            arguments, first = [self.condition(self.value()), *arguments, *others], 1
        else:
            carried = arguments[: self.between(0, len(arguments))]
            bodies = {"body": self.body(arguments, carried if op == "Repeat" else None, steps)}
        if op == "Repeat" and not self.smooth and self.chance(0.3):
            self.count_up(bodies["body"], self.between(1, 3))
            arguments, first = [self.condition(x), self.constant(np.int32(0)), *arguments], 2
        elif op == "Repeat":
            attrs["count"] = self.pick([0, 1, 2, 2, 3, 3])
        attrs["modifies"] = []
        for index in range(first, len(arguments)):
            if self.chance(0.4) and self.is_writable(
                *(arguments[i] for i in [*attrs["modifies"], index])
            ):
                attrs["modifies"].append(index)
        outputs = [self.fresh(y.shape, y.dtype) for y in next(iter(bodies.values())).outputs]
        self.block.nodes.append(Node(op, arguments, attrs=attrs, bodies=bodies, outputs=outputs))
        self.pool += outputs

    def grow(self, steps):
        names = [name for name in vars(Generator) if name.startswith(("step_", "along_"))]
        names += ["step_binary"] * 5 + ["step_unary", "step_control", "step_control", "step_matmul"]
        for _ in range(steps):
            name, x = self.pick(names), self.value()
            if name.startswith("step_"):
                getattr(self, name)(x)
            elif axes := [axis for axis, size in enumerate(x.shape) if size]:
                getattr(self, name)(x, self.pick(axes))


@np.errstate(all="ignore")
def generate(seed):
    """Every fourth seed is a test of gradients."""
    g = Generator(seed, smooth=seed % 4 == 3)
    shapes = itertools.cycle([g.shape(), g.shape()][: g.between(1, 2)])
    inputs = [g.fresh(next(shapes), g.pick(g.dtypes)) for _ in range(g.between(1, 4))]
    block = g.body(inputs, None, g.between(1, 14))
    feeds = [g.data(x.shape, x.dtype) for x in inputs]
    if not g.smooth:
        return Case(seed, block, feeds, {index for index in range(len(inputs)) if g.chance(0.4)})
    block.outputs = [y for y in dict.fromkeys(block.outputs) if is_float(y.dtype)] or block.inputs[
        :1
    ]
    return Case(seed, block, feeds, set(), [g.data(y.shape, y.dtype) for y in block.outputs])
