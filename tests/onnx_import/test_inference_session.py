"""tremula.InferenceSession, against ONNX Runtime's."""

import concurrent.futures

import numpy as np
import onnx
import onnxruntime
import pytest

import tremula
from harness import assert_close, random
from onnx_models import parse, with_weight

X = random(3, 2)


def small_model():
    model = parse("""
        layer (float[batch, 2] x, int64[?] k, float[2] w, float b)
        => (float[batch, 2] y, seq(int64) z)
        <float[2] w = {1, 2}, float b = {3}, float c = {4}> {
            scaled = Mul(x, w)
            y = Sum(scaled, b, c)
            z = SequenceConstruct(k, k)
        }""")
    model.producer_name, model.domain, model.doc_string, model.model_version = "me", "d", "é", 7
    model.graph.doc_string = "one layer"
    onnx.helper.set_model_props(model, {"labels": "a\nb"})
    return model.SerializeToString()


@pytest.fixture
def both():
    return [runtime.InferenceSession(small_model()) for runtime in (tremula, onnxruntime)]


@pytest.mark.parametrize("method", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_it_describes_values(both, method):
    ours, theirs = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in both)
    assert ours == theirs


def test_it_describes_the_model(both):
    ours, theirs = (session.get_modelmeta() for session in both)
    fields = [name for name in dir(theirs) if not name.startswith("_")]
    assert vars(ours) == {name: getattr(theirs, name) for name in fields}


@pytest.mark.parametrize("names", [None, [], ["y"], ["z", "y"]])
def test_initializers_can_be_overridden_for_one_call(both, names):
    w, b = np.float32([5, 6]), np.array(-1, np.float32)
    for overrides in ({}, {"w": w}, {"b": b, "w": -w}, {"w": 2 * w}, {}):
        ours, theirs = (s.run(names, {"k": np.int64([1]), "x": X} | overrides) for s in both)
        assert list(map(type, ours)) == list(map(type, theirs))
        for actual, expected in zip(ours, theirs, strict=True):
            assert_close(np.array(actual), expected)


def test_lists_take_the_declared_type(both):
    ours, theirs = (s.run(["y"], {"x": [[1, 2.5]], "k": [4]})[0] for s in both)
    assert_close(ours, theirs)


def test_bound_values(both):
    def run(runtime, session):
        binding, y = session.io_binding(), np.zeros_like(X)
        binding.bind_cpu_input("x", X)
        binding.bind_ortvalue_input("k", runtime.OrtValue.ortvalue_from_numpy(np.int64([1])))
        binding.bind_ortvalue_output("y", runtime.OrtValue.ortvalue_from_numpy(y))
        session.run_with_iobinding(binding)
        return np.stack([y, *binding.copy_outputs_to_cpu()])

    assert_close(run(tremula, both[0]), run(onnxruntime, both[1]))


@pytest.mark.parametrize(
    ("names", "feeds", "error", "words"),
    [
        (None, {"k": None}, ValueError, r"\['x'\]"),
        (None, {"x": X, "c": X}, tremula.Error, "no input 'c'"),
        (["q"], {"x": X}, tremula.Error, "no output 'q'"),
        (None, {"x": X.astype(float)}, tremula.Error, "input 'x'.*float32.*float64"),
        (None, {"x": X, "w": X}, tremula.Error, r"input 'w'.*float32\[2\]"),
        (None, {"x": X, "k": [2**63]}, tremula.Error, "input 'k'.*out of range"),
    ],
)
def test_a_bad_call_is_named_and_harmless(both, names, feeds, error, words):
    with pytest.raises(error, match=words):
        both[0].run(names, {"k": [1]} | feeds)
    assert_close(both[0].run(["y"], {"x": X, "k": [1]})[0], X * np.float32([1, 2]) + 7)


def test_options_that_cannot_be_met():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        tremula.InferenceSession(small_model(), providers=[("CUDAExecutionProvider", {})])
    with pytest.raises(tremula.Error, match="optimized_model_filepath"):
        tremula.InferenceSession(
            small_model(), tremula.SessionOptions(optimized_model_filepath="x")
        )
    with pytest.raises(tremula.Error, match="-2 threads"):
        tremula.InferenceSession(small_model(), tremula.SessionOptions(intra_op_num_threads=-2))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("threads", [0, 1])
def test_threads_may_share_a_session(threads, tmp_path):
    w = random(40, 40)
    model = with_weight(w)
    model.graph.node[0].op_type = "MatMul"
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, tmp_path / "model.onnx")
    options = tremula.SessionOptions(intra_op_num_threads=threads)
    session = tremula.InferenceSession(tmp_path / "model.onnx", options)

    def call(seed):
        x = random(1 + seed % 50, 40, seed=seed)
        assert_close(session.run(None, {"x": x})[0], x @ w, atol=1e-4)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(400)))
