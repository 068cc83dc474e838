"""Gradients through graphs, by both routes, against finite differences in float64."""

import numpy as np
import pytest

from harness import assert_close, random, run, step
from training.driver import Run, add_up, op, variable
from tremula import Error
from tremula._ir import Module, Origin
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer, Role, differentiate

X, W = random(2, 3, dtype=float, low=-1, high=1), random(3, dtype=float, low=0.2, high=1)


def subgraph(function, *like):
    graph = like[0].module.create_graph(function.__name__)
    results = function(*(graph.add_input(x.shape, x.dtype) for x in like))
    graph.set_outputs(results if isinstance(results, list) else [results])
    return graph


def number(x, value):
    return x.graph.add_constant(value, x.dtype)


def view(x, shape, strides, offset=0, in_place=False):
    return op("AsStrided", x, shape=shape, strides=strides, offset=offset, in_place=in_place)


def shared(x, w):
    return op("Mul", op("Exp", op("Mul", x, w)), op("Div", w, op("Mul", w, w)))


def side_by_side(x, w):
    left, right = view(x, (2, 1), (3, 1)), view(x, (2, 2), (3, 1), 1)
    return op("Mul", op("Exp", left), op("Mul", right, view(w, (2,), (-2,), 2)))


def overlapping(x, w):
    return op("Mul", op("Mul", view(x, (4, 3), (1, 1)), w), view(x, (3,), (2,), 1))


def in_place(x, w):
    y = op("Exp", x)
    op("Mul", view(y, (3,), (1,), 3, in_place=True), w, in_place=True)
    return op("Mul", op("Exp", y, in_place=True), x)


def called(x, w):
    body = subgraph(shared, x, w)
    return op("Call", op("Call", x, w, body=body), w, body=body)


def by_reference(x, w):
    def scale(x, w):
        return op("Exp", op("Mul", x, w, in_place=True))

    y = op("Identity", x)
    return op("Mul", op("Call", y, w, body=subgraph(scale, x, w), modifies=[0]), y)


def branch(taken):
    def branched(x, w):
        yes, no = subgraph(shared, x, w), subgraph(lambda x: op("Mul", x, x), x)
        return op("If", x.graph.add_constant(taken), x, w, x, then_branch=yes, else_branch=no)

    return branched


def counted(x, w):
    body = subgraph(lambda x, w: op("Exp", op("Mul", op("Mul", x, w), number(x, 0.5))), x, w)
    return op("Repeat", x, w, body=body, count=3)


def conditioned(x, w):
    def body(_, left, x, w):
        left = op("Sub", left, number(left, 1))
        return [op("Cast", left, to=np.dtype(bool)), left, op("Mul", op("Exp", x), w)]

    operands = x.graph.add_constant(True), x.graph.add_constant(3), x, op("Mul", w, number(w, 0.4))
    return x.graph.add_op(
        "Repeat", operands, {"body": subgraph(body, *operands)}, outputs=3
    ).outputs[2]


def nested(x, w):
    return op(
        "Repeat", x, w, body=subgraph(lambda x, w: op("Div", counted(x, w), w), x, w), count=1
    )


def loss_of(function, x, w):
    y = function(x, w)
    return add_up(op("Mul", y, number(y, random(*y.shape))))


def finite_differences(function):
    module = Module()
    inputs = [module.main.add_input(v.shape, v.dtype) for v in (X, W)]
    module.main.set_outputs([loss_of(function, *inputs)])
    session, gradients = Session(module, device="reference"), [np.zeros_like(X), np.zeros_like(W)]
    for which, gradient in enumerate(gradients):
        for at in np.ndindex(gradient.shape):
            for sign in (1, -1):
                values = [X.copy(), W.copy()]
                values[which][at] += sign * 1e-6
                gradient[at] += sign * step(session, *values)[0].item() / 2e-6
    return gradients


def by_step(function, **options):
    module = Module()
    x, w = module.main.add_input(X.shape, X.dtype, "x"), variable(module, W)
    anchors = [Anchor("x", x, Role.GRADIENT), Anchor("w", w, Role.GRADIENT)]
    optimizer = Optimizer(Method.SGD, [Group([w], {})])
    out = Run(module, anchors, optimizer=optimizer, loss=loss_of(function, x, w), **options)(x=X)
    return out["x"][0, 0], out["w"][0, 0]


def by_gradient_graph(function):
    module = Module()
    inputs = [module.main.add_input(v.shape, v.dtype) for v in (X, W)]
    graph = subgraph(lambda x, w: loss_of(function, x, w), *inputs)
    call = module.main.add_op("Call", inputs, {"body": graph})
    info = differentiate(graph, graph.outputs, graph.inputs)[-1]
    outside = dict(zip(graph.inputs + graph.outputs, inputs + call.outputs, strict=True))
    operands = [number(inputs[0], [1]), *(outside[x] for x in info.saved)]
    gradients = module.main.add_op("Call", operands, {"body": info.gradient}, outputs=2).outputs
    module.main.set_outputs(gradients)
    module.verify()
    return run(module, X, W)


FUNCTIONS = [shared, side_by_side, overlapping, in_place, called, by_reference]
FUNCTIONS += [branch(True), branch(False), counted, conditioned, nested]


@pytest.mark.parametrize("route", [by_step, by_gradient_graph])
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.usefixtures("reference")
def test_matches_finite_differences(function, route):
    for actual, expected in zip(route(function), finite_differences(function), strict=True):
        assert_close(actual, expected, atol=1e-7)


@pytest.mark.parametrize("function", [overlapping, branch(False), conditioned, nested])
def test_on_each_back_end(device, function):
    for actual, expected in zip(by_step(function), finite_differences(function), strict=True):
        assert_close(actual, expected, atol=1e-7)


def test_detach_stops_the_gradient():
    dx, dw = by_step(lambda x, w: op("Mul", x, op("Detach", w)))
    assert_close(dx, random(2, 3) * W)
    assert not dw.any()


def test_printing_passes_the_gradient():
    dx, _ = by_step(lambda x, w: op("PrintTensor", op("Mul", x, w)))
    assert_close(dx, random(2, 3) * W)


def test_custom_gradient():
    def function(x, w):
        backward = subgraph(lambda dy, x: op("Mul", dy, x), x, x)
        return op("WithGradient", op("Mul", x, w), x, x, graph=backward.id)

    dx, dw = by_step(function)
    assert_close(dx, random(2, 3) * X)
    assert not dw.any()


def test_names_the_op_that_cuts_the_loss_off():
    def function(x, w):
        origin = Origin("whole", "model.py", 7)
        cast = x.graph.add_op("Cast", [op("Mul", x, w)], {"to": np.dtype(np.int32)}, origin=origin)
        return op("Cast", cast.outputs[0], to=x.dtype)

    with pytest.raises(Error, match=r"Cast 'whole' at model\.py:7.*not differentiable"):
        by_step(function)


def test_checks_name_the_forward_line():
    def function(x, w):
        small = op("Mul", w, number(w, 1e-200))
        return x.graph.add_op("Div", [x, small], origin=Origin(None, "model.py", 9)).outputs[0]

    with pytest.raises(Error, match=r"gradient of Div at model\.py:9.*floating-point"):
        by_step(function, check=True)


def test_only_what_is_read_is_saved():
    module = Module()
    x = module.main.add_input(X.shape, X.dtype)
    graph = subgraph(lambda x, y: op("Add", op("Exp", x), y), x, x)
    info = differentiate(graph, graph.outputs, graph.inputs)[-1]
    assert [saved.producer.type for saved in info.saved] == ["Exp"]
    assert graph.outputs[1:] == info.saved


def test_slices_that_tile_are_joined():
    module = Module()
    inputs = [module.main.add_input(v.shape, v.dtype) for v in (X, W)]
    graph = subgraph(side_by_side, *inputs)
    gradient = differentiate(graph, graph.outputs, graph.inputs[:1])[-1].gradient
    types = [each.type for each in gradient.ops]
    assert "Concat" in types
    assert "Pad" not in types
