"""Execution strategies: which logical IPU each block of a model is placed on.

One device stands in for all IPUs, so a strategy is checked and recorded, and changes no result.
"""

from collections.abc import Iterable
from typing import Any, Self

from poptorch._utils import require
from poptorch.enums import AutoStage, Liveness


class Stage:
    """Blocks that share an IPU."""

    def __init__(self, *block_ids: str) -> None:
        require(all(isinstance(b, str) for b in block_ids), f"{block_ids} are not all strings")
        self.blocks = block_ids
        self._ipu: int | None = None

    def ipu(self, ipu: int) -> Self:
        require(isinstance(ipu, int), f"an IPU is named by an integer, not by {ipu!r}")
        self._ipu = ipu
        return self


class Phase:
    """Stages that run side by side, or the blocks of one stage."""

    def __init__(self, *arg: Any) -> None:
        self.stages = list(arg) if all(isinstance(x, Stage) for x in arg) else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        count = len(self.stages)
        require(len(ipus) == count, f"{len(ipus)} IPUs were given for {count} stages")
        for position, stage in enumerate(self.stages):
            stage.ipu(ipus[position])


class _IExecutionStrategy:
    def __init__(self, stages: Iterable[Stage], **settings: Any) -> None:
        self._stages = list(stages)
        self._settings = settings
        self._auto_stage = AutoStage.SameAsIpu
        blocks = [block for stage in self._stages for block in stage.blocks]
        repeated = {block for block in blocks if blocks.count(block) > 1}
        require(not repeated, f"blocks {sorted(repeated)} are in several stages")

    def stage(self, block_id: str) -> Stage:
        found = [stage for stage in self._stages if block_id in stage.blocks]
        known = [block for stage in self._stages for block in stage.blocks]
        require(found, f"block {block_id!r} is not in the execution strategy, which has {known}")
        return found[0]

    def backendOptions(self) -> dict[str, Any]:
        return dict(self._settings)

    def _place(self, block_id: str, asked: int | None, position: int) -> int:
        """The IPU of the block that is the model's `position`th, and that asked for one or not."""
        if self._stages:
            stage = self.stage(block_id)
            return next(x for x in (stage._ipu, asked, self._stages.index(stage)) if x is not None)
        require(
            asked is not None or self._auto_stage == AutoStage.AutoIncrement,
            f"block {block_id!r} needs an ipu_id, or a stage in the execution strategy",
        )
        return position if asked is None else asked


def _as_stage(value: Any) -> Stage:
    if isinstance(value, Stage):
        return value
    return Stage(value) if isinstance(value, str) else Stage(*value)


class PipelinedExecution(_IExecutionStrategy):
    """Takes an AutoStage, or stages: each a Stage, a block's name or a list of names."""

    _MODE = 0

    def __init__(self, *args: Any) -> None:
        automatic = len(args) == 1 and isinstance(args[0], AutoStage)
        super().__init__([] if automatic else map(_as_stage, args), execution_mode=self._MODE)
        if automatic:
            self._auto_stage = args[0]


class ShardedExecution(PipelinedExecution):
    _MODE = 1


class _IPhasedExecution(_IExecutionStrategy):
    _SERIAL = False

    def __init__(self, *phases: Any) -> None:
        require(phases, "phased execution needs its phases listed")
        self._phases = [
            x if isinstance(x, Phase) else Phase(*x) if isinstance(x, list) else Phase(x)
            for x in phases
        ]
        super().__init__(
            (stage for phase in self._phases for stage in phase.stages),
            execution_mode=2,
            separate_backward_phase=False,
            tensors_liveness=Liveness.AlwaysLive.value,
            serial_phases_execution=self._SERIAL,
        )

    def phase(self, phase: int) -> Phase:
        require(phase in range(len(self._phases)), f"there is no phase {phase!r}")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        require(isinstance(use, bool), f"expected a bool, not {use!r}")
        self._settings["separate_backward_phase"] = use
        return self


class ParallelPhasedExecution(_IPhasedExecution):
    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        require(isinstance(off_chip, bool), f"expected a bool, not {off_chip!r}")
        self._settings["tensors_liveness"] = int(off_chip)
        return self


class SerialPhasedExecution(_IPhasedExecution):
    _SERIAL = True

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        require(isinstance(liveness, Liveness), f"expected a Liveness, not {liveness!r}")
        self._settings["tensors_liveness"] = liveness.value
        return self
