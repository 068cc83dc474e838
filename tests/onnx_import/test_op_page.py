import pathlib
import runpy

import onnx
import pytest


def test_op_page_is_current():
    script = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "docs/generate_ops.py"))
    if onnx.defs.onnx_opset_version() < script["OPSET"]:
        pytest.skip("this onnx package does not know all the ops that the page lists")
    assert script["PAGE"].read_text() == script["page"](), "run python docs/generate_ops.py"
