"""The ops that ONNX Runtime's tools write, against ONNX Runtime."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

import tremula
from onnx_import.microsoft_cases import CASES, Case, decoder_step, floats, quantised


def model_of(case):
    """Gives its bytes, and its feeds."""
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(case.inputs)]
    given = {i: np.asarray(x, order="C") for i, x in enumerate(case.inputs) if x is not None}
    feeds = {names[i]: x for i, x in given.items() if i in case.fed}
    outputs = [f"y{i}" if i in case.outputs else "" for i in range(max(case.outputs) + 1)]
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(case.op, names, outputs, domain=case.domain, **case.attrs)],
        "one node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
        [onnx.numpy_helper.from_array(x, names[i]) for i, x in given.items() if i not in case.fed],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(case.domain or "com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def run(case, runtime=tremula):
    model, feeds = model_of(case)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return runtime.InferenceSession(model, options).run(None, feeds)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_an_op_gives_what_onnx_runtime_does(case):
    for actual, expected in zip(run(case), run(case, onnxruntime), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        errors = np.abs(actual.astype(float) - expected)
        if expected.dtype.kind == "f":
            assert errors.max() <= case.tolerance * np.abs(expected).max()
        else:
            assert errors.max() <= (expected.itemsize == 1)
            assert errors.mean() < 0.05


def test_a_quantised_mean_is_the_mean_of_what_its_input_stands_for():
    """ONNX Runtime has no kernel for it."""
    x, scale, zero = quantised(3, 4, 5)
    [y] = run(
        Case("QLinearReduceMean", [x, scale, zero, scale, zero], {"axes": [1], "keepdims": 0})
    )
    assert np.abs(y - x.mean(1)).max() <= 0.501


def test_what_lies_in_the_spare_room_of_a_cache_does_not_matter():
    case = decoder_step(1, [8, 4], 12)
    expected = run(case, onnxruntime)[0]
    for past in case.inputs[3:5]:
        past[0, :, 7:] = past[1, :, 3:] = np.nan
    np.testing.assert_allclose(run(case)[0], expected, atol=1e-5)


def test_queries_and_keys_can_be_normalised_first():
    """ONNX Runtime cannot do that on a CPU, so it is given them normalised."""
    case, weights = decoder_step(3, [9], 6, do_rotary=1), [floats(16), floats(16)]
    inputs = [*case.inputs, *[None] * 5, *weights]
    actual = run(dataclasses.replace(case, inputs=inputs))[0]
    for index, weight in enumerate(weights):
        heads = case.inputs[index].reshape(1, 3, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6) * weight
        case.inputs[index] = heads.reshape(1, 3, -1)
    np.testing.assert_allclose(actual, run(case, onnxruntime)[0], atol=1e-5)


def test_a_short_prompt_has_padding_after_it():
    case = decoder_step(5, [5, 3], 0, do_rotary=1)
    actual, expected = run(case)[0], run(case, onnxruntime)[0]
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)
    np.testing.assert_allclose(actual[1, :3], expected[1, :3], atol=1e-5)


def test_a_length_that_does_not_fit_the_cache_is_an_error():
    case = decoder_step(1, [8], 7)
    case.inputs[5] = np.int32([8])
    with pytest.raises(tremula.Error, match=r"GroupQueryAttention.*8 is out of range"):
        run(case)


STEP, PROJECTION = decoder_step(1, [8], 7), [floats(1, 2, 4), floats(4, 12)]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("Attention", PROJECTION, {"num_heads": 2, "do_rotary": 1}), "'do_rotary' is 1"),
        (Case("Attention", PROJECTION, {"num_heads": 2, "novel": 1}), "'novel'"),
        (Case("MultiHeadAttention", [floats(1, 2, 2, 3, 4)], {"num_heads": 2}), "packed"),
        (dataclasses.replace(STEP, inputs=[*STEP.inputs, *[None] * 3, floats(1)]), "k_scale"),
        (dataclasses.replace(STEP, outputs=(0, 1, 2, 3)), "output_qk"),
        (Case("FusedGemm", [floats(2, 2)] * 2, {"activation": "ScaledTanh"}), "ScaledTanh"),
        (Case("MoE", [floats(2)]), "com.microsoft.MoE .* not implemented"),
        (Case("Pad", [floats(2)]), "com.microsoft.Pad .* not implemented"),
        (Case("Conv", [floats(2)], domain="com.microsoft.nchwc"), "ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(case, words):
    with pytest.raises(tremula.Error, match=words) as caught:
        run(case)
    assert caught.value.code == tremula.Code.UNSUPPORTED
