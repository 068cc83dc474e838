"""Running a PyTorch function or model through poptorch, and comparing with PyTorch itself."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import poptorch


class Function(nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(weight.clone() for weight in weights)

    def forward(self, *inputs):
        return self.function(*self.weights, *inputs)


class Scored(nn.Module):
    """The loss weighs each element differently, so that a misplaced gradient shows."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        results = tree_leaves(self.model(*args, **kwargs))
        loss = sum(
            (y.flatten() * torch.arange(y.numel()).cos()).sum()
            for y in results
            if y.is_floating_point()
        )
        return results, poptorch.identity_loss(loss, "none")


def compiled(function):
    return poptorch.inferenceModel(Function(function))


def by_dynamo(function):
    torch.compiler.reset()
    return torch.no_grad()(torch.compile(function, backend="tremula"))


def assert_same(actual, expected, tolerance=2e-5):
    narrowed = {torch.int64: torch.int32, torch.float64: torch.float32}
    expected = [y.to(narrowed.get(y.dtype, y.dtype)) for y in tree_leaves(expected)]
    assert_close(tree_leaves(actual), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_inference(function, *inputs, tolerance=2e-5):
    """The results, and what the function does to its inputs."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    assert_same(compiled(function)(*ours), function(*theirs), tolerance)
    assert_close(ours, theirs, equal_nan=True)


def check_training(model, *args, tolerance=1e-4, **kwargs):
    """The results, and the weights and buffers after one step of SGD at a rate of 1."""
    ours, theirs = Scored(copy.deepcopy(model)), Scored(model)
    step = poptorch.trainingModel(ours, optimizer=poptorch.optim.SGD(ours.parameters(), lr=1.0))
    results, _ = step(*args, **kwargs)
    step.copyWeightsToHost()
    expected, loss = theirs(*args, **kwargs)
    assert_same(results, expected, tolerance)
    loss.backward()
    gradients = [w.grad for w in theirs.parameters() if w.grad is not None]
    largest = max(1.0, *(float(gradient.abs().max()) for gradient in gradients))
    torch.optim.SGD(theirs.parameters(), lr=1.0).step()
    assert_close(
        dict(ours.state_dict()), dict(theirs.state_dict()), rtol=tolerance, atol=tolerance * largest
    )
