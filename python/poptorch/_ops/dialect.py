"""The IPU's words that a model may use, and PopTorch's advice in errors."""

import torch

from tremula.torch.dialect import Dialect

POPTORCH = Dialect(
    devices=("ipu",),
    calls={torch.Tensor.ipu: lambda x, *args, **kwargs: x},  # type: ignore[attr-defined]
    slices_wrap=True,
    has_fixed_lengths=True,
    for_unsupported_op="run it on the host with poptorch.CPU",
    for_loop="use poptorch.for_loop",
    for_data_dependence="torch.where, poptorch.cond or poptorch.dynamic_slice",
)
