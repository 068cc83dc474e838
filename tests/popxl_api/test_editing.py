"""Graphs that libraries edit through PopART's private names."""

import numpy as np
import pytest

import popart
import popart._internal.ir as _ir
import popxl
from popxl import ops
from popxl.context import _execution_context
from popxl.transforms import GradGraphInfo, autodiff
from popxl_api.running import assert_same, compute, store

X = np.float32([1, -2, 3])
FULL = [_ir.view.Region.getFull(X.shape)]


def test_a_gradient_graph_gains_inputs_and_loses_outputs():
    def program(x):
        graph = popxl.gir().create_graph(lambda a, b, c: a * b * c, x, x, x)
        info = autodiff(graph)
        with info.graph:
            total = popxl.graph_input(x.shape, x.dtype, by_ref=True)
            ops.add_(total, info.graph.outputs[1] + info.graph.outputs[2])
        for stale_index in (1, 2):
            info.graph._pb_graph.removeOutput(stale_index)
        site, sums = ops.call_with_info(graph, x, x + 1, x + 2), x * 0
        backward = ops.call_with_info(
            info.graph, x * 0 + 1, inputs_dict=info.inputs_dict(site) | {total: sums}
        )
        [(source, gradient)] = info.fwd_graph_ins_to_grad_parent_outs(backward).items()
        assert source is graph.inputs[0]
        return ops.concat([gradient, sums])

    expected = [(X + 1) * (X + 2), X * (X + 2) + X * (X + 1)]
    assert_same(compute(program, X), np.concatenate(expected))


def test_a_gradient_record_made_by_hand_may_put_values_first():
    def program(x):
        ir = popxl.gir()
        inner = ir.create_graph(lambda a: a * a, x)
        inner._pb_graph.setCanBeRecursivelyAutodiffed(False)
        own = ir.create_graph(lambda a, dy: 10 * a + dy, x, x)
        kinds, (a,), (y,) = _ir.ExpectedConnectionType, inner.inputs, inner.outputs
        record = _ir.BwdGraphInfo(
            own._pb_graph.id,
            [_ir.ExpectedConnection(a.id, kinds.Fwd), _ir.ExpectedConnection(y.id, kinds.FwdGrad)],
            [_ir.ExpectedConnection(a.id, kinds.FwdGrad)],
        )
        outer = ir.create_graph(lambda a: ops.call(inner, a), x)
        with pytest.raises(popart.popart_exception, match="called_graphs_grad_info"):
            autodiff(outer)
        given = {inner: GradGraphInfo._from_pb(ir._pb_ir, inner._pb_graph, record)}
        info = autodiff(outer, called_graphs_grad_info=given)
        saved = info.inputs_dict(ops.call_with_info(outer, x))
        return ops.call(info.graph, x * 0 + 1, inputs_dict=saved)[0]

    assert_same(compute(program, X), 10 * X + 1)


def test_a_loop_and_its_call_gain_an_input_by_reference():
    def program(x):
        body = popxl.gir().create_graph(lambda a, step: a + step, x, x)
        site, total = ops.repeat_with_info(body, 3, x, x), x * 0
        loop = site._op
        [call] = loop.getCalledGraph().getOps()
        assert (loop.getTripCountValue(), call.getCalledGraph()) == (3, body._pb_graph)
        assert not hasattr(total._pb_tensor.getProducer(), "getCalledGraph")
        name = popxl.Graph._from_pb(loop.getCalledGraph())._create_tensor_id("total")
        index = loop.getNumExplicitInputs()
        loop.addLoopInput(index, total.id, name, False)
        loop.addModified(index, FULL)
        with body:
            inner = popxl.graph_input(x.shape, x.dtype)
            ops.add_(inner.reshape_((3, 1)), body.inputs[0].reshape((3, 1)))
        call.connectInTensor(2, name)
        call.addModified(2, inner._pb_tensor.modifiedRegionsByOps(body._pb_graph.getOps()))
        assert not body.inputs[0]._pb_tensor.modifiedRegionsByOps(body._pb_graph.getOps())
        assert site.graph_to_parent(inner) is total
        return ops.concat([site.outputs[0], total])

    def in_any_order(x):
        with popxl.in_sequence("pass"):
            return program(x)

    result = compute(in_any_order, X)
    assert_same(result, np.concatenate([4 * X, 6 * X]))


def move_into_a_loop(graph, count):
    body, values, arguments = graph.ir.create_empty_graph(), {}, {}
    for op in graph._pb_graph.getOpSchedule():
        clone = op.cloneIntoGraph(body._pb_graph)
        for index, x in op.getInputIndexMap().items():
            if x.id not in values:
                with body:
                    values[x.id] = popxl.graph_input(**graph.get_tensor(x.id).spec, by_ref=True)
                arguments[values[x.id]] = graph.get_tensor(x.id)
            clone.connectInTensor(index, values[x.id].id)
        for index, y in op.getOutputIndexMap().items():
            clone.createAndConnectOutTensor(index, y.id)
            values[y.id] = popxl.Tensor._from_pb_tensor(clone.outTensor(index))
        clone.setup()
        op.disconnectAllInputs()
        op.disconnectAllOutputs()
        graph._pb_graph.eraseOp(op.id)
    with graph:
        ops.repeat(body, count, inputs_dict=arguments)
    return body


def test_ops_move_into_another_graph_with_their_settings():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(X)
        ops.add_(w, ops.softmax(w.reshape((3, 1)).copy_to_ipu(1).copy_to_ipu(0), 1).flatten())
    body = move_into_a_loop(ir.main_graph, 4)
    copies = [op for op in body._pb_graph.getOps() if isinstance(op, _ir.op.IpuCopyOp)]
    assert [op.getSourceIpu() for op in copies] == [0, 1]
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
    assert_same(session.get_tensor_data(w), X + 4)


@pytest.mark.parametrize("step", ["clone", "disconnect", "erase"])
def test_an_edit_that_is_left_half_done_is_an_error(step):
    ir = popxl.Ir()
    with ir.main_graph:
        store(y := -popxl.variable(X))
    op = y._pb_tensor.getProducer()
    if step == "clone":
        op.cloneIntoGraph(ir.create_empty_graph()._pb_graph)
    else:
        op.disconnectAllOutputs()
    if step == "erase":
        ir.main_graph._pb_graph.eraseOp(op.id)
    with pytest.raises(popart.popart_exception, match=r"set up|not erased|nothing makes it"):
        popxl.Session(ir)


def test_transfers_that_run_when_weights_move():
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        buffer = popxl.remote_buffer((3,), popxl.float32, 2)
        own = ir.replica_grouping(group_size=1)
        home = popxl.remote_variable(np.stack([X, -X]), buffer, 1, replica_grouping=own)
        with _execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
            state = ops.remote_load(buffer, 1)
            with pytest.raises(NotImplementedError, match="Neg"):
                ops.negate(state)
        with _execution_context(_ir.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 1, state)
        state += 1
    session = popxl.Session(ir, "ipu_hw")
    for runs in (2, 4):
        with session:
            session.run()
            session.run()
        assert_same(session.get_tensor_data(home), np.stack([X, -X]) + runs)


def test_writing_one_weight_through_popart_keeps_what_the_others_learnt():
    ir = popxl.Ir()
    with ir.main_graph:
        first, second = popxl.variable(X), popxl.variable(X)
        first += 1
    with popxl.Session(ir) as session:
        session.run()
        session._pb_session.writeWeights(popart.PyWeightsIO({second.id: -X}))
        session._pb_session.weightsFromHost()
        session.run()
    assert_same(
        np.stack([*session.get_tensors_data([first, second]).values()]), np.stack([X + 2, -X])
    )
