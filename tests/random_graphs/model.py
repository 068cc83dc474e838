"""Graphs as plain data, and what NumPy says that they compute."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np


def is_float(dtype):
    return "float" in np.dtype(dtype).name


@dataclass(eq=False)
class Value:
    """`cells` numbers the storage of each element, so values that alias share numbers."""

    dtype: np.dtype
    cells: np.ndarray
    data: np.ndarray | None = None  # Of a constant.

    @property
    def shape(self):
        return self.cells.shape


@dataclass(eq=False)
class Node:
    op: str
    inputs: list
    compute: object = None  # NumPy's version, on float64 in place of any float.
    attrs: dict = field(default_factory=dict)
    settings: tuple = ()  # Constant inputs that follow the others.
    error: object = None  # From result and operands: the size to which rounding is relative.
    dtype: object = None  # Of the result, if not that of the first input.
    is_view: bool = False
    in_place: bool = False
    bodies: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)


@dataclass(eq=False)
class Block:
    inputs: list
    nodes: list = field(default_factory=list)
    outputs: list = field(default_factory=list)


@dataclass(eq=False)
class Case:
    """With `cotangents`, its results are the gradients of the block's inputs."""

    seed: int
    block: Block
    feeds: list  # For each run, an array for each input.
    variables: set  # Positions of the inputs that persist between runs.
    rewritten: set  # Those of the variables that the host sets before each run.
    cotangents: list | None = None


def build(graph, block, inputs):
    """Adds the block's ops to a graph of the core, and gives its outputs."""
    tensors = dict(zip(block.inputs, inputs, strict=True))

    def tensor(value):
        if value not in tensors:
            tensors[value] = graph.add_constant(value.data)
        return tensors[value]

    for node in block.nodes:
        operands = [*map(tensor, node.inputs), *map(graph.add_constant, node.settings)]
        attrs, arguments = dict(node.attrs), iter(operands[node.op == "If" :])
        for name, body in node.bodies.items():
            attrs[name] = subgraph(graph.module, body, [next(arguments).shape for _ in body.inputs])
        count = len(node.outputs)
        op = graph.add_op(node.op, operands, attrs, outputs=count, in_place=node.in_place)
        tensors.update(zip(node.outputs, op.outputs, strict=True))
    return [tensor(value) for value in block.outputs]


def subgraph(module, block, shapes):
    graph = module.create_graph(f"body{len(module.graphs)}")
    inputs = [graph.add_input(n, x.dtype) for x, n in zip(block.inputs, shapes, strict=True)]
    graph.set_outputs(build(graph, block, inputs))
    return graph


class Oracle:
    """Runs blocks on real, mutable storage.

    With `noise`, a random generator, each rounded result is off by a few units in the last place.
    Several such runs show how far a correct result may stray. `wide` leaves out all rounding.
    """

    def __init__(self, noise=None, wide=False):
        self.noise, self.wide = noise, wide
        self.heaps, self.used = {}, {}

    def allocate(self, array):
        heap, start = (
            self.heaps.get(array.dtype, np.empty(0, array.dtype)),
            self.used.get(array.dtype, 0),
        )
        end = self.used[array.dtype] = start + array.size
        if end >= heap.size:
            heap = self.heaps[array.dtype] = np.concatenate([heap, np.empty(end + 64, array.dtype)])
        heap[start:end] = array.reshape(-1)
        return array.dtype, np.arange(start, end).reshape(array.shape)

    def read(self, place):
        return np.asarray(self.heaps[place[0]][place[1]])

    def write(self, place, array):
        self.heaps[place[0]][place[1]] = array

    def stored(self, array):
        return array.astype(np.float64) if self.wide and is_float(array.dtype) else array

    def disturb(self, y, size, dtype):
        limits = ml_dtypes.finfo(np.float64 if dtype == np.float64 else np.float32)
        shape = y.shape if self.noise.random() < 0.5 else ()
        sign = self.noise.choice([-1.0, 1.0], shape)
        is_open = np.isnan(size) & ~np.isnan(y) | (size < 0)  # Any result is acceptable.
        shift = sign * 4 * (float(limits.eps) * size + float(limits.tiny) * (size > 0))
        moves = np.isfinite(y) & np.isfinite(shift) & ((y != 0) | (self.noise.random() < 0.5))
        y = np.where(moves, y + shift, y)
        y = np.where(y == 0, sign * 0.0, y)
        return np.where(is_open, self.noise.choice([np.nan, np.inf, -np.inf, 0, 1e3], shape), y)

    def compute(self, node, operands):
        operands = [x.astype(np.float64) if is_float(x.dtype) else x for x in operands]
        dtype = node.outputs[0].dtype
        y = np.asarray(node.compute(*operands))
        if self.noise and node.error and is_float(dtype) and y.size:
            y = self.disturb(y.astype(np.float64), np.asarray(node.error(y, *operands)), dtype)
        result = y.astype(np.float64 if self.wide and is_float(dtype) else dtype)
        if self.noise and y.dtype.kind == "f" and dtype.kind in "iu":
            limits = np.iinfo(dtype)  # Outside them, a cast may give anything.
            anything = self.noise.choice(np.array([0, 1, limits.min, limits.max], dtype), y.shape)
            result = np.where((y > limits.min - 1) & (y < limits.max), result, anything)
        return np.asarray(result)

    def control(self, node, operands):
        """Gives the outputs, and by position the final value of each operand that a body saw."""
        if node.op == "If":
            first, body = 1, node.bodies["then_branch"]
            if not operands[0].item():
                first, body = 1 + len(body.inputs), node.bodies["else_branch"]
            outputs, finals = self.run(body, operands[first : first + len(body.inputs)])
            return outputs, dict(enumerate(finals, first))
        if node.op == "Call":
            outputs, finals = self.run(node.bodies["body"], operands)
            return outputs, dict(enumerate(finals))
        done = 0
        while done < node.attrs["count"] if "count" in node.attrs else operands[0].item():
            outputs, finals = self.run(node.bodies["body"], operands)
            operands, done = outputs + finals[len(outputs) :], done + 1
        return operands[: len(node.outputs)], dict(enumerate(operands))

    def run(self, block, arrays):
        """Gives the values of the outputs, and those of the inputs at the end."""
        places = {
            x: self.allocate(self.stored(a)) for x, a in zip(block.inputs, arrays, strict=True)
        }

        def place(value):
            if value not in places:
                places[value] = self.allocate(self.stored(value.data))
            return places[value]

        for node in block.nodes:
            at = [place(x) for x in node.inputs]
            if node.bodies:
                outputs, finals = self.control(node, [*map(self.read, at)])
                for index in set(node.attrs.get("modifies", ())) & set(finals):
                    self.write(at[index], finals[index])
                places.update(zip(node.outputs, map(self.allocate, outputs), strict=True))
            elif node.is_view:
                view = at[0][0], np.asarray(node.compute(*(cells for _, cells in at)))
                places[node.outputs[0]] = view if node.in_place else self.allocate(self.read(view))
            else:
                y = self.compute(node, [*map(self.read, at)])
                if node.in_place:
                    self.write(at[0], y)
                places[node.outputs[0]] = at[0] if node.in_place else self.allocate(y)
        return [[self.read(place(x)) for x in ends] for ends in (block.outputs, block.inputs)]
