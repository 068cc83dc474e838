"""How each ATen op is written in the graph. Ops that are missing here are decomposed by PyTorch."""

from poptorch._capture.rules import (  # noqa: F401
    creation,
    indexing,
    layers,
    losses,
    pointwise,
    recurrent,
    reductions,
    windows,
)
from poptorch._capture.rules.table import RULES

__all__ = ["RULES"]
