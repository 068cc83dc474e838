import pytest


@pytest.fixture(params=["reference", "cpu"])
def device(request, monkeypatch):
    """Runs a test once on each back end."""
    monkeypatch.setenv("TREMULA_DEVICE", request.param)
    return request.param


@pytest.fixture
def reference(monkeypatch):
    """Runs a test on the reference back end alone."""
    monkeypatch.setenv("TREMULA_DEVICE", "reference")
