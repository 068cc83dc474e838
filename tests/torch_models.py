"""A small model that computes its loss, and data for it."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import poptorch


class Regression(nn.Module):
    """All start with the same weights."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.drop, self.second = nn.Linear(4, 6), nn.Dropout(dropout), nn.Linear(6, 1)

    def forward(self, x, target):
        return nn.functional.mse_loss(self.second(self.drop(self.first(x).tanh())), target)


def batch(seed, rows=8):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1, keepdim=True)


def eager_step(model, optimizer, data):
    optimizer.zero_grad()
    model(*data).backward()
    optimizer.step()


class Twins:
    """A model that Tremula trains, and a copy that PyTorch does."""

    def __init__(self, optimizer=None, model=None, options=None):
        make = optimizer or (lambda model: torch.optim.SGD(model.parameters(), 0.1))
        self.model = model or Regression()
        self.twin = copy.deepcopy(self.model)
        self.optimizer, self.twin_optimizer = make(self.model), make(self.twin)
        self.trainer = poptorch.trainingModel(self.model, options, self.optimizer)
        self.steps = 0

    def step(self, count=1):
        for _ in range(count):
            data = [x.to(next(self.twin.parameters()).dtype) for x in batch(self.steps)]
            self.trainer(*data)
            eager_step(self.twin, self.twin_optimizer, data)
            self.steps += 1

    def check(self):
        assert_close(self.model.state_dict(), self.twin.state_dict(), rtol=1e-5, atol=1e-5)
