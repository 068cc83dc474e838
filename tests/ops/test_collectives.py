"""Ops between replicas, and their gradients."""

import numpy as np
import pytest

from harness import assert_close, random
from tremula import Error
from tremula._ir import Module
from tremula._session import Session
from tremula._step import differentiate

X = random(4, 2, 3)
GROUPINGS = [[0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [0, 1, 2, 3]]
REDUCTIONS = {
    "add": np.sum,
    "mean": np.mean,
    "mul": np.prod,
    "min": np.min,
    "max": np.max,
    "square_add": lambda x, axis: np.square(x).sum(axis),
}


def run_replicas(module, *inputs):
    session = Session(module, replicas=4)
    outputs = [np.empty((4, *s.shape), s.dtype) for s in session.streams if s.is_output]
    session.run((*inputs, *outputs))
    return outputs


def apply(op, x, variants):
    """The op's result for each set of attributes."""
    module = Module()
    operand = module.main.add_input(x.shape[1:], x.dtype)
    module.main.set_outputs([module.main.add_op(op, [operand], v).outputs[0] for v in variants])
    return run_replicas(module, x)


def each_replica(function, x, groups):
    """`function` gets the tensors of a replica's group, and its place among them."""
    return np.stack(
        [function(x[np.equal(groups, g)], groups[:i].count(g)) for i, g in enumerate(groups)]
    )


def shard(x, place, members):
    return np.pad(x.ravel(), (0, -x.size % members)).reshape(members, -1)[place]


def test_replica_index(device):
    module = Module()
    module.main.set_outputs(module.main.add_op("ReplicaIndex").outputs)
    assert_close(run_replicas(module)[0], np.arange(4, dtype=np.uint32))


def test_reductions(device):
    variants = [{"op": how, "groups": groups} for how in REDUCTIONS for groups in GROUPINGS]
    wholes, shards = (
        apply(op, X, variants) for op in ("ReplicatedAllReduce", "ReplicatedReduceScatter")
    )
    for variant, whole, part in zip(variants, wholes, shards, strict=True):
        f, groups = REDUCTIONS[variant["op"]], variant["groups"]
        assert_close(whole, each_replica(lambda x, _, f=f: f(x, axis=0), X, groups))
        assert_close(
            part, each_replica(lambda x, i, f=f: shard(f(x, axis=0), i, len(x)), X, groups)
        )


def test_logical_reductions(device):
    variants = [{"op": how, "groups": GROUPINGS[1]} for how in ("and", "or")]
    for y, f in zip(apply("ReplicatedAllReduce", X > 0, variants), (np.all, np.any), strict=True):
        assert_close(y, each_replica(lambda x, _, f=f: f(x, axis=0), X > 0, GROUPINGS[1]))


def test_narrow_floats_are_summed_wide(device):
    x = np.full((4, 1), 60000, np.float16)
    assert_close(apply("ReplicatedAllReduce", x, [{"op": "mean", "groups": [0] * 4}])[0], x)


@pytest.mark.parametrize(
    ("op", "groupings", "expected"),
    [
        ("ReplicatedAllGather", GROUPINGS, lambda x, _: x),
        ("ReplicatedSlice", GROUPINGS, lambda x, i: shard(x[i], i, len(x))),
        ("ReplicatedAllToAll", GROUPINGS[:2], lambda x, i: x[:, i]),
    ],
)
def test_exchanges(op, groupings, expected, device):
    for groups, y in zip(groupings, apply(op, X, [{"groups": g} for g in groupings]), strict=True):
        assert_close(y, each_replica(expected, X, groups))


def gradient(op, attrs, x, dy):
    module = Module()
    graph, main = module.create_graph("forward"), module.main
    graph.set_outputs(graph.add_op(op, [graph.add_input(x.shape[1:], x.dtype)], attrs).outputs)
    info = differentiate(graph, graph.outputs, graph.inputs)[-1]
    operand, seed = (main.add_input(t.shape[1:], t.dtype) for t in (x, dy))
    call = main.add_op("Call", [operand], {"body": graph}, outputs=len(graph.outputs))
    outside = dict(zip(graph.inputs + graph.outputs, [operand, *call.outputs], strict=True))
    saved = [outside[t] for t in info.saved]
    main.set_outputs(main.add_op("Call", [seed, *saved], {"body": info.gradient}).outputs)
    return run_replicas(module, x, dy)[0]


@pytest.mark.parametrize(
    ("op", "how"),
    [
        *(("ReplicatedAllReduce", how) for how in ("add", "mean", "square_add", "local")),
        *(("ReplicatedReduceScatter", how) for how in ("add", "mean", "square_add")),
        ("ReplicatedAllToAll", None),
    ],
)
def test_gradient_of_the_sum_over_replicas(op, how, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
    attrs, x = {"op": how, "groups": GROUPINGS[1]}, X.astype(float)
    direction = random(*x.shape, dtype=float, seed=1)
    (above,), (below,) = (apply(op, x + h * direction, [attrs]) for h in (1e-6, -1e-6))
    dy = random(*above.shape, dtype=float, seed=2)
    slope = ((above - below) * dy).sum() / 2e-6
    assert (gradient(op, attrs, x, dy) * direction).sum() == pytest.approx(slope, rel=1e-6)


def test_gather_and_slice_are_each_others_gradients(device):
    """As on an IPU, what all members of a group hold counts as one tensor."""
    groups = GROUPINGS[0]
    dy = random(4, 2, 2, 3)
    expected = each_replica(lambda x, i: x[i, i], dy, groups)
    assert_close(gradient("ReplicatedAllGather", {"groups": groups}, X, dy), expected)
    dy = random(4, 3)
    expected = each_replica(lambda x, _: x, dy, groups)
    assert_close(gradient("ReplicatedSlice", {"groups": groups}, X, dy), expected)


@pytest.mark.parametrize(
    ("groups", "message"), [([0, 0, 0, 1], "differ in size"), ([0, 0], "replicas")]
)
def test_groups_that_do_not_fit_are_refused(groups, message):
    with pytest.raises(Error, match=message):
        apply("ReplicatedAllReduce", X, [{"groups": groups}])


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_replicas_that_compute_side_by_side(threads, monkeypatch):
    monkeypatch.setenv("TREMULA_NUM_THREADS", str(threads))
    x, w = random(4, 150, 200), random(200, 300)
    module = Module()
    graph = module.main
    (y,) = graph.add_op(
        "MatMul", [graph.add_input(x.shape[1:], x.dtype), graph.add_constant(w)]
    ).outputs
    (total,) = graph.add_op(
        "ReplicatedAllReduce", [y], {"op": "add", "groups": [0, 1, 0, 1]}
    ).outputs
    graph.set_outputs(graph.add_op("Sub", [total, y]).outputs)
    actual = np.empty((4, 150, 300), np.float32)
    Session(module, replicas=4).run((x, actual))
    assert_close(actual, np.roll(x @ w, 2, 0), atol=2e-4)
