"""Random models that read few rows of their last layers, so that the compiler narrows those."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from torch_programs import networks
from torch_programs.networks import Layer


def positions(x):
    return torch.arange(x.shape[1]).to(x.dtype)[:, None] / 7


def rotated(x):
    half = x.shape[-1] // 2
    return x * positions(x).cos() + torch.cat([-x[..., half:], x[..., :half]], -1)


def masked_attention(x, query):
    near = (positions(x) - positions(x).T).abs() < 0.8
    q, k = (y.unflatten(-1, (2, -1)).transpose(1, 2) for y in (rotated(query(x)), x))
    return F.scaled_dot_product_attention(q, k, k, near).transpose(1, 2).flatten(2)


FUNCTIONS = [  # Of [batch, tokens, width] and a linear layer.
    masked_attention,
    lambda x, f: rotated(f(x)),
    lambda x, f: f(x) + positions(x),
    lambda x, f: f(x * (x * x).mean(-1, keepdim=True).rsqrt()),
    lambda x, f: f(x) - x.unflatten(-1, (4, -1)).sum(2).logsumexp(-1)[..., None],
    lambda x, f: f(x) * x.mean(0),
    lambda x, f: f(x).log_softmax(-1),
    lambda x, f: f(x).softmax(0),
    lambda x, f: f(x.transpose(0, 1)).tanh().transpose(0, 1),
    lambda x, f: f(x.flatten(0, 1)).sin().reshape(x.shape),
    lambda x, f: f(x.flatten(0, 1)).reshape(x.shape[1], x.shape[0], -1).transpose(0, 1),
    lambda x, f: f(x).detach() * f(x),
    lambda x, f: f(x[:1]).expand(x.shape) + x,
    lambda x, f: f(x) @ (x.transpose(1, 2) @ x / 64).tanh(),
    lambda x, f: torch.cat([f(x)[:, 3:], x[:, :3]], 1),
    lambda x, f: torch.where(x > 0, f(x), x[:, :1]),
]

SELECTIONS = [  # Of the result, with the input at hand.
    lambda y, x: y[:, 0],
    lambda y, x: y[:, -1],
    lambda y, x: y[:, -3:, :5],
    lambda y, x: y[:, 2:5].transpose(1, 2),
    lambda y, x: y[:, 1::4],
    lambda y, x: y[:, :4].flip(1),
    lambda y, x: y[1],
    lambda y, x: y[1:, 3],
    lambda y, x: y[:, 0] * y[:, 0].sin(),
    lambda y, x: y[:, 0] * y[:, 1],
    lambda y, x: y[:, [1, 1, -2]],
    lambda y, x: y[:, x[:2, :8, 0].argmax(1)],
    lambda y, x: y[:, x[:2, :8, :2].argmax(1) - 8],
    lambda y, x: y[torch.arange(x.shape[0]), x[:, :8, 0].argmax(1)],
    lambda y, x: y[:, y[:1, :8, 0].argmax(1)],
]


def generate(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    pick, width = rng.choice, rng.choice([8, 16])
    layers = [
        networks.token_layer(pick, width)
        if rng.random() < 0.4
        else Layer(pick(FUNCTIONS), nn.Linear(width, width))
        for _ in range(rng.randint(1, 3))
    ]
    select = pick(SELECTIONS)
    body = nn.Sequential(*layers, nn.Linear(width, width))
    model = Layer(lambda x, body: select(body(x), x), body)
    shapes = [(rng.randint(2, 4), pick([28, 29, 32, 40]), width) for _ in range(3)]
    return model.eval(), [torch.randn(shape) for shape in shapes]


def check(seed):
    networks.check(seed, generate)
