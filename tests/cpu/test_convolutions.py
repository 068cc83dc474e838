"""Convolutions and their gradients, at sizes that reach every way of lowering them."""

import numpy as np
import pytest
import torch

from harness import assert_near, random, run
from training.driver import Run, op, variable
from tremula._ir import Module
from tremula._session import Session
from tremula._step import Anchor, Group, Method, Optimizer, Role

pytestmark = pytest.mark.usefixtures("each_instruction_set")


# Images, channels in and out, groups, pixels, taps, stride, dilation, padding.
FEW_OUTPUTS = [
    (2, 32, 3, 1, (21, 17), (9, 9), 1, 1, 4),
    (2, 70, 1, 1, (50, 48), (3, 3), 1, 2, 3),
    (3, 64, 2, 1, (8, 9), (4, 4), 2, 1, 1),
    (1, 40, 2, 1, (6, 7, 8), (3, 2, 3), 1, 1, 0),
    (2, 33, 1, 1, (90,), (7,), 1, 3, 2),
]
VOLUMES = [
    (2, 48, 32, 1, (5, 12, 9), (3, 3, 3), 1, 1, 1),
    (1, 16, 48, 1, (11, 18, 18), (2, 3, 3), (2, 1, 1), (3, 1, 1), (4, 0, 1)),
    (3, 144, 16, 1, (1, 8, 14), (1, 3, 3), 1, 1, (0, 1, 1)),
]
DILATED = [
    (2, 32, 48, 1, (23, 18), (3, 3), 1, 2, 2),
    (1, 48, 32, 1, (33, 40), (3, 3), 1, 5, 0),
    (3, 64, 64, 1, (19, 21), (3, 3), 1, 7, 7),
]
MOSTLY_PADDING = [
    (2, 70, 66, 1, (15, 13), (3, 3), 1, 9, 9),
    (4, 64, 72, 1, (9, 30), (3, 2), 1, 12, 12),
    (3, 130, 140, 2, (20, 21), (3, 3), 2, 11, 11),
    (2, 20, 24, 1, (1, 1), (4, 3), 1, 1, 2),
    (2, 6, 9, 3, (1, 9), (5, 3), 2, 1, 2),
    (3, 5, 20, 1, (9, 7), (3, 7), 1, 1, 0),
    (3, 4, 8, 4, (6, 17), (6, 1), 1, 1, 0),
]
CONVOLUTIONS = [
    (1, 3, 20, 1, (30, 27), (7, 7), 2, 1, 3),
    (2, 32, 48, 1, (23, 18), (3, 3), 1, 1, 1),
    (2, 160, 144, 1, (7, 7), (3, 3), 1, 1, 1),
    (3, 64, 32, 1, (9, 12), (3, 3), 1, 1, 0),
    (2, 16, 24, 1, (9, 8), (1, 1), 2, 1, 0),
    (2, 40, 40, 40, (11, 9), (3, 3), 2, 1, 1),
    (1, 5, 10, 5, (12, 12), (7, 7), 1, 1, 3),
    (2, 12, 18, 3, (10, 7), (3, 2), 3, 2, 2),
    (2, 4, 6, 1, (50,), (5,), 2, 2, 1),
    (2, 128, 128, 32, (9, 11), (3, 3), 1, 1, 1),
    (1, 104, 104, 13, (8, 13), (3, 3), 2, 1, 1),
    (1, 18, 18, 9, (5, 5), (5, 5), 1, 1, 0),
    (3, 68, 68, 17, (31,), (1,), 1, 1, 0),
    (1, 48, 48, 3, (6, 7), (3, 2), 1, 2, 2),
    (1, 2, 4, 2, (5, 6, 7), (2, 3, 2), 2, 1, 1),
    *FEW_OUTPUTS,
    VOLUMES[0],
]


def add_convolutions(graph, op):
    """Gives the feeds and the expected outputs."""
    feeds, expected, outputs = [], [], []
    for n, c, m, groups, pixels, taps, stride, dilation, padding in CONVOLUTIONS:
        rank = len(taps)
        x = random(n, c, *pixels)
        w = random(*((m, c // groups) if op == "Conv" else (c, m // groups)), *taps, seed=1)
        function = getattr(
            torch.nn.functional, f"conv{'' if op == 'Conv' else '_transpose'}{rank}d"
        )
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        expected.append(function(*(torch.tensor(v).double() for v in (x, w)), **options).numpy())
        attrs = {"strides": [stride] * rank, "dilations": [dilation] * rank, "group": groups}
        operands = [graph.add_input(x.shape, x.dtype), graph.add_constant(w)]
        outputs += graph.add_op(op, operands, {**attrs, "pads": [padding] * 2 * rank}).outputs
        feeds.append(x)
    graph.set_outputs(outputs)
    return feeds, expected


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op):
    module = Module()
    feeds, expected = add_convolutions(module.main, op)
    for case, actual, wanted in zip(CONVOLUTIONS, run(module, *feeds), expected, strict=True):
        assert_near(actual, wanted, case)


@pytest.mark.parametrize(("disabled", "count"), [((), 4), (("winograd",), 0)])
def test_winograd_runs_on_wide_3x3_convolutions_alone(disabled, count):
    module, programs = Module(), {}
    add_convolutions(module.main, "Conv")
    Session(module, disabled_passes=disabled, on_program=programs.__setitem__)
    assert programs["fuse"].count(" winograd") == count


def test_narrow_groups_share_vectors_but_no_nan():
    x, w, module, programs = random(1, 40, 6, 6), random(40, 2, 3, 3, seed=1), Module(), {}
    x[0, 5] = np.nan
    operands = module.main.add_input(x.shape, x.dtype), module.main.add_constant(w)
    module.main.set_outputs([op("Conv", *operands, group=20, pads=[1] * 4)])
    [y] = run(module, x, on_program=programs.__setitem__)
    assert "[1,36,40] = Head" in programs["layout"]
    wanted = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w), padding=1, groups=20)
    np.testing.assert_allclose(y, wanted, atol=1e-4)


def assert_trains(case, outlier, atol):
    """Checks a convolution and its gradients, with the outlier in a corner of the input."""
    n, c, m, groups, pixels, taps, stride, dilation, padding = case
    stride, dilation, padding = (
        np.broadcast_to(x, len(taps)).tolist() for x in (stride, dilation, padding)
    )
    rank, values, module = (
        len(taps),
        (random(n, c, *pixels), random(m, c // groups, *taps, seed=1)),
        Module(),
    )
    values[0].flat[0] = outlier
    x, w = (torch.tensor(value).double().requires_grad_() for value in values)
    y = getattr(torch, f"conv{rank}d")(x, w, None, stride, padding, dilation, groups)
    dy = random(*y.shape, seed=2)
    y.backward(torch.tensor(dy))
    expected = {"y": y.detach(), "dx": x.grad, "dw": w.grad}
    x, w = (variable(module, value) for value in values)
    y = op("Conv", x, w, strides=stride, dilations=dilation, pads=padding * 2, group=groups)
    loss = op("ReduceSum", op("Mul", y, module.main.add_constant(dy)), keepdims=0)
    anchors = [Anchor("y", y), Anchor("dx", x, Role.GRADIENT), Anchor("dw", w, Role.GRADIENT)]
    optimizer = Optimizer(Method.SGD, [Group([x, w], {"learning_rate": 0.1})])
    for name, actual in Run(module, anchors, optimizer=optimizer, loss=loss)().items():
        np.testing.assert_allclose(actual[0, 0], expected[name], 1e-4, atol, err_msg=name)


@pytest.mark.parametrize("outlier", [1, np.nan])
@pytest.mark.parametrize("case", [*FEW_OUTPUTS, *VOLUMES, *DILATED, *MOSTLY_PADDING])
def test_convolutions_in_training(case, outlier):
    assert_trains(case, outlier, 1e-3 if case in FEW_OUTPUTS else 3e-3)


@pytest.mark.parametrize(
    ("x", "w", "attributes", "expected"),
    [
        ((1, 64, 8, 8), (1, 64, 2, 2), {"pads": [1] * 4}, "[1,64,4] = MatMul"),
        (
            (1, 32, 32, 32),
            (32, 32, 3, 3),
            {"pads": [4] * 4, "dilations": [4, 4]},
            "[1,32,32,1,32] = Head",
        ),
        (
            (1, 70, 10, 10),
            (20, 70, 3, 3),
            {"pads": [8] * 4, "dilations": [8, 8]},
            "[1,4,20] = MatMul",
        ),
        ((5, 8, 1, 1), (20, 8, 4, 4), {"pads": [3] * 4}, "[1,5,320] = MatMul"),
    ],
    ids=["taps are columns", "dilated tiles", "no padding is read", "a lone pixel"],
)
def test_the_form_that_a_convolution_takes(x, w, attributes, expected):
    module, programs = Module(), {}
    operands = module.main.add_input(x, np.float32), module.main.add_constant(random(*w))
    module.main.set_outputs([op("Conv", *operands, **attributes)])
    Session(module, on_program=programs.__setitem__)
    assert expected in programs["layout"]


# Images, channels in and out, pixels. They reach both tile sizes, with weights that are transformed
# once or by each task, narrow last panels, and gradients that are summed in parts.
WIDE = [(2, 32, 48, (53, 46)), (5, 80, 144, (7, 7)), (9, 48, 32, (4, 2)), (1, 144, 80, (60, 30))]


def test_winograd_in_training():
    module, expected, anchors, weights, losses = Module(), {}, [], [], []
    for i, (n, c, m, pixels) in enumerate(WIDE):
        values = random(n, c, *pixels), random(m, c, 3, 3, seed=1), random(n, m, *pixels, seed=2)
        x, w = (variable(module, value) for value in values[:2])
        y = op("Conv", x, w, pads=[1] * 4)
        losses.append(
            op("ReduceSum", op("Mul", y, module.main.add_constant(values[2])), keepdims=0)
        )
        weights += x, w
        anchors += (
            Anchor(f"y{i}", y),
            *(Anchor(f"{k}{i}", t, Role.GRADIENT) for k, t in zip("xw", (x, w), strict=True)),
        )
        x, w, dy = (torch.tensor(value).double().requires_grad_() for value in values)
        (y := torch.nn.functional.conv2d(x, w, padding=1)).backward(dy)
        expected |= {f"y{i}": y.detach(), f"x{i}": x.grad, f"w{i}": w.grad}
    optimizer = Optimizer(Method.SGD, [Group(weights, {"learning_rate": 0.1})])
    for name, actual in Run(
        module, anchors, optimizer=optimizer, loss=op("Sum", *losses)
    )().items():
        assert_near(actual[0, 0], expected[name].numpy(), name)


@pytest.mark.parametrize("outlier", [1e4, 1e7, np.inf, np.nan])
@pytest.mark.parametrize("spoilt", ["x", "dy"])
@pytest.mark.parametrize(("n", "c", "m", "pixels"), WIDE[:3])
def test_winograd_keeps_an_outlier_from_the_results_that_do_not_depend_on_it(
    n, c, m, pixels, spoilt, outlier
):
    values = {"x": random(n, c, *pixels), "dy": random(n, m, *pixels, seed=2)}
    row = min(5, pixels[0] - 2)
    for name, value in values.items():
        # The other operand is zero all round the outlier, so the weights' gradient is ordinary.
        if name == spoilt:
            value[-1, :, row, 1] = outlier
        else:
            value[-1, :, row - 1 : row + 2, :3] = 0
    kernel, module = random(m, c, 3, 3, seed=1) / 16, Module()
    x, w = variable(module, values["x"]), variable(module, kernel)
    y = op("Conv", x, w, pads=[1] * 4)
    loss = op("ReduceSum", op("Mul", y, module.main.add_constant(values["dy"])), keepdims=0)
    anchors = [Anchor("y", y), Anchor("dx", x, Role.GRADIENT), Anchor("dw", w, Role.GRADIENT)]
    optimizer = Optimizer(Method.SGD, [Group([x, w], {"learning_rate": 0.1})])
    actual = Run(module, anchors, optimizer=optimizer, loss=loss)()
    x, w = (torch.tensor(value).double().requires_grad_() for value in (values["x"], kernel))
    (y := torch.nn.functional.conv2d(x, w, padding=1)).backward(torch.tensor(values["dy"]))
    for name, wanted in ("y", y.detach()), ("dx", x.grad), ("dw", w.grad):
        got, wanted = actual[name][0, 0], wanted.numpy()
        is_far = np.isfinite(wanted)
        np.testing.assert_array_equal(np.isfinite(got), is_far, name)
        if name != "dw":
            is_far[-1, :, row - 1 : row + 2, :3] = False
        np.testing.assert_allclose(got[is_far], wanted[is_far], 1e-4, 2e-3, err_msg=name)
