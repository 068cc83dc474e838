"""Attention that is written out becomes one op where that gives the same results, only there."""

import logging
import math

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import popart
import poptorch
import tremula
from harness import assert_close, random
from onnx_models import parse
from popart_models import run, training
from tremula import _session

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 3, 70, 150, 24
LEAST = torch.finfo(torch.float32).min


def biased(value):
    return lambda scores, hidden: scores + torch.zeros(hidden.shape).masked_fill(hidden, value)


def filled(value):
    return lambda scores, hidden: scores.masked_fill(hidden, value)


def masked_by(mask, then=lambda p: p):
    def attend(q, k, v, hidden):
        return then(mask(q @ k.mT / math.sqrt(WIDTH), hidden).softmax(-1)) @ v

    return attend


def with_einsum(q, k, v, hidden):
    scores = torch.where(~hidden, 0.2 * torch.einsum("bhqd,bhkd->bhqk", q, k), -1e4)
    return torch.einsum("bhqk,bhkd->bhqd", F.dropout(scores.softmax(3), 0.1, False), v)


def with_merged_heads(q, k, v, hidden):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])
    return torch.bmm((hidden * -99.0 + scores).flatten(0, 1).softmax(-1), v.flatten(0, 1))


def with_one_head(q, k, v, hidden):
    return masked_by(filled(-1e9))(q[:, 0], k[:, 0], v[:, 0], hidden[:, 0])


def with_probabilities_too(q, k, v, hidden):
    p = (q @ k.mT).softmax(-1)
    return p @ v + p[..., :1]


RECOGNISED = {
    "no mask": masked_by(lambda scores, hidden: scores),
    "biased": masked_by(biased(-1e4)),
    "biased by the least": masked_by(biased(LEAST)),
    "filled": masked_by(filled(-1e9)),
    "filled a little": masked_by(filled(-2.0)),
    "filled with the least": masked_by(filled(LEAST)),
    "einsum": with_einsum,
    "merged heads": with_merged_heads,
    "one head": with_one_head,
    "last query": lambda *operands: masked_by(filled(-1e9))(*operands)[:, :, -8:],
}
LEFT = {
    "probabilities are read": with_probabilities_too,
    "softmax of queries": lambda q, k, v, hidden: (q @ k.mT).softmax(-2) @ v,
    "filled with zero": masked_by(filled(0.0)),
    "scaled after the mask": masked_by(lambda scores, hidden: filled(-3.0)(scores, hidden) / 2),
    "two masks": masked_by(
        lambda scores, hidden: biased(-1.0)(filled(-3.0)(scores, hidden), hidden)
    ),
    "detached": masked_by(lambda scores, hidden: scores.detach()),
    "rounded": masked_by(lambda scores, hidden: scores, lambda p: p.double().float()),
    "reversed": masked_by(lambda scores, hidden: scores, lambda p: p.flip(-1)),
    "one key head": lambda q, k, v, hidden: (q @ k[:, :1].mT).softmax(-1) @ v,
    "a bias with a gradient": lambda q, k, v, hidden: (
        (q @ k.mT + k[:, :, None, :, 0]).softmax(-1) @ v
    ),
}


@pytest.fixture(autouse=True)
def programs(monkeypatch, caplog):
    """Each session's Program, as it is lowered."""
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    monkeypatch.setenv("TREMULA_CHECK_MEMORY", "1")
    caplog.set_level(logging.INFO, "tremula")
    torch.compiler.reset()
    texts, start = [], _session.Session.__init__

    def record(name, text):
        if name == "simplify":
            texts.append(text)

    def recording(self, *args, **options):
        start(self, *args, **options | {"on_program": record})

    monkeypatch.setattr(_session.Session, "__init__", recording)
    yield texts
    assert not [x for x in caplog.get_records("call") if "runs in PyTorch" in x.getMessage()]


def is_whole(programs):
    return any("= Attention(" in text for text in programs)


def operands(batch=BATCH, queries=QUERIES, keys=KEYS):
    """The mask is causal, and also hides every key from one query."""
    lengths = queries, keys, keys
    q, k, v = (
        torch.from_numpy(random(batch, HEADS, n, WIDTH, seed=i)) for i, n in enumerate(lengths)
    )
    hidden = torch.ones(batch, 1, queries, keys, dtype=torch.bool).triu(3)
    hidden[-1, :, -2] = True
    return q, k, v, hidden


def compare(compiled, function, q, k, v, hidden):
    leaves, found = [x.requires_grad_() for x in (q, k, v)], []
    for call in compiled, function:
        y = call(q, k, v, hidden)
        weights = torch.arange(y.numel()).cos().view(y.shape)
        found.append((y, *torch.autograd.grad(y, leaves, weights, materialize_grads=True)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("name", [*RECOGNISED, *LEFT])
def test_results_and_gradients(name, programs):
    function = (RECOGNISED | LEFT)[name]
    compare(torch.compile(function, backend="tremula"), function, *operands())
    assert is_whole(programs) == (name in RECOGNISED)


def test_a_bias_that_is_given_needs_no_gradient(programs):
    function, (q, k, v, hidden) = masked_by(torch.add), operands()
    compare(torch.compile(function, backend="tremula"), function, q, k, v, hidden * -5.0)
    assert is_whole(programs)


@pytest.mark.usefixtures("device")
def test_a_filled_score_on_each_back_end_at_changing_sizes():
    function = RECOGNISED["filled"]
    compiled = torch.compile(function, backend="tremula")
    for sizes in (2, 9, 33), (3, 12, 40), (4, 3, 5):
        compare(compiled, function, *operands(*sizes))


@pytest.mark.parametrize("mask", [biased(-math.inf), filled(-math.inf)])
@pytest.mark.parametrize("then", [lambda p: p, lambda p: torch.where(p.isnan(), 0.0, p)])
@pytest.mark.parametrize("rows", [slice(None), slice(-3, None)])
@pytest.mark.usefixtures("device")
def test_nans_are_where_pytorch_has_them(mask, then, rows):
    def function(*tensors):
        return masked_by(mask, then)(*tensors)[:, :, rows]

    q, k, v, hidden = operands(queries=20, keys=40)
    q[0, 0, -1, 0] = k[0, 1, 12, 0] = math.nan
    actual = torch.compile(function, backend="tremula")(q, k, v, hidden)
    torch.testing.assert_close(actual, function(q, k, v, hidden), equal_nan=True)


def test_an_exported_model_agrees_with_onnx_runtime(monkeypatch, tmp_path):
    monkeypatch.setenv("TREMULA_PROFILE", str(tmp_path))
    model = parse(
        """g (float[B,2,N,16] q, float[B,2,16,N] k, float[B,2,N,16] v, float[B,1,1,N] m)
        => (float[B,2,N,16] y)
        <float zero = {0}, float four = {4}> {
            a = MatMul(q, k) b = Div(a, four) c = Add(b, m) p = Softmax(c)
            n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v) }"""
    ).SerializeToString()
    ours, theirs = tremula.InferenceSession(model), onnxruntime.InferenceSession(model)
    for batch, length in (2, 40), (3, 170), (4, 5):
        q, v = random(batch, 2, length, 16), random(batch, 2, length, 16, seed=1)
        mask = np.where(np.arange(length) < 3 * np.arange(batch)[:, None], 0, -np.inf)
        feeds = {"q": q, "k": q.swapaxes(2, 3).copy(), "v": v, "m": mask[:, None, None].astype("f")}
        assert_close(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=1e-5)
    pages = [page.read_text() for page in tmp_path.glob("*.html")]
    assert {'"name":"Attention"' in page for page in pages} == {True}


class Dropping(torch.nn.Module):
    """With the identity for values, the result is the probabilities that dropout leaves."""

    def __init__(self):
        super().__init__()
        self.values = torch.nn.Parameter(torch.eye(64))

    def forward(self, q):
        y = F.dropout((q @ q.mT).softmax(-1), 0.25, self.training) @ self.values
        return y, poptorch.identity_loss(y, "sum")


def test_dropout_has_its_rate_and_the_same_draws_backwards(programs):
    model, q = Dropping(), torch.from_numpy(random(64, 8)) / 2
    step = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))
    y, _ = step(q)
    assert is_whole(programs)
    assert abs((y == 0).float().mean() - 0.25) < 0.03
    torch.testing.assert_close(y, (q @ q.mT).softmax(-1) / 0.75 * (y != 0))
    torch.testing.assert_close(torch.eye(64) - model.values, y.sum(0)[:, None].expand(64, 64))


@pytest.mark.parametrize("watched", [[], ["p"], ["Gradient___p"]])
def test_a_builders_attention_is_whole_unless_its_scores_are_anchored(watched, programs):
    x, w = random(2, 40, 8), random(8, 8, seed=1) / 4
    builder = popart.Builder()
    onnx_ops, graphcore = builder.aiOnnx, builder.aiGraphcore
    fed, weight = builder.addInputTensor("FLOAT", x.shape), builder.addInitializedInputTensor(w)
    scores = onnx_ops.matmul([onnx_ops.matmul([fed, weight]), onnx_ops.transpose([fed], [0, 2, 1])])
    p = onnx_ops.softmax([graphcore.scale([scores], 0.5)], axis=2)
    loss = graphcore.l1loss([onnx_ops.matmul([p, fed])], 1, reduction=popart.ReductionType.Sum)
    names = {"p": p, "Gradient___p": "Gradient___" + p, "w": "Gradient___" + weight}
    anchors = [names[name] for name in ("w", *watched)]
    found = run(training(builder, anchors, loss, popart.ConstSGD(0.1)), **{fed: x})

    tx, tw = torch.from_numpy(x), torch.from_numpy(w).requires_grad_()
    tp = (tx @ tw @ tx.mT * 0.5).softmax(-1)
    dw, dp = torch.autograd.grad((tp @ tx).abs().sum(), [tw, tp])
    expected = {"w": dw, "p": tp.detach(), "Gradient___p": dp}
    for name in "w", *watched:
        assert_close(found[names[name]], expected[name].numpy(), rtol=1e-3, atol=1e-3)
    assert is_whole(programs) == (not watched)


def random_attention(seed):
    """A function of q, k, v and a mask, with random steps before and after its softmax."""
    rng = np.random.default_rng(seed)
    steps = [
        lambda x, mask: x * -0.7,
        lambda x, mask: x / 3,
        lambda x, mask: x + mask * -3.0,
        lambda x, mask: mask * 2.0 + x,
        lambda x, mask: x.masked_fill(mask, -1e9),
        lambda x, mask: torch.where(mask, x, -4.0),
        lambda x, mask: x.flatten().view(x.shape),
        lambda x, mask: (x[None] * 2)[0],
        lambda x, mask: x.mT.reshape(x.shape),
        lambda x, mask: x.clone(),
    ]
    before = rng.choice(steps, rng.integers(4)).tolist()
    after = rng.choice(steps, int(rng.random() < 0.25)).tolist()

    def attend(q, k, v, mask):
        x = q @ k.mT
        for step in [*before, lambda x, mask: x.softmax(-1), *after]:
            x = step(x, mask)
        return (x @ v).tanh()

    def with_ones(sizes, chance):
        return [1 if rng.random() < chance else size for size in sizes]

    leading, queries, keys = (
        [2, 2, 3][: rng.integers(4)],
        rng.choice([2, 9, 33]),
        rng.choice([33, 40]),
    )
    shapes = [*leading, queries, 5], *([*with_ones(leading, 0.1), keys, n] for n in (5, 7))
    mask = with_ones([*leading, queries, keys], 0.3)[rng.integers(len(leading) + 2) :]
    tensors = [torch.from_numpy(random(*shape, seed=i)) for i, shape in enumerate(shapes)]
    return attend, (*tensors, torch.from_numpy(rng.random(mask) < 0.4))


def test_random_spellings(programs):
    for seed in range(20):
        torch.compiler.reset()
        function, tensors = random_attention(seed)
        compare(torch.compile(function, backend="tremula", fullgraph=True), function, *tensors)
    assert is_whole(programs)
