"""Random stacks of layers whose activations outgrow the cache, against PyTorch in float64.

Only at such sizes does the compiler block, split and chain its kernels. Every function here is
smooth, so that rounding cannot send a gradient down another path.
"""

import copy
import io
import os
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import poptorch
import tremula

ELEMENTS = 200_000  # About as many as an input has.
TOLERANCE = 2e-4  # Of a result's largest element.
ACTIVATIONS = [F.gelu, F.silu, torch.tanh, lambda x: x]


class Layer(nn.Module):
    """`function` takes the input, then the modules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def attention(pick, width):
    heads, key, value = pick([1, 2, 3, 4, 8]), pick([8, 16, 24]), pick([16, 32, 40])
    by_head, is_fused, is_causal = pick([True, False]), pick([True, False]), pick([True, False])
    stride = 1 if is_causal else pick([1, 1, 2])

    def attend(x, project, join):
        y = project(x)
        if by_head:
            parts = y.unflatten(-1, (heads, -1)).split([key, key, value], -1)
        else:
            parts = y.split([heads * key, heads * key, heads * value], -1)
            parts = [part.unflatten(-1, (heads, -1)) for part in parts]
        q, k, v = (part.transpose(1, 2) for part in parts)
        k, v = k[:, :, ::stride], v[:, :, ::stride]
        if is_fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        else:
            scores = q @ k.transpose(2, 3) * key**-0.5
            if is_causal:
                scores = scores + x.new_full((x.shape[1], x.shape[1]), -1e4).triu(1)
            y = scores.softmax(-1) @ v
        return x + join(y.transpose(1, 2).flatten(2))

    return Layer(
        attend, nn.Linear(width, heads * (2 * key + value)), nn.Linear(heads * value, width)
    )


def token_layer(pick, width):
    """For [batch, tokens, width]."""
    act, wide, shift = pick(ACTIVATIONS), width * pick([1, 2, 4]), pick([1, 3, 17])
    up, down = nn.Linear(width, wide), nn.Linear(wide, width)
    return pick(
        [
            attention(pick, width),
            attention(pick, width),
            nn.LayerNorm(width),
            Layer(
                lambda x, cell: cell(x)[0], pick([nn.LSTM, nn.GRU])(width, width, batch_first=True)
            ),
            Layer(lambda x, up, down: down(act(up(x)).cumsum(1) / 16), up, down),
            Layer(lambda x, up, down: down(up(x).softmax(1) * 64), up, down),
            Layer(lambda x, up, down: x + down(act(up(x))), up, down),
            Layer(lambda x, up, down: down(act(up(x)).roll(shift, 1)), up, down),
            Layer(lambda x, up, down: down(act(up(x)).flip(1)), up, down),
            Layer(lambda x, up, down: down(F.pad(up(x), [0, 0, shift, 0])[:, :-shift]), up, down),
            Layer(lambda x, up, down: x * down(up(x).mean(1, keepdim=True)).sigmoid(), up, down),
            Layer(lambda x, up, down: x + down(F.glu(up(x))), nn.Linear(width, 2 * wide), down),
            Layer(
                lambda x, conv: act(conv(x.transpose(1, 2))).transpose(1, 2),
                nn.Conv1d(
                    width, width, pick([3, 7]), padding=pick([0, 3]), groups=pick([1, width])
                ),
            ),
        ]
    )


def image_layer(pick, width):
    """For [batch, width, rows, columns]."""
    act, wide = pick(ACTIVATIONS), width * pick([1, 2, 6])
    up, down = nn.Conv2d(width, wide, pick([1, 1, 3]), padding="same"), nn.Conv2d(wide, width, 1)
    size = pick([3, 3, 5, (1, 7), (3, 1)])
    window = {"stride": pick([1, 1, 2, (2, 1)]), "padding": pick([0, 1, 2])}
    middle = pick(
        [
            nn.Conv2d(wide, wide, size, groups=wide, **window),
            nn.Conv2d(wide, wide, size, groups=wide, dilation=2, padding=4),
            nn.Conv2d(wide, wide, size, groups=wide // 4, **window),
            nn.Conv2d(
                wide, wide, 3, 1, 1, groups=wide, padding_mode=pick(["reflect", "replicate"])
            ),
            nn.AvgPool2d(3, pick([1, 2]), 1),
            nn.Sequential(nn.AvgPool2d(2), nn.Upsample(None, 2, pick(["nearest", "bilinear"]))),
            nn.GroupNorm(4, wide),
            nn.Sequential(nn.Conv2d(wide, wide, 3, 1, 1, groups=wide), nn.BatchNorm2d(wide)),
            nn.Sequential(nn.BatchNorm2d(wide), nn.Conv2d(wide, wide, 3, padding=1)),
            Layer(lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)),
            Layer(lambda x: x.transpose(2, 3)),
            Layer(lambda x: x.roll((2, -3), (2, 3))),
            Layer(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        ]
    )
    block = Layer(lambda x, up, middle, down: down(act(middle(act(up(x))))), up, middle, down)
    return pick(
        [
            block,
            block,
            block,
            Layer(lambda x, up, down: x + down(act(up(x))), up, down),
            Layer(lambda x, conv: act(conv(x)), nn.Conv2d(width, width, size, **window)),
            nn.Sequential(nn.Conv2d(width, 4 * width, 3, 2, 1), nn.PixelShuffle(2)),
            nn.Sequential(nn.Conv2d(width, width, 3, 2, 1), nn.ConvTranspose2d(width, width, 4, 2)),
            Layer(
                lambda x, near, join: join(torch.cat([x, act(near(x))], 1)),
                nn.Conv2d(width, width, 3, padding=1),
                nn.Conv2d(2 * width, width, 1),
            ),
        ]
    )


def generate(seed):
    """A model, and inputs of three sizes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pick = rng.choice
    if rng.random() < 0.5:
        layer, width = token_layer, pick([32, 72, 128])
        lengths = [rng.randint(60, 400) for _ in range(3)]
        shapes = [(max(ELEMENTS // (n * width), 2), n, width) for n in lengths]
    else:
        layer, width = image_layer, pick([8, 16, 24, 32])
        sides = [(rng.randint(40, 90), rng.randint(40, 90)) for _ in range(3)]
        shapes = [(max(ELEMENTS // (h * w * width), 2), width, h, w) for h, w in sides]
    model = nn.Sequential(*(layer(pick, width) for _ in range(rng.randint(1, 3))))
    return model.eval(), [torch.randn(shape) for shape in shapes]


def assert_near(actual, expected, largest=None):
    tolerance = TOLERANCE * (largest or expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def through_poptorch(model, twin, inputs):
    assert_near(poptorch.inferenceModel(model)(inputs[0]), twin(inputs[0].double()))


def through_onnx(model, twin, inputs):
    axes = [0, 1] if inputs[0].dim() == 3 else [0, 2, 3]
    named = {"input_names": ["x"], "dynamic_axes": {"x": {axis: f"n{axis}" for axis in axes}}}
    torch.onnx.export(model, (inputs[0],), file := io.BytesIO(), dynamo=False, **named)
    session = tremula.InferenceSession(file.getvalue())
    for x in inputs:
        assert_near(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), twin(x.double()))


def through_training(model, twin, inputs):
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="tremula")
    for x in inputs:
        wide, x = x.double().requires_grad_(), x.requires_grad_()
        actual, expected = compiled(x), twin(wide)
        assert_near(actual, expected)
        seeds = torch.randn(actual.shape)
        found = torch.autograd.grad(actual, [x, *model.parameters()], seeds)
        wanted = torch.autograd.grad(expected, [wide, *twin.parameters()], seeds.double())
        assert_near(found[0], wanted[0])
        largest = max(each.abs().max().item() for each in wanted[1:])  # A key's bias has none.
        for pair in zip(found[1:], wanted[1:], strict=True):
            assert_near(*pair, largest)


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return poptorch.identity_loss(self.model(x).sin().mean(), "none")


def through_training_model(model, twin, inputs):
    """Updates are fused into the gradients' kernels, and write the weights in place."""
    x, settings = inputs[0], {"lr": 0.5, "momentum": 0.5}
    before = [weight.detach().clone() for weight in twin.parameters()]
    optimizer = poptorch.optim.SGD(model.parameters(), use_combined_accum=False, **settings)
    trained = poptorch.trainingModel(WithLoss(model.train()), optimizer=optimizer)
    optimizer = torch.optim.SGD(twin.train().parameters(), **settings)
    for _ in range(2):
        trained(x)
        optimizer.zero_grad()
        twin(x.double()).sin().mean().backward()
        optimizer.step()
    pairs = zip(twin.parameters(), before, strict=True)
    largest = max((new - old).abs().max().item() for new, old in pairs)
    for pair in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(*pair, largest + 0.01)  # The weights themselves are rounded.


ROUTES = through_poptorch, through_onnx, through_training, through_training_model


def check(seed, generate=generate):
    model, inputs = generate(seed)
    route = ROUTES[seed % len(ROUTES)]
    threads = random.Random(seed).choice(["1", "2", "3", "5"])
    with mock.patch.dict(os.environ, TREMULA_NUM_THREADS=threads, TREMULA_CHECK_MEMORY="1"):
        route(model, copy.deepcopy(model).double(), inputs)
