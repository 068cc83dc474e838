"""Ops of random graphs. A `step_` takes a value, and an `along_` also one of its axes."""

import functools
import math

import numpy as np

from random_graphs.model import Node, is_float
from random_graphs.values import FLOATS, OTHERS, Values


def own_size(y, *_):
    return np.abs(np.where(np.isnan(y), 0, y))


def no_rounding(y, *_):
    return np.zeros(y.shape)


def resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def erf(x):
    return np.vectorize(math.erf, [float])(x)


def taken(x, indices, axis):
    """NumPy checks no index if there is nothing to take."""
    np.arange(x.shape[axis])[indices]
    return x.take(indices, axis)


def scattered(base, indices, updates, axis, combine):
    base, at = base.copy(), list(np.indices(indices.shape))
    at[axis] = indices
    combine.at(base, tuple(at), updates)
    return base


UNARY = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda x: np.maximum(x, 0), "Floor": np.floor}
UNARY |= {"Ceil": np.ceil, "Round": np.rint, "Sign": np.sign}
CURVES = {"Tanh": np.tanh, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sin": np.sin, "Exp": np.exp}
CURVES |= {"Erf": erf, "Gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2, "Cos": np.cos}
CURVES |= {"Softplus": lambda x: np.logaddexp(x, 0), "Atan": np.arctan}
PARTIAL = {"Sqrt": np.sqrt, "Log": np.log, "Reciprocal": np.reciprocal}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
}
LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}
BITS = {"BitwiseAnd": np.bitwise_and, "BitwiseXor": np.bitwise_xor}


class Steps(Values):
    def step_unary(self, x):
        if x.dtype == np.bool_:
            return self.add(Node("Not", [x], np.logical_not))
        if not is_float(x.dtype):
            signed = (
                {"Neg": np.negative, "Abs": np.abs, "Sign": np.sign} if x.dtype.kind == "i" else {}
            )
            name, fn = self.pick(({"BitwiseNot": np.invert} | signed).items())
            return self.add(Node(name, [x], fn))
        name, fn = self.pick((UNARY | CURVES | ({} if self.smooth else PARTIAL)).items())

        def error(y, a):
            return 2 * own_size(y) + (name in ("Sin", "Cos")) / 4 + (name == "Gelu") * own_size(a)

        return self.add(Node(name, [x], fn, error=no_rounding if name in UNARY else error))

    def step_binary(self, x):
        extras = ({} if self.smooth else {"Div": np.divide}) if is_float(x.dtype) else BITS
        name, fn = self.pick((LOGIC if x.dtype == np.bool_ else BINARY | extras).items())
        operands = [x, self.like(x.shape, x.dtype, True)][:: self.pick([1, 1, -1])]
        return self.add(
            Node(name, operands, fn, error=no_rounding if name in ("Max", "Min") else own_size)
        )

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

    def step_tile(self, x):
        counts = [self.pick([1, 1, 2, 3]) for _ in x.shape]
        if x.cells.size * math.prod(counts) <= self.most:
            self.view("Tile", [x], lambda a: np.tile(a, counts), counts)

    def step_divide_integers(self, x):
        if x.dtype.kind in "iu":
            divisors = self.rng.choice([2, 3, 7, 100] + [-3] * (x.dtype.kind == "i"), x.shape[-1:])
            operands = [x, self.constant(np.asarray(divisors, x.dtype))]
            quotient = Node("Div", operands, lambda a, b: (a - np.fmod(a, b)) // b)
            self.add(self.pick([quotient, Node("Mod", operands, np.mod)]))

    def along_pad(self, x, axis):
        pads = np.zeros((2, len(x.shape)), np.int64)
        for each in {axis, self.between(0, len(x.shape) - 1)}:
            pads[:, each] = self.rng.integers(0, 3, 2)
        mode = self.pick(["constant", "constant", "edge", "wrap"][: 4 if x.cells.size else 1])
        settings, options = [pads.reshape(-1)], {}
        if mode == "constant" and self.chance(0.5):
            settings.append(np.ones((), x.dtype))
            options["constant_values"] = 1
        if pads.any():
            fn = functools.partial(np.pad, pad_width=pads.T, mode=mode, **options)
            self.add(Node("Pad", [x], fn, {"mode": mode}, tuple(settings)))

    def along_gather(self, x, axis):
        size = x.shape[axis]
        if self.chance(0.5):
            indices = self.indices(self.pick([(), (1,), (5,)]), -size, size - 1)
            self.add(Node("Gather", [x, indices], lambda a, i: taken(a, i, axis), {"axis": axis}))
        else:
            indices = self.indices(resized(x, axis, self.pick([size, 1, 3])), -size, size - 1)
            fn = functools.partial(np.take_along_axis, axis=axis)
            self.add(Node("GatherElements", [x, indices], fn, {"axis": axis}))

    def along_scatter(self, x, axis):
        if x.dtype == np.bool_ or x.dtype.itemsize == 2:
            return
        size, shape = x.shape[axis], resized(x, axis, self.pick([x.shape[axis], 1, 3]))
        operands = [x, self.indices(shape, -size, size - 1), self.like(shape, x.dtype)]
        name, combine = self.pick([("add", np.add), ("add", np.add), ("max", np.maximum)])

        def error(y, a, i, b):
            return 2 * scattered(own_size(a), i, own_size(b), axis, np.add) * (name == "add")

        fn = functools.partial(scattered, axis=axis, combine=combine)
        self.add(
            Node("ScatterElements", operands, fn, {"axis": axis, "reduction": name}, error=error)
        )

    def along_window(self, x, axis):
        size = self.between(1, x.shape[axis])
        operands = [x, self.indices([1], 0, x.shape[axis] - size)]
        attrs = {"axes": [axis], "sizes": [size]}
        self.add(
            Node("DynamicSlice", operands, lambda a, i: taken(a, i + np.arange(size), axis), attrs)
        )

    def along_update(self, x, axis):
        size = self.between(1, x.shape[axis])

        def update(a, start, b):
            a, places = a.copy(), taken(np.arange(a.shape[axis]), start + np.arange(size), 0)
            a[(*[slice(None)] * axis, places)] = b
            return a

        operands = [x, self.indices([1], 0, x.shape[axis] - size)]
        operands.append(self.like(resized(x, axis, size), x.dtype))
        self.add(Node("DynamicUpdate", operands, update, {"axes": [axis], "sizes": [size]}))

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
            return
        if not self.smooth and self.chance(0.3):
            name, fn = self.pick([("ArgMax", np.argmax), ("ArgMin", np.argmin)])
            fn = functools.partial(fn, axis=axis, keepdims=True)
            self.add(Node(name, [x], fn, {"axis": axis}, dtype=np.int64))
        elif self.chance(0.3):
            self.add(
                Node("Sort", [x], lambda a: np.sort(a, axis), {"axis": axis}, error=no_rounding)
            )
        else:
            fn, growth = functools.partial(np.cumsum, axis=axis), 2 + x.shape[axis] ** 0.5 / 4
            self.add(
                Node(
                    "CumSum", [x], fn, {}, (np.array(axis),), lambda y, a: growth * fn(own_size(a))
                )
            )
