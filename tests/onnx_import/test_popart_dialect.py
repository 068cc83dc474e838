"""Models as PopART writes them."""

import numpy as np
import onnx
import pytest

from harness import assert_close, random, step
from harness import run as run_module
from onnx_models import parse, run
from tremula import Error
from tremula._ir import Module
from tremula._onnx import Model, Scope
from tremula._session import Session

X = random(3, 4)


def from_popart(body, inputs="float[3,4] x"):
    model = parse(f"g ({inputs}) => (float y) {body}", 10)
    for node in model.graph.node:
        node.attribute.append(onnx.helper.make_attribute("__debug_info_id", 1))
    return model


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = ArgMax<axis=1, keepdims=0>(x)", X.argmax(1).astype(np.int32)),
        ("v, y = ai.graphcore.Sort<axis=1, stable=1>(x)", X.argsort(1).astype(np.int32)),
        ("y = ReduceSum<axes: ints = []>(x)", X),
        ("y = ReduceSum<keepdims=0>(x)", X.sum()),
        ('y = ai.graphcore.L1<lambda=2.0, reduction="Sum">(x)', 2 * np.abs(X).sum()),
        ("y = ai.graphcore.Slice<starts=[1], ends=[3], axes=[1]>(x)", X[:, 1:3]),
        ("y = ai.graphcore.Reshape<shape=[2,6]>(x)", X.reshape(2, 6)),
        ("e = Exp(x) y = ai.graphcore.Fmod(x, e)", np.fmod(X, np.exp(X))),
        ("y = ai.graphcore.Init<shape=[2], data_type=6, init_type=1>()", np.int32([0, 0])),
        (
            """y = Scan(x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
                body = b (a) => (r) { n = Neg(a) r = Concat<axis=1>(a, n) }>""",
            np.stack([X, -X], 2).reshape(3, 8),
        ),
    ],
)
def test_op(body, expected):
    assert_close(run(from_popart(f"{{ {body} }}"), X)[0], expected)


def test_normalize_image():
    image = np.arange(6, dtype=np.uint8).reshape(1, 1, 2, 3)
    body = """<float[3] o = {1,2,3}, float[3] s = {2,4,8}> {
        y = ai.graphcore.NormalizeImage<scale=0.5>(x, o, s) }"""
    expected = np.float32([[[[-2, -6, -16, 0], [1, 0, -4, 0]]]])
    assert_close(run(from_popart(body, "uint8[1,1,2,3] x"), image)[0], expected)


@pytest.mark.parametrize("batch", [1, 2])
def test_packed_sequences_are_summed_apart(batch):
    body = f"""<int64[1] axis = {{1}}> {{
        y = ai.graphcore.PackedDataBlock(x, at, n, at, n) <maxSequenceLengths=[3], resultSize=5,
            callbackBatchSize={batch}, callback = f (a) => (r) {{
                s = ReduceSum<axes=[1]>(a)  r = Add(a, s) }}> }}"""
    model = from_popart(body, "float[5] x, uint32[2] at, uint32[2] n")
    (y,) = run(model, np.float32([1, 2, 3, 4, 5]), np.uint32([0, 3]), np.uint32([2, 2]))
    assert_close(y, np.float32([4, 5, 0, 13, 14]))


def test_two_halves_in_each_entry():
    values = np.float16([1, -2, 0.5, 0])
    model = parse("g () => (float16[3] w) { }")
    model.graph.initializer.add(name="w", data_type=10, dims=[3], int32_data=values.view(np.int32))
    assert_close(run(model)[0], values[:3])


def load(model, variables=(), **options):
    opened, scope = Model(model.SerializeToString()), Scope(Module().main)
    for name in variables:
        scope[name] = opened.add_initializer(scope.graph, name)
    scope.load(opened, **options)
    scope.graph.set_outputs([scope["y"]])
    return scope.graph.module


@pytest.mark.parametrize(
    "group, expected",
    [("0,0", [15] * 4), ("1,2", [3, 3, 12, 12]), ("2,2", [5, 10, 5, 10]), ("3,0", [1, 2, 4, 8])],
)
def test_collective_groups(group, expected):
    hints = f"__collectiveOperator=0, __collectiveCommGroup=[{group}]"
    model = from_popart(f"{{ y = ai.graphcore.ReplicatedAllReduce<{hints}>(x) }}", "float x")
    y = np.empty(4, np.float32)
    Session(load(model, replicas=4), replicas=4).run((np.float32([1, 2, 4, 8]), y))
    assert y.tolist() == expected


def test_copy_to_a_variable_lasts():
    body = "<float w = {1}> { s = Add(w, x) y = ai.graphcore.CopyVarUpdate(w, s) }"
    model = from_popart(body, "float x")
    session = Session(load(model, ["w"]))
    assert [step(session, np.float32(2))[0] for _ in range(2)] == [3, 5]
    with pytest.raises(Error, match="'w', which is a constant"):
        run_module(load(model), np.float32(2))


def test_metadata():
    model = parse("g () => () { }")
    onnx.helper.set_model_props(model, {"made by": "é"})
    assert Model(model.SerializeToString()).metadata == {"made by": "é"}
