"""Generated kernels, at the sizes where threads share their work."""

import numpy as np
import pytest
import torch

from cuda.gpu import needs_gpu
from harness import assert_close, random, run
from training.driver import op
from tremula._ir import Module

pytestmark = needs_gpu


def computed(function, *arrays, **options):
    module = Module()
    module.main.set_outputs(function(*(module.main.add_input(x.shape, x.dtype) for x in arrays)))
    return run(module, *arrays, **options)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70, 19), [1]),
        ((5, 3000), [1]),
        ((900, 37), [0]),
        ((300, 3), [0]),
        ((6, 40, 5, 21), [1, 3]),
        ((70000,), [0]),
        ((65537,), [0]),
    ],
)
def test_threads_share_reductions(shape, axes):
    module, x = Module(), random(*shape)
    given, listed = module.main.add_input(shape, x.dtype), module.main.add_constant(axes)
    module.main.set_outputs(
        [op("Sub", given, op("ReduceMean", given, listed)), op("ReduceMax", given, listed)]
    )
    centred, peaks = run(module, x)
    assert_close(centred, x - x.mean(tuple(axes), float, keepdims=True).astype("f"), atol=1e-5)
    assert_close(peaks, x.max(tuple(axes), keepdims=True))


def test_a_scatter_keeps_its_order():
    module, updates = Module(), random(500, 3)
    indices = np.random.default_rng(0).integers(-40, 40, (500, 3))
    inputs = [module.main.add_input(x.shape, x.dtype) for x in (indices, updates)]
    base = module.main.add_constant(expected := np.zeros((40, 3), "f"))
    module.main.set_outputs([op("ScatterElements", base, *inputs, axis=0)])
    for row, values in zip(indices, updates, strict=True):
        expected[row, range(3)] = values
    assert_close(run(module, indices, updates)[0], expected)


def test_a_sum_of_prime_length_has_two_stages():
    programs = {}
    computed(lambda x: [op("ReduceSum", x)], random(65537), on_program=programs.__setitem__)
    assert "float32[1,16,1]" in programs["fuse"]


def test_many_reductions_in_one_kernel():
    """Each has 2 KiB to share, and a block has 48."""
    x, count = random(2, 2000, dtype=float), 30

    def sums(given):
        graph = given.graph
        terms = (op("Add", given, graph.add_constant(float(i))) for i in range(count))
        return [op("Sum", *(op("ReduceMax", each, graph.add_constant([1])) for each in terms))]

    assert_close(computed(sums, x)[0], count * x.max(1, keepdims=True) + sum(range(count)))


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
@pytest.mark.parametrize(("length", "columns"), [(30, 3), (64, 1), (4500, 2)])
def test_scatters_with_long_runs(reduction, length, columns):
    rng = np.random.default_rng(0)
    indices = np.where(rng.random((length, columns)) < 0.7, 5, rng.integers(-40, 40, (length, 1)))
    expected, updates = random(40, columns), random(length, columns)
    (actual,) = computed(
        lambda *xs: [op("ScatterElements", *xs, reduction=reduction)], expected, indices, updates
    )
    combine = {"none": lambda old, new: new, "add": np.add, "max": np.maximum}[reduction]
    for row, values in zip(indices, updates, strict=True):
        expected[row, range(columns)] = combine(expected[row, range(columns)], values)
    assert_close(actual, expected, atol=1e-4)


@pytest.mark.parametrize("largest", [0, 1])
def test_sorting_is_stable_and_puts_nan_last(largest):
    x = random(3, 600).round(1)
    x[:, ::97] = np.nan

    def top(x):
        count = x.graph.add_constant([590])
        return x.graph.add_op("TopK", [x, count], {"largest": largest}, outputs=2).outputs

    expected = torch.from_numpy(x).argsort(descending=bool(largest), stable=True)[:, :590]
    assert_close(computed(top, x)[1], expected.numpy())


@pytest.mark.parametrize(("shape", "axis"), [((5003,), 0), ((3, 70), 1), ((2, 300, 5), 1)])
def test_threads_share_scans(shape, axis):
    x = random(*shape)
    (y,) = computed(lambda x: [op("CumSum", x, x.graph.add_constant(axis))], x)
    assert_close(y, x.cumsum(axis, float).astype("f"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
@pytest.mark.parametrize("start", [1, 4])
def test_aligned_rows_load_as_vectors(dtype, start):
    x, y, sources = random(5, 16, dtype=dtype), random(5, 8, dtype=dtype), []

    def function(x, y):
        bounds = (x.graph.add_constant([n]) for n in (start, start + 8, 1))
        return [op("Add", op("Slice", x, *bounds), y)]

    assert_close(computed(function, x, y, on_source=sources.append)[0], x[:, start : start + 8] + y)
    assert sources[0].count("= *(const trm_vector") == (2 if start == 4 else 1)


def test_conversions_round_to_nearest_even():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[::7]
    x = np.append(halves.astype("f") * np.float32(1 + 2**-11), np.float32([65519, 65520, 3e-8]))
    half, brain, single = computed(
        lambda x, h: [op("Cast", x, to=10), op("Cast", x, to=16), op("Cast", h, to=1)], x, halves
    )
    assert_close(half, torch.from_numpy(x).half().numpy(), 0, 0)
    assert_close(brain.astype("f"), torch.from_numpy(x).bfloat16().float().numpy(), 0, 0)
    assert_close(single, halves.astype("f"), 0, 0)
