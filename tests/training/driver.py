"""Building and running steps."""

import numpy as np

from harness import random
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Returns, Step


def op(op_type, *inputs, in_place=False, **attrs):
    return inputs[0].graph.add_op(op_type, inputs, attrs, in_place=in_place).outputs[0]


def variable(module, data, name=""):
    data = np.asarray(data)
    return module.main.add_variable(data.shape, data.dtype, name, data)


class Run:
    """Calling it gives each anchor with axes for transfers and replicas."""

    def __init__(self, module, anchors, check=False, rounding=False, **options):
        self.step = Step(module, anchors, **options)
        replicas = options.get("replicas", 1)
        self.session = Session(
            self.step.module,
            replicas=replicas,
            check_floating_point=check,
            stochastic_rounding=rounding,
        )
        batches = options.get("iterations", 1) * options.get("accumulation", 1)
        once = Returns.FINAL, Returns.SUM
        self.leading = {
            a.name: (1 if a.returns in once else batches // a.period, replicas) for a in anchors
        }

    def __call__(self, **feeds):
        streams = self.session.streams
        out = {
            s.name: np.zeros(self.leading[s.name] + s.shape, s.dtype)
            for s in streams
            if s.is_output
        }
        self.session.run(tuple((out if s.is_output else feeds)[s.name] for s in streams))
        return out

    def read(self, tensor, replica=0):
        return self.session.read_variable(self.step.variable(tensor), replica)


def add_up(x):
    """Adds the sum of all elements."""
    flat = op("AsStrided", x, shape=(1, int(np.prod(x.shape))), strides=(0, 1))
    return op("MatMul", flat, x.graph.add_constant(np.ones(flat.shape[1], x.dtype)))


class Regression:
    """The loss is the sum of the squares of `x @ weights[0] + weights[1]`."""

    def __init__(self, dtype=np.float32):
        self.module = Module()
        self.x = self.module.main.add_input((4, 3), dtype, "x")
        shapes = {"w": (3, 2), "b": (2,)}
        self.weights = [
            variable(self.module, random(*s, dtype=dtype), n) for n, s in shapes.items()
        ]
        self.y = op("Add", op("MatMul", self.x, self.weights[0]), self.weights[1])
        self.loss = add_up(op("Mul", self.y, self.y))

    def train(self, optimizer, anchors=(), **options):
        return Run(self.module, anchors, optimizer=optimizer, loss=self.loss, **options)
