"""The interface that front ends use."""

import numpy as np
import pytest

from harness import assert_close, random, run, step
from onnx_models import parse, with_weight
from tremula import Error
from tremula._ir import Kind, Module
from tremula._onnx import Model, Scope
from tremula._session import Session


def open_text(text, opset=21):
    return Model(parse(text, opset).SerializeToString())


SYMBOLIC = "g (float[N,3] x, float[N,3] z) => (float[N,3] y) { y = Add(x, z) }"


def test_one_shape_binds_the_symbols_of_the_other_inputs():
    model = open_text(SYMBOLIC)
    assert model.inputs[1].shape == ("N", 3)
    model.set_input_type("x", (5, 3))
    assert model.to_module().main.inputs[1].shape == (5, 3)


@pytest.mark.parametrize(
    "name, shape, dtype, message",
    [
        ("x", (5, 4), None, r"must be float32\[N,3\], but is given float32\[5,4\]"),
        ("x", (5,), None, r"must be float32\[N,3\]"),
        ("x", (5, 3), np.float64, r"is given float64"),
        ("x", (-1, 3), None, "negative"),
        ("q", (5, 3), None, "no input 'q'.*'x', 'z'"),
    ],
)
def test_type_that_does_not_fit_changes_nothing(name, shape, dtype, message):
    model = open_text(SYMBOLIC)
    with pytest.raises(Error, match=message):
        model.set_input_type(name, shape, dtype)
    assert model.inputs[0].shape == ("N", 3)


def test_shape_arithmetic_folds():
    model = open_text("""g (float[N,4,6] x) => (float[N,24] y) <int64[1] zero = {0}> {
        s = Shape(x)  n = Gather(s, zero)  all = ReduceProd(s)  rest = Div(all, n)
        t = Concat<axis=0>(n, rest)  y = Reshape(x, t) }""")
    model.set_input_type("x", (7, 4, 6))
    assert model.to_module().main.outputs[0].shape == (7, 24)


def test_pieces_read_and_keep_earlier_names():
    scope = Scope(Module().main)
    scope["x"] = scope.graph.add_input((2, 3), np.float32)
    scope.load(open_text("g () => () { t = Transpose(x) }"))
    with pytest.raises(Error, match="Add"):
        scope.load(open_text("g () => () { p = MatMul(x, t) bad = Add(x, t) }"))
    assert (scope["p"].name, scope["p"].shape) == ("p", (2, 2))
    assert "bad" not in scope


def test_variable_feeds_a_model_in_a_subgraph():
    w, x = random(40, 50), random(40, 50, seed=1)
    model, module = Model(with_weight(w).SerializeToString()), Module()
    variable = model.add_initializer(module.main, "w")
    scope = Scope(module.create_graph("body"))
    scope["w"] = scope.graph.add_input(w.shape, w.dtype)
    scope.load(model)
    scope.graph.set_outputs([scope["y"]])
    operands = [variable, module.main.add_input(x.shape, x.dtype, "x")]
    module.main.set_outputs(module.main.add_op("Call", operands, {"body": scope.graph}).outputs)
    session = Session(module)
    assert variable.kind == Kind.VARIABLE
    assert_close(step(session, x)[0], x + w)
    session.write_variable(variable, -w)
    assert_close(step(session, x)[0], x - w)


def test_tensor_of_another_graph_cannot_be_bound():
    module = Module()
    with pytest.raises(Error, match="graph 'main'"):
        Scope(module.create_graph("body"))["x"] = module.main.add_input((), np.float32)


def test_placement_and_source_line_reach_the_op():
    hints = '__ipu_number=2, __other=1, __file="net.py", __line=12'
    proto = parse("g (float x) => (float y) { [first] y = Relu<" + hints + ">(x) }")
    (op,) = Model(proto.SerializeToString()).to_module().main.ops
    assert op.origin == ("first", "net.py", 12, 2, 0)


NORM = "y, m2, v2, a, b = BatchNormalization<momentum=0.75>(x, one, one, mean, var)"


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        NORM,
        f"""z = If(c) <then_branch = t () => (float y) {{ {NORM} }},
                       else_branch = f () => (float q) {{ q = Neg(x) }}>""",
    ],
    ids=["plain", "in a branch"],
)
def test_training_updates_running_statistics(body, training):
    weights = "<float[2] one = {1,1}, float[2] mean = {1,2}, float[2] var = {3,4}>"
    model = open_text(f"g (float[5,2] x, bool c) => () {weights} {{ {body} }}", 9)
    scope, x = Scope(Module().main), random(5, 2)
    for name in ("mean", "var"):
        scope[name] = model.add_initializer(scope.graph, name)
    scope.load(model, training=training)
    session = Session(scope.graph.module)
    step(session, x, True)
    for name, first, batch in (("mean", [1, 2], x.mean(0)), ("var", [3, 4], x.var(0))):
        expected = np.float32(first) + training * 0.25 * (batch - np.float32(first))
        assert_close(session.read_variable(scope[name]), expected)


def test_training_makes_old_dropout_drop():
    scope = Scope(Module().main)
    scope.load(
        open_text("g (float[999] x) => () { y = Dropout<ratio=0.75>(x) }", 10), training=True
    )
    scope.graph.set_outputs([scope["y"]])
    (y,) = run(scope.graph.module, np.ones(999, np.float32))
    assert set(y) == {0, 4}
    assert 0.65 < np.mean(y == 0) < 0.85
