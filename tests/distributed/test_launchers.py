"""A process finds its place in a job, whatever started it."""

import os
import subprocess
import sys

import pytest

import popdist
import popdist.poptorch
import poptorch
from distributed.test_processes import ONE_MACHINE, needs_mpi
from tremula import Error

SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2"
PLACE = """import popdist as p, sys
sys.stdout.write(f"{p.getInstanceIndex()} {p.getNumInstances()} {p.getLocalInstanceIndex()}\\n")"""


def export(monkeypatch, assignments):
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    "variables, place",
    [
        (SBATCH, (0, 1, 0)),
        (f"{SBATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8", (0, 1, 0)),
        ("RANK=private", (0, 1, 0)),
        (SRUN, (3, 4, 1)),
        (f"{SRUN} PMIX_RANK=3", (3, 4, 1)),
        (f"{SBATCH} SLURM_STEP_ID=2", (0, 8, 0)),
        (OPEN_MPI, (5, 6, 2)),
        (f"{SRUN} {OPEN_MPI}", (5, 6, 2)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2", (5, 6, 2)),
        ("MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_LOCAL_RANK=2", (5, 6, 2)),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=2", (5, 6, 2)),
        ("FLUX_TASK_RANK=5 FLUX_JOB_SIZE=6 FLUX_TASK_LOCAL_ID=2", (5, 6, 2)),
        (f"{SRUN} TORCHELASTIC_RUN_ID=a RANK=5 WORLD_SIZE=6 LOCAL_RANK=2", (5, 6, 2)),
    ],
)
def test_the_place_comes_from_the_innermost_launcher(monkeypatch, variables, place):
    export(monkeypatch, variables)
    found = popdist.getInstanceIndex(), popdist.getNumInstances(), popdist.getLocalInstanceIndex()
    assert found == place
    assert popdist.isPopdistEnvSet() == (place[1] > 1)
    for options in (poptorch.Options(), popdist.poptorch.Options()):
        assert (options.Distributed.processId, options.Distributed.numProcesses) == place[:2]


@pytest.mark.parametrize(
    "variables, message",
    [
        ("PMI_RANK=one PMI_SIZE=2", "PMI_RANK must be a whole number"),
        ("PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is 2, but PMI_SIZE is only 2"),
    ],
)
def test_a_place_that_cannot_be_is_refused(monkeypatch, variables, message):
    export(monkeypatch, variables)
    with pytest.raises(Error, match=message):
        popdist.getNumInstances()


@needs_mpi
def test_processes_that_mpi_does_not_join_do_not_train_alone(monkeypatch):
    export(monkeypatch, "RANK=0 WORLD_SIZE=2")
    command = [sys.executable, "-c", "import popdist; popdist.init()"]
    ended = subprocess.run(command, env=os.environ | ONE_MACHINE, capture_output=True, text=True)
    assert "RANK makes this process 0 of 2, but to MPI it is 0 of 1" in ended.stderr


@needs_mpi
def test_mpi_tells_what_a_pmix_launcher_does_not():
    hiding = [f"--unset=OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK")]
    command = ["mpirun", "--timeout", "300", "-n", "2", "env", *hiding, sys.executable, "-c", PLACE]
    ended = subprocess.run(command, env=os.environ | ONE_MACHINE, capture_output=True, text=True)
    assert sorted(ended.stdout.splitlines()) == ["0 2 0", "1 2 1"], ended.stderr


def test_unknown_keywords_are_refused():
    with pytest.raises(TypeError, match="replicas"):
        popdist.poptorch.Options(replicas=2)
