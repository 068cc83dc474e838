import numpy as np
import torch.nn.functional as F

from harness import random
from ops.operands import SPECIAL, by_torch, edge, whole
from ops.table import Case

X = random(3, 11, low=-4, high=4)
FINITE_OR_NAN = np.concatenate([SPECIAL[~np.isinf(SPECIAL)], np.float32([-1e-6, 1e-6, -60, 100])])
FUNCTIONS = [
    ("Relu", {}, F.relu),
    ("LeakyRelu", {}, F.leaky_relu),
    ("LeakyRelu", {"alpha": 1.5}, lambda x: F.leaky_relu(x, 1.5)),
    ("Elu", {"alpha": 0.5}, lambda x: F.elu(x, 0.5)),
    ("Selu", {}, F.selu),
    ("Celu", {"alpha": 2.0}, lambda x: F.celu(x, 2.0)),
    ("HardSigmoid", {"alpha": 0.25}, lambda x: F.hardsigmoid(1.5 * x)),
    ("HardSwish", {}, F.hardswish),
    ("Softsign", {}, F.softsign),
    ("Softplus", {}, F.softplus),
    ("Softplus", {"beta": 2.0, "threshold": 3.0}, lambda x: F.softplus(x, 2, 3)),
    ("LogSigmoid", {}, F.logsigmoid),
    ("Mish", {}, F.mish),
    ("Swish", {}, F.silu),
    ("Swish", {"alpha": 0.5}, lambda x: 2 * F.silu(x / 2)),
    ("Gelu", {}, F.gelu),
    ("Gelu", {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
]

CASES = [
    *(Case(op, [X], attrs, by_torch(f)) for op, attrs, f in FUNCTIONS),
    *(edge(op, [FINITE_OR_NAN], attrs, by_torch(f), atol=1e-37) for op, attrs, f in FUNCTIONS),
    *(
        edge(op, [X.astype(np.float16)], attrs, by_torch(f), rtol=1e-3)
        for op, attrs, f in FUNCTIONS
    ),
    *(edge(op, [SPECIAL], {}, by_torch(f)) for op, f in [("Softplus", F.softplus), ("Elu", F.elu)]),
    Case("Relu", [whole(9)]),
    Case("PRelu", [X, random(3, 1)]),
    Case("ThresholdedRelu", [X], {"alpha": 0.7}),
    Case("Shrink", [X], {"bias": 0.3, "lambd": 1.2}),
    Case("SwiGLU", [X, random(3, 11)], {"alpha": 1.5}),
    Case("GeGLU", [X, random(3, 11)], {"approximate": "tanh"}),
]
