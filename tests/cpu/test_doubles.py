"""Products of float64, in shapes that end inside a tile, a block and a stretch of the depth."""

import pytest
import torch
import torch.nn.functional as F

from harness import random


@pytest.fixture(autouse=True)
def _checked(monkeypatch):
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    torch.compiler.reset()


def compare(compiled, function, *shapes):
    operands = [
        torch.from_numpy(random(*shape, dtype=float, seed=i)).requires_grad_()
        for i, shape in enumerate(shapes)
    ]
    found = []
    for call in compiled, function:
        y = call(*operands)
        weights = torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape)
        found.append((y, *torch.autograd.grad(y, operands, weights)))
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-11)


@pytest.mark.usefixtures("each_instruction_set")
def test_products_of_changing_sizes():
    def function(x, y):
        return x @ y.mT

    compiled = torch.compile(function, backend="tremula")
    for batch, m, k, n in (2, 37, 131, 45), (3, 401, 257, 203), (70, 17, 9, 33), (2, 2, 3, 2):
        compare(compiled, function, (batch, m, k), (batch, n, k))


def test_a_convolution():
    def function(x, w):
        return F.conv2d(x, w, stride=2, padding=1, groups=2)

    compare(torch.compile(function, backend="tremula"), function, (3, 10, 21, 18), (14, 5, 3, 3))
