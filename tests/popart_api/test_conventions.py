"""Where PopART's own habits differ from ONNX's, or from what one would guess."""

import numpy as np
import onnx
import pytest
import torch

import popart
from popart_models import floats, inference, run, scaled, training


@pytest.mark.parametrize(("auto_pad", "first"), [("NOTSET", 0), ("SAME_UPPER", 1)])
def test_a_transposed_convolution_crops_to_its_output_shape(auto_pad, first):
    builder, x, w = (
        popart.Builder(opsets={"ai.onnx": 11}),
        floats(1, 1, 3, 3),
        floats(1, 1, 3, 3, seed=1),
    )
    operands = (
        builder.addInputTensor(popart.TensorInfo(x), "x"),
        builder.addInitializedInputTensor(w),
    )
    y = builder.aiOnnx.convtranspose(operands, strides=[2, 2], output_shape=[6, 6])
    model = onnx.ModelProto.FromString(builder.getModelProto())
    node = model.graph.node[0]
    kept = [item for item in node.attribute if item.name != "auto_pad"]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute("auto_pad", auto_pad)])
    whole = torch.conv_transpose2d(torch.tensor(x), torch.tensor(w), stride=2).numpy()
    actual = run(inference(model.SerializeToString(), [y]), x=x)[y]
    np.testing.assert_allclose(actual, whole[..., first : first + 6, first : first + 6], atol=1e-6)


def test_float16_weights_are_packed_two_to_an_entry(tmp_path):
    def halves(model):
        return np.array(model.graph.initializer[0].int32_data, np.int32).view(np.float16).tolist()

    builder = popart.Builder()
    w = builder.addInitializedInputTensor(np.float16([1, -2, -3]), "w")
    assert halves(onnx.ModelProto.FromString(builder.getModelProto())) == [1, -2, -3, 0]
    loss = builder.aiGraphcore.l1loss([w], 1.0, popart.ReductionType.Sum)
    run(session := training(builder, [loss], loss, popart.ConstSGD(0.5)))
    assert not session.areHostWeightsInSync()
    session.modelToHost(tmp_path / "model.onnx")
    assert halves(onnx.load(tmp_path / "model.onnx")) == [0.5, -1.5, -2.5, 0]
    assert run(inference(str(tmp_path / "model.onnx"), [loss]))[loss] == 4.5
    builder.saveInitializersExternally(["w"], tmp_path / "w.bin")
    assert (tmp_path / "w.bin").read_bytes() == np.float16([1, -2, -3]).tobytes()


def test_conversions_write_the_typed_fields():
    builder = popart.Builder()
    builder.addInitializedInputTensor(np.int64([1, -2]))
    builder.addInitializedInputTensor(np.float64([0.5]))
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertINT64ToINT32()
    transformer.convertDoublesToFloats()
    whole, real = onnx.ModelProto.FromString(transformer.getModelProto()).graph.initializer
    assert (whole.int32_data, real.float_data) == ([1, -2], [0.5])


def test_external_weights_move_at_once(tmp_path):
    builder, _, loss = scaled(w := floats(3))
    builder.saveInitializersExternally(["w"], tmp_path / "old.bin")
    session = training(builder, [], loss, popart.ConstSGD(1))
    session.updateExternallySavedTensorLocations(tmp_path / "old.bin", tmp_path / "new.bin")
    assert (tmp_path / "new.bin").read_bytes() == w.tobytes()


def test_simulated_devices_report_what_was_asked_for():
    manager = popart.DeviceManager()
    device = manager.createIpuModelDevice({"ipuVersion": "ipu21", "tilesPerIPU": 20})
    assert (device.version, device.ipuVersion, device.tilesPerIPU) == ("ipu21", "ipu21", 20)
    assert manager.createSimDevice({}).tilesPerIPU == 4
    assert manager.createOfflineIPUDevice({"ipuVersion": "ipu1"}).tilesPerIPU == 1216
