"""The ops and scopes that a model can use in its `forward`."""

from poptorch._ops.custom import CPU, custom_op, register_custom_op
from poptorch._ops.helpers import (
    NameScope,
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    fps,
    identity_loss,
    ipu_print_tensor,
    nearest,
    nop,
    recomputationCheckpoint,
)
from poptorch._ops.hints import (
    MultiConv,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from tremula.torch.control import cond, for_loop

__all__ = [
    "CPU",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "register_custom_op",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
