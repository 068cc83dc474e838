import pytest


@pytest.fixture(autouse=True)
def _reference_by_default(request, monkeypatch):
    """Import is the same for every back end, and this one needs no C compiler."""
    if "device" not in request.fixturenames:
        monkeypatch.setenv("TREMULA_DEVICE", "reference")
