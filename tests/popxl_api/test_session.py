"""Streams, variables, remote buffers and replicas."""

import numpy as np
import pytest

import popart
import popxl
from harness import random
from popxl import ops
from popxl.ops import collectives
from popxl_api.running import assert_same, compute, store


def counter(data, replicas=1):
    """A program that adds one to a variable."""
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        w = popxl.variable(data)
        w += 1
    return ir, w


def test_streams_have_axes_for_transfers_and_replicas(device):
    ir = popxl.Ir(2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        source, sink = popxl.h2d_stream([4], popxl.float32), popxl.d2h_stream([4], popxl.float32)

        def body(total):
            total = total + ops.host_load(source)
            ops.host_store(sink, total)
            return total

        zeros = ops.init([4], popxl.float32)
        ops.repeat(ir.create_graph(body, zeros), 3, zeros)
    x = random(3, 2, 4)
    with popxl.Session(ir, "ipu_model") as session:
        for data in x, np.asfortranarray(x), x.astype(">f4"), x.astype(np.float64), x.tolist():
            assert_same(session.run({source: data})[sink], x.cumsum(0))
        for inputs, error, message in [
            ({}, ValueError, r"missing streams: \[HostToDeviceStream\[h2d_stream"),
            ({source: x[0]}, ValueError, r"shape \(3, 2, 4\), not \(2, 4\)"),
            ({source: x.astype(np.float16)}, popart.popart_exception, "cannot carry float16"),
        ]:
            with pytest.raises(error, match=message):
                session.run(inputs)
        with pytest.raises(ValueError, match="row-major"):
            session.run_with_outputs({source: x}, {sink: np.asfortranarray(x)})


def test_weights_move_on_entering_and_on_a_clean_exit():
    ir, w = counter(10)
    session = popxl.Session(ir)
    with pytest.raises(ValueError, match="with session"):
        session.run()
    with session:
        with session:
            session.run()
        session.run()
        assert session.get_tensor_data(w) == 12
        session.run()
    assert not session.is_attached and session.get_tensor_data(w) == 13
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    assert session.get_tensor_data(w) == 13
    session.write_variable_data(w, 20)
    with session:
        session.run()
    assert session.get_tensor_data(w) == 21


def test_writing_one_variable_keeps_the_progress_of_others():
    ir, w = counter(0)
    with ir.main_graph:
        rate = popxl.variable([0.5])
    with popxl.Session(ir) as session:
        session.run()
        session.write_variable_data(rate, np.float32([0.25]))
        assert rate.in_sync_with_ipu and not w.in_sync_with_ipu
        with pytest.raises(ValueError, match="needs data of shape"):
            session.write_variables_data({w: 50, rate: np.float32([1, 2])})
        with pytest.raises(TypeError, match="float64"):
            session.write_variable_data(rate, np.ones(1))
        session.run()
    assert (session.get_tensor_data(w), session.get_tensor_data(rate)) == (2, 0.25)


def test_memory_mapped_variables(tmp_path):
    path = tmp_path / "w.npy"
    np.save(path, np.float32([1, 2]))
    for mode in "r+", "r":
        ir, _ = counter(np.load(path, mmap_mode=mode))
        with popxl.Session(ir) as session:
            session.run()
        assert np.load(path).tolist() == [2, 3]
    with session, pytest.raises(ValueError, match="read-only"):
        session.weights_to_host()


def test_a_loop_walks_through_a_remote_buffer(device):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer([2], popxl.int32)

        def body(index, total):
            ops.remote_store(buffer, index, ops.add_(total, ops.remote_load(buffer, index)))
            return index + 1

        start, total = popxl.variable(0), ops.init([2], popxl.int32)
        ops.repeat(ir.create_graph(body, start, total), 3, start, total)
        buffer.entries = 3
        first, last = (popxl.remote_variable([n, 10 * n], buffer, n - 1) for n in (1, 3))
        assert last.location_info.getRemoteBufferInfo() == (buffer.remote_buffer_id, 2)
        assert last.location_info.isRemote() and not start.location_info.isRemote()
        middle = store(ops.remote_load_(buffer, 1, total))
        with pytest.raises(ValueError, match="remote_load"):
            ops.exp(first)
    with popxl.Session(ir) as session:
        assert session.run()[middle].tolist() == [1, 10]
        session.write_variable_data(first, np.int32([5, 0]))
        assert session.run()[middle].tolist() == [6, 10]
        assert session.get_tensor_data(last).tolist() == [10, 50]
        session.write_variable_data(start, 1)
        with pytest.raises(
            popart.poplar_runtime_error, match="offset 3 is out of range for a buffer of 3"
        ):
            session.run()


def test_a_variable_must_fit_its_buffer():
    ir = popxl.Ir()
    with ir.main_graph:
        popxl.remote_variable([1, 2, 3], popxl.remote_buffer([2], popxl.int32), name="w")
    with pytest.raises(ValueError, match=r"\[w .* does not fit"), popxl.Session(ir):
        pass


def test_groupings():
    ir = popxl.Ir(8)
    pairs = ir.replica_grouping(stride=2, group_size=2)
    assert (pairs.assignment, pairs.num_groups) == ([0, 1, 0, 1, 2, 3, 2, 3], 4)
    across = pairs.transpose()
    assert across.assignment == [0, 0, 1, 1, 0, 0, 1, 1] and not across.is_const
    assert across.const_rg == ir.replica_grouping(group_size=2) and across.transpose() == pairs
    with pytest.raises(ValueError, match="groups of 3"):
        ir.replica_grouping(group_size=3)


@pytest.mark.parametrize(
    ("op", "reduce"),
    [
        *[("add", np.sum), ("mean", np.mean), ("mul", np.prod), ("min", np.min), ("max", np.max)],
        ("square_add", lambda x, axis: (x * x).sum(axis)),
    ],
)
def test_reductions_within_groups(op, reduce):
    def program(x):
        group = popxl.gir().replica_grouping(stride=2)
        scattered = collectives.replicated_reduce_scatter(x, op, group)
        collectives.replicated_all_reduce_(x, op, group)
        return x, scattered

    x = random(4, 3)
    reduced, scattered = compute(program, x, replicas=4)
    expected = reduce(x.reshape(2, 2, 3), 0)
    assert_same(reduced, np.tile(expected, (2, 1)))
    assert_same(np.hstack([scattered[:2], scattered[2:]]), np.pad(expected, [(0, 0), (0, 1)]))


def test_gathering_and_slicing_inside_a_loop(device):
    def program(x):
        def body(x):
            return collectives.replicated_slice(collectives.replicated_all_gather(x, 1)[:, ::-1], 1)

        (turned,) = ops.repeat(popxl.gir().create_graph(body, x), 3, x)
        return turned, collectives.replicated_all_gather(x, output_shape="new_axis")

    x = random(2, 3, 2)
    turned, stacked = compute(program, x, replicas=2)
    assert_same(turned, x[::-1, :, ::-1])
    assert_same(stacked, [x, x])


def test_reducing_between_ipus():
    def program(x, y):
        results = collectives.all_reduce([x, ops.ipu_copy(y, 1)])
        assert [t.ipu for t in results] == [0, 1]
        return results

    assert_same(compute(program, 1.0, 2.0), [3, 3])


@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
@pytest.mark.parametrize("kind", ["plain", "remote", "sharded", "remote sharded"])
def test_grouped_variables_train(kind, mode):
    ir, data, x = popxl.Ir(4), random(2, 3, 3), random(4, 3, 3, seed=1)
    group = ir.replica_grouping(stride=2)
    settings = {"replica_grouping": group, "retrieval_mode": mode}
    with ir.main_graph, popxl.in_sequence():
        if kind == "plain":
            w = local = popxl.variable(data, **settings)
        elif kind == "sharded":
            w, local = popxl.replica_sharded_variable(data, **settings)
        elif kind == "remote":
            buffer = popxl.remote_buffer((3, 3), popxl.float32, 2)
            w, local = (
                popxl.remote_variable(data, buffer, 1, **settings),
                ops.remote_load(buffer, 1),
            )
        else:
            buffer = popxl.replica_sharded_buffer(data.shape, popxl.float32, group, entries=2)
            w = popxl.remote_replica_sharded_variable(data, buffer, 1, **settings)
            local = ops.remote_load(buffer, 1)
        source = popxl.h2d_stream((3, 3), popxl.float32)
        if "sharded" in kind:
            seen = store(collectives.replicated_all_gather(local, group=group))
            local += collectives.replicated_reduce_scatter(
                ops.host_load(source), "add", group, True
            )
        else:
            seen = store(local)
            local += collectives.replicated_all_reduce(ops.host_load(source), "add", group)
        if "remote" in kind:
            ops.remote_store(buffer, 1, local)
    session = popxl.Session(ir, "ipu_model")
    for steps in range(2):
        with session:
            assert_same(
                session.run({source: x})[seen], (data + steps * (x[:2] + x[2:]))[[0, 1, 0, 1]]
            )
    expected = data + 2 * (x[:2] + x[2:])
    assert_same(
        session.get_tensor_data(w), expected if mode == "one_per_group" else expected[[0, 1, 0, 1]]
    )


def test_sharding_over_part_of_a_group():
    def program():
        _, shard = popxl.replica_sharded_variable([1, 2, 3], shard_over=2)
        return shard

    assert compute(program, replicas=4).tolist() == [[1, 2], [3, 0], [1, 2], [3, 0]]


def test_floating_point_checks_name_the_line():
    with pytest.raises(popart.poplar_runtime_error, match=r"test_session.py:\d+"):
        compute(lambda x: 1 / x, 0.0, enableFloatingPointChecks=True)


def test_integers_that_do_not_fit_32_bits_are_refused():
    ir, large = popxl.Ir(), np.int64([2**31])
    with ir.main_graph:
        source = popxl.h2d_stream([1], popxl.int32)
        x = ops.host_load(source)
        store(x)
        for make in popxl.constant, popxl.variable, x.__add__:
            with pytest.raises(popart.popart_exception, match="2147483648, which is out of range"):
                make(large)
    with popxl.Session(ir) as session, pytest.raises(popart.popart_exception, match="out of range"):
        session.run({source: large})
