"""Products at sizes that reach every way of blocking them."""

import pytest

from harness import assert_near, random, run
from tremula._ir import Module

pytestmark = pytest.mark.usefixtures("each_instruction_set")


PRODUCTS = [
    (1, 1, 1),
    (1, 784, 256),
    (7, 5, 1),
    (13, 33, 17),
    (49, 2100, 144),
    (700, 24, 96),
    (130, 300, 333),
    (24, 8192, 40),
    (600, 400, 600),
]


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("constant", [False, True])
def test_products(transposed, constant):
    module, feeds, expected, outputs = Module(), [], [], []
    graph = module.main

    def operand(x, flipped, is_constant=False):
        x = x.T if flipped else x
        if is_constant:
            return graph.add_constant(x)
        feeds.append(x)
        return graph.add_input(x.shape, x.dtype)

    for m, k, n in PRODUCTS:
        a, b = random(m, k), random(k, n, seed=1)
        operands = [operand(a, transposed[0]), operand(b, transposed[1], constant)]
        attrs = {"transA": transposed[0], "transB": transposed[1]}
        expected.append(a.astype(float) @ b)
        if constant:
            operands.append(graph.add_constant(random(n)))
            expected[-1] += random(n)
        outputs += graph.add_op("Gemm", operands, attrs).outputs
    graph.set_outputs(outputs)
    for size, actual, wanted in zip(PRODUCTS, run(module, *feeds), expected, strict=True):
        assert_near(actual, wanted, size)
