"""Small ONNX models for tests, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from harness import assert_close
from tremula import onnx_backend


def parse(text, opset=21):
    domains = f'"": {opset}, "local": 1, "ai.graphcore": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> {text}")


def with_weight(array, name="w"):
    """y = x + w."""
    x, y = (
        onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, array.shape) for n in "xy"
    )
    node = onnx.helper.make_node("Add", ["x", name], ["y"])
    graph = onnx.helper.make_graph(
        [node], "g", [x], [y], [onnx.numpy_helper.from_array(array, name)]
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])


def run(model, *inputs):
    return onnx_backend.run_model(model, [np.asarray(x) for x in inputs])


def assert_calls_like_onnxruntime(model, calls):
    """Gives the prepared model that has made them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    prepared = onnx_backend.prepare(model)
    for inputs in calls:
        feeds = {v.name: np.asarray(x) for v, x in zip(session.get_inputs(), inputs, strict=True)}
        results = prepared.run(list(feeds.values()))
        for actual, expected in zip(results, session.run(None, feeds), strict=True):
            assert_close(actual, expected, atol=1e-5)
    return prepared


def assert_like_onnxruntime(model, *inputs):
    assert_calls_like_onnxruntime(model, [inputs])
