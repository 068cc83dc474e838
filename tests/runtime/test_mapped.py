"""A session does not depend on its model's file."""

import numpy as np
import onnx
import pytest

import popart
from harness import assert_close, random
from onnx_models import parse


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
