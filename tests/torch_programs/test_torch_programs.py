import pytest

from torch_programs import actions, convolutions, networks, rows, views

SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first", range(0, 200, SEEDS_PER_TEST))
@pytest.mark.parametrize("kind", [actions, views], ids=["actions", "views"])
def test_tremula_agrees_with_eager_pytorch(kind, first, monkeypatch):
    """Views cost a compile each, so only the first of them use the generating back end."""
    monkeypatch.setenv("TREMULA_DEVICE", "reference" if kind is views and first else "cpu")
    for seed in range(first, first + SEEDS_PER_TEST):
        kind.check(seed)


@pytest.mark.filterwarnings("ignore")  # PyTorch's exporter has many.
@pytest.mark.parametrize("seed", range(24))
def test_large_networks_agree_with_eager_pytorch(seed, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    networks.check(seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(24))
def test_narrowed_models_agree_with_eager_pytorch(seed, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu" if seed < 8 else "reference")
    rows.check(seed)


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_agree_with_eager_pytorch(seed, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    convolutions.check(seed)


def test_a_stride_along_an_axis_of_size_one_is_inherited(reference):
    views.check(3465)
