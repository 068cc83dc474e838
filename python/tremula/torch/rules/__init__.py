"""How each ATen op is written in the graph. Ops that are missing here are decomposed by PyTorch."""

from tremula.torch.rules import (  # noqa: F401
    attention,
    creation,
    indexing,
    layers,
    losses,
    pointwise,
    quantisation,
    recurrent,
    reductions,
    regions,
    windows,
)
from tremula.torch.rules.table import RULES

__all__ = ["RULES"]
