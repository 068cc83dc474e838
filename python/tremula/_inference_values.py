"""ONNX Runtime's wrappers for arrays in the host's memory."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tremula._errors import Code, Error
from tremula._types import Array


def _require_host(device_type: str) -> None:
    if device_type != "cpu":
        raise Error(f"values on device '{device_type}' are not supported", Code.UNSUPPORTED)


class OrtValue:
    def __init__(self, array: Any) -> None:
        self._array: Array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _require_host(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: list[int], element_type: DTypeLike, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, element_type), device_type)

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def update_inplace(self, array: Array) -> None:
        if (array.dtype, array.shape) != (self._array.dtype, self._array.shape):
            given, own = (f"{x.dtype}{list(x.shape)}" for x in (array, self._array))
            raise Error(f"cannot write {given} over {own}")
        self._array[...] = array


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`."""

    def __init__(self) -> None:
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, OrtValue | None] = {}
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        _require_host(device_type)
        self._places[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def _keep(self, results: list[Any]) -> None:
        self._outputs = []
        for place, result in zip(self._places.values(), results, strict=True):
            if place:
                place.update_inplace(result)
            self._outputs.append(place or OrtValue(result))

    def get_outputs(self) -> list[OrtValue]:
        return self._outputs

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
