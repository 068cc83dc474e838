"""ONNX Runtime's options, and its names for where a model runs."""

import dataclasses
import enum
import warnings
from collections.abc import Sequence
from typing import Any

from tremula._errors import Code, Error

CPU_PROVIDER = "CPUExecutionProvider"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True)
class _Entries:
    """Settings by name. All that Tremula accepts tune ONNX Runtime, and change no result."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)


@dataclasses.dataclass(slots=True)
class SessionOptions(_Entries):
    """Only `intra_op_num_threads` has an effect. Zero means all cores."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> None:
        raise Error("libraries of custom ops are not supported", Code.UNSUPPORTED)

    def _refuse_unmet(self) -> None:
        """Raises for what would leave the caller without a file that it expects."""
        if self.optimized_model_filepath:
            raise Error("`optimized_model_filepath` is not supported", Code.UNSUPPORTED)
        if self.enable_profiling:
            advice = "set TREMULA_PROFILE to a folder instead"
            raise Error(f"`enable_profiling` is not supported: {advice}", Code.UNSUPPORTED)


@dataclasses.dataclass(slots=True)
class RunOptions(_Entries):
    """A run that starts while `terminate` is set fails."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """A session logs nothing at any level."""


def disable_telemetry_events() -> None:
    """Tremula sends none."""


def warn_of_providers(providers: Sequence[Any] | None) -> None:
    """Each is a name, or a name and its options."""
    for provider in providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != CPU_PROVIDER:
            message = f"provider '{name}' is not available; TREMULA_DEVICE chooses the device"
            warnings.warn(message, stacklevel=3)
