import itertools

import numpy as np
import torch
import torch.nn.functional as F

from harness import random
from ops.table import Case
from ops.torch_judge import by_torch

SCORES, WEIGHTS = random(3, 4, 2), random(4, low=0.5)
LABELS = np.array([[0, 3], [2, 2], [1, 3]])
FRAMES = by_torch(F.log_softmax, 2)(random(5, 3, 3))[0]
REDUCTIONS = {"mean": np.mean, "sum": np.sum, "none": np.asarray}


def with_softmax_gradient(scale, **attrs):
    def expected(probabilities, labels, _):
        scores = probabilities.log().requires_grad_()
        loss = F.cross_entropy(scores.transpose(1, 2), labels, ignore_index=2, **attrs)
        (loss * torch.tensor(scale)).sum().backward()
        return loss.detach(), scores.grad

    inputs = [by_torch(F.softmax, 2)(random(3, 2, 4))[0], LABELS, scale]
    attrs_with_index = {**attrs, "ignoreIndex": 2}
    return Case("NllWithSoftmaxGradient", inputs, attrs_with_index, by_torch(expected), outputs=2)


def losses(reduction):
    plain = {"reduction": reduction}
    ignoring = {**plain, "ignore_index": 2}
    for op, judge in (
        ("NegativeLogLikelihoodLoss", F.nll_loss),
        ("SoftmaxCrossEntropyLoss", F.cross_entropy),
    ):
        yield Case(op, [SCORES, LABELS], plain, by_torch(judge, **plain))
        yield Case(op, [SCORES, LABELS, WEIGHTS], ignoring, by_torch(judge, **ignoring))
    smooth = {**ignoring, "label_smoothing": 0.25}
    for inputs in [SCORES, LABELS], [SCORES, LABELS, WEIGHTS]:
        yield Case("SoftmaxCrossEntropyLoss", inputs, smooth, by_torch(F.cross_entropy, **smooth))
    yield Case(
        "Nll",
        [random(3, 2, 4, low=0.2, high=1), LABELS],
        {**plain, "ignoreIndex": 2},
        by_torch(lambda p, labels: F.nll_loss(p.log().transpose(1, 2), labels, **ignoring)),
    )
    yield with_softmax_gradient(random(3, 2) if reduction == "none" else np.float32(3), **plain)
    reduce = REDUCTIONS[reduction]
    yield Case("L1", [SCORES], {**plain, "lambda": 0.5}, lambda x: reduce(abs(x) / 2))
    yield Case("IdentityLoss", [SCORES], plain, reduce)
    targets = np.array([[1, 2], [2, 2], [1, 0]])
    for frames, lengths in ([5, 4, 3], [2, 2, 1]), ([5, 2, 3], [1, 2, 0]):
        yield Case(
            "Ctc",
            [FRAMES, targets, np.array(frames), np.array(lengths)],
            {**plain, "zeroInfinity": 1},
            by_torch(F.ctc_loss, zero_infinity=True, **plain),
        )


def best_spellings(frames, lengths):
    """The three likeliest, by summing over every alignment. Class 1 is the blank."""
    steps, batch, classes = frames.shape
    scores = np.zeros((batch, 3), np.float32)
    sizes, labels = np.zeros((batch, 3), np.uint32), np.zeros((batch, 3, steps), np.uint32)
    for n, length in enumerate(lengths):
        totals = {}
        for path in itertools.product(range(classes), repeat=length):
            word = tuple(c for c, _ in itertools.groupby(path) if c != 1)
            totals[word] = totals.get(word, 0) + np.exp(frames[range(length), n, path].sum())
        for i, word in enumerate(sorted(totals, key=totals.get, reverse=True)[:3]):
            scores[n, i], sizes[n, i] = np.log(totals[word]), len(word)
            labels[n, i, : len(word)] = word
    return scores, sizes, labels


CASES = [
    *(case for reduction in REDUCTIONS for case in losses(reduction)),
    Case("SoftmaxCrossEntropyLoss", [SCORES, LABELS], outputs=2),
    Case(
        "SoftmaxCrossEntropyLoss",
        [np.float32([[0, -18]]), np.int64([0])],
        {},
        lambda *_: np.float32(np.log1p(np.exp(-18))),
        atol=0,
    ),
    Case(
        "Nll",
        [SCORES, np.ones((3, 4), np.int32)],
        {"ignoreIndex": 1, "inputIsLogProbability": 1},
        lambda *_: np.float32(0),
    ),
    Case(
        "Ctc",
        [FRAMES[:2, :1], np.array([[1, 1]]), np.array([2]), np.array([2])],
        {},
        by_torch(F.ctc_loss),
        no_gradient="it is infinite",
    ),
    Case(
        "CtcBeamSearchDecoder",
        [FRAMES, np.array([5, 3, 4])],
        {"blank": 1, "beam_width": 32, "top_paths": 3},
        best_spellings,
        outputs=3,
        no_gradient="it searches",
    ),
]
