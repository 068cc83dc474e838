"""Gradient graphs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import popart._internal.ir as views
from popart._errors import popart_exception, translated
from popart._internal.ir import ExpectedConnectionType as ExpectedConnectionType
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo, call
from popxl.ops.utils import check_in_graph
from popxl.tensor import Tensor
from tremula._step import GradientGraph, differentiate

_VALUE, _GRADIENT = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


class ExpectedConnection(NamedTuple):
    """Says that an end of a gradient graph is a forward tensor, or the gradient of one."""

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor

    @classmethod
    def _from_pb(cls, graph: views.Graph, record: views.ExpectedConnection) -> "ExpectedConnection":
        return cls(record.type, Tensor._from_pb_tensor(graph.getTensor(record.fwdId)))

    @property
    def _pb_ec(self) -> views.ExpectedConnection:
        return views.ExpectedConnection(self.fwd_tensor.id, self.connection_type)


class GradGraphInfo:
    """A gradient graph, and what its inputs and outputs are in terms of the forward graph.

    The gradient graph may later gain inputs, and lose outputs.
    """

    def __init__(
        self,
        forward_graph: Graph,
        graph: Graph,
        inputs: Sequence[ExpectedConnection],
        outputs: Sequence[ExpectedConnection],
    ) -> None:
        self.forward_graph, self.graph = forward_graph, graph
        self._expected_inputs, self._expected_outputs = list(inputs), list(outputs)
        self.inputs = tuple(connection.fwd_tensor for connection in inputs)
        self.outputs = tuple(connection.fwd_tensor for connection in outputs)
        self._gradients = dict(zip(self.outputs, graph.outputs, strict=False))

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        return tuple(self._expected_inputs)

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return tuple(self._expected_outputs)

    @classmethod
    def _from_pb(
        cls, ir: views.Ir, forward: views.Graph, record: views.BwdGraphInfo
    ) -> "GradGraphInfo":
        inputs, outputs = (
            [ExpectedConnection._from_pb(forward, each) for each in ends]
            for ends in (record.expectedInputs, record.expectedOutputs)
        )
        return cls(
            Graph._from_pb(forward), Graph._from_pb(ir.getGraph(record.bwdGraphId)), inputs, outputs
        )

    @classmethod
    def _from_record(cls, ir: Any, record: GradientGraph) -> "GradGraphInfo":
        def connections(
            kind: ExpectedConnectionType, handles: Iterable[Any]
        ) -> list[ExpectedConnection]:
            return [ExpectedConnection(kind, Tensor._wrap(forward, x)) for x in handles]

        forward, graph = Graph._wrap(ir, record.forward), Graph._wrap(ir, record.gradient)
        inputs = connections(_GRADIENT, record.provided) + connections(_VALUE, record.saved)
        info = cls(forward, graph, inputs, connections(_GRADIENT, record.required))
        for end, x in zip(graph.inputs + graph.outputs, info.inputs + info.outputs, strict=True):
            end._place, end.meta_shape = x._place, x.meta_shape
        return info

    def _record(self) -> GradientGraph:
        """The core takes gradients before values. A graph with another order gets a wrapper."""
        kinds, graph = (
            [connection.connection_type for connection in self.expected_inputs],
            self.graph,
        )
        order = sorted(range(len(kinds)), key=lambda index: kinds[index] is _VALUE)
        if order != sorted(order):
            parameters = [graph.inputs[index] for index in order]
            graph = graph.ir.create_graph(
                lambda xs: call(self.graph, inputs_dict=dict(zip(parameters, xs, strict=True))),
                parameters,
            )
        inputs, count = [self.inputs[index]._handle for index in order], kinds.count(_GRADIENT)
        required = [x._handle for x in self.outputs]
        return GradientGraph(
            self.forward_graph._handle, graph._handle, inputs[:count], inputs[count:], required
        )

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The forward tensors that a call of the gradient graph needs, from a forward call."""
        if fwd_call_info.called_graph is not self.forward_graph:
            raise TypeError(
                f"the call is of {fwd_call_info.called_graph}, not {self.forward_graph}"
            )
        parents = dict(reversed(fwd_call_info._connections()))
        pairs = zip(self.graph.inputs, self.expected_inputs, strict=False)
        return {inner: parents[x] for inner, (kind, x) in pairs if kind is _VALUE}

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """By input of the forward graph: its gradient, as a call of the gradient graph gave it."""
        parents = dict(zip(self.graph.outputs, grad_call_info.outputs, strict=False))
        return {x: parents[y] for x, y in self._gradients.items() if y in parents}

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The same, by argument of the forward call."""
        parents = dict(reversed(fwd_call_info._connections()))
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {parents[x]: gradient for x, gradient in gradients.items()}

    def __repr__(self) -> str:
        return f"GradGraphInfo[{self.graph.id}: {self.expected_inputs} -> {self.expected_outputs}]"


def _require_given_gradients(graph: Graph, given: Mapping[Graph, GradGraphInfo]) -> None:
    waiting, seen = [graph], {*given}
    while waiting and graph.ir._pb_ir.only_given_gradient:
        for called in set(waiting.pop().called_graphs) - seen:
            if not called._pb_graph.canBeRecursivelyAutodiffed():
                raise popart_exception(
                    f"{called} has a gradient of its own, which must be in called_graphs_grad_info"
                )
            seen.add(called)
            waiting.append(called)


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """The `GradGraphInfo` of a graph from the gradients of some outputs to those of some inputs.

    By default these are all its outputs and inputs. Forward tensors that the gradient needs become
    further outputs of `graph` and of its calls. A graph that it calls is differentiated in turn,
    unless `called_graphs_grad_info` has it; `return_all_grad_graphs` gives them all, by graph.
    """
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    for x in provided + required:
        check_in_graph(graph, **{"each of grads_provided and grads_required": x})
    infos = dict(called_graphs_grad_info or {})
    _require_given_gradients(graph, infos)
    known = [info._record() for info in infos.values()]
    handles = [x._handle for x in provided], [x._handle for x in required]
    with translated():
        records = differentiate(graph._handle, *handles, known)
    for record in records:
        info = GradGraphInfo._from_record(graph.ir, record)
        infos[info.forward_graph] = info
    return infos if return_all_grad_graphs else infos[graph]
