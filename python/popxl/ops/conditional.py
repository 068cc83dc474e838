"""Running one of two graphs."""

from collections.abc import Iterable
from typing import Any

from popxl.graph import Graph
from popxl.ops.call import CallSiteInfo, InputsDict, _index, add_site, arguments_for
from popxl.tensor import Tensor

_NO_REFERENCES = "the branches of a conditional cannot take inputs by reference"


class ConditionalSiteInfo(CallSiteInfo):
    """The parent's inputs are the condition, then those of each branch in turn."""

    _first_input = 1

    @property
    def called_graph(self) -> tuple[Graph, ...]:
        return self._graphs

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        counts = [len(graph.inputs) for graph in self._graphs]
        return 1 + (0 if then_branch else counts[0]) + _index(idx, counts[not then_branch])

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        return _index(idx - 1, len(self.inputs) - 1) < len(self._graphs[0].inputs)

    def parent_to_graph_input_index(self, idx: int) -> int:
        is_then = self.is_parent_index_in_then_branch(idx)
        return idx - 1 - (0 if is_then else len(self._graphs[0].inputs))

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _index(idx, len(self.outputs))

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _index(idx, len(self.outputs))

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = True
    ) -> None:
        raise NotImplementedError(_NO_REFERENCES)


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    """`conditional`, giving the call site."""
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise NotImplementedError(_NO_REFERENCES)
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError(f"{then_branch} and {else_branch} must have the same number of outputs")
    arguments = [cond, *arguments_for(then_branch, then_inputs, then_inputs_dict)]
    arguments += arguments_for(else_branch, else_inputs, else_inputs_dict)
    branches = {"then_branch": then_branch._handle, "else_branch": else_branch._handle}
    return ConditionalSiteInfo(add_site("If", then_branch, arguments, **branches))


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
) -> tuple[Tensor, ...]:
    """Calls the first graph if the one bool in `cond` is true, and otherwise the second."""
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs
