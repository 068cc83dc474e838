"""Channels between the host and a program."""

from collections.abc import Iterable

from popxl.context import get_main_graph
from popxl.dtypes import dtype as DType
from popxl.tensor import TensorSpec


class Stream:
    """Carries tensors of one shape and type."""

    def __init__(self, shape: Iterable[int], dtype: DType, name: str) -> None:
        graph = get_main_graph()
        self._ir = graph.ir
        self.shape, self.dtype = tuple(map(int, shape)), dtype
        self.spec = TensorSpec(self.shape, dtype)
        self.tensor_id = graph._create_tensor_id(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"


class HostToDeviceStream(Stream):
    """Read by `ops.host_load`, and fed by `Session.run`."""


class DeviceToHostStream(Stream):
    """Written by `ops.host_store`, and returned by `Session.run`."""


def h2d_stream(shape: Iterable[int], dtype: DType, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: DType, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream(shape, dtype, name or "d2h_stream")
