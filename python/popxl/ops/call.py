"""Running a graph from another: once, or in a loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import popart._internal.ir as views
from popart._errors import translated
from popxl.context import get_current_context, get_current_graph
from popxl.graph import Graph
from popxl.ops.utils import add_op, check_in_graph
from popxl.tensor import Tensor, TensorLike, graph_input

InputsDict = Mapping[Tensor, TensorLike] | None


def _index(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise IndexError(f"index {index} is outside the {count} that there are")
    return index


class CallSiteInfo:
    """Relates the tensors of a called graph to those of its caller, the parent."""

    _first_input = 0

    def __init__(self, subgraph_op: views.Op) -> None:
        self._op = subgraph_op
        self._graphs = tuple(map(Graph._from_pb, subgraph_op.getCalledGraphs()))

    @property
    def called_graph(self) -> Any:
        return self._graphs[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor._from_pb_tensor, self._op.getInputTensors()))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """In the parent, including those that `autodiff` has since added."""
        outputs = tuple(map(Tensor._from_pb_tensor, self._op.getOutputTensors()))
        for outer, inner in zip(outputs, self._graphs[0].outputs, strict=False):
            outer._place, outer.meta_shape = inner._place or outer._place, inner.meta_shape
        return outputs

    def parent_input(self, idx: int) -> Tensor:
        return self.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        return self.outputs[idx]

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx

    def _connections(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs of a called graph's tensor and the parent's: the inputs, then the outputs."""
        parameters = [x for graph in self._graphs for x in graph.inputs]
        pairs = list(zip(parameters, self.inputs[self._first_input :], strict=False))
        return pairs + [
            pair for g in self._graphs for pair in zip(g.outputs, self.outputs, strict=False)
        ]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        for inner, outer in self._connections():
            if inner is graph_tensor:
                return outer
        raise ValueError(f"{graph_tensor} is neither an input nor an output of the called graph")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """If the tensor is passed more than once, the first input that it feeds."""
        for inner, outer in self._connections():
            if outer is parent_tensor:
                return inner
        raise ValueError(f"{parent_tensor} is neither an input nor an output of this call")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Passes the tensor by reference, at this call site alone."""
        if parent_tensor not in self.inputs:
            raise ValueError(f"{parent_tensor} is not an input of this call")
        modifies = {*self._op.handle.attrs.get("modifies", ()), self.inputs.index(parent_tensor)}
        self._op.handle.set_attr("modifies", sorted(modifies))


class _RepeatSiteInfo(CallSiteInfo):
    """The loop's body is a wrapper that calls the user's graph. This looks through the wrapper."""

    def __init__(self, loop: views.Op, call: views.Op) -> None:
        super().__init__(loop)
        self._call = CallSiteInfo(call)

    @property
    def called_graph(self) -> Any:
        return self._call.called_graph

    def _connections(self) -> list[tuple[Tensor, Tensor]]:
        outer = super()._connections()
        parents = dict(reversed(outer))
        return [(x, parents[y]) for x, y in self._call._connections() if y in parents] + outer


def _as_argument(parameter: Tensor, value: Any) -> Tensor:
    try:
        argument = parameter._ensure_tensor(value)
    except ValueError as error:
        raise TypeError(f"{parameter} cannot be given {value!r}") from error
    check_in_graph(get_current_graph(), **{f"the argument for '{parameter.name}'": argument})
    return argument


def arguments_for(
    graph: Graph, inputs: Iterable[Any] | None, inputs_dict: InputsDict
) -> list[Tensor]:
    """A tensor of the current graph for each input of `graph`."""
    if graph.ir is not get_current_graph().ir:
        raise ValueError(f"{graph} belongs to another Ir")
    flat: list[Any] = []
    for item in inputs or ():
        is_list = isinstance(item, Iterable) and not (
            isinstance(item, str) or hasattr(item, "dtype")
        )
        flat += item if is_list else [item]
    parameters = graph.inputs
    if len(flat) > len(parameters):
        raise ValueError(f"{graph} has {len(parameters)} inputs, but is given {len(flat)}")
    given, remaining = dict(zip(parameters, flat, strict=False)), set(parameters[len(flat) :])
    for parameter, value in (inputs_dict or {}).items():
        if parameter not in remaining:
            fault = "is also given by position" if parameter in given else f"is no input of {graph}"
            raise ValueError(f"{parameter}, a key of inputs_dict, {fault}")
        given[parameter] = value
    if missing := [x for x in parameters if x not in given]:
        raise ValueError(f"{graph} needs {len(parameters)} inputs, and is not given {missing}")
    arguments = [_as_argument(x, given[x]) for x in parameters]
    for parameter, argument in zip(parameters, arguments, strict=True):
        argument._place = argument._place or parameter._place
    return arguments


def add_site(op_type: str, graph: Graph, arguments: Sequence[Tensor], **attrs: Any) -> views.Op:
    names = [y.name for y in graph.outputs]
    op, _ = add_op(op_type, arguments, attrs, names, local=False)
    site: views.Op = views.Op.of(graph.ir._pb_ir, op)
    return site


def _by_reference(graph: Graph) -> list[int]:
    return [index for index, x in enumerate(graph.inputs) if x in graph._by_ref_inputs]


def _wrapping_call(graph: Graph) -> views.Op:
    """The one op of a new graph, which calls `graph` and so lets it gain inputs and outputs."""
    ir, ops = graph.ir, graph._pb_graph.getOps()
    wrapper = Graph._wrap(ir, ir._pb_ir.module.create_graph(f"{graph.name}__loop_wrapper"))
    with wrapper:
        inputs = [graph_input(**x.spec, name=x.name)._handle for x in graph.inputs]
    written = (i for i, x in enumerate(graph.inputs) if x._pb_tensor.modifiedRegionsByOps(ops))
    attrs = {"body": graph._handle, "modifies": sorted({*_by_reference(graph), *written})}
    origin = get_current_context()._origin()
    with translated():
        call = wrapper._handle.add_op(
            "Call", inputs, attrs, outputs=len(graph.outputs), origin=origin
        )
    wrapper._handle.set_outputs(call.outputs)
    for made, y in zip(call.outputs, graph.outputs, strict=True):
        ir._adopt(made, y.name, like=y._handle)
    op: views.Op = views.Op.of(ir._pb_ir, call)
    return op


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: InputsDict = None, check_inputs: bool = True
) -> CallSiteInfo:
    """`call`, giving the call site. Every input must be given, whatever `check_inputs` says."""
    arguments = arguments_for(graph, inputs, inputs_dict)
    return CallSiteInfo(
        add_site("Call", graph, arguments, body=graph._handle, modifies=_by_reference(graph))
    )


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Runs `graph` on copies of the arguments, except for its inputs that are by reference.

    Arguments are tensors, lists of them or numbers; `inputs_dict` gives them by the graph's inputs.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: InputsDict = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """`repeat`, giving the call site."""
    if repeat_count < 0:
        raise ValueError(f"repeat_count cannot be negative, but is {repeat_count}")
    if len(graph.outputs) > len(graph.inputs):
        raise ValueError(f"the outputs of {graph} feed its inputs, but it has fewer of those")
    arguments, call = arguments_for(graph, inputs, inputs_dict), _wrapping_call(graph)
    attrs = {"body": call.handle.graph, "count": repeat_count, "modifies": _by_reference(graph)}
    return _RepeatSiteInfo(add_site("Repeat", graph, arguments, **attrs), call)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None
) -> tuple[Tensor, ...]:
    """Calls `graph` again and again. Its outputs feed its first inputs, and the others persist."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs
