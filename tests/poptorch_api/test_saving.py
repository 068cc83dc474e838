import io
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import poptorch
from torch_models import Regression, batch

SAMPLE = Path(__file__).with_name("executable_1.poptorch")
RESUME = """
import sys, torch, poptorch
from torch_models import Regression, batch

saved, model = torch.load(sys.argv[1] + "/checkpoint.pt"), Regression(dropout=0.5)
optimizer = poptorch.optim.Adam(model.parameters())
model.load_state_dict(saved["model"])
optimizer.load_state_dict(saved["optimizer"])
trainers = poptorch.trainingModel(model, optimizer=optimizer), poptorch.load(sys.argv[1])
for trainer in trainers:
    for step in range(2, 4):
        trainer(*batch(step))
torch.save([trainer.state_dict() for trainer in trainers], sys.argv[1] + "/resumed.pt")
"""


def trained_for_two_steps(dropout):
    model = Regression(dropout)
    optimizer = poptorch.optim.Adam(model.parameters(), lr=0.1)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for step in range(2):
        trainer(*batch(step))
    return trainer, optimizer


def test_a_new_process_continues_bit_for_bit(tmp_path):
    trainer, optimizer = trained_for_two_steps(dropout=0.5)
    state = {"model": trainer.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, tmp_path / "checkpoint.pt")
    trainer.save(tmp_path)
    for step in range(2, 4):
        trainer(*batch(step))
    script = f"import sys; sys.path.append({str(SAMPLE.parents[1])!r})\n{RESUME}"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_close(torch.load(tmp_path / "resumed.pt"), [trainer.state_dict()] * 2, rtol=0, atol=0)


def test_format_1_still_loads():
    """The sample is `trained_for_two_steps(dropout=0.0)`, saved."""
    trainer, twin = poptorch.load(SAMPLE), Regression()
    trainer(*batch(2))
    optimizer = torch.optim.Adam(twin.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        twin(*batch(step)).backward()
        optimizer.step()
    assert_close(trainer.state_dict(), twin.state_dict())


def test_an_executable_without_its_model_takes_the_loader_s_weights(tmp_path):
    x, path = torch.randn(2, 4), tmp_path / "a b'é.poptorch"
    poptorch.inferenceModel(torch.nn.Linear(4, 3)).compileAndExport(path, x, export_model=False)
    predict = poptorch.inferenceModel(layer := torch.nn.Linear(4, 3))
    predict.loadExecutable(path)
    assert_close(predict(x), layer(x))
    with pytest.raises(poptorch.Error, match="weight"):
        poptorch.inferenceModel(torch.nn.Linear(4, 5)).loadExecutable(path)


def test_a_damaged_file_is_refused(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "damaged"
    for at in range(200, len(whole) - 400, 997):
        for spoilt in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(spoilt)
            with pytest.raises(poptorch.Error, match="damaged"):
                poptorch.load(path)


def test_a_later_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "later", "w") as archive:
        archive.writestr("tremula-poptorch-format", "3")
    with pytest.raises(poptorch.Error, match="newer Tremula"):
        poptorch.load(tmp_path / "later")


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    trainer, _ = trained_for_two_steps(dropout=0.0)
    trainer.save(path := tmp_path / "model")
    earlier = path.read_bytes()
    trainer.model.cannot_be_pickled = (x for x in ())
    with pytest.raises(TypeError):
        trainer.save(path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "ours", "settings"),
    [
        ("Adam", poptorch.optim, {"lr": 0.1}),
        ("SGD", poptorch.optim, {"lr": 0.1, "momentum": 0.9}),
        ("RMSprop", poptorch.optim, {"lr": 0.01, "momentum": 0.5, "centered": True}),
        ("AdamW", torch.optim, {"lr": 0.1}),
        ("SGD", torch.optim, {"lr": 0.1, "momentum": 0.9}),
    ],
)
def test_the_first_release_s_optimizer_states_still_load(name, ours, settings):
    """The sample has each optimizer's `state_dict` and its model's after batches 0 and 1."""
    saved = torch.load(SAMPLE.with_name("optimizer_states_1.pt"))[f"{ours.__name__}.{name}"]
    model, twin = Regression(), Regression()
    optimizer = getattr(ours, name)(model.parameters(), **settings)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(*batch(2))
    theirs = getattr(torch.optim, name)(twin.parameters(), **settings)
    for step in range(3):
        theirs.zero_grad()
        twin(*batch(step)).backward()
        theirs.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert trainer.rng_state == saved["rng_state"]


def test_format_1_keeps_the_mode_that_it_was_compiled_in():
    """The sample was compiled in eval mode, with a block, and saved after `train()`."""
    predict = poptorch.load(SAMPLE.with_name("executable_1_inference.poptorch"))
    assert_close(predict(*batch(0)), Regression(dropout=0.5).eval()(*batch(0)))
    assert "BeginBlock" in repr(predict)


def test_a_file_keeps_the_wrapper_s_mode_and_names_nothing_private(tmp_path):
    model = Regression(dropout=0.5).eval()
    poptorch.BeginBlock(model.second, ipu_id=0)
    model.mark = poptorch.identity_loss
    predict = poptorch.inferenceModel(model)
    expected = predict(*batch(0))
    model.train()
    predict.save(tmp_path / "model")
    assert_close(poptorch.load(tmp_path / "model")(*batch(0)), expected)
    assert str(Path(__file__).parents[1]).encode() not in (tmp_path / "model").read_bytes()
    with zipfile.ZipFile(tmp_path / "model") as archive:
        record = zipfile.ZipFile(io.BytesIO(archive.read("model.pt")))
    pickled = record.read(next(name for name in record.namelist() if name.endswith(".pkl")))
    names = {x for op, x, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    ours = [name for name in names if name.startswith(("poptorch", "tremula"))]
    assert ours and not [name for name in ours if "._" in name.replace(" ", ".")]


def test_an_executable_runs_the_forward_of_the_model_that_loads_it(tmp_path):
    class Edited(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    x = torch.randn(8, 4)
    poptorch.inferenceModel(torch.nn.Linear(4, 2)).compileAndExport(tmp_path, x, export_model=False)
    predict = poptorch.inferenceModel(model := Edited(4, 2))
    predict.loadExecutable(tmp_path)
    assert_close(predict(x), model(x))
