"""Views of the core's graphs, under PopART's names."""

# ruff: noqa: F401

from popart import (
    AdamMode,
    CollectiveOperator,
    CommGroup,
    CommGroupType,
    DataType,
    DebugContext,
    DebugInfo,
    InitType,
    OperatorIdentifier,
    ReplicatedTensorSharding,
    SourceLocation,
    TensorInfo,
    TensorLocation,
    TensorStorage,
    TileSet,
)
from popart._internal.ir import op, patterns, view
from popart._internal.ir._gradients import BwdGraphInfo, ExpectedConnection, ExpectedConnectionType
from popart._internal.ir.views import (
    ExecutionContext,
    Graph,
    GraphId,
    Ir,
    Op,
    Tensor,
    TensorType,
    TopoCons,
)
