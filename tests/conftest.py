import os
from pathlib import Path

import pytest

DEVICES = ["cuda"] if os.getenv("TREMULA_DEVICE") == "cuda" else ["reference", "cpu"]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Runs a test once on each back end of the CPU, or on the GPU if TREMULA_DEVICE asks for it."""
    monkeypatch.setenv("TREMULA_DEVICE", request.param)
    return request.param


@pytest.fixture
def reference(monkeypatch):
    """Runs a test on the reference back end alone."""
    monkeypatch.setenv("TREMULA_DEVICE", "reference")


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    """Runs a test on the CPU, with neither a C compiler nor a kernel in the cache."""
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("CC", "/no/such/compiler")
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(tmp_path))


@pytest.fixture(params=["", "avx2", "portable"])
def each_instruction_set(request, monkeypatch):
    monkeypatch.setenv("TREMULA_DEVICE", "cpu")
    monkeypatch.setenv("TREMULA_NUM_THREADS", "3")
    if request.param == "avx2" and "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("TREMULA_CPU_ISA", request.param)
