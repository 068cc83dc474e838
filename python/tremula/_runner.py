"""An ONNX model that takes inputs of any sizes. `tremula/runner.h` documents the calls."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tremula import _core
from tremula._onnx import Model
from tremula._types import Array, dense, dtype_code, dtype_of

Value = Array | list[Array] | None


def _tensor(data: Any) -> tuple[Any, ...]:
    array = dense(data)
    return (dtype_code(array.dtype), array.shape), array


def _given(value: Any, may_be_sequence: bool) -> Any:
    if value is None:
        return None
    if may_be_sequence and isinstance(value, list):
        return list(map(_tensor, value))
    return _tensor(value)


def _array(tensor: Any) -> Array:
    (code, shape), memory = tensor
    return np.ndarray(shape, dtype_of(code), memory)


def _taken(value: Any) -> Value:
    if value is None:
        return None
    return list(map(_array, value)) if isinstance(value, list) else _array(value)


class Runner:
    def __init__(
        self,
        model: Model,
        *,
        device: str | None = None,
        disabled_passes: Iterable[str] = (),
        threads: int = 0,
    ) -> None:
        self.handle = _core.runner_create(model.handle, device, ",".join(disabled_passes), threads)
        # For an input that is declared a tensor, a list holds its elements.
        self._may_be_sequence = [value.dtype is None for value in model.inputs]
        self._output_count = len(model.outputs)

    def run(self, inputs: Sequence[Any]) -> list[Value]:
        given = [_given(*pair) for pair in zip(inputs, self._may_be_sequence, strict=True)]
        return list(map(_taken, _core.runner_run(self.handle, given, self._output_count)))

    @property
    def compilations(self) -> int:
        return int(_core.runner_compilations(self.handle))

    def explain(self) -> str:
        return str(_core.runner_explain(self.handle))
