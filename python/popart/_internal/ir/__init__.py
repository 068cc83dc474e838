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
from popart._internal.ir import op
from popart._internal.ir.views import ExecutionContext, Graph, Ir, Op, Tensor, TensorType
