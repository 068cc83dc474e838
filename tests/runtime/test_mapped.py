"""Once a model is open, nothing depends on its files."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import popart
from harness import assert_close, random
from onnx_models import parse, with_weight
from tremula import Error, onnx_backend
from tremula._onnx import Model
from tremula._runner import Runner

W, X = random(40, 50), random(40, 50, seed=1)


@pytest.mark.parametrize("constant", [True, False])
def test_the_file_may_be_overwritten(tmp_path, device, constant):
    weights = {"table": random(300, 64), "w": random(64, 200), "b": random(200)}
    model = parse(
        """g (int64[5] i) => (float[5,200] y) { x = Gather(table, i)  y = Gemm(x, w, b) }"""
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    options = popart.SessionOptions()
    options.constantWeights = constant
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(
        str(path), popart.DataFlow(1, ["y"]), device, userOptions=options
    )
    session.prepareDevice()
    path.write_bytes(b"")
    anchors, rows = session.initAnchorArrays(), np.array([0, 299, 7, 7, 150])
    session.run(popart.PyStepIO({"i": rows}, anchors))
    assert_close(anchors["y"], weights["table"][rows] @ weights["w"] + weights["b"], atol=1e-4)


def save(folder, weight, external):
    folder.mkdir(exist_ok=True)
    onnx.save(with_weight(weight), folder / "m.onnx", save_as_external_data=external, location="w")
    return folder / "m.onnx"


CHANGES = {
    "truncate": lambda old, new: os.truncate(old, 0),
    "overwrite": lambda old, new: old.write_bytes(new.read_bytes()),
    "rename": lambda old, new: new.replace(old),
    "remove": lambda old, new: old.unlink(),
}


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("temporary", [".", "absent"])
def test_files_may_change_before_the_first_run(tmp_path, monkeypatch, change, external, temporary):
    monkeypatch.setenv("TMPDIR", str(tmp_path / temporary))
    prepared = onnx_backend.prepare(save(tmp_path / "old", W, external))
    for new in list(save(tmp_path / "new", -W, external).parent.iterdir()):
        CHANGES[change](tmp_path / "old" / new.name, new)
    assert_close(prepared.run([X])[0], X + W)
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_external_data_that_comes_later_is_not_taken(tmp_path):
    path = save(tmp_path, W, external=True)
    (tmp_path / "w").unlink()
    model = Model(path)
    (tmp_path / "w").write_bytes((-W).tobytes())
    with pytest.raises(Error, match="'w': was missing or changing when the model was opened"):
        Runner(model)


@pytest.mark.usefixtures("reference")
def test_a_file_that_is_being_rewritten_gives_one_version_or_an_error(tmp_path):
    zeros = np.zeros(1 << 18, np.float32)
    versions = [with_weight(zeros + k).SerializeToString() for k in range(2)]
    path, done = tmp_path / "m.onnx", threading.Event()

    def rewrite():
        while not done.wait(0.001):
            versions.reverse()
            path.write_bytes(versions[0])

    writer, results = threading.Thread(target=rewrite), []
    writer.start()
    try:
        while len(results) < 30:
            with contextlib.suppress(Error):
                results.append(set(np.unique(onnx_backend.run_model(path, [zeros])[0])))
    finally:
        done.set()
        writer.join()
    assert all(values in ({0}, {1}) for values in results)


def test_an_open_model_keeps_its_weights_out_of_memory(tmp_path, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    weight = np.ones(1 << 23, np.float32)
    path = save(tmp_path, weight, external=True)
    before = resident()
    module = Model(path).to_module()
    assert resident() - before < weight.nbytes / 4
    assert module.main.outputs[0].shape == weight.shape
