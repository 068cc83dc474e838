"""The helpers that a model calls, and the torch.compile back end."""

import copy
import math

import pytest
import torch
from torch import nn, tensor

import poptorch
from torch_compare import Function, assert_same, check_inference, check_training, compiled
from tremula.torch.backend import compile_graph

pytestmark = pytest.mark.usefixtures("reference")


def test_a_loop_carries_its_inputs_and_the_outer_tensors_that_it_changes():
    def function(x, step, total):
        def body(x):
            x += step
            total[1:] += x
            return x

        return poptorch.for_loop(3, body, [x])

    inputs = tensor([1.0]), tensor([2.0]), torch.zeros(2)
    assert compiled(function)(*inputs)[0].tolist() == [7]
    assert [x.tolist() for x in inputs] == [[1], [2], [0, 15]]


def test_a_loop_is_differentiated():
    def function(w, x):
        return poptorch.for_loop(3, lambda y: (y * w).sin(), [x])

    check_training(Function(function, tensor([0.5, 2.0])), tensor([1.0, 3.0]))


def test_a_loop_must_keep_its_shapes():
    with pytest.raises(poptorch.Error, match="must return the same"):
        compiled(lambda x: poptorch.for_loop(2, lambda y: y[1:], [x]))(torch.ones(3))


def test_cond_takes_either_branch_and_works_on_copies():
    model = compiled(lambda c, x: (*poptorch.cond(c, lambda y: y.add_(1), [x], x.neg, []), x))
    assert_same(model(tensor([True]), tensor([2.0])), [tensor([3.0]), tensor([2.0])])
    assert_same(model(tensor([False]), tensor([2.0])), [tensor([-2.0]), tensor([2.0])])


def test_dynamic_slice_and_update():
    def function(x, start):
        part = poptorch.dynamic_slice(x, 0, start, 3, 2)
        return poptorch.dynamic_update(x, -part, 0, start, 2)

    model = compiled(function)
    assert model(torch.arange(5.0), tensor([1])).tolist() == [0, -1, -3, 3, 4]
    assert model(torch.arange(5.0), tensor([2])).tolist() == [0, 1, -2, -4, 4]


def test_a_cpu_op_runs_on_each_calls_values():
    host = poptorch.CPU(lambda x, n: (x * len(x.unique()), n + 1), "unique")
    model = compiled(lambda x, n: host(host(x, n)[0] + 1, n))
    assert_same(model(tensor([1.0, 1.0]), tensor(4)), [tensor([2.0, 2.0]), tensor(5)])
    assert_same(model(tensor([1.0, 2.0]), tensor(0)), [tensor([6.0, 10.0]), tensor(1)])


def test_a_custom_op_is_refused_until_it_is_registered():
    def function(x):
        return poptorch.custom_op([x], "Cube", "test", 1, [x], {"scale": 2.0})

    with pytest.raises(poptorch.Error, match="register_custom_op"):
        compiled(function)(torch.ones(1))
    poptorch.register_custom_op("Cube", "test", lambda x, scale: scale * x**3)
    assert compiled(function)(tensor([2.0]))[0].item() == 16
    check_training(Function(function, tensor([2.0])))


def test_a_custom_op_may_be_one_of_graphcores():
    model = compiled(
        lambda x: poptorch.custom_op([x], "Scale", "ai.graphcore", 1, [x], {"scale": 3.0})
    )
    assert model(tensor([2.0]))[0].item() == 6


def test_print(capfd):
    compiled(lambda x: poptorch.ipu_print_tensor(x, "%s title"))(tensor([41, 42]))
    printed = capfd.readouterr().err
    assert "%s title" in printed
    assert "42" in printed


def test_hints_change_nothing():
    def function(x):
        with poptorch.MultiConv().cycleBackOff(0.5):
            y = poptorch.serializedMatMul(x, x, poptorch.MatMulSerializationMode.ReducingDim, 2)
        return poptorch.nop(poptorch.set_available_memory(y, 0.2))

    assert compiled(function)(torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]


def test_point_cloud_helpers():
    points = tensor([[0.0], [1.0], [10.0], [4.0], [7.0], [9.0]])
    assert compiled(lambda x: poptorch.fps(x, [0, 4, 6], 0.7))(points).tolist() == [0, 2, 3, 4, 5]
    check_inference(lambda x: poptorch.nearest(x, x[:3]), points)
    assert poptorch.nearest(points, points[:3]).tolist() == [0, 1, 2, 1, 2, 2]


def test_beam_search_sums_the_paths_of_a_label():
    steps = tensor([[[0.6, 0.4]], [[0.6, 0.4]]]).log()
    score, length, labels = compiled(poptorch.ctc_beam_search_decoder)(steps, tensor([2]))
    assert (length.item(), labels[0, 0, 0].item()) == (1, 1)
    assert abs(score.item()) == pytest.approx(-math.log(0.64), rel=1e-5)


def test_torch_compile_follows_shapes_weights_and_buffers():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    twin, fast = copy.deepcopy(model), torch.compile(model, backend=compile_graph)
    with torch.no_grad():
        for rows in (2, 2, 3, 4):
            x = torch.randn(3, rows).t()
            torch.testing.assert_close(fast(x), twin(x), rtol=1e-3, atol=1e-3)
            model[1].bias += 1
            twin[1].bias += 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_torch_compile_keeps_wide_types():
    fast = torch.compile(lambda n: n + 2**40, backend=compile_graph)
    assert fast(tensor([1])).item() == 2**40 + 1


def test_torch_compile_keeps_views_across_a_graph_break():
    def function(x):
        flat, y = x.view(-1), x * 2
        row = y[1]
        torch._dynamo.graph_break()
        flat += 1
        row -= 1
        return x, y, torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,))

    fast = torch.compile(function, backend=compile_graph, mode="max-autotune")
    for sign in (1, -1):
        ours, theirs = (torch.arange(6.0).view(3, 2).mul(sign)[1:] for _ in range(2))
        torch.testing.assert_close((fast(ours), ours), (function(theirs), theirs))


def test_torch_compile_under_autocast():
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    with torch.autocast("cpu"), torch.no_grad():
        fast = torch.compile(model, backend=compile_graph)
        torch.testing.assert_close(fast(x), model(x), rtol=0.02, atol=0.02)


def test_a_model_may_have_parts_under_torch_compile():
    part = torch.compile(lambda x: x * 2, backend="eager")
    model = compiled(lambda x: torch.cond(x.sum() > 0, part, torch.neg, (x,)))
    assert [model(tensor([n])).item() for n in (3.0, -1.0)] == [6, 1]


def test_a_branch_cannot_change_a_tensor_from_outside():
    def function(x):
        return poptorch.cond(x > 0, lambda: x.add_(1), [], lambda: x, [])

    with pytest.raises(poptorch.Error, match="from outside"):
        compiled(function)(tensor([1.0]))


def test_torch_compile_refuses_an_unknown_option():
    with pytest.raises(RuntimeError, match="no option 'freezin'"):
        torch.compile(lambda x: -x, backend="tremula", options={"freezin": True})(tensor(1.0))
    assert torch.compile(lambda x: -x, backend="tremula", mode="max-autotune")(tensor(1.0)) == -1
