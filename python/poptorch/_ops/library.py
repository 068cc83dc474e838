"""`torch.ops.poptorch`: the ops under PopTorch's helpers, which some programs call directly."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from poptorch._blocks import Block
from poptorch._ops import custom, helpers
from tremula.torch.tracer import error

_REDUCTIONS = "sum", "mean", "none"
_FLOAT_FORMATS = "auto", "fixed", "scientific", "none"
_TYPES = {"FLOAT": torch.float32, "FLOAT16": torch.float16}


def _hint(x: Tensor, *settings: Any) -> Tensor:
    return x.clone()


def _no_effect(*settings: Any) -> None:
    """For what only tunes an IPU."""


def _internal_cast(x: Tensor, dtype: str) -> Tensor:
    if dtype not in _TYPES:
        raise error(f"internal_cast takes one of {list(_TYPES)}, not {dtype!r}")
    return x.to(_TYPES[dtype], copy=True)


def _print(x: Tensor, title: str, print_gradient: int, *settings: Any) -> Tensor:
    threshold, edge_items, width, digits, form, *marks = settings
    layout = threshold, edge_items, width, digits, _FLOAT_FORMATS[form]
    return helpers.ipu_print_tensor(x, title, bool(print_gradient), *layout, *marks).clone()


def _custom_operation(
    inputs: list[Tensor],
    name: str,
    domain: str,
    version: int,
    count: int,
    examples: list[Tensor],
    attributes: str,
) -> list[Tensor]:
    if not attributes.startswith("{"):
        raise error("custom_operation takes its attributes as JSON; or call poptorch.custom_op")
    return custom.custom_op(inputs, name, domain, version, examples, json.loads(attributes))


def _refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any) -> NoReturn:
        raise error(f"torch.ops.poptorch.{name} is not supported; {advice}")

    return refuse


_library = torch.library.Library("poptorch", "DEF")


def _define(schema: str, function: Callable[..., Any]) -> None:
    _library.impl(_library.define(schema), function, "CompositeImplicitAutograd")


def _refuse(advice: str, *schemas: str) -> None:
    for schema in schemas:
        _define(schema, _refusal(schema.partition("(")[0], advice))


_define(
    "begin_ipu_block(int stage_id, int phase_id, int ipu_id) -> ()",
    lambda stage, phase, ipu: Block.start(str(stage), ipu),
)
_define("end_ipu_block() -> ()", _no_effect)
_define("push_name_scope(str name) -> ()", lambda name: helpers.NameScope(name).__enter__())
_define("pop_name_scope() -> ()", lambda: helpers.NameScope("").__exit__())
_define("begin_multi_conv() -> ()", _no_effect)
_define(
    "end_multi_conv(float[]? available_memory_proportions, int[]? partials_types, int? plan_type, "
    "int? per_conv_reserved_tiles, float? cycle_back_off, int[]? enableConvDithering) -> ()",
    _no_effect,
)
_define("nop(Tensor self) -> Tensor", helpers.nop)
_define("internal_cast(Tensor self, str dtype) -> Tensor", _internal_cast)
_define(
    "identity_loss(Tensor x, int reduction) -> Tensor",
    lambda x, how: helpers.identity_loss(x, _REDUCTIONS[how]),
)
_define(
    "recomputation_checkpoint(Tensor self) -> Tensor",
    lambda x: helpers.recomputationCheckpoint(x).clone(),
)
_define("set_available_memory(Tensor t, float mem) -> Tensor", _hint)
_define(
    "set_matmul_serialization(Tensor matmul, str mode, int factor, bool keep_precision) -> Tensor",
    _hint,
)
_define("set_overlap_for_input(Tensor t, str mode) -> Tensor", _hint)
_define("set_overlap_for_output(Tensor t, str mode) -> Tensor", _hint)
_define(
    "ipu_print_tensor(Tensor self, str title, int print_gradient, int summarize_threshold, "
    "int edge_items, int max_line_width, int digits, int float_format, str separator, "
    "str open_bracket, str close_bracket) -> Tensor",
    _print,
)
_define(
    "custom_operation(Tensor[] inputs, str name, str domain, int domain_version, int num_outputs, "
    "Tensor[] outputs, str attributes) -> Tensor[]",
    _custom_operation,
)
_define(
    "ctc_beam_search_decoder(Tensor probs, Tensor lengths, int blank, int beam_width, "
    "int top_paths) -> (Tensor, Tensor, Tensor)",
    helpers.ctc_beam_search_decoder,
)
_define(
    "dynamic_slice(Tensor self, int dim, Tensor start, int size, int step) -> Tensor",
    helpers.dynamic_slice,
)
_define(
    "dynamic_update(Tensor self, Tensor src, int dim, Tensor start, int size) -> Tensor",
    helpers.dynamic_update,
)
_define("fps(Tensor src, int[] ptr, float ratio, bool random_start) -> Tensor", helpers.fps)
_define("nearest(Tensor x, Tensor y, Tensor batch_x, Tensor batch_y) -> Tensor", helpers.nearest)
_define(
    "nearest_batch_list(Tensor x, Tensor y, int[] batch_x, int[] batch_y) -> Tensor",
    helpers.nearest,
)
_refuse(
    "call poptorch.for_loop",
    "start_for_loop(Tensor[] inputs) -> ()",
    "end_for_loop(Tensor[] outputs, Tensor[] inputs, int trip_count) -> Tensor[]",
)
_refuse(
    "call poptorch.cond",
    "start_if_block(Tensor condition) -> ()",
    "start_else_block(Tensor[] outputs_true) -> ()",
    "end_if_block(Tensor[] outputs, Tensor condition) -> Tensor[]",
)
_refuse(
    "call poptorch.CPU",
    "call_cpu_op(Tensor[] inputs, str name) -> ()",
    "end_cpu_op(Tensor[] output) -> Tensor[]",
)
_refuse("use the optimizer's param_groups", "optimizer_group(int group, Tensor[] inputs) -> ()")
_refuse(
    "it serves C++ transforms, which need Poplar",
    "set_attribute(str attribute, str key, str value) -> ()",
    "clear_attribute(str attribute, str key) -> ()",
)
