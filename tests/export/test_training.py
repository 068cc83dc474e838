"""Exported training steps, and their weights files."""

import copy
import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import popart
import poptorch
import tremula
from export.libraries import Failure, Library
from harness import assert_close, random
from popart_models import inference, options, scaled, training

SAMPLE = Path(__file__).with_name("weights_1.safetensors")


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(40, 48), torch.nn.Linear(48, 1)

    def forward(self, x):
        return poptorch.identity_loss(self.last(self.first(x).tanh()).square(), "mean")


def test_training_goes_on_as_in_pytorch(exported, tmp_path):
    model, x = Regression(), torch.from_numpy(random(8, 40))
    twin = copy.deepcopy(model)
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)

    def twin_step():
        optimizer.zero_grad()
        (loss := twin(x)).backward()
        optimizer.step()
        return loss.detach().numpy()

    wrapper = poptorch.trainingModel(model, optimizer=torch.optim.Adam(model.parameters(), 0.01))
    assert_close(wrapper(x).numpy(), twin_step())
    library, saved = exported(wrapper), tmp_path / "saved"
    for rate in 0.003, 0.001:
        optimizer.param_groups[0]["lr"] = rate
        library.call("set_learning_rate", -1, ctypes.c_double(rate))
        for _ in range(2):
            assert_close(library.run(x.numpy())[0].reshape(()), twin_step(), 1e-4)
        library.call("save", bytes(saved))
        library = Library(library.folder, saved)
    weights = tremula.load_weights(saved)
    for name, expected in twin.state_dict().items():
        assert_close(weights[name], expected.numpy(), atol=1e-5)


@pytest.fixture(scope="module")
def step(exported):
    """SGD at a constant rate of 0.5 on a weight of [1, 2, 3], whose gradient is the input."""
    builder, _, loss = scaled(np.float32([1, 2, 3]))
    return exported(training(builder, [loss], loss, popart.ConstSGD(0.5))).folder


def test_inference_takes_a_steps_weights(step, exported):
    trained, ones = Library(step), np.ones(3, np.float32)
    trained.run(ones)
    builder, y, _ = scaled(ones)
    library = exported(inference(builder, [y], userOptions=options(constantWeights=False)))
    path, model = bytes(library.folder / "model.safetensors"), ctypes.byref(library.model)
    find = trained.functions.model_find_weight
    library.functions.model_close(library.model)
    assert library.functions.model_open_from(path, 0, find, None, model)
    assert b"no weight 'w' of 12 bytes" in library.functions.model_error()
    assert not library.functions.model_open_from(path, 0, find, trained.model, model)
    assert_close(library.run(ones)[0], np.float32([0.5, 1.5, 2.5]))
    with pytest.raises(Failure, match="belongs to another model"):
        Library(library.folder, step / "model.safetensors")


def test_every_changed_or_missing_byte_is_refused(step, tmp_path):
    whole, path = (step / "model.safetensors").read_bytes(), tmp_path / "damaged"
    for i, byte in enumerate(whole):
        for damaged in whole[:i], whole[:i] + bytes([byte ^ 1]) + whole[i + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(Failure, match=r"damaged|another model|no weights file|version"):
                Library(step, path)
            with pytest.raises(tremula.Error, match=r"damaged|version"):
                tremula.load_weights(path)


def test_a_save_that_fails_is_an_error(step, tmp_path):
    with pytest.raises(Failure, match="cannot write"):
        Library(step).call("save", bytes(tmp_path))
    assert not list(tmp_path.parent.glob("*.partial"))


def test_format_1_opens():
    """The sample is what `step` saved after one run on ones."""
    assert_close(tremula.load_weights(SAMPLE)["w"], np.float32([0.5, 1.5, 2.5]))


def test_the_example_trains_without_python(tmp_path):
    examples = Path(__file__).parents[2] / "examples"
    for command in (
        [sys.executable, examples / "digits_export.py", "."],
        ["cmake", "-S", examples / "c/train_digits", "-B", "build", f"-DEXPORTED={tmp_path}"],
        ["cmake", "--build", "build", "-j2"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    printed = subprocess.check_output(["build/train_digits"], cwd=tmp_path, text=True)
    assert float(printed.split()[-1].removesuffix("%")) >= 97
