"""Each optimizer against PyTorch's, or against its paper's formula where PyTorch has none."""

import numpy as np
import pytest

from harness import assert_close, random
from training.driver import Regression, Run, op, variable
from tremula import Error
from tremula._ir import Module
from tremula._step import Clipping, Group, Method, Optimizer, Reduction, Role

torch = pytest.importorskip("torch")

RATE = {"learning_rate": 0.05, "weight_decay": 0.1}
ADAM = {**RATE, "beta1": 0.8, "beta2": 0.9, "epsilon": 1e-3}
ADAPTIVE = {**RATE, "alpha": 0.9, "epsilon": 1e-3}
TORCH_ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}
TORCH_RMSPROP = {"alpha": 0.9, "eps": 1e-3}
L2 = {"l2_decay": True}
LIKE_TORCH = [
    (Method.SGD, RATE, {}, "SGD", {}),
    *(
        (
            Method.SGD,
            {**RATE, "momentum": 0.7, "nesterov": nesterov, "velocity_scaling": 4},
            {"combined_velocity": combined},
            "SGD",
            {"momentum": 0.7, "nesterov": nesterov},
        )
        for nesterov in (False, True)
        for combined in (False, True)
    ),
    (Method.ADAM, ADAM, L2, "Adam", TORCH_ADAM),
    (Method.ADAM, ADAM, {**L2, "scaled_state": True}, "Adam", TORCH_ADAM),
    (Method.ADAM, ADAM, {}, "AdamW", TORCH_ADAM),
    (Method.LAMB, {**ADAM, "max_weight_norm": 0}, {}, "AdamW", TORCH_ADAM),
    (Method.ADAMAX, {**ADAM, "epsilon": 1e-9}, L2, "Adamax", {**TORCH_ADAM, "eps": 1e-9}),
    (Method.ADAGRAD, ADAPTIVE, L2, "Adagrad", {"eps": 1e-3}),
    (Method.ADADELTA, ADAPTIVE, L2, "Adadelta", {"rho": 0.9, "eps": 1e-3}),
    (Method.RMSPROP, ADAPTIVE, L2, "RMSprop", TORCH_RMSPROP),
    (
        Method.CENTERED_RMSPROP,
        {**ADAPTIVE, "momentum": 0.5},
        L2,
        "RMSprop",
        {**TORCH_RMSPROP, "momentum": 0.5, "centered": True},
    ),
]


def torch_weights(model, batches, make_optimizer, before_step=lambda weights: None):
    weights = [torch.tensor(w.data, requires_grad=True) for w in model.weights]
    optimizer = make_optimizer(weights)
    for x in batches:
        optimizer.zero_grad()
        (torch.tensor(x) @ weights[0] + weights[1]).square().sum().backward()
        before_step(weights)
        optimizer.step()
    return [w.detach().numpy() for w in weights]


def assert_weights(run, model, expected, replica=0):
    for weight, value in zip(model.weights, expected, strict=True):
        assert_close(run.read(weight, replica), value.astype(weight.dtype), 1e-4, 1e-5)


@pytest.mark.parametrize(("method", "values", "modes", "name", "arguments"), LIKE_TORCH)
@pytest.mark.usefixtures("reference")
def test_follows_pytorch(method, values, modes, name, arguments):
    model, x = Regression(), random(5, 4, 3)
    optimizer = Optimizer(method, [Group(model.weights, values)], loss_scale=8, **modes)
    run = model.train(optimizer, iterations=5)
    run(x=x)
    make = getattr(torch.optim, name)
    expected = torch_weights(model, x, lambda w: make(w, lr=0.05, weight_decay=0.1, **arguments))
    assert_weights(run, model, expected)


def dampened_sgd(w, g, state, step):
    state["v"] = 0.7 * state.get("v", 0) + 0.8 * (g + 0.1 * w)
    return w - 0.05 * state["v"]


def adam(corrects, trusts):
    def rule(w, g, state, step):
        m = state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
        v = state["v"] = 0.9 * state.get("v", 0) + 0.1 * g * g
        if corrects:
            m, v = m / (1 - 0.8**step), v / (1 - 0.9**step)
        x = m / (np.sqrt(v) + 1e-3) + 0.1 * w
        return w - 0.05 * x * (min(np.linalg.norm(w), 2) / np.linalg.norm(x) if trusts else 1)

    return rule


def tensorflow_rmsprop(w, g, state, step):
    state["s"] = 0.9 * state.get("s", 1) + 0.1 * g * g
    state["v"] = 0.5 * state.get("v", 0) + 0.05 * g / np.sqrt(state["s"] + 1e-3)
    return w - 0.1 * w - state["v"]


@pytest.mark.parametrize(
    ("method", "values", "modes", "rule"),
    [
        (Method.SGD, {**RATE, "momentum": 0.7, "dampening": 0.2}, {}, dampened_sgd),
        (Method.ADAM_NO_BIAS, ADAM, {}, adam(False, False)),
        (Method.LAMB, {**ADAM, "max_weight_norm": 2}, {}, adam(True, True)),
        (Method.LAMB_NO_BIAS, {**ADAM, "max_weight_norm": 2}, {}, adam(False, True)),
        (
            Method.RMSPROP,
            {**ADAPTIVE, "momentum": 0.5},
            {"tensorflow_rmsprop": True},
            tensorflow_rmsprop,
        ),
    ],
)
def test_follows_its_formula(method, values, modes, rule):
    model = Regression()
    run = model.train(Optimizer(method, [Group(model.weights, values)], **modes))
    weights, states = [w.data for w in model.weights], [{}, {}]
    for step, x in enumerate(random(4, 4, 3), 1):
        run(x=x)
        dy = 2 * (x @ weights[0] + weights[1])
        weights = list(map(rule, weights, (x.T @ dy, dy.sum(0)), states, (step, step)))
    assert_weights(run, model, weights)


@pytest.mark.parametrize("reduction", Reduction)
@pytest.mark.parametrize(("accumulation", "replicas"), [(3, 1), (1, 2), (3, 2)])
@pytest.mark.usefixtures("reference")
def test_micro_batches_and_replicas_make_one_batch(reduction, accumulation, replicas):
    model, count = Regression(), accumulation * replicas
    x = random(2, count * 4, 3)
    group = Group(model.weights, {"learning_rate": 0.01, "momentum": 0.5})
    options = {"accumulation": accumulation, "replicas": replicas, "reduction": reduction}
    run = model.train(Optimizer(Method.SGD, [group]), iterations=2, **options)
    run(x=x)
    rate = 0.01 if reduction == Reduction.SUM else 0.01 / count
    expected = torch_weights(model, x, lambda w: torch.optim.SGD(w, rate, 0.5))
    assert_weights(run, model, expected, replicas - 1)


def test_a_mean_is_over_all_replicas_even_for_grouped_weights():
    model, x = Regression(), random(2, 4, 3)
    group = Group(model.weights, {"learning_rate": 0.02}, replica_groups=(0, 1))
    run = model.train(Optimizer(Method.SGD, [group]), replicas=2, reduction=Reduction.MEAN)
    run(x=x)
    assert_weights(run, model, torch_weights(model, x[:1], lambda w: torch.optim.SGD(w, 0.01)))


def test_gradients_stay_within_replica_groups():
    model, x = Regression(), random(4, 4, 3)
    group = Group(model.weights, {"learning_rate": 0.01}, replica_groups=(0, 1, 0, 1))
    run = model.train(Optimizer(Method.SGD, [group]), replicas=4)
    run(x=x)
    for replica in range(4):
        batch = x[replica % 2 :: 2].reshape(1, 8, 3)
        expected = torch_weights(model, batch, lambda w: torch.optim.SGD(w, 0.01))
        assert_weights(run, model, expected, replica)


@pytest.mark.parametrize(("clipped", "norm"), [(2, 0.5), (1, 0.5), (2, 1e4)])
def test_clipping(device, clipped, norm):
    model, x = Regression(), random(3, 4, 3)
    groups = [Group(model.weights, {"learning_rate": 0.05})]
    clipping = Clipping(norm, model.weights[:1] if clipped == 1 else ())
    run = model.train(Optimizer(Method.SGD, groups, 16, [clipping]), iterations=3)
    run(x=x)
    expected = torch_weights(
        model,
        x,
        lambda w: torch.optim.SGD(w, 0.05),
        lambda w: torch.nn.utils.clip_grad_norm_(w[:clipped], norm),
    )
    assert_weights(run, model, expected)


def test_hyperparameters_change_without_compiling():
    model, x = Regression(), random(4, 3)

    def sgd(rate, decay=0.0):
        values = {"learning_rate": rate, "weight_decay": decay}
        frozen = Group(model.weights[1:], {"learning_rate": 0})
        return Optimizer(Method.SGD, [Group(model.weights[:1], values, {"weight_decay"}), frozen])

    run = model.train(sgd(0))
    run(x=x)
    run.step.set_optimizer(run.session, sgd(0.05))
    with pytest.raises(Error, match="weight decay was compiled as the constant 0"):
        run.step.set_optimizer(run.session, sgd(1, 0.1))
    run(x=x)
    assert_weights(run, model, torch_weights(model, [x], lambda w: torch.optim.SGD(w[:1], 0.05)))


def test_state_carries_a_run_on_exactly():
    model, x = Regression(), random(4, 3)
    optimizer = Optimizer(Method.ADAM, [Group(model.weights, ADAM)], state_types=[np.float16])
    first, second = model.train(optimizer), model.train(optimizer)
    first(x=x)
    assert first.step.state(model.weights[0], Role.STATE1).dtype == np.float16
    assert first.step.state(model.weights[0], Role.STATE3) is None
    for weight in model.weights:
        for role in (Role.VALUE, Role.STATE1, Role.STATE2, Role.STEP_COUNT):
            value = first.session.read_variable(first.step.state(weight, role))
            second.session.write_variable(second.step.state(weight, role), value)
    first(x=x)
    second(x=x)
    for weight in model.weights:
        np.testing.assert_array_equal(first.read(weight), second.read(weight))


@pytest.mark.parametrize("method", [Method.SGD, Method.ADAM, Method.CENTERED_RMSPROP])
def test_each_weight_is_updated_in_one_pass_and_in_place(method, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")

    def session(count):
        module = Module()
        x = module.main.add_input((64, 64), np.float32, "x")
        weights = [variable(module, random(64, 64)) for _ in range(count)]
        loss = op("Sum", *(op("Mul", x, w) for w in weights))
        values = {**ADAM, **ADAPTIVE, "momentum": 0.5}
        return Run(
            module, [], optimizer=Optimizer(method, [Group(weights, values)]), loss=loss
        ).session

    few, many = session(2), session(6)
    print(few.launch_count, many.launch_count, many.working_bytes)
    scalar_passes = method == Method.ADAM
    assert many.launch_count - few.launch_count <= 4 * (1 + scalar_passes)
    assert many.working_bytes < 2 * 64 * 64 * 4
