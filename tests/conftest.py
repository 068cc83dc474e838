import os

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
