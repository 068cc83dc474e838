"""Each op against PyTorch or NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import popart
import popxl
from harness import random
from popxl import ops
from popxl.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8
from popxl.ops import var_updates
from popxl_api.running import assert_same, compute

X, Y, ROW = random(3, 4), random(3, 4, seed=1), random(4)
POSITIVE, IMAGE = abs(X) + 0.5, random(2, 4, 6, 5)
ODD = np.array([0, 1, np.inf, np.nan], np.float32)
LABELS, ROWS = np.array([2, 0, 3]), np.array([[2, 0, 1, 1], [0, 1, 2, 0]])
T = torch.tensor


def one_hot(labels, classes):
    return F.one_hot(labels.long(), classes).float()


def replaced(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def case(name, ours, theirs, *arrays):
    return pytest.param(ours, theirs, arrays or (X,), id=name)


def same_name(names, *arrays):
    return [case(n, getattr(ops, n), getattr(torch, n.rstrip("_")), *arrays) for n in names.split()]


def reduction(name, theirs):
    ours = getattr(ops, name)
    return case(
        name,
        lambda x: (ours(x), ours(x, -1, True), ours(x, [0])),
        lambda x: (theirs(x.flatten(), 0), theirs(x, 1)[:, None], theirs(x, 0)),
        POSITIVE,
    )


CASES = [
    *same_name("abs ceil floor cos sin tanh exp exp_ relu relu_ sign flatten flatten_ detach"),
    *same_name("sqrt log log2", POSITIVE),
    *same_name("isnan isinf isfinite logical_not", ODD),
    *same_name("add add_ sub mul div fmod greater maximum", X, ROW),
    *same_name("logical_and logical_or", np.array([0, 0, 2, 2]), np.array([0, 1, 0, 1])),
    reduction("sum", torch.sum),
    reduction("mean", torch.mean),
    reduction("prod", torch.prod),
    reduction("max", torch.amax),
    reduction("min", torch.amin),
    reduction("logsumexp", torch.logsumexp),
    reduction("logsum", lambda x, axis: x.sum(axis).log()),
    reduction("l1", lambda x, axis: x.norm(1, axis)),
    reduction("l2", lambda x, axis: x.norm(2, axis)),
    reduction("sumsquare", lambda x, axis: (x * x).sum(axis)),
    reduction("median", lambda x, axis: x.median(axis).values),
    case(
        "gelu", lambda x: (ops.gelu(x), ops.gelu_(x)), lambda x: [F.gelu(x, approximate="tanh")] * 2
    ),
    case("geluerf", lambda x: (ops.geluerf(x), ops.geluerf_(x)), lambda x: [F.gelu(x)] * 2),
    case("swish", lambda x: (ops.swish(x), ops.swish_(x)), lambda x: [F.silu(x)] * 2),
    case(
        "clip",
        lambda x: (ops.clip(x, -1, 1), ops.clamp(x, max=0)),
        lambda x: (x.clip(-1, 1), x.clip(max=0)),
    ),
    case(
        "operators",
        *[lambda x: (1 + x, 2 - x, 3 * x, 4 / x, x % 0.7, -x, x**2, 2**x, x @ x.T)] * 2,
        POSITIVE,
    ),
    case("truth operators", *[lambda x, y: (x & y, x | y, ~x)] * 2, X > 0, Y > 0),
    case("equal", ops.equal, torch.eq, LABELS, np.array([2, 1, 3])),
    case("where", ops.where, torch.where, X > 0, X, ROW),
    case(
        "scaled_add",
        lambda x, y: (ops.scaled_add(x, y, 2, ops.sum(y)), ops.scaled_add_(x, y, b=-1)),
        lambda x, y: (2 * x + y.sum() * y, x - y),
        X,
        Y,
    ),
    case(
        "increment_mod",
        lambda x: (ops.increment_mod(x, 2, 3), ops.increment_mod_(x, 1, 4)),
        lambda x: ((x + 2) % 3, (x + 1) % 4),
        LABELS,
    ),
    case(
        "arg",
        lambda x: (ops.argmax(x), ops.argmin(x, -1, True)),
        lambda x: (x.argmax(0), x.argmin(-1, True)),
    ),
    case("cumsum", lambda x: ops.cumsum(x, -1), lambda x: x.cumsum(-1)),
    case("topk", lambda x: ops.topk(x, 2, 1, False, True), lambda x: x.topk(2, 1, False)),
    case(
        "histogram",
        lambda x: ops.histogram(x, [1, 2], True),
        lambda x: T([1, 2, 1]),
        [0.5, -1, 1.5, 2],
    ),
    case("sum over no axes", lambda x: ops.sum(x, []), lambda x: x),
    case("lamb_square", ops.lamb_square, lambda x: (x * x).sum()),
    case("cast", lambda x: ops.cast(x, popxl.int32), torch.Tensor.int),
    case("init", lambda x: ops.init((2, 3), popxl.int32), lambda x: torch.zeros(2, 3)),
    case("indexing", *[lambda x: (x[-1], x[1:, ::2], x[:, -2], x[0, 1:3], x[[2, 0]])] * 2),
    case("reversing", lambda x: x[::-1, 3:0:-2], lambda x: x.flip(0)[:, [3, 1]]),
    case("masking", lambda x, keep: x[keep], lambda x, keep: x * keep, X, Y > 0),
    case("diag", lambda x: (x.diag(), x.T.diag()), lambda x: [x.diag()] * 2, random(5, 2)),
    case(
        "reshape",
        lambda x: (x.reshape((2, -1)), ops.squeeze(x.reshape_((1, 12, 1)), [-1])),
        lambda x: (x.reshape(2, 6), x.reshape(1, 12)),
    ),
    case("transpose", lambda x: x.transpose((2, 0, 3, 1)), lambda x: x.permute(2, 0, 3, 1), IMAGE),
    case("subsample", lambda x: ops.subsample(x, [2, 3]), lambda x: x[::2, ::3]),
    case("concat", lambda x, y: ops.concat([x, y], -1), lambda x, y: torch.cat([x, y], -1), X, Y),
    case(
        "split",
        lambda x: ops.split(x, 2, 1) + ops.split(x, [1, 2]),
        lambda x: x.chunk(2, 1) + x.split([1, 2]),
    ),
    case(
        "dynamic_slice",
        lambda x, i: ops.dynamic_slice(x, i, [0, 1], [2, 1], True),
        lambda x, i: x[1:, 2:3],
        X,
        [1, 2],
    ),
    case(
        "dynamic_update",
        lambda x, i, y: (
            ops.dynamic_update(x, i, y, [0], [1], True),
            ops.dynamic_update_(x, i, y, [0], [1], True),
            x,
        ),
        lambda x, i, y: [replaced(x, 2, y[0])] * 3,
        X,
        [2],
        Y[:1],
    ),
    case("gather", lambda x, i: ops.gather(x, i, 1), lambda x, i: x[:, i], X, ROWS),
    case(
        "gather zero_OOR",
        lambda x, i: ops.tied_gather(x, i, zero_OOR=True),
        lambda x, i: x * T([[0], [1], [0]]),
        X,
        [-1, 1, 3],
    ),
    case(
        "groupedgather",
        lambda x, i: ops.groupedgather(x, i, 1, 2),
        lambda x, i: x.gather(1, i),
        X[:2],
        ROWS,
    ),
    case("scatter", ops.scatter, lambda x, i, y: x.scatter(0, i, y), X, ROWS, Y[:2]),
    case(
        "scatter_reduce",
        lambda y, i, x: ops.scatter_reduce(y, i, "sum", x),
        lambda y, i, x: x.scatter_add(0, i, y),
        Y[:2],
        ROWS,
        X,
    ),
    case(
        "onehot",
        lambda i: ops.onehot(i, popxl.variable(4), popxl.constant([0.0, 1.0]), -1),
        lambda i: one_hot(i, 4),
        LABELS,
    ),
    case("softmax", lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1)),
    case(
        "nll_loss",
        lambda x, i: (ops.nll_loss(x, i, 0), ops.nll_loss(x, i, None, "none", True)),
        lambda x, i: (F.nll_loss(x.log(), i, ignore_index=0), F.nll_loss(x, i, reduction="none")),
        POSITIVE,
        LABELS,
    ),
    case(
        "nll_loss_with_softmax_grad",
        lambda x, i: ops.nll_loss_with_softmax_grad(ops.softmax(x, 1), i, 3, 0),
        lambda x, i: (
            loss := F.cross_entropy(x.requires_grad_(), i, ignore_index=0),
            *torch.autograd.grad(3 * loss, x),
        ),
        X,
        LABELS,
    ),
    case(
        "layer_norm",
        lambda x, w: ops.layer_norm(x, w, w),
        lambda x, w: F.layer_norm(x, [4], w, w),
        X,
        ROW,
    ),
    case(
        "group_norm",
        lambda x, w: ops.group_norm(x, w, w, 2),
        lambda x, w: F.group_norm(x, 2, w, w),
        IMAGE,
        ROW,
    ),
    case(
        "batch_norm",
        lambda x, w: ops.batch_norm_inference(x, w, w, w, w * w),
        lambda x, w: F.batch_norm(x, w, w * w, w, w),
        IMAGE,
        ROW,
    ),
    case(
        "conv",
        lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 1, 0), groups=2),
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0), groups=2),
        IMAGE,
        random(6, 2, 3, 3),
    ),
    case(
        "conv same",
        lambda x, w: ops.conv(x, w, pad_type="same_upper"),
        lambda x, w: F.conv1d(x, w, padding="same"),
        IMAGE[:, :, 0],
        random(2, 4, 3),
    ),
    case(
        "conv_transpose",
        lambda x, w: ops.conv_transpose(x, w, (2, 2), (1, 1, 1, 1), output_padding=(1, 0)),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, (1, 0)),
        IMAGE,
        random(4, 2, 3, 3),
    ),
    case(
        "pools",
        lambda x: (ops.max_pool(x, (2, 2)), ops.average_pool(x, (3, 3), (2, 2), (1, 1, 1, 1))),
        lambda x: (F.max_pool2d(x, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
        IMAGE,
    ),
    case(
        "interpolate",
        lambda x: ops.interpolate(x, (1, 1, 2, 2), "linear"),
        lambda x: F.interpolate(x, None, 2, "bilinear"),
        IMAGE,
    ),
    case(
        "roi_align",
        lambda x, r, i: ops.roi_align(x, r, i, (1, 1), 1.0, 1),
        lambda x, r, i: x[1:, :, 2:3, 1:2],
        IMAGE,
        [[0.0, 1, 2, 3]],
        [1],
    ),
    case(
        "accumulate",
        lambda t, x: var_updates.accumulate_square_(var_updates.accumulate_(t, x, 2), x, 3),
        lambda t, x: t + 2 * x + 3 * x * x,
        X,
        Y,
    ),
    case("accumulate integers", var_updates.accumulate_, torch.add, [2**30 + 1], [3]),
    case(
        "mean",
        lambda t, x: var_updates.accumulate_mean_(t, x, 3),
        lambda t, x: (3 * t + x) / 4,
        X,
        Y,
    ),
    case(
        "moving averages",
        lambda t, x: var_updates.accumulate_moving_average_square_(
            var_updates.accumulate_moving_average_(t, x, 0.9), x, 0.5
        ),
        lambda t, x: (0.9 * t + 0.1 * x + x * x) / 2,
        X,
        Y,
    ),
    case(
        "sparse_accumulate",
        lambda t, x, i: var_updates.sparse_accumulate_(t, x, i, f=2),
        lambda t, x, i: t.index_add(0, i, 2 * x),
        X,
        Y,
        [1, 1, 0],
    ),
    case("accumulator_zero", var_updates.accumulator_zero_, torch.zeros_like, ODD),
    case(
        "adam_updater",
        lambda m, v, step: (var_updates.adam_updater(m, v, m, step, 0.1, 0.9, 0.99, 1e-3), step),
        lambda m, v, step: (m / 0.19 / ((v / 0.0199).sqrt() + 1e-3) + 0.1 * m, step + 1),
        X,
        POSITIVE,
        1.0,
    ),
    case(
        "adamax_updater",
        lambda m, v, step: var_updates.adamax_updater(m, v, time_step=step),
        lambda m, v, step: 10 * m / v,
        X,
        POSITIVE,
        0.0,
    ),
    case(
        "adam_var_update",
        lambda w, x: var_updates.adam_var_update(
            w, x, ops.lamb_square(w), ops.lamb_square(x), 0.1, 2.0
        ),
        lambda w, x: w - 0.1 * 2 / x.norm() * x,
        X,
        Y,
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "arrays"), CASES)
def test_result(ours, theirs, arrays):
    actual, expected = compute(ours, *arrays), theirs(*(T(np.array(x)) for x in arrays))
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs.detach(), rtol=0 if ours.dtype.kind in "iub" else 1e-4, atol=1e-5)
        assert ours.dtype.itemsize <= 4


def test_random_ops_follow_their_seeds(device):
    def draw(seed):
        first, second = ops.split_random_seed(seed)
        ones = popxl.constant(np.ones((100, 40), np.float32))
        uniform = [ops.random_uniform(each, (4000,), 1, 3) for each in (first, first, second)]
        dropped = ops.dropout(ones, first, 0.25), ops.shaped_dropout(ones, second, (100, 1), 0.5)
        return *uniform, ops.random_normal(second, (4000,), 5, 2), *dropped

    first, again, second, normal, dropped, rows = compute(
        draw, popxl.create_seeds(7, replicas=2), replicas=2
    )
    assert (first == again).all() and (first != second).mean() > 0.99 < (
        first[0] != first[1]
    ).mean()
    assert_same([first.min(), first.max(), normal.mean(), normal.std()], [1, 3, 5, 2], atol=0.1)
    assert_same(np.unique(dropped), [0, 4 / 3])
    assert 0.22 < (dropped == 0).mean() < 0.28
    assert set(np.unique(rows.sum(-1))) == {0, 80}


def test_printing(capfd):
    assert compute(lambda x: ops.print_tensor(x, "the title"), [11, 12]).tolist() == [11, 12]
    printed = "".join(capfd.readouterr())
    assert "the title" in printed and "11 12" in printed


@pytest.mark.parametrize(
    ("dtype", "bits", "largest"), [(popxl.float8_143, 0x44, 240), (popxl.float8_152, 0x42, 57344)]
)
def test_float8_on_the_host(dtype, bits, largest):
    assert host_pow2scale_cast_to_fp8([0.75], dtype, 1).view(np.uint8) == bits
    for nan_on_overflow, expected in (True, np.nan), (False, largest):
        small = host_pow2scale_cast_to_fp8(1e6, dtype, 0, nan_on_overflow)
        assert_same(host_pow2scale_cast_from_fp8(small, popxl.float32), expected)
    tiniest = float(
        host_pow2scale_cast_from_fp8(np.uint8([1]).view(dtype.as_numpy()), popxl.float32)[0]
    )
    assert popxl.fp8_utils.host_fp8_mse_scale([tiniest / 8, largest / 8], dtype)[1] == 3
    scale = popxl.fp8_utils.host_fp8_mse_scale_pb(POSITIVE * 1e-6, dtype)
    small = host_pow2scale_cast_to_fp8(POSITIVE * 1e-6, dtype, scale)
    assert_same(
        host_pow2scale_cast_from_fp8(small, popxl.float32, -scale), POSITIVE * 1e-6, 0.13, 0
    )


def test_float8_ops(device):
    x = np.array([[1, 2], [-3, 0.5]], np.float32)

    def scaled(x, scale):
        small = ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143)
        image = small.reshape((1, 1, 2, 2))
        wide = ops.pow2scale_cast_from_fp8(small, -scale, popxl.float16)
        return (
            wide,
            ops.matmul_pow2scaled(small, small, scale),
            ops.conv_pow2scaled(image, image, scale),
        )

    results = compute(scaled, x, 1)
    for actual, expected in zip(results, (x, 8 * x @ x, [[[[8 * (x * x).sum()]]]]), strict=True):
        assert actual.dtype == np.float16
        assert_same(actual, expected)
    with pytest.raises(popart.poplar_application_runtime_error, match="log2_scale is outside"):
        compute(scaled, x, 32)
    assert not compute(scaled, x, -40, throwIfLog2ScaleTensorNotInRange=False)[0].any()


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x + x.T, popart.popart_exception, r"test_ops.py:\d+.*\[3,4\].*\[4,3\]"),
        (lambda x: ops.add(x, 1), TypeError, "must be a popxl.Tensor"),
        (lambda x: x[3], IndexError, "out of range"),
        (lambda x: x[1.5], TypeError, "index with"),
        (lambda x: x.reshape((-1, -1)), ValueError, "one that may be -1"),
        (lambda x: ops.split(x, 2), ValueError, "2 equal parts"),
        (lambda x: ops.squeeze(x, [0]), ValueError, "size 1"),
        (lambda x: ops.cast(x, popxl.float8_143), TypeError, "pow2scale_cast_to_fp8"),
        (lambda x: ops.conv(x, x, pad_type="full"), ValueError, "same_upper"),
        (lambda x: x + ops.ipu_copy(x, 1), ValueError, "different IPUs, 0 and 1"),
        (lambda x: x + ops.io_tile_copy(x), ValueError, "different tile sets, compute and io"),
        (lambda x: popxl.gir().create_graph(lambda: -x), ValueError, "pass it in as an input"),
    ],
)
def test_misuse_is_named(fn, error, message):
    with pytest.raises(error, match=message):
        compute(fn, X)
