"""Checks on operands, and the one function through which every op is added."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import popart._internal.ir as views
from popart._errors import translated
from popxl.context import get_current_context
from popxl.dtypes import dtype
from popxl.tensor import Tensor, Variable
from popxl.tensor import check_in_graph as check_in_graph
from tremula import _ir
from tremula._types import Array

if TYPE_CHECKING:
    from popxl.graph import Graph

# A tensor, an array that is a setting of the op, or an omitted input.
Operand = Tensor | Array | None


def check_tensor_ipu_and_tile_set(**tensors: Tensor) -> None:
    """Raises unless those of the tensors that have a place share it."""
    placed = [(name, x) for name, x in tensors.items() if x._place]
    for name, x in placed[1:]:
        first_name, first = placed[0]
        for what, here, there, advice in (
            ("IPUs", first.ipu, x.ipu, "ipu_copy"),
            ("tile sets", first.tile_set, x.tile_set, "io_tile_copy"),
        ):
            if here != there:
                raise ValueError(
                    f"{first_name} and {name} are on different {what}, {here} and {there}; "
                    f"move one with ops.{advice}"
                )


def handle_negative_axis(t: Tensor, axis: int) -> int:
    return axis + t.rank if axis < 0 else axis


def convert_optional_float(value: float | None) -> float | None:
    return None if value is None else float(value)


def cast_if_needed(t: Tensor, data_type: dtype) -> Tensor:
    return t if t.dtype is data_type else emit("Cast", t, to=data_type._core)


def choice(name: str, value: Any, choices: Iterable[Any]) -> Any:
    """`value` if it is among `choices`; if they are a mapping, what it maps to."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}")
    return choices[value] if isinstance(choices, Mapping) else value


def ints(values: Any) -> Array:
    return np.array(values, np.int64).reshape(-1)


def factor(value: Tensor | float | None) -> Operand:
    return value if value is None or isinstance(value, Tensor) else np.array(value, np.float32)


def _handle(graph: Graph, x: Operand) -> _ir.Tensor | None:
    if isinstance(x, Variable) and (x._storage.buffer or x._storage.shard):
        raise ValueError(f"{x} is remote or sharded; use ops.remote_load, or its shard")
    if isinstance(x, Tensor):
        return x._handle
    return None if x is None else graph._handle.add_constant(x)


def add_op(
    op_type: str,
    inputs: Iterable[Operand],
    attrs: Mapping[str, Any],
    names: Iterable[str | None] = (),
    in_place: bool = False,
    local: bool = True,
    notes: dict[str, Any] | None = None,
) -> tuple[_ir.Op, list[Tensor]]:
    """Adds an op to the current graph, with an output for each name.

    A `local` op needs its operands in one place, and gives a place to those that have none.
    """
    context, inputs, names = get_current_context(), list(inputs), list(names)
    graph, origin = context.graph, context._origin()
    if context.execution_context is not views.ExecutionContext.Normal:
        raise NotImplementedError(
            f"{op_type} cannot run in {context.execution_context.name}. Only remote_load can run "
            "when weights come from the host, and remote_store when they go to it"
        )
    tensors: dict[str, Any] = {
        f"input {index} of {op_type}": x
        for index, x in enumerate(inputs)
        if not (x is None or isinstance(x, np.ndarray))
    }
    check_in_graph(graph, **tensors)
    if local:
        check_tensor_ipu_and_tile_set(**tensors)
    with translated():
        operands = [_handle(graph, x) for x in inputs]
        op = graph._handle.add_op(
            op_type, operands, attrs, outputs=len(names), in_place=in_place, origin=origin
        )
    if notes:
        graph.ir._pb_ir.notes[op] = notes
    outputs = [Tensor._new(graph, y, name) for y, name in zip(op.outputs, names, strict=True)]
    for x in [*tensors.values(), *outputs] if local else outputs:
        x._place = x._place or (origin.ipu, origin.tile_set)
    for y in outputs:
        shards = (x.meta_shape for x in tensors.values() if x.meta_shape and x.shape == y.shape)
        y.meta_shape = next(shards, ())
    context._op_created(views.Op.of(graph.ir._pb_ir, op))
    return op, outputs


def emit(op_type: str, *inputs: Operand, in_place: bool = False, **attrs: Any) -> Tensor:
    """Adds an op with one output."""
    return add_op(op_type, inputs, attrs, [f"{op_type.lower()}_out"], in_place)[1][0]
