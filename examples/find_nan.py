"""A training run whose loss turns to NaN, and the option that names the op and line at fault."""

import torch

import poptorch


class Distance(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(4, 3)

    def forward(self, first, second):
        difference = self.project(first) - self.project(second)
        distance = (difference * difference).sum(-1).sqrt()
        return poptorch.identity_loss(distance, reduction="mean")


def train(options):
    torch.manual_seed(0)
    model = poptorch.trainingModel(Distance(), options)
    for step in range(4):
        first, second = torch.randn(2, 8, 4)
        if step == 1:
            second[5] = first[5]  # A duplicate in the data.
        print(f"step {step}: loss {model(first, second):.3f}")


train(poptorch.Options())

options = poptorch.Options()
options.Precision.enableFloatingPointExceptions(True)
try:
    train(options)
except poptorch.Error as error:
    print(error)
