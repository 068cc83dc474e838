"""What the launcher of a job tells each process through its environment."""

import os
from typing import NamedTuple

from tremula._errors import Code, Error


class Launch(NamedTuple):
    """None stands for what the launcher does not say."""

    variable: str  # The one that holds `process`.
    process: int
    processes: int | None
    local_process: int | None


class _Launcher(NamedTuple):
    """Names of variables. The launcher is at work if `process` and `sign` are set."""

    process: str
    processes: str = ""
    local_process: str = ""
    sign: str = ""


# One launcher may start another, whose processes then see the variables of both. So those that
# start others, and those that give no count, come later.
_LAUNCHERS = [
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", sign="TORCHELASTIC_RUN_ID"),  # torchrun
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", sign="PMI_SIZE"),  # MPICH, Intel MPI
    _Launcher("PMI_ID", "", "MPI_LOCALRANKID", sign="PMI_PORT"),  # The same, over a port
    _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),  # jsrun
    _Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", sign="SLURM_STEP_NUM_TASKS"),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    _Launcher("PALS_RANKID", "", "PALS_LOCAL_RANKID"),  # HPE Cray
    _Launcher("PMIX_RANK"),
    _Launcher("PMI_RANK"),
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK", sign="WORLD_SIZE"),  # Kubeflow and the like
]
# Slurm gives the numbers from here up to steps that are no job's, such as the shell of `salloc`.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def _number(variable: str) -> int | None:
    text = os.getenv(variable, "").strip()
    if text and not text.isdecimal():
        raise Error(f"{variable} must be a whole number, not {text!r}", Code.SYSTEM)
    return int(text) if text else None


def _is_slurm_task() -> bool:
    """The script of `sbatch` is told that it is task 0 of SLURM_NTASKS too, but it runs once."""
    step = os.getenv("SLURM_STEP_ID", "")
    if step:
        return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return bool(_number("SLURM_STEP_NUM_TASKS") or _number("SLURM_PROCID"))


def find_launch() -> Launch | None:
    """None for a process that was started by itself."""
    for names in _LAUNCHERS:
        if names.sign and not os.getenv(names.sign):
            continue
        if names.process == "SLURM_PROCID" and not _is_slurm_task():
            continue
        if (process := _number(names.process)) is None:
            continue
        processes = _number(names.processes)
        if processes is not None and process >= processes:
            message = f"{names.process} is {process}, but {names.processes} is only {processes}"
            raise Error(message, Code.SYSTEM)
        return Launch(names.process, process, processes, _number(names.local_process))
    return None
