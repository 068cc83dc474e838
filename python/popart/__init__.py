"""Graphcore's PopART API: build or load an ONNX model, then run or train it."""

# ruff: noqa: F401, F403

import importlib as _importlib
import typing as _typing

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
from popart._logging import Logger, closePoplarDebugInfo, getLogger, initializePoplarDebugInfo
from popart._names import PREFIXES as _PREFIXES
from popart._optimizers import (
    SGD,
    Adam,
    Adaptive,
    ClipNormSettings,
    ConstSGD,
    Optimizer,
    OptimizerValue,
    OptimizerValueMap,
)
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._settings import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    ExecutionPhaseSettings,
    ExperimentalSettings,
    NumIOTiles,
    ReplicatedCollectivesSettings,
    TensorLocation,
    TensorLocationSettings,
)
from popart._stepio import IStepIO, IWeightsIO, PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.session import InferenceSession, Session, TrainingSession
from popart.tensorinfo import (
    DebugContext,
    DebugInfo,
    InputShapeInfo,
    OperatorIdentifier,
    SourceLocation,
    TensorInfo,
    getTensorInfo,
)
from tremula import __version__ as _release

if _typing.TYPE_CHECKING:
    from popart.builder import Builder

__version__ = "3.4.0"
defaultAiOnnxOpset, defaultAiOnnxMlOpset, defaultAiGraphcoreOpset = 10, 1, 1

# These need the onnx package, which is slow to import and which running a model does not need.
_ON_DEMAND = {
    "AiGraphcoreOpset1": "_opsets",
    "Builder": "builder",
    "GraphTransformer": "_transformer",
    "NumericsReport": "_transformer",
    "getSupportedOperations": "_support",
    "getSupportedOperationsDefinition": "_support",
    "getUnsupportedOperations": "_support",
}
globals().update({f"reserved{key}Prefix": text.__str__ for key, text in _PREFIXES.items()})


def versionString() -> str:
    return f"{__version__} (Tremula {_release})"


def versionNumber() -> tuple[int, ...]:
    return 3, 4, 0


def packageHash() -> str:
    return f"tremula-{_release}"


def __getattr__(name: str) -> _typing.Any:
    if name == "builder":
        return _importlib.import_module("popart.builder")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'popart' has no attribute '{name}'")
    return getattr(_importlib.import_module(f"popart.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_DEMAND]


__all__ = [x for x in __dir__() if not x.startswith("_") and x not in ("session", "tensorinfo")]
