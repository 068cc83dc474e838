"""Graphcore's PopART API: build or load an ONNX model, then run or train it."""

# ruff: noqa: F401, F403

from popart._dataflow import AnchorReturnType, DataFlow, InputSettings
from popart._devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from popart._enums import *
from popart._errors import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from popart._groups import CommGroup, VariableSettings
from popart._logging import Logger, getLogger
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._settings import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)
from popart._tensor_info import (
    DebugContext,
    DebugInfo,
    InputShapeInfo,
    OperatorIdentifier,
    SourceLocation,
    TensorInfo,
    getTensorInfo,
)

__version__ = "3.4.0"
defaultAiOnnxOpset, defaultAiOnnxMlOpset, defaultAiGraphcoreOpset = 10, 1, 1
