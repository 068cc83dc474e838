"""The processes of a job that a launcher started, and the transport between them.

Before each exchange the processes compare what they are about to do, and ending counts as an
exchange. So one that ends early, or runs another program, is an error and not a hang.
"""

import atexit
import enum
import functools
import os
import sys
from typing import Any

import numpy as np

from tremula._errors import Code, Error
from tremula._launchers import find_launch
from tremula._types import Array

# MPI counts elements in 32 bits.
_PIECE_BYTES = 1 << 30


def place() -> tuple[int, int]:
    """This process's index, and the count. It starts MPI only if the launcher gives no count."""
    launch = find_launch()
    if not launch:
        return 0, 1
    return launch.process, launch.processes or transport().processes


def announced_local_index() -> int | None:
    launch = find_launch()
    return launch.local_process if launch else None


def local_index() -> int:
    """Among the processes on this machine. It starts MPI only if the launcher does not say."""
    if (announced := announced_local_index()) is not None:
        return announced
    return transport().local_process if place()[1] > 1 else 0


class _Step(enum.IntEnum):
    END = 0
    BARRIER = 1
    BROADCAST = 2
    GATHER = 3
    SUM = 4


def _describe(step: int, size: int) -> str:
    name = _Step(step).name.lower()
    return "has ended" if step == _Step.END else f"is at a {name} of {size} bytes"


class Transport:
    """`gather` and `add` are those of the C API's `trm_transport`."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            advice = "several processes need an MPI library and `pip install tremula[mpi]`"
            raise Error(f"{advice}: {error}", Code.UNSUPPORTED) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD.Dup()
        self.process, self.processes = self._world.rank, self._world.size
        self._require_all_processes()
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_process = machine.rank
        machine.Free()
        self._steps = np.zeros((self.processes, 2), np.int64)
        self._pid, self._report = os.getpid(), sys.excepthook
        sys.excepthook = self._fail
        atexit.register(self._end)

    def _require_all_processes(self) -> None:
        """An MPI library that does not know the launcher makes each process a job of its own."""
        launch = find_launch()
        if not launch:
            return
        if (launch.process, launch.processes or self.processes) != (self.process, self.processes):
            count = f" of {launch.processes}" if launch.processes else ""
            raise Error(
                f"{launch.variable} makes this process {launch.process}{count}, but to MPI it is "
                f"{self.process} of {self.processes}: start the job with the `mpirun` of the MPI "
                "library that mpi4py uses, or with `srun --mpi=pmix`",
                Code.SYSTEM,
            )

    def _is_running(self) -> bool:
        return os.getpid() == self._pid and not self._mpi.Is_finalized()

    def _fail(self, *exception: Any) -> None:
        self._report(*exception)
        if self._is_running():
            self._abort()

    def _abort(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self._mpi.COMM_WORLD.Abort(1)

    def _end(self) -> None:
        try:
            if self._is_running():
                self._agree(_Step.END)
        except Error as error:
            print(f"tremula: {error}", file=sys.stderr)
            self._abort()

    def _agree(self, step: _Step, size: int = 0) -> None:
        self._steps[self.process] = step, size
        self._world.Allgather(self._mpi.IN_PLACE, self._steps)
        for other, theirs in enumerate(self._steps.tolist()):
            if theirs != [step, size]:
                raise Error(
                    f"process {self.process} {_describe(step, size)}, but process {other} "
                    f"{_describe(*theirs)}: all must run the same model for as many steps",
                    Code.SYSTEM,
                )

    def _pieces(self, step: _Step, data: memoryview | Array) -> list[Array]:
        flat = np.frombuffer(data, np.uint8)
        self._agree(step, flat.size)
        return [flat[at : at + _PIECE_BYTES] for at in range(0, flat.size, _PIECE_BYTES)]

    def barrier(self) -> None:
        self._agree(_Step.BARRIER)

    def broadcast(self, data: Array, root: int) -> None:
        """Overwrites a row-major array with that of process `root`."""
        for piece in self._pieces(_Step.BROADCAST, data.reshape(-1).view(np.uint8)):
            self._world.Bcast(piece, root)

    def add(self, data: memoryview) -> None:
        for piece in self._pieces(_Step.SUM, data):
            self._world.Allreduce(self._mpi.IN_PLACE, piece.view(np.float32))

    def gather(self, data: memoryview) -> None:
        shares = np.frombuffer(data, np.uint8).reshape(self.processes, -1)
        if shares.size > _PIECE_BYTES:
            for root, share in enumerate(shares):
                self.broadcast(share, root)
        else:
            self._agree(_Step.GATHER, shares.size)
            self._world.Allgather(self._mpi.IN_PLACE, shares)


@functools.cache
def transport() -> Transport:
    """Starts MPI. From then on an exception that nothing catches ends the whole job."""
    return Transport()


def join(first: int, local: int, total: int) -> Transport | None:
    """For a process that has `local` of `total` replicas from `first` on. None if it has all."""
    if local == total:
        return None
    process, processes = place()
    if (first, total) != (process * local, processes * local):
        raise Error(
            f"the options give this process {local} of {total} replicas, from number {first}, but "
            f"it is process {process} of {processes}: start it with `mpirun -n {total // local}`"
        )
    return transport()
