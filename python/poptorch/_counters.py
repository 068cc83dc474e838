"""The timings of an executor's last call.

A call is timed as a whole and shared evenly among its batches. Inputs and outputs stay in the
host's memory, so their transfers take no time.
"""

import abc

from poptorch._executable import Executable
from poptorch.options import Options
from poptorch.poptorch_core import Error

Latency = tuple[float, float, float]
_NONE = 0.0, 0.0, 0.0


class Counters(abc.ABC):
    _options: Options

    @property
    @abc.abstractmethod
    def _executable(self) -> Executable | None:
        """The last one used."""

    def _seconds(self) -> float:
        """Of the last call; 0 if there was none."""
        started, ended = self._executable.transfers.times if self._executable else (0, 0)
        return max(ended - started, 0)

    def _moments(self) -> tuple[list[float], list[float]]:
        """When each input was taken, and when each output was given."""
        run = self._executable and self._executable.transfers
        if not run or not run.times[1] or run.synthetic:
            return [], []
        replicas, started, span = self._options.replication_factor, run.times[0], self._seconds()
        taken, given = (count // replicas for count in run.counts())
        starts = [started + span * i / taken for i in range(taken)]
        ends = [started + span * (i + 1) / given for i in range(given)]
        return sorted(starts * replicas), sorted(ends * replicas)

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each event and each tensor, the times of its transfers, in seconds."""
        capture = self._executable.capture if self._executable else None
        counts = (len(capture.inputs), len(capture.outputs)) if capture else (0, 0)
        return {
            side + suffix: [list(times) for _ in range(max(count, 1))]
            for side, count, times in zip(("input", "output"), counts, self._moments(), strict=True)
            for suffix in ("", "_complete")
        }

    def getLatency(self) -> Latency:
        """The least, greatest and mean time from taking an input to giving its output."""
        ends = set(self._moments()[1])
        if not ends:
            return _NONE
        each = self._seconds() / len(ends)
        return each, each, each

    getComputeLatency = getLatency

    def getHostIpuLatency(self) -> Latency:
        return _NONE

    getIpuHostLatency = getHostIpuLatency

    def cycleCount(self) -> int:
        """The length of the last call in nanoseconds: the cycles of a 1 GHz clock."""
        run = self._executable
        if not (
            run and self._seconds() and run.program.settings.instrumentWithHardwareCycleCounter
        ):
            raise Error("cycleCount needs Options.logCycleCount(True), and a call of the model")
        return round(self._seconds() * 1e9)
