"""A weight has one home: every change is seen by all that use it, and no training is lost."""

import copy
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from torch_compare import Function, by_dynamo, compiled
from torch_models import Regression, Twins, batch, eager_step
from tremula.torch.homes import Home

X = batch(0)[0]


def fused_step(layer):
    layer(X).sum().backward()
    torch.optim.AdamW(layer.parameters(), 0.5, fused=True).step()


CHANGES = {
    "data": lambda layer: layer.weight.data.mul_(3),
    "new_data": lambda layer: setattr(layer.weight, "data", torch.randn(48, 4)),
    "new_parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(48, 4))),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(7),
    "fused_optimizer": fused_step,
    "load": lambda layer: layer.load_state_dict(nn.Linear(4, 48).state_dict()),
    "assign": lambda layer: layer.load_state_dict(nn.Linear(4, 48).state_dict(), assign=True),
    "shared_memory": lambda layer: layer.share_memory().weight.data.zero_(),
    "transposed": lambda layer: setattr(layer.weight, "data", torch.randn(4, 48).t()),
    "parametrised": nn.utils.parametrizations.spectral_norm,
    "no_bias": lambda layer: setattr(layer, "bias", None),
}


@pytest.mark.parametrize("front_end", [poptorch.inferenceModel, by_dynamo])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_any_route_is_seen(front_end, change):
    layer = nn.Linear(4, 48)
    predict = front_end(nn.Sequential(layer, nn.Tanh()).eval())
    predict(X)
    CHANGES[change](layer)
    assert_close(predict(X), layer.eval()(X).tanh())


@pytest.mark.parametrize("front_end", [poptorch.inferenceModel, by_dynamo])
@pytest.mark.parametrize("owner", ["numpy", "pytorch"])
def test_a_write_through_an_earlier_pointer_is_seen(front_end, owner):
    layer = nn.Linear(4, 48)
    array = layer.weight.detach().numpy()
    if owner == "numpy":
        array = array.copy()
        layer.weight = nn.Parameter(torch.from_numpy(array))
    predict = front_end(layer)
    for _ in range(3):
        assert_close(predict(X), layer(X))
        array *= 2


@pytest.mark.parametrize("front_end", [poptorch.inferenceModel, by_dynamo])
def test_weights_that_are_mapped_from_a_file_outlive_it(front_end, tmp_path):
    layer, source = nn.Linear(4, 48), nn.Linear(4, 48)
    torch.save(source.state_dict(), path := tmp_path / "weights.pt")
    layer.load_state_dict(torch.load(path, mmap=True), assign=True)
    predict = front_end(layer)
    predict(X)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(predict(X), source(X))


def test_training_works_in_the_model_s_own_memory(reference):
    twins = Twins(lambda model: torch.optim.Adam(model.parameters(), 0.1))
    twins.step()
    weight = twins.model.first.weight
    views = [x.detach().numpy() for x in (weight, twins.optimizer.state[weight]["exp_avg"])]
    twins.step()
    theirs = twins.twin.first.weight
    expected = [theirs.detach(), twins.twin_optimizer.state[theirs]["exp_avg"]]
    assert_close(list(map(torch.tensor, views)), expected)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("form", ["plain", "float64", "transposed"])
def test_an_edit_between_steps_is_trained_on(replicas, form, device):
    model = Regression().double() if form == "float64" else Regression()
    if form == "transposed":
        model.first.weight.data = model.first.weight.data.t().contiguous().t()
    twins = Twins(model=model, options=poptorch.Options().replicationFactor(replicas))
    for _ in range(2):
        twins.step()
        for model in twins.model, twins.twin:
            model.first.weight.data.clamp_(-0.2, 0.2)
    twins.step()
    twins.check()


def test_trainers_that_share_a_backbone_each_go_on_from_the_other(device):
    ours = [Regression(), Regression()]
    ours[1].first = ours[0].first
    theirs, trainers = copy.deepcopy(ours), list(map(poptorch.trainingModel, ours))
    for step in range(4):
        trainers[step % 2](*batch(step))
        model = theirs[step % 2]
        eager_step(model, torch.optim.SGD(model.parameters(), 0.01), batch(step))
    trainers.pop().destroy()
    assert_close(*([model.state_dict() for model in models] for models in (ours, theirs)))


def test_torch_compile_follows_a_model_in_training(device):
    twins = Twins()
    predict = by_dynamo(twins.model)
    for _ in range(3):
        twins.step()
        assert_close(predict(*batch(9)), twins.twin(*batch(9)))


def test_the_default_optimizer_trains_a_new_layer(reference):
    model, twin = Regression(), Regression()
    trainer = poptorch.trainingModel(model)
    for step in range(2):
        model.second = copy.deepcopy(twin.second)
        trainer(*batch(step))
        eager_step(twin, torch.optim.SGD(twin.parameters(), 0.01), batch(step))
    assert_close(model.state_dict(), twin.state_dict())


def test_autograd_notices_that_a_step_changed_a_saved_weight(reference):
    twins = Twins()
    loss = twins.model(*batch(0))
    twins.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_trained_weights_that_overlap_are_refused_and_neighbours_are_not(reference):
    def model_of(*views):
        model = Function(lambda a, b, x: poptorch.identity_loss((a + 2 * b) * x, "sum"))
        model.weights.extend(map(nn.Parameter, views))
        return model

    memory = torch.zeros(2, 4)
    with pytest.raises(poptorch.Error, match="share memory"):
        poptorch.trainingModel(model_of(memory[:, :2], memory[:, 1:3]))(torch.ones(1))
    poptorch.trainingModel(model_of(memory[:, :2], memory[:, 2:]))(torch.ones(1))
    assert_close(memory, torch.tensor([[-0.01, -0.01, -0.02, -0.02]] * 2))


def test_a_detached_alias_of_a_trained_weight_follows_it(reference):
    model = Function(lambda w: poptorch.identity_loss(w * alias, "sum"), torch.ones(1))
    alias = model.weights[0].detach()
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.5))
    assert [trainer().item() for _ in range(3)] == [1, 0.25, 0.0625]


def test_reading_a_buffer_leaves_each_replica_its_own(reference):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            return self.total.add_(x)

    options = poptorch.Options().replicationFactor(2).broadcastBuffers(False)
    run, x = poptorch.inferenceModel(model := Total(), options), torch.tensor([1.0, 10.0])
    run(x)
    assert np.asarray(model.total).tolist() == [1]
    assert run(x).tolist() == [2, 20]
    model.total.fill_(5)
    assert run(x).tolist() == [6, 15]


# What can run in the middle of a capture or a step.


def test_a_trainer_may_be_collected_while_another_model_compiles(device):
    twins = Twins(lambda model: torch.optim.Adam(model.parameters(), 0.1))
    twins.step()
    model, twin, twins.cycle = twins.model, twins.twin, twins
    gc.disable()
    try:
        del twins
        assert compiled(lambda x: x + 0 * gc.collect())(X).equal(X)
    finally:
        gc.enable()
    assert_close(model.state_dict(), twin.state_dict())
    assert type(model) is Regression


def test_finalisers_and_signal_handlers_compute_as_usual_during_a_capture(reference):
    seen, real = {}, torch.ones(3)

    class Cycle:
        def __del__(self):
            seen["finaliser"] = real.add_(1).sum().item()

    def function(x):
        signal.raise_signal(signal.SIGUSR1)
        gc.collect()
        return x + 1

    before = signal.signal(signal.SIGUSR1, handler := lambda *_: seen.update(handler=real.tolist()))
    gc.disable()
    try:
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        assert_close(compiled(function)(X), X + 1)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        gc.enable()
        signal.signal(signal.SIGUSR1, before)
    assert seen == {"handler": [1, 1, 1], "finaliser": 6}


def test_another_thread_may_run_the_model_during_its_capture(reference):
    class Waiting(nn.Linear):
        def forward(self, x):
            if poptorch.isRunningOnIpu():
                with ThreadPoolExecutor(1) as pool:
                    assert pool.submit(lambda: self(torch.zeros(4)).equal(self.bias)).result()
            return super().forward(x)

    layer = Waiting(4, 2)
    assert_close(poptorch.inferenceModel(layer)(X), layer(X))


def test_first_calls_from_several_threads_all_train():
    twins, start = Twins(), threading.Barrier(4)

    def call(_):
        start.wait()
        twins.trainer(*batch(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    for _ in range(4):
        eager_step(twins.twin, twins.twin_optimizer, batch(0))
    twins.check()


def test_a_wrapper_inside_a_model_is_refused(reference):
    inner = compiled(torch.relu)
    inner(X)
    with pytest.raises(poptorch.Error, match="call its `model`"):
        compiled(lambda x: inner(x))(X)


def test_an_unchanged_model_is_not_looked_at_tensor_by_tensor(monkeypatch):
    predict = poptorch.inferenceModel(layer := nn.Linear(4, 48))
    predict(X)
    monkeypatch.setattr(Home, "refresh", lambda home: pytest.fail("a weight was polled"))
    assert_close(predict(X), layer(X))
