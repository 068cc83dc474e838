"""A training model obeys its optimizer as that is now, and PyTorch's follow PyTorch's formulas."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.testing import assert_close

import poptorch
from torch_models import Regression, Twins, batch

pytestmark = pytest.mark.usefixtures("reference")


def with_momentum(model):
    return SGD(model.parameters(), 0.1, 0.9, dampening=0.5)


CHANGES = {
    "rate": lambda optimizer: optimizer.param_groups[0].update(lr=0.01),
    "no_momentum": lambda optimizer: optimizer.param_groups[0].update(momentum=0),
    "nesterov": lambda optimizer: optimizer.param_groups[0].update(nesterov=True, dampening=0),
    "cleared": lambda optimizer: optimizer.state.clear(),
    "emptied": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict() | {"state": {}}),
    "edited": lambda optimizer: [x["momentum_buffer"].zero_() for x in optimizer.state.values()],
    "fewer": lambda optimizer: optimizer.param_groups[0]["params"].pop(),
    "hook": lambda optimizer: optimizer.param_groups[0]["params"][0].register_hook(torch.neg),
    "frozen": lambda optimizer: optimizer.param_groups[0]["params"][0].requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_acts_with_no_call_of_set_optimizer(change):
    twins = Twins(with_momentum)
    twins.step(2)
    CHANGES[change](twins.optimizer)
    CHANGES[change](twins.twin_optimizer)
    twins.step(2)
    twins.check()


def test_a_rate_that_is_a_tensor_may_change_in_place():
    twins = Twins(lambda model: Adam(model.parameters(), torch.tensor(0.1)))
    for _ in range(3):
        twins.step()
        for optimizer in twins.optimizer, twins.twin_optimizer:
            optimizer.param_groups[0]["lr"].mul_(0.5)
    twins.check()


def test_each_optimizer_has_its_own_state():
    twins = Twins(with_momentum)
    first = twins.optimizer, twins.twin_optimizer
    second = [Adam(model.second.parameters(), 0.1) for model in (twins.model, twins.twin)]
    for twins.optimizer, twins.twin_optimizer in first, second, first, second:
        twins.trainer.setOptimizer(twins.optimizer)
        twins.twin.zero_grad()
        twins.step(2)
    twins.check()


def test_a_weight_that_the_loss_does_not_reach_is_not_decayed():
    class Branched(Regression):
        def __init__(self):
            super().__init__()
            self.shown, self.unused = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, x, target):
            self.shown(x)
            return super().forward(x, target)

    twins = Twins(lambda model: torch.optim.AdamW(model.parameters(), 0.1), Branched())
    twins.step(2)
    twins.check()


def test_a_tensor_outside_the_model_is_trained_if_the_optimizer_has_it():
    scale, model = torch.ones(1, requires_grad=True), nn.Identity()
    model.forward = lambda x: poptorch.identity_loss(scale * x, "sum")
    poptorch.trainingModel(model, optimizer=SGD([scale], 1.0))(torch.tensor([3.0]))
    assert scale.item() == 1 - 3


def test_an_optimizer_from_before_a_layer_was_replaced_is_refused():
    optimizer = with_momentum(model := Regression())
    model.second = nn.Linear(6, 1)
    with pytest.raises(poptorch.Error, match="make the optimizer after"):
        poptorch.trainingModel(model, optimizer=optimizer)(*batch(0))


def test_a_combined_velocity_starts_from_the_weights_of_the_first_step():
    model, twin = Regression(), Regression()
    model.first.weight.data.zero_()
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}
    optimizer = poptorch.optim.SGD(model.parameters(), use_combined_accum=True, **settings)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer.compile(*batch(0))
    model.load_state_dict(twin.state_dict())
    theirs = Twins(lambda model: SGD(model.parameters(), **settings), twin)
    for step in range(3):
        trainer(*batch(step))
    theirs.step(3)
    assert_close(model.state_dict(), theirs.twin.state_dict())


def test_a_state_that_does_not_fit_changes_nothing():
    twins = Twins(lambda model: poptorch.optim.Adam(model.parameters(), 0.1))
    twins.step()
    before = twins.optimizer.state_dict()
    wrong = copy.deepcopy(before)
    wrong["ipu_state"]["Accl1___second.bias"] = torch.zeros(7)
    with pytest.raises(poptorch.Error, match=r"second\.bias"):
        twins.optimizer.load_state_dict(wrong)
    assert_close(twins.optimizer.state_dict()["ipu_state"], before["ipu_state"], rtol=0, atol=0)


def test_the_float32_state_of_float16_weights_survives_loading():
    twins = Twins(lambda model: Adam(model.parameters(), 0.01, eps=1e-3), Regression().half())
    twins.step()
    before = copy.deepcopy(twins.optimizer.state_dict())
    twins.optimizer.load_state_dict(saved := copy.deepcopy(before))
    assert_close(twins.optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    twins.step()
    assert_close(saved["state"], before["state"], rtol=0, atol=0)


def test_python_in_an_optimizer_s_step_is_refused():
    class Noisy(SGD):
        def step(self):
            raise NotImplementedError

    with pytest.raises(poptorch.Error, match=r"Noisy\.step"):
        Twins(lambda model: Noisy(model.parameters(), 0.1))
    twins = Twins()
    twins.step()
    twins.optimizer.register_step_pre_hook(print)
    with pytest.raises(poptorch.Error, match="step hooks"):
        twins.step()
