import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popart
import popdist
import popxl

JOBS = str(Path(__file__).with_name("jobs.py"))
ONE_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}
needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")), reason="needs MPI"
)
pytestmark = pytest.mark.usefixtures("reference")


def launch(job, folder, **variables):
    command = ["mpirun", "--timeout", "300", "-n", "2", sys.executable, JOBS, job, folder]
    environment = os.environ | ONE_MACHINE | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def results(job, folder, **variables):
    ended = launch(job, folder, **variables)
    assert ended.returncode == 0, ended.stderr
    return [dict(np.load(folder / f"{process}.npz")) for process in range(2)]


@needs_mpi
def test_two_processes_match_two_replicas_and_twice_the_batch(tmp_path, monkeypatch):
    first, second = results("train", tmp_path, TREMULA_DEVICE="cpu")
    train = runpy.run_path(JOBS)["train"]
    whole = train()
    monkeypatch.setenv("POPDIST_NUM_LOCAL_REPLICAS", "2")
    replicated = train()
    assert whole.keys() == {"poptorch", "popart", "popxl", "sharded"}
    for name, expected in whole.items():
        assert_array_equal(first[name], second[name], name)
        assert_allclose(first[name], expected, atol=1e-5, err_msg=name)
        assert_allclose(replicated[name], expected, atol=1e-5, err_msg=name)


@needs_mpi
def test_groups_within_and_across_processes(tmp_path):
    for process, found in enumerate(
        results("collectives", tmp_path, POPDIST_NUM_LOCAL_REPLICAS="2")
    ):
        assert {name: x.ravel().tolist() for name, x in found.items()} == {
            "sum": [1111] * 4,
            "max": [1000] * 4,
            "near": [11, 11, 1100, 1100],
            "far": [101, 1010] * 2,
            "gather": [1, 100, 10, 1000] * 2,
            "only": [7 * process],
        }


@needs_mpi
@pytest.mark.parametrize(
    "job, message", [("raises", "this process has bad data"), ("leaves", "process 1 has ended")]
)
def test_a_process_that_stops_ends_the_job(job, message, tmp_path):
    ended = launch(job, tmp_path)
    assert ended.returncode == 1
    assert message in ended.stderr


def test_a_program_alone_is_one_instance():
    popdist.init()
    assert popdist.isBackendInitialized() and not popdist.isPopdistEnvSet()
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (0, 1)
    assert popdist.getNumTotalReplicas() == 1
    assert popdist.execute_on_instances({0}, max, 1, 2) == 2
    with pytest.raises(ValueError, match="none is 1"):
        popdist.execute_on_instances({1}, max, 1, 2)


def test_a_bad_count_of_replicas_is_named(monkeypatch):
    monkeypatch.setenv("POPDIST_NUM_LOCAL_REPLICAS", "two")
    with pytest.raises(ValueError, match="POPDIST_NUM_LOCAL_REPLICAS"):
        popdist.getNumLocalReplicas()


def test_options_for_several_processes_need_them():
    ir = popxl.Ir()
    options = ir._pb_ir.getSessionOptions()
    options.enableDistributedReplicatedGraphs, options.globalReplicationFactor = True, 2
    with pytest.raises(popart.popart_exception, match="mpirun -n 2"):
        popxl.Session(ir)
