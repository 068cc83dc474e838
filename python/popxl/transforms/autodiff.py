"""Gradient graphs."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from popart._errors import translated
from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo
from popxl.ops.utils import check_in_graph
from popxl.tensor import Tensor
from tremula._step import GradientGraph, differentiate


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection(NamedTuple):
    """Says that an end of a gradient graph is a forward tensor, or the gradient of one."""

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor


class GradGraphInfo:
    """A gradient graph, and what its inputs and outputs are in terms of the forward graph."""

    def __init__(self, forward_graph: Graph, record: GradientGraph) -> None:
        def connections(kind: str, handles: Iterable[Any]) -> tuple[ExpectedConnection, ...]:
            tensors = (Tensor._wrap(forward_graph, handle) for handle in handles)
            return tuple(ExpectedConnection(ExpectedConnectionType(kind), x) for x in tensors)

        self._record = record
        self.forward_graph, self.graph = (
            forward_graph,
            Graph._wrap(forward_graph.ir, record.gradient),
        )
        self.expected_inputs = connections("FwdGrad", record.provided) + connections(
            "Fwd", record.saved
        )
        self.expected_outputs = connections("FwdGrad", record.required)
        self.inputs = tuple(connection.fwd_tensor for connection in self.expected_inputs)
        self.outputs = tuple(connection.fwd_tensor for connection in self.expected_outputs)
        ends = zip(self.graph.inputs + self.graph.outputs, self.inputs + self.outputs, strict=True)
        for end, forward in ends:
            end._place, end.meta_shape = forward._place, forward.meta_shape

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The forward tensors that a call of the gradient graph needs, from a forward call."""
        if fwd_call_info.called_graph is not self.forward_graph:
            raise TypeError(
                f"the call is of {fwd_call_info.called_graph}, not {self.forward_graph}"
            )
        parents = dict(reversed(fwd_call_info._connections()))
        pairs = list(zip(self.graph.inputs, self.inputs, strict=True))
        return {inner: parents[forward] for inner, forward in pairs[len(self._record.provided) :]}

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """By input of the forward graph: its gradient, as a call of the gradient graph gave it."""
        return dict(zip(self.outputs, grad_call_info.outputs, strict=False))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The same, by argument of the forward call."""
        parents = dict(reversed(fwd_call_info._connections()))
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {parents[x]: gradient for x, gradient in gradients.items()}

    def __repr__(self) -> str:
        return f"GradGraphInfo[{self.graph.id}: {self.expected_inputs} -> {self.expected_outputs}]"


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
    known = [info._record for info in infos.values()]
    handles = [x._handle for x in provided], [x._handle for x in required]
    with translated():
        records = differentiate(graph._handle, *handles, known)
    for record in records:
        forward = Graph._wrap(graph.ir, record.forward)
        infos[forward] = GradGraphInfo(forward, record)
    return infos if return_all_grad_graphs else infos[graph]
