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
