"""ATen ops and layers against PyTorch, in values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import poptorch
from torch_compare import (
    Function,
    assert_same,
    by_dynamo,
    check_inference,
    check_training,
    compiled,
)

pytestmark = pytest.mark.usefixtures("reference")
M, IMAGE = (3, 4), (2, 4, 6, 5)
ROWS, LABELS = tensor([2, 0, 2, -1]), tensor([3, 0, 1])
AT = tensor([[0, 2, 1, 0], [0, 1, 1, 2]])

# A function, and the shapes of the tensors that it is differentiated by.
DIFFERENTIABLE = {
    "arithmetic": (
        lambda x, y: (x + 2 * y, torch.sub(x, y, alpha=3), 1 - x, x / y, 2 / y),
        M,
        (4,),
    ),
    "powers": (lambda x, y: (x**2, x**3, x.abs() ** y, 2**x, x.abs().rsqrt(), x**-1), M, M),
    "rounding": (lambda x: (x * x.floor(), x.trunc(), x.round(decimals=1), x.frac(), x % 0.7), M),
    "logarithms": (lambda x: [f(x.abs()) for f in (torch.log, torch.log1p, torch.log2)], M),
    "circular": (lambda x, y: (x.sin(), x.tanh().acos(), x.atan2(y), x.sinh(), x.erf()), M, M),
    "clamps": (lambda x, y: (x.clamp(-1, 0.5), x.clamp(min=y), x.maximum(y), F.relu6(x)), M, M),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)), M),
    "elu": (lambda x: (F.elu(x, 2), F.selu(x), F.celu(x, 2), F.leaky_relu(x), F.rrelu(x)), M),
    "soft": (lambda x: (F.softplus(x, 2, 1), F.softshrink(x), F.logsigmoid(x), F.glu(x)), M),
    "hard": (lambda x: (F.hardswish(x), F.hardsigmoid(x), F.hardshrink(x), F.hardtanh(x)), M),
    "prelu": (F.prelu, IMAGE, (4,)),
    "where": (lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y < 0, 2), x.tril(-1)), M, M),
    "sums": (lambda x: (x.sum(), x.mean((0, -1), True), x.prod(1), x.cumsum(0)), M),
    "extremes": (lambda x: (x.max(), *x.min(1), x.amax(0), x.argmax(), *x.cummax(1)), M),
    "moments": (lambda x: (x.var(), *torch.std_mean(x, 1, correction=0), x.logsumexp(1)), M),
    "norms": (lambda x: (x.norm(), x.norm(3, 1), (x * 0).norm(), F.normalize(x)), M),
    "distances": (lambda x, y: (torch.cdist(x, y), F.cosine_similarity(x, y)), M, M),
    "order": (lambda x: (*x.sort(0, True), *x.topk(2), *x.median(1), x.kthvalue(2)[0]), M),
    "rare-reductions": (lambda x: (x.logcumsumexp(1), F.pdist(x), *(x.round() + 0).mode(1)), M),
    "histogram": (lambda x: (x, x.detach().histc(4), x.detach().histc(3, -1, 1)), M),
    "flat-index": (lambda x, y: (x.put(ROWS, y, True), x.detach().clone().resize_(2, 5)), M, (4,)),
    "combinations": (lambda x: (torch.combinations(x), *x.tensor_split(tensor([1, 3]))), (4,)),
    "gaussian": (lambda x, y: F.gaussian_nll_loss(x, y, x.exp(), full=True, eps=0.5), M, M),
    "views": (lambda x: (x.t()[1:], x[:, ::2].reshape(-1), x[0].expand(2, 4), x.diagonal()), M),
    "unfold": (lambda x: (x.unfold(2, 3, 2), F.unfold(x, 2), F.pixel_shuffle(x, 2)), IMAGE),
    "view-of-permuted-result": (lambda x: (x.t() + 1).t().view(-1), M),
    "joins": (lambda x, y: (torch.cat([x, y], 1), torch.stack([x, y]), *x.split([1, 2])), M, M),
    "moves": (lambda x: (x.flip(0), x.roll(1, 1), x.repeat(2, 1, 2), x.repeat_interleave(2)), M),
    "pads": (
        lambda x: [F.pad(x, (1, 2, 2, 0), m) for m in ("reflect", "replicate", "circular")],
        IMAGE,
    ),
    "crop": (lambda x: F.pad(x, (-1, 2), value=3.0), M),
    "index": (lambda x: (x[:, ROWS], x[:, ROWS, ROWS], x[[1, 0, 1, 1], :, ROWS]), IMAGE),
    "constant-mask": (lambda x: x[tensor([True, False, True])], M),
    "gather": (lambda x: (x.gather(0, AT), x.index_select(1, LABELS), x.take(ROWS)), M),
    "scatter": (
        lambda x, y: (x.scatter_add(0, AT, y[1:]), x.scatter(1, AT[:1, :3], y[:1, :3])),
        M,
        M,
    ),
    "scatter-mean": (
        lambda x, y: x.scatter_reduce(0, AT, y, "mean", include_self=False),
        M,
        (2, 4),
    ),
    "index-put": (
        lambda x, y: (x.index_put((ROWS,), y, True), x.index_fill(1, LABELS, 2)),
        M,
        (4,),
    ),
    "masked-scatter": (lambda x, y: x.masked_scatter(x > 0, y), M, M),
    "embedding": (lambda w: F.embedding(AT, w, padding_idx=1), M),
    "embedding-bag": (lambda w: [F.embedding_bag(AT, w, mode=m) for m in ("mean", "sum")], M),
    "products": (lambda x, y: (x @ y, x[0] @ y, torch.einsum("ij,bjk->bki", x, y)), M, (2, 4, 5)),
    "addmm": (lambda b, x, y: torch.addmm(b, x, y.t(), beta=2, alpha=0.5), (3,), M, M),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(-1)), M),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
        IMAGE,
        IMAGE,
    ),
    "max-pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), IMAGE),
    "average-pool": (lambda x: (F.avg_pool2d(x[0], 2, 1, 1), F.adaptive_avg_pool2d(x, 4)), IMAGE),
    "resize": (
        lambda x: [F.interpolate(x, (7, 10), mode=m) for m in ("nearest", "bicubic")],
        IMAGE,
    ),
    "rescale": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), IMAGE),
    "cross-entropy": (lambda x: F.cross_entropy(x, LABELS, ignore_index=1, label_smoothing=0.1), M),
    "soft-labels": (lambda x, y: F.cross_entropy(x, y.softmax(1), torch.arange(4.0)), M, M),
    "likelihood": (lambda x: F.nll_loss(x, LABELS, torch.arange(4.0), reduction="sum"), M),
    "regression": (lambda x, y: [f(x, y) for f in (F.mse_loss, F.l1_loss, F.huber_loss)], M, M),
    "binary": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach()), M, M),
    "logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid().detach()), M, M),
    "ctc": (lambda x: F.ctc_loss(x.log_softmax(2), tensor([1, 2, 2]), [5, 4], [2, 1]), (5, 2, 3)),
}

LAYERS = {
    "linear": (lambda: nn.Linear(5, 3), IMAGE),
    "conv": (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2), IMAGE),
    "conv-same": (lambda: nn.Conv1d(3, 2, 3, padding="same", dilation=2), M),
    "conv-transposed": (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), IMAGE),
    "batch-norm": (lambda: nn.BatchNorm2d(4), IMAGE),
    "frozen-batch-norm": (lambda: nn.BatchNorm1d(4).eval(), M),
    "instance-norm": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGE),
    "layer-norm": (lambda: nn.LayerNorm([6, 5]), IMAGE),
    "group-norm": (lambda: nn.GroupNorm(2, 4), IMAGE),
    "rms-norm": (lambda: nn.RMSNorm(4), M),
    "weight-norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), M),
    "spectral-norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)), M),
    "lstm": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), (2, *M)),
    "projected-lstm": (lambda: nn.LSTM(4, 3, proj_size=2, bidirectional=True), (2, *M)),
    "gru": (lambda: nn.GRU(4, 3, 2, bias=False), (2, *M)),
    "rnn": (lambda: nn.RNN(4, 3, nonlinearity="relu"), M),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0), (2, *M)),
}

ON_INTEGERS = {
    "division": lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y),
    "bits": lambda x, y: (x & y, x | 3, x ^ y, ~x, x << 2, x >> 1),
    "promotion": lambda x, y: (x + 0.5, x.half() * y, x.to(torch.int8) * tensor(3), x > 0.5),
    "bools": lambda x, y: ((x > 0) + (y > 0), (x > 0).sum(), (x > y).any(), (x > 0) < (y > 0)),
    "one-hot": lambda x, y: F.one_hot(x.abs(), 8),
    "buckets": lambda x, y: torch.bucketize(x, tensor([-3, 0, 5]), right=True),
    "limits": lambda x, y: x.clamp(max=torch.iinfo(torch.int64).max),
    "scalar-index": lambda x, y: (x[y[0]], x.view(2, 2)[:, y[0] - 1]),
    "moving": lambda x, y: (x.narrow(0, y[0], 2), x.take(y % 4), x.nonzero_static(size=4)),
    "scalars-in-a-list": lambda x, y: torch.tensor([[x[0], 1], [y[1], 2]]),
    "ranges": lambda x, y: (torch.arange(1, 2, 0.3), torch.linspace(0, 1, 4) + x, torch.eye(2)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_op(name):
    function, *shapes = DIFFERENTIABLE[name]
    check_training(Function(function, *map(torch.randn, shapes)))


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    make, shape = LAYERS[name]
    check_training(make(), torch.randn(shape))


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integer_op(name):
    check_inference(ON_INTEGERS[name], tensor([-7, 7, 0, 5]), tensor([2, -2, 3, -5]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_take_the_type_of_half_activations(dtype):
    model = nn.Sequential(nn.Conv1d(3, 2, 1), nn.LayerNorm(4), nn.Linear(4, 2))
    x = torch.randn(2, *M).to(dtype)
    assert_same(poptorch.inferenceModel(model)(x), model(x.float()).to(dtype), 0.05)


def test_a_number_is_not_rounded_to_half_precision():
    check_inference(lambda x: x * 1e5, tensor([0.25], dtype=torch.float16))


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (lambda x: torch.normal(x + 1, 2.0), 1, 2),
        (lambda x: x.clone().exponential_(4), 0.25, 0.25),
        (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.4),
        (lambda x: torch.randint(3, 5, x.shape), 3.5, 0.5),
        (lambda x: F.dropout(x + 1, 0.2), 1, 0.5),
        (lambda x: torch.multinomial(tensor([4.0, 1.0]), len(x), True), 0.2, 0.4),
        (lambda x: torch.distributions.Uniform(x, x + 1).sample(), 0.5, 12**-0.5),
    ],
)
def test_random_numbers_are_fresh_and_have_their_distribution(draw, mean, deviation):
    model, x = compiled(draw), torch.zeros(20000)
    first, second = model(x).float(), model(x).float()
    assert not torch.equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=deviation / 15)


@pytest.mark.parametrize(
    "settings",
    [
        *({"scale_factor": (1.2, 2.1), "mode": mode} for mode in ("nearest", "nearest-exact")),
        *({"scale_factor": (1.2, 2.1), "mode": mode} for mode in ("bilinear", "bicubic")),
        {"size": (1, 3), "mode": "bilinear", "antialias": True, "align_corners": True},
        {"size": (2, 7), "mode": "bicubic", "antialias": True, "align_corners": True},
    ],
)
def test_resizing_where_pytorch_has_special_cases(settings):
    check_inference(lambda x: F.interpolate(x, **settings), torch.randn(1, 2, 4, 4))


def test_a_scalar_factor_is_not_rounded_to_float16():
    check_inference(lambda x, y: x * y, torch.tensor([0.125]).half(), torch.tensor(131072.0))


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorch_s_fused_transformer_ops(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[4], [6]])
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def function(x, padding):
        attended = layer.self_attn(x, x, x, padding)
        return (
            layer(x, src_key_padding_mask=padding),
            attended,
            flash(*[x[None]] * 3, is_causal=True),
        )

    with torch.no_grad():
        assert_same(by_dynamo(function)(x, padding), function(x, padding))
