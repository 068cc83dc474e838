"""Tremula, a whole-graph compiler and runtime for neural networks.

Programs use it through `popart`, `popxl`, `poptorch` or `torch.compile`. For ONNX files it has the
names of ONNX Runtime: `import tremula as onnxruntime`.
"""

from tremula import _core
from tremula._errors import Code, Error
from tremula._export import export, load_weights
from tremula._inference import InferenceSession, NodeArg
from tremula._inference_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from tremula._inference_values import IOBinding, OrtValue

__all__ = [
    "Code",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "export",
    "get_available_providers",
    "get_device",
    "load_weights",
    "set_default_logger_severity",
]
__version__: str = _core.version()
