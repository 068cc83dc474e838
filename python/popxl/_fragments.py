"""Remote loads and stores that run when weights move from or to the host, and not in each run."""

from collections.abc import Iterable
from typing import NamedTuple

from popxl._storage import Storage
from popxl.context import get_current_graph
from popxl.remote_buffer import RemoteBuffer
from popxl.tensor import Tensor
from tremula import _ir
from tremula._session import Session


class _Transfer(NamedTuple):
    buffer: RemoteBuffer
    offset: int
    variable: _ir.Tensor


def _checked_offset(buffer: RemoteBuffer, offset: Tensor | int) -> int:
    graph = get_current_graph()
    if isinstance(offset, Tensor) or graph is not graph.main_graph:
        raise NotImplementedError(
            "a transfer that runs when weights move must be in the main graph, at a fixed offset"
        )
    if not 0 <= offset < buffer.entries:
        raise ValueError(f"offset {offset} is outside the buffer's {buffer.entries} entries")
    return offset


class Fragments:
    def __init__(self) -> None:
        self._loads: list[_Transfer] = []
        self._stores: list[_Transfer] = []

    def add_load(self, buffer: RemoteBuffer, offset: Tensor | int, name: str | None) -> Tensor:
        """The result keeps its value from run to run, so for the core it is a variable."""
        graph, offset = get_current_graph(), _checked_offset(buffer, offset)
        variable = graph._handle.add_variable(buffer.tensor_shape, buffer.tensor_dtype._core)
        self._loads.append(_Transfer(buffer, offset, variable))
        loaded: Tensor = Tensor._new(graph, variable, name or "remote_load_out")
        loaded.meta_shape = tuple(buffer.meta_shape)
        return loaded

    def add_store(self, buffer: RemoteBuffer, offset: Tensor | int, t: Tensor) -> None:
        if t._handle.kind != _ir.Kind.VARIABLE:
            raise NotImplementedError(
                f"{t} does not outlive a run, so it cannot be stored after it"
            )
        self._stores.append(_Transfer(buffer, _checked_offset(buffer, offset), t._handle))

    def after_upload(self, session: Session, written: Iterable[Storage] | None) -> None:
        """`written` is None for all the variables."""
        entries = {(storage.buffer, storage.offset) for storage in written or ()}
        for buffer, offset, variable in self._loads:
            for replica in (
                range(session.replicas) if written is None or (buffer, offset) in entries else ()
            ):
                entry = session.read_variable(buffer._variable(), replica)[offset, ...]
                session.write_variable(variable, entry, replica)

    def before_download(self, session: Session) -> None:
        for buffer, offset, variable in self._stores:
            for replica in range(session.replicas):
                whole = session.read_variable(buffer._variable(), replica)
                whole[offset] = session.read_variable(variable, replica)
                session.write_variable(buffer._variable(), whole, replica)
