"""Moving tensors: to and from the host and remote buffers, and between IPUs and tile sets."""

from typing import Any

import numpy as np

from popart._internal.ir import ExecutionContext
from popxl.context import _setting, get_current_context, get_current_graph, get_ir, ipu
from popxl.graph import Graph
from popxl.ops.utils import Operand, add_op, check_in_graph, choice, emit, ints
from popxl.remote_buffer import RemoteBuffer
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Tensor


def _use(stream: Any, kind: type[Stream]) -> str:
    ir = get_ir()
    if not isinstance(stream, kind):
        raise TypeError(f"a {kind.__name__} is needed, not {stream!r}")
    if stream._ir is not ir:
        raise ValueError(f"{stream} belongs to another Ir")
    ir._streams[stream.tensor_id] = stream
    return stream.tensor_id


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """The stream's next tensor."""
    stream = _use(h2d_stream, HostToDeviceStream)
    attrs = {"stream": stream, "dtype": h2d_stream.dtype._core, "shape": ints(h2d_stream.shape)}
    return add_op("HostLoad", [], attrs, [f"{name or stream}_hostload"])[1][0]


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Sends `t` as the stream's next tensor."""
    check_in_graph(get_current_graph(), t=t)
    if (t.shape, t.dtype) != (d2h_stream.shape, d2h_stream.dtype):
        raise ValueError(f"{t} does not have the type and shape of {d2h_stream}")
    add_op("HostStore", [t], {"stream": _use(d2h_stream, DeviceToHostStream)})


def _entry(buffer: RemoteBuffer, offset: Tensor | int) -> tuple[Operand, dict[str, Any]]:
    if buffer._ir is not get_ir():
        raise ValueError(f"remote buffer {buffer.remote_buffer_id} belongs to another Ir")
    return offset if isinstance(offset, Tensor) else np.array(offset), {
        "buffer": buffer._variable().id
    }


def remote_load(
    remote_buffer: RemoteBuffer, offset: Tensor | int, name: str | None = None
) -> Tensor:
    """The entry of the buffer at `offset`."""
    index, attrs = _entry(remote_buffer, offset)
    if get_current_context().execution_context is ExecutionContext.WeightsFromHostFragment:
        return get_ir()._fragments.add_load(remote_buffer, offset, name)
    attrs |= {"dtype": remote_buffer.tensor_dtype._core, "shape": ints(remote_buffer.tensor_shape)}
    (loaded,) = add_op("RemoteLoad", [index], attrs, [name or "remote_load_out"], local=False)[1]
    loaded.meta_shape = tuple(remote_buffer.meta_shape)
    return loaded


def remote_load_(remote_buffer: RemoteBuffer, offset: Tensor | int, t: Tensor) -> Tensor:
    """Writes the entry over `t`."""
    remote_buffer.validate_tensor_matches_buffer(t)
    loaded = remote_load(remote_buffer, offset)
    t.meta_shape, loaded._place = loaded.meta_shape, t._place
    return emit("Assign", t, loaded, in_place=True)


def remote_store(remote_buffer: RemoteBuffer, offset: Tensor | int, t: Tensor) -> None:
    """Makes `t` the entry of the buffer at `offset`."""
    remote_buffer.validate_tensor_matches_buffer(t)
    index, attrs = _entry(remote_buffer, offset)
    if get_current_context().execution_context is ExecutionContext.WeightsToHostFragment:
        return get_ir()._fragments.add_store(remote_buffer, offset, t)
    add_op("RemoteStore", [index, t], attrs, local=False)


def _copy(t: Tensor, name: str, **notes: Any) -> Tensor:
    return add_op("Identity", [t], {}, [name], local=False, notes=notes)[1][0]


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """A copy on another IPU. `source` is needed only if `t` has no place yet."""
    check_in_graph(get_current_graph(), t=t)
    if t._place is None:
        if source is None:
            raise ValueError(f"{t} has no IPU yet, so give the source")
        t._place = source, 0
    with ipu(destination):
        return _copy(t, f"{t.name}_c{destination}", type="IpuCopy", source_ipu=t.ipu)


def io_tile_copy(t: Tensor) -> Tensor:
    """A copy on the other tile set of the same IPU."""
    check_in_graph(get_current_graph(), t=t)
    name = f"{t.name}_iotilecopy"
    if t._place is None:
        return _copy(t, name, type="IoTileCopy")
    with ipu(t.ipu), _setting("io_tile_set", t.tile_set == "compute"):
        return _copy(t, name, type="IoTileCopy")


def remote_code_load(graph: Graph, destination: str) -> None:
    """Checks its arguments and adds nothing: all compiled code is loaded all the time."""
    if graph is get_current_graph():
        raise ValueError(f"{graph} cannot load its own code")
    if (
        choice("destination", destination, ("executable", "compute_buffer", "io_buffer"))
        != "executable"
    ):
        raise NotImplementedError(f"code cannot be loaded to '{destination}', only to 'executable'")


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Prints `t`, or its gradient, each time the op runs, and passes it on."""
    marks = {"separator": separator, "open_bracket": open_bracket, "close_bracket": close_bracket}
    if any(len(mark) != 1 for mark in marks.values()):
        raise ValueError(
            f"the separator and brackets are one character each, not {[*marks.values()]}"
        )
    formats = "auto", "fixed", "scientific", "none"
    attrs: dict[str, Any] = {
        "title": f"print_{t.name}" if title is None else title,
        "print_self": print_self,
        "print_gradient": print_gradient,
        "summarise_threshold": summarise_threshold,
        "edge_items": edge_items,
        "max_line_width": max_line_width,
        "digits": digits,
        "float_format": choice("float_format", float_format, formats),
    }
    attrs |= marks
    return emit("PrintTensor", t, **attrs)
