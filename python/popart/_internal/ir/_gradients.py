"""Records of how a gradient graph connects to its forward graph, by ids."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection(NamedTuple):
    fwdId: str
    type: ExpectedConnectionType


class BwdGraphInfo(NamedTuple):
    bwdGraphId: str
    expectedInputs: Sequence[ExpectedConnection]
    expectedOutputs: Sequence[ExpectedConnection]
