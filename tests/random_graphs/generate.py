"""Random valid graphs. The same seed gives the same graph."""

import itertools

import numpy as np

from random_graphs.layers import Layers
from random_graphs.model import Block, Case, Node, is_float
from random_graphs.steps import Steps, own_size


class Generator(Steps, Layers):
    def body(self, arguments, results, steps):
        """A block whose outputs have the types of `results`; or any, if that is None."""
        outer = self.block, self.pool
        self.block = Block([self.fresh(x.shape, x.dtype) for x in arguments])
        self.pool, self.depth = list(self.block.inputs), self.depth + 1
        self.grow(steps)
        used = {x for node in self.block.nodes for x in node.inputs}
        unused = [x for x in self.pool if x not in used][::-1]
        if results is None:
            self.block.outputs = [self.pool[-1], *unused[1:6], self.value()]
        else:
            self.block.outputs = [self.like(y.shape, y.dtype) for y in results]
            for x in unused if results else ():
                index = self.between(0, len(results) - 1)
                self.block.outputs[index] = self.mixed(self.block.outputs[index], x)
        made, (self.block, self.pool), self.depth = self.block, outer, self.depth - 1
        return made

    def mixed(self, y, x):
        """A value of the type of `y` that depends on `x`, so that the work on `x` is not dead."""
        if x.dtype != y.dtype or not x.cells.size or self.chance(0.3):
            return y
        name, fn = ("Xor", np.logical_xor) if x.dtype == np.bool_ else ("Add", np.add)
        x = x if x.shape == y.shape else self.drawn_from(x, y.shape)
        return self.add(Node(name, [y, x], fn, error=own_size))

    def count_up(self, body, limit):
        """Gives a loop's body a condition and a counter, ahead of its other inputs and outputs."""
        going, count = self.fresh((), np.bool_), self.fresh((), np.int32)
        more, following = self.fresh((), np.bool_), self.fresh((), np.int32)
        one, end = self.constant(np.int32(1)), self.constant(np.int32(limit))
        body.nodes.append(Node("Add", [count, one], np.add, outputs=[following]))
        body.nodes.append(Node("Less", [following, end], np.less, outputs=[more]))
        body.inputs[:0], body.outputs[:0] = [going, count], [more, following]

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
            carried = arguments[: self.between(self.chance(0.8), len(arguments))]
            bodies = {"body": self.body(arguments, carried if op == "Repeat" else None, steps)}
        if op == "Repeat" and not self.smooth and self.chance(0.3):
            self.count_up(bodies["body"], self.between(1, 3))
            arguments, first = [self.condition(x), self.constant(np.int32(0)), *arguments], 2
        elif op == "Repeat":
            attrs["count"] = self.pick([0, 1, 2, 2, 2, 3, 3])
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
        names = [name for name in dir(self) if name.startswith(("step_", "along_"))]
        names += ["step_binary"] * 7 + ["step_control"] * 3 + ["step_unary", "step_transpose"] * 2
        names += ["step_matmul", "step_convolve", "along_reduce", "along_slice", "step_reshape"]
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
    feeds = [[g.data(x.shape, x.dtype) for x in block.inputs] for _ in range(2)]
    variables = {index for index in range(len(block.inputs)) if g.chance(0.4)}
    if not g.smooth:
        return Case(seed, block, feeds, variables, {index for index in variables if g.chance(0.3)})
    block.outputs = [y for y in dict.fromkeys(block.outputs) if is_float(y.dtype)]
    block.outputs = block.outputs or block.inputs[:1]
    cotangents = [g.data(y.shape, y.dtype) for y in block.outputs]
    return Case(seed, block, feeds, variables, variables, cotangents)
