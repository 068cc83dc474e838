"""Results and gradients of layers in combination, where layouts and fusion meet."""

import pytest
import torch.nn.functional as F

from networks import Network


@pytest.fixture(autouse=True)
def on_threads(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(seed):
    network = Network(seed)
    network.check(network.grow(4))


@pytest.mark.parametrize("threads", [16, 64])
def test_many_threads(threads, monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", str(threads))
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    network = Network(threads)
    network.check(network.grow(4))
    network = Network(0)
    y = network.convolve(network.leaf(4, 32, 46, 36), 48, 3, pad=1)
    network.check(network.convolve(network.convolve(y, 96, 1), 96, 3, 1, 1, 1, 96))


# The input's shape; then channels out, taps, stride, dilation, padding and groups.
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 3, 30, 27), (20, 7, 2, 1, 3, 1)),
        ((2, 16, 9, 8), (24, 1, 2, 1, 0, 1)),
        ((2, 40, 11, 9), (40, 3, 2, 1, 1, 40)),
        ((2, 12, 10, 7), (18, 3, 3, 2, 2, 3)),
        ((3, 4, 50), (6, 5, 2, 2, 6, 1)),
        ((1, 2, 5, 6, 7), (4, 2, 3, 1, 1, 2)),
    ],
)
def test_gradients_of_convolutions(shape, window, transposed):
    network = Network(0)
    network.check(network.convolve(network.leaf(*shape), *window, transposed))


@pytest.mark.parametrize(
    ("shape", "channels", "padding"),
    [((4, 32, 23, 18), 48, 1), ((5, 144, 11, 9), 160, 0), ((80, 64, 2, 2), 32, 1)],
)
def test_gradients_by_winograd(shape, channels, padding):
    network, programs = Network(0), {}
    y = network.convolve(network.leaf(*shape), channels, 3, pad=padding)
    network.check(y, on_program=programs.__setitem__)
    assert "winograd-gradient" in programs["fuse"]


@pytest.mark.parametrize(("groups", "is_spread"), [(32, True), (4, False)])
def test_a_group_norm_takes_whole_vectors_of_channels(groups, is_spread):
    network, programs = Network(0), {}
    y = network.group_norm(network.convolve(network.leaf(2, 8, 24, 20), 64, 1), groups)
    network.check(y, on_program=programs.__setitem__)
    assert (f"[2,1,{groups},{64 // groups}] = Dense" in programs["legalise"]) == is_spread


def test_the_gradient_of_a_pool_keeps_the_channels_last():
    network, programs = Network(0), {}
    y = network.convolve(network.leaf(2, 8, 12, 20), 24, 1)
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y = network.convolve(network.op("MaxPool", lambda x: F.max_pool2d(x, 2), y, **window), 8, 1)
    network.check(y, on_program=programs.__setitem__)
    assert ",24,2] =" not in programs["layout"]
    assert ",10,2,24] = " in programs["layout"]


def test_a_depthwise_gradient_by_bands():
    network = Network(0)
    network.check(network.convolve(network.leaf(2, 96, 36, 50), 96, 3, pad=1, groups=96))
