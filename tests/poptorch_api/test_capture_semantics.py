"""Mutation, autograd, losses and errors in a captured model."""

import copy
import queue
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import poptorch
from torch_compare import (
    Function,
    assert_same,
    by_dynamo,
    check_inference,
    check_training,
    compiled,
)
from tremula.torch.capture import capture

pytestmark = pytest.mark.usefixtures("reference")


def write_through_views(x):
    row, turned = x[1], x.t()
    before = row * 1
    turned[::2] *= 3
    row.add_(1)
    return before, row, turned


def write_through_unfold(x):
    x.view(-1).unfold(0, 2, 5).zero_()
    return x


def write_to_a_copying_reshape(x):
    x.t().reshape(-1).add_(1)
    x.t().contiguous().mul_(2)
    return x


def write_with_masks_and_indices(x):
    x[x > 8] = -1
    x[:, tensor([3, 0])] = x[:, :2] + 1
    return x


def write_to_a_constant(x):
    y = torch.zeros(2, 4, device="ipu" if poptorch.isRunningOnIpu() else "cpu")
    y[0] = x[2]
    return y


def change_shape_in_place(x):
    y = x * 2
    y.unsqueeze_(0).transpose_(1, 2)
    y[0, 1] = 0
    return y


WRITES = [
    write_through_views,
    write_through_unfold,
    write_to_a_copying_reshape,
    write_with_masks_and_indices,
    write_to_a_constant,
    change_shape_in_place,
]


@pytest.mark.parametrize("function", WRITES)
def test_writes_in_place(function):
    x = torch.arange(12.0).view(3, 4)
    check_inference(function, x)
    check_training(Function(lambda w: function(w * 1), x))


def test_a_slice_of_fixed_length_can_move():
    def function(x, n):
        y = x * 2
        y[n, n - 1 : n + 1] = x[0, :2]
        return y, x[n : n + 2], x[..., n : n + 3 : 2], x[n - 1 : 1 + n, None, n : n + 2, 0]

    model, x = compiled(function), torch.arange(80.0).view(4, 4, 5)
    for n in tensor([1, 2]):
        assert_same(model(x, n), function(x, n))
    check_training(Function(function, x), tensor(1))
    wrapping = compiled(lambda x, n: x[n : n + 2])
    assert wrapping(torch.arange(3), tensor([2])).tolist() == [2, 0]


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_8_bit_floats_overflow_as_in_pytorch(name):
    def function(x):
        return x.to(getattr(torch, f"float8_{name}")).float()

    x = tensor([1e6, -torch.inf, 3.3, 470])
    torch._dynamo.reset()
    actual = torch.compile(function, backend="tremula")(x)
    torch.testing.assert_close(actual, function(x), equal_nan=True, rtol=0, atol=0)


def test_out_arguments():
    def function(x):
        y, z = torch.empty(0), x.clone()
        torch.add(x, 1, out=y)
        torch.mul(y[0], 2, out=z[1])
        return y, z, torch.cumsum(x * 0.75, 0, out=x.int())

    check_inference(function, torch.ones(2, 2))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("previous", torch.zeros(2))

    def forward(self, x):
        old = self.total
        self.total = self.total + x
        self.previous.copy_(old)
        self.scratch = x * 2
        return old, self.previous


def test_what_forward_assigns_lasts():
    model, twin = Counter(), Counter()
    first, run = model.total, poptorch.inferenceModel(model)
    for _ in range(3):
        assert_same(run(tensor([1.0, 2.0])), twin(tensor([1.0, 2.0])))
    assert_same([model.state_dict(), model.scratch], [twin.state_dict(), twin.scratch])
    assert first.tolist() == [0, 0]


def test_capture_does_not_change_the_weights():
    model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300))
    before = copy.deepcopy(model.state_dict())
    captured = capture(model, [torch.ones(2, 300)], {}, state=model.state_dict(keep_vars=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert sorted(captured.updated) == ["1.num_batches_tracked", "1.running_mean", "1.running_var"]


def test_layers_stay_whole():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Softmax(1))
    graph = capture(model, [torch.ones(2, 4)], {}, state={}).module.main
    whole = [op.type for op in graph.ops if op.type != "Reshape"]
    assert whole == ["Gemm", "Gelu", "LayerNormalization", "Softmax"]


def test_results_in_a_plain_object():
    class Cache:
        def __init__(self, x):
            self.layers, self.length = [{"keys": x + 1}], 3

    cache = compiled(Cache)(tensor([1.0]))
    assert (cache.layers[0]["keys"].item(), cache.length) == (2, 3)


class Swapped(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, y):
        product = x * y
        context.save_for_backward(x, product)
        context.factor = factor
        return product, x.argmax(), y

    @staticmethod
    def backward(context, first, _, second):
        x, product = context.saved_tensors
        return second * product * context.factor, None, (first + x).sum(0)


swapped = Swapped.apply


def chained_functions(x, y):
    first, _, second = swapped(x * 2, 3.0, y)
    return swapped(first, 0.5, second)[0], second


def unseen_writes(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(max=0.1)
        frozen = x[0]
    z.data.mul_(2)
    return z * 3 + frozen * x.detach()


def hooked(x, y):
    z = x * y
    z.register_hook(lambda gradient: -2 * gradient)
    return z.sin()


def checkpointed(x, y):
    return [checkpoint(lambda a: (a * y).sin(), x, use_reentrant=r) for r in (True, False)]


def function_into_a_helper(x, y):
    return poptorch.recomputationCheckpoint(swapped(x * 2, 3.0, y)[0])


@pytest.mark.parametrize(
    "function", [chained_functions, unseen_writes, hooked, checkpointed, function_into_a_helper]
)
def test_gradients_follow_autograd(function):
    torch.manual_seed(0)
    check_training(Function(function, torch.randn(2, 3), torch.randn(3)))


def test_hooks_registered_beforehand_are_applied_or_refused():
    model = Function(lambda w, x: poptorch.identity_loss(w * x, "sum"), tensor([1.0]))
    model.weights[0].register_hook(lambda gradient: gradient * 2)
    model.weights[0].register_hook(lambda gradient: gradient + 1)
    step = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    step(tensor([3.0]))
    assert model.weights[0].item() == 1 - 7
    model.register_full_backward_hook(print)
    with pytest.raises(poptorch.Error, match="backward hook"):
        capture(model, [tensor([3.0])], {}, state={}, training=True)


def train_once(function):
    model = Function(function, tensor([1.0]))
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(
        tensor([3.0])
    )
    return model.weights[0].item()


def test_the_loss_is_the_last_of_related_ones():
    def function(w, x):
        with torch.no_grad():
            metric = F.l1_loss(w, x)
        return poptorch.identity_loss(F.mse_loss(w, x) * 2, "sum"), metric, w * 5

    assert train_once(function) == 9


def test_no_loss_and_unrelated_losses_are_errors():
    with pytest.raises(poptorch.Error, match="identity_loss"):
        train_once(lambda w, x: w * x)
    with pytest.raises(poptorch.Error, match="2 unrelated losses"):
        train_once(lambda w, x: (F.mse_loss(w, x), F.l1_loss(w, x)))


def test_values_made_of_constants_can_steer_the_model():
    def function(x):
        big = torch.arange(3000).view(3, -1) % 7
        return x * len(big.nonzero()) if big.sum() > 0 else x, x + big[0, :3].tolist()[2]

    check_inference(function, torch.ones(2))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "poptorch.cond"),
        (lambda x: x[x > 0], "torch.where"),
        (lambda x: x.tolist(), "tolist"),
        (lambda x: torch.view_as_complex(x), "complex"),
        (lambda x: x[x.argmax() : x.argmin()], "length of this slice"),
        (lambda x: x * torch.rand(1).item(), "item"),
        (lambda x: torch.linalg.eigvalsh(x), "poptorch.CPU"),
        (lambda x: torch.special.i1(x), "not supported"),
        (lambda x: x @ torch.ones(3, 3), "matmul.*3x3"),
    ],
)
def test_errors_give_the_line_and_what_to_do(function, advice):
    with pytest.raises(poptorch.Error, match=advice) as caught:
        compiled(function)(torch.ones(2, 2))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)
    assert torch.ones(1).item() == 1


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + torch.ones(3), RuntimeError),
        (lambda x: x.sum(2), IndexError),
        (lambda x: x.softmax(-3), IndexError),
        (lambda x: x.view(3), RuntimeError),
    ],
)
def test_a_mistake_raises_pytorchs_class_too(function, kind):
    with pytest.raises(kind) as caught:
        compiled(function)(torch.ones(2, 2))
    assert isinstance(caught.value, poptorch.Error)


def test_a_tensor_kept_from_compilation_says_so():
    kept = queue.SimpleQueue()
    compiled(lambda x: kept.put(x))(torch.ones(1))
    with pytest.raises(poptorch.Error, match="no values"):
        kept.get() + 1


def test_ops_carry_their_line_and_scope():
    def function(x):
        with poptorch.NameScope("outer"), poptorch.NameScope("inner"):
            lines.append(sys._getframe().f_lineno + 1)
            return x.exp()

    lines = []
    [op] = capture(Function(function), [torch.ones(1)], {}, state={}).module.main.ops
    assert op.origin[:3] == ("outer/inner/Exp", __file__, lines[0])


@pytest.mark.parametrize(
    ("function", "trained"),
    [
        (lambda w, x: F.mse_loss(w, x) + 3 * w.sum(), 0),
        (lambda w, x: -F.mse_loss(w, x), 0),
        (lambda w, x: (w * x, (F.mse_loss(w, x, reduction="none") * 3).mean()), 1),
        (lambda w, x: (a := F.mse_loss(w, x), b := F.l1_loss(w, x), a + 2 * b), 2),
        (lambda w, x: (a := F.mse_loss(w, x), a + w.square().sum()), 1),
        (lambda w, x: ((a := F.mse_loss(w, x)).exp(), a), 1),
        (lambda w, x: (w * (a := F.mse_loss(w, x)).detach(), a * 2, (a * 3).detach()), 1),
    ],
)
def test_the_loss_that_is_returned_is_trained(function, trained):
    w = tensor([1.0], requires_grad=True)
    tree_leaves(function(w, tensor([3.0])))[trained].backward()
    assert train_once(function) == pytest.approx((w - w.grad).item())


def test_a_declared_loss_alone_decides():
    def function(w, x):
        return F.mse_loss(w, x) + poptorch.identity_loss(w * x, "sum")

    assert train_once(function) == 1 - 3


@pytest.mark.parametrize("front_end", [compiled, by_dynamo])
@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[:, i], 3),
        (lambda x, i: x[i, i], -4),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.gather(1, i[None]), 3),
        (lambda x, i: x[0].scatter_add(0, i, x[1]), 3),
        (lambda x, i: x.index_put((i,), x[:2]), 4),
        (lambda x, i: x.take(i), 12),
        (lambda x, i: F.cross_entropy(x[:2], i), 3),
        (lambda x, i: F.one_hot(i, 3), 3),
        (lambda x, i: F.embedding_bag(i[None], x), 4),
        (lambda x, i: 7 // (i - 2), 2),
    ],
)
def test_an_index_out_of_range_is_an_error(front_end, function, value):
    x, good, bad = torch.randn(4, 3), tensor([0, 1]), tensor([0, value])
    with pytest.raises((IndexError, RuntimeError)):
        function(x, bad)
    run = front_end(function)
    with pytest.raises(poptorch.Error, match="is out of range") as caught:
        run(x, bad)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)
    assert_same(run(x, good).float(), function(x, good).float())


def test_integers_have_64_bits_and_a_result_that_needs_them_is_an_error():
    def hashed(i):
        return i * 2654435761 % 1000

    ids = tensor([1, 12345, 1_700_000_000])
    assert compiled(hashed)(ids).tolist() == hashed(ids).tolist()
    with pytest.raises(poptorch.Error, match="3400000000 is out of range"):
        compiled(lambda i: 2 * i)(ids)
