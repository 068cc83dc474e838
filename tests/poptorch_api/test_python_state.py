"""What a model reads or assigns in Python, and later changes; its mode; and its random numbers."""

import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import poptorch
from torch_compare import Function, by_dynamo, compiled
from torch_models import Twins, batch

pytestmark = pytest.mark.usefixtures("reference")
X = batch(0)[0]
GAIN = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Configured(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.scale, self.mask, self.columns = 1.0, torch.ones(4), torch.tensor(4)
        self.config, self.slotted = types.SimpleNamespace(terms=[1.0]), Slotted()
        self.table, self.array = {"bias": 0.0}, np.ones(4, np.float32)
        self.layers = nn.Sequential(nn.Tanh(), nn.LeakyReLU())

    def forward(self, x):
        x = self.layers(x * self.scale * self.mask * GAIN) * torch.from_numpy(self.array)
        x = x**self.power + sum(self.config.terms) + self.table["bias"] + self.slotted.shift
        return x[:, : int(self.columns)] * getattr(self, "extra", 1)


CHANGES = {
    "number": lambda model, patch: setattr(model, "scale", 2.0),
    "tensor": lambda model, patch: model.mask.zero_(),
    "new_tensor": lambda model, patch: setattr(model, "mask", torch.rand(8, 1)),
    "tensor_looked_at": lambda model, patch: model.columns.fill_(2),
    "list": lambda model, patch: model.config.terms.append(2.0),
    "dict": lambda model, patch: model.table.update(bias=1.0),
    "slot": lambda model, patch: setattr(model.slotted, "shift", 1.0),
    "array": lambda model, patch: model.array.fill(3),
    "new_attribute": lambda model, patch: setattr(model, "extra", 2),
    "class": lambda model, patch: patch.setattr(Configured, "power", 2),
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 3.0),
    "layer_setting": lambda model, patch: setattr(model.layers[1], "negative_slope", 0.5),
    "layer": lambda model, patch: model.layers.append(nn.Sigmoid()),
    "hook": lambda model, patch: model.layers[0].register_forward_hook(lambda m, x, y: -y),
    "forward": lambda model, patch: setattr(model.layers[0], "forward", torch.sin),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, monkeypatch):
    predict = poptorch.inferenceModel(model := Configured())
    before = predict(X)
    CHANGES[change](model, monkeypatch)
    assert_close(predict(X), model(X))
    assert not torch.equal(predict(X), before)


@pytest.fixture
def captures():
    calls = []
    with poptorch.registerPreCompileHook(lambda: calls.append(None)):
        yield calls


def test_what_the_graph_does_not_depend_on_costs_no_capture(captures):
    predict = poptorch.inferenceModel(model := Configured())
    for step in range(4):
        model.epoch, model.scale, model.mask = step, float("1"), torch.rand(4)
        model.config.terms = [1.0]
        assert_close(predict(X), model(X))
    assert len(captures) == 1


def test_values_that_take_turns_are_captured_once_each(captures):
    predict = poptorch.inferenceModel(model := Configured())
    for predict.scale in [1.0, 2.0] * 3:
        assert_close(predict(X), model(X))
    assert len(captures) == 2


def test_a_closure_and_arguments_that_change_are_followed():
    factor, array, settings = 1, np.ones(4), types.SimpleNamespace(shift=0)
    predict = compiled(lambda x, a, s: x * factor * a.sum() + s.shift)
    for step in range(1, 4):
        factor, array[0], settings.shift = 1 + (step > 1), step > 2, step // 3
        assert_close(predict(X, array, settings), X * factor * array.sum() + settings.shift)


def test_a_default_tensor_can_be_given_later_and_left_out_again():
    class Shifted(nn.Module):
        def forward(self, x, shift=torch.ones(4)):  # noqa: B008
            return x + shift

    predict = poptorch.inferenceModel(Shifted())
    assert_close([predict(X), predict(X, shift=X[0]), predict(X)], [X + 1, X + X[0], X + 1])


def test_autocast_is_part_of_the_call():
    predict = poptorch.inferenceModel(nn.Linear(4, 2))
    predict(X)
    with torch.autocast("cpu"):
        assert predict(X).dtype == torch.bfloat16


def test_python_s_random_numbers_are_drawn_at_every_call():
    def function(x):
        return x * random.random() + np.random.rand()

    results = []
    for run in function, compiled(function):
        random.seed(1)
        np.random.seed(1)
        results.append([run(X) for _ in range(3)])
    assert_close(*results)


class Recurrent(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def forward(self, x):
        total, last = self.state or (0, 0)
        self.state = total + x, x
        return self.state[0] * last


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.calls = [], 0

    def forward(self, x):
        self.history.append(x * 2)
        self.calls += 1
        return torch.cat(self.history).sum(0, keepdim=True) / self.calls


class Cached(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table, self.length = torch.arange(4.0), 4
        return x * self.table


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Tanh(), {}
        self.layer.register_forward_hook(self.keep)

    def keep(self, layer, x, y):
        self.seen["y"] = y

    def forward(self, x):
        return self.layer(x) + self.seen["y"]


def ready():
    return Recurrent((torch.zeros(1, 4), torch.ones(1, 4)))


@pytest.mark.parametrize(
    ("make", "iterations", "most_captures"),
    [
        (ready, 1, 1),
        (ready, 2, 1),
        (lambda: Recurrent(None), 1, 2),
        (Growing, 1, 4),
        (Cached, 2, 2),
        (Hooked, 2, 2),
    ],
)
def test_state_that_forward_assigns_lasts(make, iterations, most_captures, captures):
    model, twin = make(), make()
    run = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(iterations))
    run.compile(X[:iterations])
    for rows in X.split(iterations)[:4]:
        assert_close(run(rows), torch.cat([twin(row) for row in rows.split(1)]))
    for name in vars(twin).keys() & {"state", "history", "calls", "table", "seen"}:
        assert_close(getattr(model, name), getattr(twin, name))
    assert len(captures) <= most_captures


@pytest.mark.parametrize("model", [Recurrent(None), Growing()])
def test_state_that_one_graph_cannot_carry_through_a_call_is_refused(model):
    before = copy.deepcopy(vars(model))
    with pytest.raises(poptorch.Error, match=r"reads and changes .*(state|history|calls)"):
        poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(X[:2])
    assert vars(model) == before


def test_a_change_to_an_argument_reaches_the_caller():
    def function(data, results):
        data["y"] = data.pop("x") + 1
        results.append(data["y"] * 2)

    run = compiled(function)
    for x in X[:2]:
        run(data := {"x": x}, results := [])
        assert_close([data, results], [{"y": x + 1}, [2 * x + 2]])


# Modes.


def normalised():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.LeakyReLU())


def test_a_wrapper_keeps_its_mode_until_it_is_given_another():
    predict = poptorch.inferenceModel(model := normalised().eval())
    predict(X)
    model.train()
    model[3].negative_slope = 0.5  # A new capture must keep the mode too.
    result = predict(X)
    assert model.training
    assert_close(result, model.eval()(X))
    assert not torch.equal(predict.train()(X), result)
    assert_close(predict.eval()(X), model(X))


def test_two_wrappers_made_before_either_runs_keep_the_modes_they_were_made_in():
    model = Function(lambda w, x: x, tensor([1.0]))
    model.forward = lambda x: poptorch.identity_loss(
        model.weights[0] * model.weights.training, "sum"
    )
    trainer = poptorch.trainingModel(model)
    predict = poptorch.inferenceModel(model.eval())
    assert (trainer(X).item(), predict(X).item()) == (1, 0)


def test_a_trainer_does_not_train_under_eval_and_no_grad():
    twins = Twins()
    twins.step()
    with torch.no_grad():
        assert_close(twins.trainer.eval()(*batch(5)), twins.twin(*batch(5)))
    twins.trainer.train()
    twins.step()
    twins.check()


# Random numbers.


@pytest.mark.parametrize("front_end", [compiled, by_dynamo])
def test_random_numbers_are_independent_and_follow_manual_seed(front_end):
    first, second = (
        front_end(lambda x: torch.randn_like(x)),
        front_end(lambda x: torch.randn_like(x)),
    )
    draws = []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        draws.append(torch.stack([first(X), second(X), first(X)]))
    assert len(torch.cat(draws[:2]).unique()) == 6 * X.numel()
    assert draws[0].equal(draws[2])


def test_torch_compile_draws_anew_for_each_shape_and_after_a_graph_break():
    def draw(x):
        first = torch.randn_like(x)
        torch._dynamo.graph_break()
        return torch.cat([first, torch.randn_like(x)])

    run = by_dynamo(draw)
    numbers = torch.cat([run(torch.ones(size)) for size in (8, 9)])
    assert len(numbers.unique()) == len(numbers)


def test_a_model_that_seeds_itself_draws_the_same_at_every_call():
    def function(x):
        torch.manual_seed(3)
        return torch.rand_like(x)

    run = compiled(function)
    assert run(X).equal(run(X)) and torch.initial_seed() == 3


def test_a_generator_of_the_model_s_own_is_refused():
    generator = torch.Generator()
    with pytest.raises(poptorch.Error, match="generator"):
        compiled(lambda x: x + torch.randn(4, generator=generator))(X)
