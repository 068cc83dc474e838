"""What runs in Tremula and what is left to PyTorch, with results and gradients against eager's."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing import assert_close

from tremula.torch.errors import Error


def compare(function, *shapes, dtype=torch.float32, gradients=True, **settings):
    """One call for each shape."""
    compiled = torch.compile(function, backend="tremula", **settings)
    for shape in shapes:
        first, found = torch.randn(shape, dtype=dtype), []
        for call in compiled, function:
            x = first.clone().requires_grad_(gradients)
            y = call(x)
            weights = torch.arange(y.numel()).cos().view(y.shape).to(y.dtype)
            found.append((y, gradients and torch.autograd.grad(y, x, weights)))
        assert_close(*found, rtol=1e-3, atol=1e-4)


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(lambda context, gradient: gradient * 7)


@torch.library.custom_op("tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.detach().numpy()[...] *= 2


def factorisation(x):
    q, r = torch.linalg.qr(x.sin() + 2 * torch.eye(*x.shape))
    return (q.cos().sum() * r).relu()


def within_contexts(x):
    with torch.no_grad():
        scale = torch.special.i0(x * 0.5) + 1
    with torch.autocast("cpu"):
        mixed = torch.special.i1(x.round()).round().detach() @ torch.eye(x.shape[1])
    return x * scale + mixed


def writes_to_a_view(x):
    y = x.detach() + 1
    double_(y[1:])
    return x * y


def sizes_from_data(x):
    chosen = (x * 2)[x > 0]
    return chosen.exp() / chosen.shape[0]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (factorisation, ["linalg_qr"]),
        (lambda x: cube(x * 2).sin(), ["tests.cube.default"]),
        (within_contexts, ["special_i0", "special_i1"]),
        (writes_to_a_view, ["tests.double_.default"]),
        (lambda x: (x * 2).to_sparse().to_dense().sin(), None),
        (lambda x: torch.vmap(lambda row: row.outer(row))(x * 2), None),
    ],
)
def test_ops_run_in_pytorch_between_compiled_parts(function, names, left):
    compare(function, (4, 3), (5, 3), (6, 3))
    assert names is None or sorted(set(left()) - {"_enter_autocast", "_exit_autocast"}) == names
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


def test_sizes_that_depend_on_data(caplog):
    caplog.set_level("DEBUG", "tremula")
    compare(sizes_from_data, *[(8, 8)] * 8, fullgraph=True)
    assert sum(text.startswith("executable") for text in caplog.messages) <= 2


def test_while_loop(left):
    def halving(x):
        steps = torch.while_loop(lambda h: h.abs().max() > 0.1, lambda h: (h / 2,), (x.sin(),))
        return steps[0].exp()

    compare(halving, (5,))
    assert not left()


def test_a_node_is_found_whose_fault_shows_only_in_the_whole_part(left):
    def function(x):
        y = torch.special.i0(x.detach())
        z = (x + 1).cos()
        y.unsqueeze_(0)
        return torch.special.i1(y) * z.sin()

    compare(function, (5,))
    assert left() == ["special_i0", "special_i1", "unsqueeze_"]


def test_a_sparse_gradient_stays_sparse():
    table = torch.nn.Embedding(9, 2, sparse=True)
    torch.compile(lambda i: table(i) * 2, backend="tremula")(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().sum(1).tolist() == [0, 4, *[0] * 7]


def test_the_log_has_the_users_line(caplog):
    compare(factorisation, (3, 3))
    line = inspect.getsourcelines(factorisation)[1] + 1
    assert caplog.messages[0].startswith(f"{__file__}:{line}: linalg_qr runs in PyTorch")


def test_a_device_that_does_not_exist_is_not_hidden(monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "abacus")
    with pytest.raises(Error, match="abacus"):
        torch.compile(lambda x: x.sin().cos(), backend="tremula")(torch.ones(2))


@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_floating_point_checks_give_the_users_line(pass_):
    def function(x):
        return (x - 1).sqrt()

    x = torch.tensor([float(pass_ == "backward")], requires_grad=True)
    call = torch.compile(function, backend="tremula", options={"check_floating_point": True})
    with pytest.raises(Error, match=f"test_parts.py:{function.__code__.co_firstlineno + 1}"):
        call(x).sum().backward()


@pytest.mark.parametrize("freezing", [False, True])
def test_only_freezing_assumes_that_a_weight_in_numpys_memory_stays(freezing):
    values = torch.ones(3).numpy().copy()
    weight = torch.nn.Parameter(torch.from_numpy(values), requires_grad=False)
    options = {"freezing": freezing}
    call = torch.compile(lambda x: x * weight.cumsum(0), backend="tremula", options=options)
    assert call(torch.ones(3)).tolist() == [1, 2, 3]
    values[0] = 2
    assert call(torch.ones(3)).tolist() == ([1, 2, 3] if freezing else [2, 3, 4])


TURNS = torch.polar(torch.ones(9, 4), torch.arange(36.0).view(9, 4))


def rotary(x):
    z = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(z * TURNS[: x.shape[1]].unsqueeze(0)).flatten(2).type_as(x)


def spectrogram(x):
    return torch.stft(x.flatten(), 16, 4, window=torch.hann_window(16), return_complex=True).abs()


BOXES = torch.tensor([[0, 0.5, 1, 4, 5], [0, 2, 0, 9, 3.5]])


@pytest.mark.parametrize(
    "function",
    [
        rotary,
        spectrogram,
        lambda x: torch.fft.fft2(x).real,
        lambda x: torch.fft.irfft(torch.fft.rfft(x, n=200, norm="ortho") * (1 + 2j), n=199),
        lambda x: torch.fft.ifft(torch.complex(x, x * x).conj() / (x + 1j), dim=1),
        lambda x: (x * 1j + 1).exp().angle(),
        lambda x: torchvision.ops.roi_align(x[None], BOXES, (2, 3), 0.9, 2, aligned=True),
        lambda x: torchvision.ops.roi_align(x[None], BOXES, 2, 1.0, 1),
        lambda x: torch.fake_quantize_per_channel_affine(
            x, torch.tensor([0.1, 0.3]), torch.tensor([0, 2], dtype=torch.int32), 0, -4, 7
        ),
    ],
)
def test_what_ordinary_models_need_is_compiled(function, left):
    compare(function, (2, 5, 8))
    assert not left()


def test_views_of_complex_numbers_stay_views():
    def function(x):
        y = x * 2
        z = torch.view_as_complex(y)
        z.mul_(1j)
        torch.view_as_real(z)[0] += 1
        z[1:].real.neg_()
        return y + F.pad(z.imag[:, None], (0, 1))

    compare(function, (3, 2), (4, 2))


def test_nms(left):
    def function(boxes, scores):
        return boxes[torch.ops.torchvision.nms(boxes, scores.sigmoid(), 0.3)]

    call = torch.compile(function, backend="tremula", fullgraph=True)
    for count in (30, 200, 77, 9):
        starts = torch.rand(count, 2) * 10
        boxes, scores = (
            torch.cat([starts, starts + torch.rand(count, 2) * 6], 1),
            torch.randn(count),
        )
        assert_close(call(boxes, scores.round()), function(boxes, scores.round()))
    assert not left()


@pytest.mark.parametrize(
    ("size", "in_pytorch"), [((3, 4), []), ((18, 4), ["aten._upsample_bilinear2d_aa"])]
)
def test_an_interpolation_whose_size_is_not_what_its_scales_give(size, in_pytorch, left):
    """The scales give 17 rows. For rows well past those, PyTorch reads beyond its buffer."""

    def function(x):
        return torch.ops.aten._upsample_bilinear2d_aa(x, size, False, 1.7, 0.9)

    x = torch.randn(2, 3, 10, 20)
    torch.testing.assert_close(torch.compile(function, backend="tremula")(x), function(x))
    assert left() == in_pytorch


@pytest.mark.parametrize(
    "window", [(1,), (3, 1, 1), ((2, 3), (3, 1), (0, 2), (1, 2)), (4, 1, 0, 4)]
)
def test_unfold_at_changing_sizes(window, left):
    compare(lambda x: F.unfold(x, *window), (2, 3, 9, 8), (3, 3, 12, 17), (5, 3, 7, 7), (3, 8, 9))
    assert not left()


def test_bincount_grows_past_minlength():
    count = torch.compile(lambda x: torch.bincount(x, minlength=2), backend="tremula")
    assert count(torch.tensor([3, 0, 3])).tolist() == [1, 0, 0, 2]


def test_integer_products_truncate_their_factors():
    def products(x):
        stack, factors = x[None], {"beta": 0.6, "alpha": 2.7}
        matrices = x.addmm(x, x, **factors), x.addbmm(stack, stack, **factors)
        return *matrices, x.baddbmm(stack, stack, **factors), x[0].addmv(x, x[1], **factors)

    x = torch.arange(9).view(3, 3)
    assert_close(torch.compile(products, backend="tremula")(x), products(x))
