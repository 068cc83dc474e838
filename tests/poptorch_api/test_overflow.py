"""float16 overflows as on an IPU."""

import math

import pytest
import torch
from torch import nn

import poptorch
from torch_compare import Function

X = torch.tensor([40000, -40000, 30000, -math.inf, math.nan]).half()


def equal(actual, expected):
    return torch.allclose(actual.float(), torch.tensor(expected), 0, 0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x,
        lambda x: (x.float() * 2).half(),
        lambda x: (x[:, None] @ torch.full((1, 1), 2).half()).flatten(),
        lambda x: x.expand(2, 5).sum(0),
        lambda x: torch.tensor(X.tolist()).half() * 2,
    ],
)
def test_finite_results_saturate(function):
    assert equal(
        poptorch.inferenceModel(Function(function))(X), [65504, -65504, 60000, -math.inf, math.nan]
    )


def test_the_other_answers():
    def doubled(options):
        return poptorch.inferenceModel(Function(lambda x: x + x), options)(X)

    options = poptorch.Options()
    options._Popart.set("engineOptions", {"debug.nanOverflowMode": "true"})
    assert equal(doubled(options), [math.nan, math.nan, 60000, -math.inf, math.nan])
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match="overflow"):
        doubled(options)
    assert torch.compile(lambda x: x + x, backend="tremula")(X)[0] == math.inf


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2).half())

    def forward(self, x):
        return poptorch.identity_loss(self.w * x, "sum")


def trained(**settings):
    model = Scaled()
    optimizer = poptorch.optim.SGD(model.parameters(), **settings)
    poptorch.trainingModel(model, optimizer=optimizer)(torch.tensor([1, 100]).half())
    return model.w.tolist()


def test_a_gradient_that_overflows_its_loss_scale_is_clipped():
    assert trained(lr=1, loss_scaling=1024) == [0, 1 - 65504 / 1024]


def test_a_weight_that_diverges_shows_it():
    assert trained(lr=1024) == [-1023, -math.inf]
