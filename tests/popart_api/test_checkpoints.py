import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

import popart
from popart_models import floats, inference, options, run, scaled, training, weight, with_dropout

X = floats(2, 3, seed=1)
SAMPLE = Path(__file__).with_name("checkpoint_1.onnx")
RESUME = """
import sys, popart
from popart_models import floats, run, training, with_dropout
builder, loss = with_dropout()
session = training(sys.argv[1] if sys.argv[2] == "open" else builder, [], loss, popart.Adam({}))
if sys.argv[2] == "reset":
    session.resetHostWeights(sys.argv[1])
    session.weightsFromHost()
for _ in range(3):
    run(session, x=floats(2, 3, seed=1))
session.modelToHost(sys.argv[1])
"""


def started(width=4):
    builder, loss = with_dropout(width)
    session = training(builder, [], loss, popart.Adam({}))
    run(session, x=X)
    return session


def contents(path):
    return {x.name: numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("way", ["open", "reset"])
def test_a_new_process_resumes_bit_for_bit(device, tmp_path, way):
    session = started()
    session.modelToHost(tmp_path / "resumed.onnx")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", RESUME, tmp_path / "resumed.onnx", way]
    subprocess.run(command, check=True, env=environment)
    for _ in range(3):
        run(session, x=X)
    session.modelToHost(tmp_path / "unbroken.onnx")
    resumed, unbroken = contents(tmp_path / "resumed.onnx"), contents(tmp_path / "unbroken.onnx")
    assert {"w", "Accl1___w", "Accl2___w", "Step___w"} <= resumed.keys() == unbroken.keys()
    for name in unbroken:
        assert_array_equal(resumed[name], unbroken[name], strict=True)


def test_version_1_still_loads():
    """The sample is `scaled([1, 2, 3])` after one step of Adam on x = [1, -1, 2], with seed 7."""
    session = training(SAMPLE, [], "IdentityLoss:0", popart.Adam({}))
    assert session.getRandomSeed() == 7
    assert_allclose(weight(session, "Accl1___w"), [0.1, -0.1, 0.2], rtol=1e-5)
    run(session, x=np.float32([1, -1, 2]))
    assert weight(session, "Step___w") == 2
    assert_allclose(weight(session, "w"), [0.8, 2.2, 2.8], rtol=1e-4)


def test_a_later_version_is_refused():
    model = onnx.load(SAMPLE)
    onnx.helper.set_model_props(model, {"tremula.checkpoint": '{"version": 2}'})
    with pytest.raises(popart.popart_exception, match="version 2"):
        training(model.SerializeToString(), [], "IdentityLoss:0", popart.Adam({}))


def test_a_misfit_is_named_and_changes_nothing(tmp_path):
    started(width=5).modelToHost(tmp_path / "wider.onnx")
    session = started()
    session.modelToHost(tmp_path / "before.onnx")
    with pytest.raises(popart.popart_exception, match=r"'w' is float32 \[3, 4\].* \[3, 5\]"):
        session.resetHostWeights(tmp_path / "wider.onnx")
    session.weightsFromHost()
    session.modelToHost(tmp_path / "after.onnx")
    assert (tmp_path / "after.onnx").read_bytes() == (tmp_path / "before.onnx").read_bytes()


def test_weights_that_the_session_lacks_are_refused_unless_ignored():
    builder, _, loss = scaled(floats(3))
    session = training(builder, [], loss, popart.ConstSGD(1))
    other = scaled(floats(3, seed=5))[0]
    other.addInitializedInputTensor(floats(2), "extra")
    with pytest.raises(popart.popart_exception, match="'extra'"):
        session.resetHostWeights(other.getModelProto())
    session.resetHostWeights(other.getModelProto(), True)
    session.weightsFromHost()
    assert_array_equal(weight(session, "w"), floats(3, seed=5))


def test_a_plain_model_may_lack_weights_but_a_checkpoint_may_not(tmp_path):
    builder, session = popart.Builder(), started()
    builder.addInitializedInputTensor(np.float32([5]), "b")
    inference(builder, ["b"]).modelToHost(tmp_path / "smaller.onnx")
    with pytest.raises(popart.popart_exception, match="lacks 'w'"):
        session.resetHostWeights(tmp_path / "smaller.onnx")
    session.resetHostWeights(builder.getModelProto())
    session.weightsFromHost()
    assert weight(session, "b") == 5


def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    session, path = started(), tmp_path / "model.onnx"
    session.modelToHost(path)
    before = path.read_bytes()
    run(session, x=X)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(popart.popart_exception, match=r"model\.onnx.*No space"):
        session.modelToHost(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_files_mode_and_a_pipe_a_pipe(tmp_path):
    session, path, pipe = started(), tmp_path / "model.onnx", tmp_path / "pipe"
    path.touch(0o600)
    session.modelToHost(path)
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        session.modelToHost(pipe)
        assert reader.read() == path.read_bytes()


def test_an_offline_device_exports(tmp_path):
    builder, _, loss = scaled(w := floats(3))
    device, flow = popart.DeviceManager().createOfflineIPUDevice({}), popart.DataFlow(1, [])
    session = popart.TrainingSession(builder.getModelProto(), flow, loss, popart.SGD({}), device)
    session.compileAndExport(tmp_path)
    assert_array_equal(contents(tmp_path / "model.onnx")["w"], w)


def test_inference_takes_a_training_checkpoint():
    builder, y, _ = scaled(floats(3))
    session = inference(builder, [y], userOptions=options(constantWeights=False))
    session.resetHostWeights(SAMPLE)
    session.weightsFromHost()
    for each in (session, inference(SAMPLE, [y])):
        assert_allclose(run(each, x=np.ones(3, np.float32))[y], [0.9, 2.1, 2.9], rtol=1e-4)


def test_external_weights_follow_their_new_location(tmp_path):
    builder, _, loss = scaled(w := floats(3))
    builder.saveInitializersExternally(["w"], tmp_path / "first.bin")
    session = training(builder, [], loss, popart.ConstSGD(1))
    run(session, x=np.ones(3, np.float32))
    session.updateExternallySavedTensorLocations(tmp_path / "first.bin", tmp_path / "new/w.bin")
    session.modelToHost(tmp_path / "new/model.onnx")
    assert (tmp_path / "first.bin").read_bytes() == w.tobytes()
    assert (tmp_path / "new/w.bin").read_bytes() == (w - 1).tobytes()
    assert_array_equal(contents(tmp_path / "new/model.onnx")["w"], w - 1)


def test_a_model_too_large_for_one_file_spills_beside_it(tmp_path, monkeypatch):
    session = started(width=400)
    monkeypatch.setattr("popart._files._LARGEST_MESSAGE", 4000)
    for _ in range(2):
        run(session, x=X)
        session.modelToHost(tmp_path / "model.onnx")
    assert len(list(tmp_path.iterdir())) == 2
    assert_array_equal(contents(tmp_path / "model.onnx")["w"], weight(session, "w"))


def test_an_export_loads_only_into_its_own_model(tmp_path):
    builder, y, _ = scaled(w := floats(3))
    inference(builder, [y]).compileAndExport(tmp_path / "exported")
    session = inference(builder, [y])
    session.loadExecutable(tmp_path / "exported")
    assert_array_equal(run(session, x=w)[y], w * w)
    with pytest.raises(popart.popart_exception, match="another model"):
        inference(scaled(2 * w)[0], [y]).loadExecutable(tmp_path / "exported")


def test_each_checkpoint_keeps_its_own_weights_and_opens_from_any_folder(tmp_path):
    builder, _, loss = scaled(w := floats(3))
    builder.saveInitializersExternally(["w"], tmp_path / "run/weights.bin")
    session = training(builder, [], loss, popart.ConstSGD(1))
    for step in 1, 2:
        run(session, x=np.ones(3, np.float32))
        session.modelToHost(tmp_path / f"run/{step}.onnx")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for step in 1, 2:
        content = (moved / f"{step}.onnx").read_bytes()
        assert bytes(tmp_path) not in content and __file__.encode() not in content
        reopened = training(moved / f"{step}.onnx", [], loss, popart.ConstSGD(1))
        assert_allclose(weight(reopened, "w"), w - step, rtol=1e-6)


def test_a_session_outlives_its_model_s_file(tmp_path):
    builder, _, loss = scaled(w := floats(3000))
    builder.saveModelProto(path := tmp_path / "model.onnx")
    session = training(path, [], loss, popart.ConstSGD(1))
    path.write_bytes(b"")
    run(session, x=np.ones(3000, np.float32))
    session.modelToHost(path)
    assert_array_equal(contents(path)["w"], w - 1)


def test_writing_one_weight_keeps_the_training_of_the_others():
    builder, loss = with_dropout()
    session = training(builder, [], loss, popart.ConstSGD(1))
    run(session, x=X)
    session.writeWeights(popart.PyWeightsIO({"b": np.float32([7])}))
    session.weightsFromHost()
    assert weight(session, "b") == 7 and not np.array_equal(weight(session, "w"), floats(3, 4))
