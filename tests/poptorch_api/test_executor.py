import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from torch_models import Regression, batch

pytestmark = pytest.mark.usefixtures("reference")


def train_in_torch(model, optimizer, batches):
    for each in batches:
        optimizer.zero_grad()
        model(*each).backward()
        optimizer.step()


@pytest.mark.parametrize("package", [torch.optim, poptorch.optim])
@pytest.mark.parametrize(
    "name, settings",
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"betas": (0.8, 0.9)}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
    ],
)
def test_an_optimizer_with_a_schedule_follows_pytorch(package, name, settings):
    model, twin = Regression(), Regression()
    ours = getattr(package, name)(model.parameters(), lr=0.01, **settings)
    theirs = getattr(torch.optim, name)(twin.parameters(), lr=0.01, **settings)
    trainer = poptorch.trainingModel(model, optimizer=ours)
    for step in range(4):
        trainer(*batch(step))
        train_in_torch(twin, theirs, [batch(step)])
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.02 / (step + 1)
        trainer.setOptimizer(ours)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("iterations, accumulation, replicas", [(3, 1, 1), (1, 4, 1), (3, 2, 2)])
def test_a_call_is_split_into_iterations_micro_batches_and_replicas(
    iterations, accumulation, replicas, device
):
    model, twin = Regression(), Regression()
    options = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    x, target = batch(0, 24)
    poptorch.trainingModel(model, options)(x, target)
    parts = zip(x.chunk(iterations), target.chunk(iterations), strict=True)
    train_in_torch(twin, torch.optim.SGD(twin.parameters(), lr=0.01), parts)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "mode, period, expected",
    [
        ("All", None, [0, 2, 4, 6]),
        ("Final", None, [6]),
        ("EveryN", 2, [2, 6]),
        ("Sum", None, [12]),
    ],
)
def test_output_modes(mode, period, expected):
    class Double(nn.Module):
        def forward(self, x):
            return 2 * x

    options = poptorch.Options().deviceIterations(4).outputMode(poptorch.OutputMode[mode], period)
    assert poptorch.inferenceModel(Double(), options)(torch.arange(4.0)).tolist() == expected


def test_a_gradient_can_be_anchored():
    model, twin = Regression(), Regression()
    options = poptorch.Options().anchorTensor("slope", "Gradient___first.weight")
    trainer = poptorch.trainingModel(model, options)
    trainer(*batch(0))
    twin(*batch(0)).backward()
    assert_close(trainer.getAnchoredTensor("slope"), twin.first.weight.grad)


def test_an_inference_twin_and_the_host_see_the_updates():
    model = Regression()
    trainer, predict = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    before = predict(*batch(0))
    trainer(*batch(0))
    assert predict(*batch(0)) < before
    assert_close(predict(*batch(0)), model(*batch(0)))


def test_detaching_and_destroying_keep_the_training():
    model, twin = Regression(), Regression()
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.1)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch(0))
    trainer.detachFromDevice()
    assert not trainer.isAttachedToDevice()
    trainer(*batch(1))
    trainer.destroy()
    poptorch.trainingModel(model, optimizer=optimizer)(*batch(2))
    train_in_torch(twin, torch.optim.Adam(twin.parameters(), lr=0.1), map(batch, range(3)))
    assert_close(model.state_dict(), twin.state_dict())


def test_nested_and_keyword_arguments():
    class Nested(nn.Module):
        def forward(self, pair, *, extra, scale=1):
            return {"sum": pair[0] + pair[1], "rest": [extra["x"] * scale]}

    x, y = batch(0)
    arguments = {"pair": (x, x), "extra": {"x": y}, "scale": 3}
    assert_close(poptorch.inferenceModel(Nested())(**arguments), Nested()(**arguments))


@pytest.mark.parametrize("changed", [batch(0, 4)[0], batch(0)[0].half()])
def test_a_changed_input_is_named(changed):
    predict = poptorch.inferenceModel(Regression())
    predict(*batch(0))
    with pytest.raises(poptorch.Error, match="x"):
        predict(changed, batch(0)[1])


def test_strided_inputs_give_the_right_result():
    layer, x = nn.Linear(8, 3), torch.randn(8, 8)
    predict = poptorch.inferenceModel(layer)
    for given in x, x.T, x[:1].expand(8, 8):
        assert_close(predict(given), layer(given))


def test_weights_that_do_not_fit_change_nothing():
    model = Regression()
    trainer = poptorch.trainingModel(model)
    trainer(*batch(0))
    before = copy.deepcopy(model.state_dict())
    wrong = Regression().state_dict() | {"second.weight": torch.zeros(2, 2)}
    with pytest.raises(RuntimeError, match=r"second\.weight"):
        trainer.load_state_dict(wrong)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_pipeline_stages_give_the_plain_result():
    model, twin = Regression(), Regression()
    poptorch.BeginBlock(model.second, ipu_id=1)
    options = poptorch.Options()
    options.Training.gradientAccumulation(4)
    poptorch.trainingModel(model, options)(*batch(0))
    train_in_torch(twin, torch.optim.SGD(twin.parameters(), lr=0.01), [batch(0)])
    assert_close(model.state_dict(), twin.state_dict())


def test_options_come_from_a_file_as_editors_save_it(tmp_path):
    path = tmp_path / "options.conf"
    path.write_bytes(b"\xef\xbb\xbf# notes\r\ndeviceIterations(4)\r\n\r\nrandomSeed(2)\r\n")
    assert poptorch.Options().loadFromFile(path).device_iterations == 4
    path.write_text("deviceIterations(4)\nrandomSeed(\n")
    with pytest.raises(poptorch.ConfigFileError, match=r"options\.conf:2"):
        poptorch.Options().loadFromFile(path)


def test_options_in_use_are_frozen():
    options = poptorch.Options()
    poptorch.inferenceModel(Regression(), options)
    with pytest.raises(AttributeError, match="frozen"):
        options.deviceIterations(2)
    assert options.clone().deviceIterations(2).device_iterations == 2
