"""A small model that computes its loss, and data for it."""

import torch
from torch import nn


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
