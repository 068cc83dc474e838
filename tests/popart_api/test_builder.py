import inspect
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import popart
from popart_models import floats, inference, options, run


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 18, onnx.defs.onnx_opset_version()])
def test_every_opset_writes_valid_onnx_that_onnx_itself_agrees_with(opset):
    builder = popart.Builder(opsets={"ai.onnx": opset, "ai.graphcore": 1})
    x = builder.addInputTensor("FLOAT", [1, 2, 6, 6], "x")
    w = builder.addInitializedInputTensor(floats(3, 2, 3, 3))
    y = builder.aiOnnx.conv([x, w], strides=[2, 2], pads=[1, 1, 1, 1], debugContext="first")
    y = builder.aiOnnx.leakyrelu([builder.reshape_const(builder.aiOnnx, [y], [3, -1])], 0.5, "act")
    builder.addOutputTensor(y)
    model = onnx.load_from_string(builder.getModelProto())
    onnx.checker.check_model(model)
    assert builder.getTensorShape(y) == [3, 9]
    for node in model.graph.node:
        for index in reversed(range(len(node.attribute))):
            if node.attribute[index].name.startswith("__"):
                del node.attribute[index]
    data = floats(1, 2, 6, 6, seed=1)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": data})
    assert_allclose(run(inference(builder, [y]), x=data)[y], expected, atol=1e-5)


def test_a_builder_keeps_to_one_opset():
    builder = popart.Builder()
    assert builder.aiOnnxOpset11.version == builder.aiOnnx.version == 11
    with pytest.raises(RuntimeError, match="opset 11"):
        _ = builder.aiOnnxOpset9
    assert popart.Builder(builder.getModelProto()).aiOnnx.version == 11
    assert popart.Builder().aiOnnx.version == 10


def test_a_subgraph_may_choose_another_of_poparts_opsets():
    builder = popart.Builder()
    x, body = builder.addInputTensor("FLOAT", [2], "x"), builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.neg([body.addUntypedInputTensor()]))
    y = builder.aiOnnxOpset11.round(builder.aiGraphcore.call([x], 1, body))
    assert run(inference(builder, [y]), x=np.float32([1.2, -3]))[y].tolist() == [-1, 3]
    with pytest.raises(RuntimeError, match="opset 11"):
        _ = builder.createSubgraphBuilder().aiOnnxOpset13


def test_names_are_scoped_and_unique_also_after_loading():
    builder = popart.Builder()
    with builder.nameScope("a"), builder.nameScope("b"):
        x = builder.addInputTensor("FLOAT", [2])
    first = builder.aiOnnx.relu([x])
    assert (x, first) == ("a/b/input", "Relu:0")
    assert popart.Builder(builder.getModelProto()).aiOnnx.relu([first]) == "Relu:0/1"


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda b: b.aiOnnx.relu(["nothing"]), popart.popart_exception, "no tensor 'nothing'"),
        (lambda b: b.aiOnnx.add(["x"]), popart.popart_exception, r"Add takes the inputs \(A, B\)"),
        (lambda b: b.aiOnnx.relu("x"), TypeError, "list of tensor names"),
        (lambda b: b.aiOnnx.concat(["x"]), TypeError, "'axis' is missing"),
        (lambda b: b.aiOnnx.softmax(["x"], dim=1), TypeError, "there is no 'dim'"),
        (lambda b: b.aiOnnx.softmax(["x"], 0.5), TypeError, "'axis' cannot be 0.5"),
        (lambda b: b.aiOnnx.einsum, AttributeError, "opset 10 has no op 'einsum'"),
        (lambda b: b.aiOnnx.cast(["x"], "HALF"), popart.popart_exception, "not an element type"),
        (lambda b: b.virtualGraph("x", 1), popart.popart_exception, "no node"),
    ],
)
def test_a_wrong_call_is_explained_and_adds_nothing(call, error, text):
    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [2], "x")
    before = builder.getModelProto()
    with pytest.raises(error, match=text):
        call(builder)
    assert builder.getModelProto() == before


def test_shape_errors_give_the_line_that_added_the_op():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 3])
    y, line = builder.aiOnnx.matmul([x, x]), inspect.currentframe().f_lineno
    z = builder.aiOnnx.relu([y])
    for ask in (lambda: builder.getTensorShape(z), lambda: inference(builder, [z])):
        with pytest.raises(popart.popart_exception, match=f"MatMul.*test_builder.py:{line}"):
            ask()


def test_a_custom_op_is_refused_by_name():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    outputs = builder.customOp("Cube", 1, "com.acme", [x], {"alpha": 1.0})
    with pytest.raises(popart.popart_exception, match="Cube"):
        inference(builder, outputs)


def test_a_subgraph_takes_its_types_from_each_call_and_sees_its_parent():
    builder = popart.Builder()
    x, bias = builder.addInputTensor("FLOAT", [2], "x"), builder.addInputTensor("FLOAT", [], "bias")
    body = builder.createSubgraphBuilder()
    doubled = body.aiGraphcore.scale([body.addUntypedInputTensor()], 2)
    body.addOutputTensor(body.aiOnnx.add([doubled, bias]))
    (y,) = builder.aiGraphcore.call([x], 1, body)
    (z,) = builder.aiGraphcore.call([builder.aiOnnx.concat([y, x], 0)], 1, body)
    assert builder.getTensorShape(z) == [4]
    result = run(inference(builder, [z]), x=np.float32([1, 2]), bias=np.float32(10))
    assert_array_equal(result[z], [34, 38, 12, 14])


@pytest.mark.parametrize("flag, expected", [(True, 3), (False, -3)])
def test_if_takes_the_else_branch_first(flag, expected):
    builder = popart.Builder()
    x, c = builder.addInputTensor("FLOAT", [], "x"), builder.addInputTensor("BOOL", [], "c")
    then, otherwise = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    then.addOutputTensor(then.aiOnnx.identity([x]))
    otherwise.addOutputTensor(otherwise.aiOnnx.neg([x]))
    (y,) = builder.aiOnnx.logical_if([c], 1, otherwise, then)
    assert run(inference(builder, [y]), x=np.float32(3), c=np.bool_(flag))[y] == expected


def test_placement_blocks_nest_and_can_be_overridden():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    with builder.virtualGraph(1):
        with builder.virtualGraph(2):
            inner = builder.aiOnnx.relu([x])
        outer = builder.aiOnnx.relu([inner])
    assert not builder.hasVirtualGraph()
    assert [builder.getVirtualGraph(y) for y in (inner, outer)] == [2, 1]
    builder.virtualGraph(outer, 3)
    assert builder.getVirtualGraph(outer) == 3


@pytest.mark.parametrize(
    "places, text",
    [
        ([(0, 0), None], "on no virtual graph"),
        ([(0, 0), (2, 1)], "need 3 IPUs, but the device has 2"),
        ([(0, 0), (1, 0)], "stage 0 is on IPU 0"),
        ([(0, 1), (1, 0)], "reads from stage 1"),
    ],
)
def test_placement_that_an_ipu_would_refuse(places, text):
    builder = popart.Builder()
    y = builder.addInputTensor("FLOAT", [2])
    for place in places:
        y = builder.aiOnnx.relu([y])
        if place:
            builder.virtualGraph(y, place[0])
            builder.pipelineStage(y, place[1])
    manual = options(virtualGraphMode=popart.VirtualGraphMode.Manual, enablePipelining=True)
    with pytest.raises(popart.popart_exception, match=text):
        inference(builder, [y], steps=4, ipus=2, userOptions=manual)


def test_external_weights_run_from_bytes_and_from_a_moved_folder(tmp_path):
    builder, w = popart.Builder(), floats(40, 40)
    y = builder.aiOnnx.neg([builder.addInitializedInputTensor(w, "w")])
    (tmp_path / "old").mkdir()
    builder.saveInitializersExternally(["w"], tmp_path / "old/w.bin")
    assert len(builder.getModelProto()) < w.nbytes
    assert_array_equal(run(inference(builder, [y]))[y], -w)
    builder.saveModelProto(tmp_path / "old/model.onnx")
    (tmp_path / "old").rename(tmp_path / "new")
    assert_array_equal(run(inference(tmp_path / "new/model.onnx", [y]))[y], -w)
    assert_array_equal(run(inference(popart.Builder(tmp_path / "new/model.onnx"), [y]))[y], -w)


def test_external_weights_never_go_over_another_file(tmp_path):
    builder, path = popart.Builder(), tmp_path / "notes.txt"
    path.write_text("mine")
    with pytest.raises(popart.popart_exception, match="exists already"):
        builder.saveInitializersExternally([builder.addInitializedInputTensor(floats(2))], path)
    assert path.read_text() == "mine"


def test_the_transformer_converts_inputs_weights_and_constants():
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [2], "x"), builder.addInitializedInputTensor(floats(2))
    y = builder.aiOnnx.sum([x, w, builder.aiOnnx.constant(np.float32([1, 2]))])
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    result = run(inference(transformer.getModelProto(), [y]), x=np.float16([3, 4]))[y]
    assert result.dtype == np.float16
    assert_allclose(result, floats(2) + np.float32([4, 6]), rtol=2e-3)


def test_supported_and_unsupported_ops():
    supported = {op.type for op in popart.getSupportedOperations(False)}
    unsupported = {op.type for op in popart.getUnsupportedOperations(10)}
    assert {"Conv", "Loop", "Scale"} <= supported
    assert "StringNormalizer" in unsupported - supported


def test_running_a_file_imports_neither_torch_nor_onnx(tmp_path):
    builder = popart.Builder()
    builder.aiOnnx.neg([builder.addInitializedInputTensor(floats(2))])
    builder.saveModelProto(tmp_path / "model.onnx")
    script = """
import sys, popart
device = popart.DeviceManager().createCpuDevice()
session = popart.InferenceSession(sys.argv[1], popart.DataFlow(1, ["Neg:0"]), device)
session.prepareDevice()
session.run(popart.PyStepIO({}, session.initAnchorArrays()))
assert not {"torch", "onnx", "ml_dtypes"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], check=True)
