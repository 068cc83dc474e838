"""Building and running steps."""

import numpy as np

from tremula._session import Session
from tremula._step import Returns, Step


def op(op_type, *inputs, in_place=False, **attrs):
    return inputs[0].graph.add_op(op_type, inputs, attrs, in_place=in_place).outputs[0]


def variable(module, data, name=""):
    data = np.asarray(data)
    return module.main.add_variable(data.shape, data.dtype, name, data)


class Run:
    """Calling it gives each anchor with axes for transfers and replicas."""

    def __init__(self, module, anchors, check=False, **options):
        self.step = Step(module, anchors, **options)
        replicas = options.get("replicas", 1)
        self.session = Session(self.step.module, replicas=replicas, check_floating_point=check)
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
