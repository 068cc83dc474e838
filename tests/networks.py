"""Random networks, built twice: in the core, and in PyTorch with float64."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from harness import run
from tremula._ir import Module, Tensor
from tremula._step import differentiate


class Pair(NamedTuple):
    ours: Tensor
    theirs: torch.Tensor


class Network:
    """Each layer maps [batch, channels, pixels...] to another such pair."""

    def __init__(self, seed):
        self.rng, self.module = np.random.default_rng(seed), Module()
        self.graph = self.module.create_graph("network")
        self.leaves = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def leaf(self, *shape, scale=1.0):
        return self.leaf_of(self.rng.standard_normal(shape) * scale)

    def leaf_of(self, values):
        data = np.asarray(values, np.float32)
        theirs = torch.tensor(data, dtype=torch.float64, requires_grad=True)
        self.leaves.append(Pair(self.graph.add_input(data.shape, data.dtype), theirs))
        return self.leaves[-1]

    def constant(self, data):
        return Pair(self.graph.add_constant(data), torch.tensor(data))

    def op(self, name, judge, *operands, **attrs):
        ours = self.graph.add_op(name, [x.ours for x in operands], attrs).outputs[0]
        return Pair(ours, judge(*(x.theirs for x in operands)))

    def reshape(self, x, *shape):
        sizes = self.constant(np.array(shape))
        return self.op("Reshape", lambda x, _: x.reshape(shape), x, sizes)

    def transpose(self, x, *order):
        return self.op("Transpose", lambda x: x.permute(order), x, perm=order)

    def convolve(self, x, channels, taps, stride=1, dilation=1, pad=0, groups=1, transposed=False):
        rank, given = x.theirs.ndim - 2, x.theirs.shape[1]
        shape = (given, channels // groups) if transposed else (channels, given // groups)
        w = self.leaf(*shape, *[taps] * rank, scale=(given // groups * taps**rank) ** -0.5)
        judge = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return self.op(
            "ConvTranspose" if transposed else "Conv",
            lambda *x: judge(*x, stride=stride, padding=pad, dilation=dilation, groups=groups),
            *(x, w, *(self.leaf(channels) for _ in range(self.pick(0, 1)))),
            strides=[stride] * rank,
            dilations=[dilation] * rank,
            pads=[pad] * 2 * rank,
            group=groups,
        )

    def convolution(self, x):
        channels, smallest = x.theirs.shape[1], min(x.theirs.shape[2:])
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        out = groups * (self.pick(1, 2) if groups == channels > 2 else self.pick(1, 3, 16, 20))
        taps, dilation, stride = self.pick(1, 2, 3, 5), self.pick(1, 1, 2), self.pick(1, 1, 2, 3)
        span = (taps - 1) * dilation + 1
        if x.theirs[0, 0].numel() < 40 and self.pick(0, 1):
            return self.convolve(x, out, taps, stride, dilation, span // 3, groups, True)
        pad = max(self.pick(0, 1, span // 2, span), (span - smallest + 1) // 2)
        return self.convolve(x, out, taps, stride, dilation, pad, groups)

    def residual(self, x):
        y = self.activation(self.convolve(x, self.pick(32, 48), 3, pad=1))
        return self.op("Add", torch.add, x, self.convolve(y, x.theirs.shape[1], 3, pad=1))

    def branches(self, x):
        parts = self.convolve(x, self.pick(5, 16), 1), self.activation(x)
        return self.op("Concat", lambda *x: torch.cat(x, 1), *parts, axis=1)

    def excitation(self, x):
        axes = tuple(range(2, x.theirs.ndim))
        means = self.op("GlobalAveragePool", lambda x: x.mean(axes, keepdim=True), x)
        gates = self.op("Sigmoid", torch.sigmoid, self.convolve(means, x.theirs.shape[1], 1))
        return self.op("Mul", torch.mul, x, gates)

    def activation(self, x):
        return self.op(*self.pick(("Tanh", torch.tanh), ("Gelu", F.gelu), ("Elu", F.elu)), x)

    def pool(self, x):
        rank, size = x.theirs.ndim - 2, min(self.pick(2, 3), *x.theirs.shape[2:])
        stride, pad, ceil = self.pick(1, 2, 3), self.pick(0, size // 2), self.pick(False, True)
        window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "ceil_mode": ceil}
        name, kind = self.pick(("MaxPool", "max"), ("AveragePool", "avg"))
        if kind == "avg":
            window["count_include_pad"] = 1
        else:  # Rounding must not decide between equal values.
            x = self.op("Add", torch.add, x, self.leaf(*x.theirs.shape))
        judge = getattr(F, f"{kind}_pool{rank}d")
        window["pads"] = [pad] * 2 * rank
        return self.op(name, lambda x: judge(x, size, stride, pad, ceil_mode=ceil), x, **window)

    def batch_norm(self, x):
        channels = x.theirs.shape[1]
        unused = self.constant(np.ones(channels, np.float32))
        return self.op(
            "BatchNormalization",
            lambda x, w, b, *_: torch.batch_norm(x, w, b, None, None, True, 0, 0.5, False),
            *(x, self.leaf(channels), self.leaf(channels), unused, unused),
            training_mode=1,
            epsilon=0.5,
        )

    def group_norm(self, x, groups=None):
        channels = x.theirs.shape[1]
        groups = groups or self.pick(1, channels, 2 - channels % 2)
        return self.op(
            "GroupNormalization",
            lambda x, w, b: torch.group_norm(x, groups, w, b, 0.5),
            *(x, self.leaf(channels), self.leaf(channels)),
            num_groups=groups,
            epsilon=0.5,
        )

    def softmax(self, x):
        axis = self.pick(1, -1)
        name, judge = self.pick(("Softmax", F.softmax), ("LogSoftmax", F.log_softmax))
        return self.op(name, lambda x: judge(x, axis), x, axis=axis)

    def resize(self, x):
        rank = x.theirs.ndim - 2
        scale = 2.0 if x.theirs[0, 0].numel() < 60 or min(x.theirs.shape[2:]) < 2 else 0.5
        mode = self.pick("nearest-exact", ["linear", "bilinear", "trilinear"][rank - 1])
        return self.op(
            "Resize",
            lambda x, *_: F.interpolate(x, scale_factor=scale, mode=mode),
            x,
            *(self.constant(np.float32(v)) for v in ([], [1, 1, *[scale] * rank])),
            mode="linear" if "linear" in mode else "nearest",
            nearest_mode="round_prefer_ceil",
        )

    def attention(self, x):
        batch, channels, *pixels = x.theirs.shape
        heads, width, causal = self.pick(1, 3), self.pick(4, 16), self.pick(False, True)
        tokens = self.op(
            "LayerNormalization",
            lambda x, w: F.layer_norm(x, [channels], w, eps=0.5),
            self.transpose(self.reshape(x, batch, channels, -1), 0, 2, 1),
            self.leaf(channels),
            epsilon=0.5,
        )

        def project(x, size):
            given = x.theirs.shape[-1]
            return self.op("MatMul", torch.matmul, x, self.leaf(given, size, scale=given**-0.5))

        parts = [project(tokens, heads * width) for _ in "qkv"]
        y = self.op(
            "ScaledDotProductAttention",
            lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal),
            *(self.transpose(self.reshape(p, batch, -1, heads, width), 0, 2, 1, 3) for p in parts),
            is_causal=causal,
        )
        y = self.reshape(self.transpose(y, 0, 2, 1, 3), batch, -1, heads * width)
        y = self.reshape(self.transpose(project(y, channels), 0, 2, 1), batch, channels, *pixels)
        return self.op("Add", torch.add, x, y)

    def grow(self, depth):
        sides = self.pick([(5, 70)], [(3, 20)] * 2, [(3, 20)] * 2, [(3, 7)] * 3)
        pixels = [int(self.rng.integers(*limits)) for limits in sides]
        x = self.leaf(self.pick(1, 2, 5), self.pick(1, 3, 8, 32, 64), *pixels)
        layers = [self.convolution] * 3 + [self.residual, self.branches, self.excitation]
        layers += [self.pool, self.pool, self.batch_norm, self.group_norm, self.activation]
        layers += [self.softmax, self.resize]
        for _ in range(depth):
            x = self.pick(*layers, *[self.attention] * (x.theirs[0, 0].numel() < 300))(x)
        return x

    def check(self, y, **options):
        """Compares `y`, and the gradient of each leaf. `options` go to the Session."""
        graph, main = self.graph, self.module.main
        graph.set_outputs([y.ours])
        info = differentiate(graph, [y.ours], graph.inputs)[-1]
        seed = torch.tensor(self.rng.standard_normal(y.theirs.shape))
        leaves = [x.theirs for x in self.leaves]
        feeds = [x.detach().float().numpy() for x in (*leaves, seed)]
        *inputs, dy = (main.add_input(x.shape, x.dtype) for x in feeds)
        outputs = main.add_op("Call", inputs, {"body": graph}, outputs=len(graph.outputs)).outputs
        outside = dict(zip(graph.inputs + graph.outputs, inputs + outputs, strict=True))
        operands = [dy, *(outside[x] for x in info.saved)]
        call = main.add_op("Call", operands, {"body": info.gradient}, outputs=len(inputs))
        main.set_outputs([outputs[0], *call.outputs])
        expected = [y.theirs, *torch.autograd.grad((y.theirs * seed).sum(), leaves)]
        expected = [x.detach().numpy() for x in expected]
        noise = 1e-5 * max(np.abs(x).max() for x in expected)
        for i, actual in enumerate(run(self.module, *feeds, **options)):
            limit = 1e-4 * np.abs(expected[i]).max() + noise
            np.testing.assert_allclose(actual, expected[i], 0, limit, err_msg=f"result {i}")
