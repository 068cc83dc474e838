"""Ordinary training loops under `torch.compile`, against eager PyTorch."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tremula.torch.errors import Error


def compiled(function, **settings):
    return torch.compile(function, backend="tremula", **settings)


def network():
    return nn.Sequential(nn.Linear(8, 96), nn.BatchNorm1d(96), nn.GELU(), nn.Linear(96, 64))


def compare(model, use, tolerance=1e-4, **settings):
    """`use` takes the model and its callable. Its result, the gradients and the state agree."""
    found = []
    for each in copy.deepcopy(model), model:
        torch.manual_seed(1)
        returned = use(each, compiled(each, **settings) if found else each)
        found.append((returned, [x.grad for x in each.parameters()], each.state_dict()))
    assert_close(found[1], found[0], rtol=tolerance, atol=tolerance)


def steps_of_changing_size(model, call):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for rows in (4, 4, 7, 300, 2):
        optimizer.zero_grad()
        call(torch.randn(rows, 8)).square().mean().backward()
        optimizer.step()


def accumulation(model, call):
    for _ in range(3):
        call(torch.randn(80, 8)).sin().mean().backward()


def several_forwards(model, call):
    results = [call(torch.randn(rows, 8)) for rows in (80, 80, 90, 5, 80)]
    sum(i * y.square().mean() for i, y in enumerate(results)).backward()


def retained_graph(model, call):
    y = call(torch.randn(80, 8))
    y.square().mean().backward(retain_graph=True)
    y.exp().mean().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def hooks(model, call):
    seen = []
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    model[3].bias.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    y = call(torch.randn(6, 8))
    y.register_hook(lambda gradient: gradient + 1)
    y.square().mean().backward()
    return seen


def freezing_a_layer(model, call):
    for is_trained in (False, True, False):
        model.zero_grad()
        model[0].requires_grad_(is_trained)
        call(torch.randn(6, 8)).square().mean().backward()


def input_overwritten_before_backward(model, call):
    x = torch.randn(600, 8)
    y = call(x.clone() if call is model else x)
    x.zero_()
    y.square().mean().backward()


def result_changed_in_place(model, call):
    call(torch.randn(80, 8)).mul_(3).relu_().mean().backward()


def gradient_of_a_strided_input(model, call):
    x = torch.randn(8, 12, requires_grad=True)
    return torch.autograd.grad(call(x.t()[::2]).square().sum(), x)


def gradients_that_are_kept(model, call):
    kept = []
    for _ in range(3):
        model.zero_grad()
        call(torch.randn(6, 8)).square().mean().backward()
        kept += [model[3].weight.grad[1:], model[0].weight.grad.untyped_storage()]
    return [x if torch.is_tensor(x) else torch.empty(0).set_(x) for x in kept]


def evaluation_between_steps(model, call):
    results = []
    for _ in range(2):
        steps_of_changing_size(model.train(), call)
        model.eval()
        with torch.no_grad():
            results.append(call(torch.ones(3, 8)))
    return results


def inside_a_checkpoint(model, call):
    model.eval()
    checkpoint(call, torch.randn(6, 8), use_reentrant=False).square().mean().backward()


@pytest.mark.parametrize(
    "use",
    [
        steps_of_changing_size,
        accumulation,
        several_forwards,
        retained_graph,
        hooks,
        freezing_a_layer,
        input_overwritten_before_backward,
        result_changed_in_place,
        gradient_of_a_strided_input,
        gradients_that_are_kept,
        evaluation_between_steps,
        inside_a_checkpoint,
    ],
)
def test_a_loop(use, left):
    compare(network(), use, 2e-3 if use is evaluation_between_steps else 2e-4)
    assert not left()


def test_both_passes_stay_in_their_memory(device, monkeypatch):
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    compare(network(), several_forwards)


def test_autocast(left):
    def use(model, call):
        with torch.autocast("cpu"):
            y = call(torch.randn(80, 8))
        y.float().square().mean().backward(retain_graph=True)
        y.float().mean().backward()
        return y

    compare(network(), use, 0.03)
    assert not left()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        h = self.body(x)
        return self.first(h).sum(), self.second(h), (h * 0).log(), h.detach()


@pytest.mark.parametrize("uses", [[0], [1], [0, 1]])
def test_results_that_are_not_used_give_no_gradient(uses):
    def use(model, call):
        for _ in range(2):
            model.zero_grad()
            results = call(torch.randn(3, 4))
            sum(results[i].sum() for i in uses).backward()
        return [y.requires_grad for y in results]

    compare(TwoHeads(), use)


def test_dropout_keeps_its_mask_when_the_forward_pass_runs_again():
    x = torch.ones(4000, requires_grad=True)
    _, y = compiled(lambda x: (x.sum(), F.dropout(x, 0.5)))(x)
    assert 1500 < y.count_nonzero() < 2500
    for _ in range(2):
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], y.detach())


def test_a_gradient_passes_through_a_change_to_an_argument():
    def function(x, w):
        x[1:].mul_(w)
        return x.sin()

    found = []
    for call in function, compiled(function):
        x, w = torch.arange(4.0).requires_grad_(), torch.tensor(2.0, requires_grad=True)
        h = x * 3
        y = call(h, w)
        found.append((h, torch.autograd.grad((y + h * h).sum(), (x, w))))
    assert_close(*found)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model = nn.Linear(3, 3)
    y = compiled(model)(torch.ones(2, 3, requires_grad=True))
    with torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_an_error():
    x = torch.tensor([2.0], requires_grad=True)
    [slope] = torch.autograd.grad(compiled(lambda x: x**3)(x).sum(), x, create_graph=True)
    assert slope.item() == 12
    with pytest.raises(Error, match="second derivatives"):
        torch.autograd.grad((slope + x).sum(), x)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0]


class Varied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        return self.second(self.function(self.first, x))


def partly_without_gradients(layer, x):
    with torch.no_grad():
        scale = layer(x).abs()
    return layer(x) * scale


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: Reversed.apply(layer(x)),
        lambda layer, x: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False),
        lambda layer, x: torch.cond(x.sum() > 0, lambda h: h.sin(), lambda h: h * h, (layer(x),)),
        lambda layer, x: torch.fake_quantize_per_tensor_affine(layer(x), 0.1, 2, -3, 9),
        partly_without_gradients,
    ],
)
def test_the_models_own_autograd(function):
    def use(model, call):
        for rows in (3, 5, 6):
            call(torch.randn(rows, 4)).square().sum().backward()

    compare(Varied(function), use)


def test_a_call_holds_nothing_once_its_results_are_gone():
    call, x = compiled(network()), torch.randn(4, 8, requires_grad=True)
    call(x)
    gc.collect()
    gc.disable()
    try:
        x = torch.randn(4, 8, requires_grad=True)
        call(x)
        held, x = weakref.ref(x), None
        assert held() is None
    finally:
        gc.enable()


def test_distributed_data_parallel(tmp_path):
    program = Path(__file__).with_name("replica.py")
    settings = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    replicas = [
        subprocess.Popen([sys.executable, program, str(rank), tmp_path / "store"], env=settings)
        for rank in range(2)
    ]
    try:
        assert [replica.wait(200) for replica in replicas] == [0, 0]
    finally:
        for replica in replicas:
            replica.kill()


def test_the_gradient_of_hardswish_at_its_kinks():
    x = torch.tensor([-torch.inf, -4, -3, -2.5, 0, 2.5, 3, 4, torch.inf], requires_grad=True)
    dy = torch.tensor([1, torch.inf, *range(1, 8)])
    function = torch.nn.functional.hardswish
    compiled = torch.compile(lambda x: function(x), backend="tremula")
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, dy) for f in (compiled, function)))
