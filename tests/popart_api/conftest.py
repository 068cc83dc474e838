import pytest


@pytest.fixture(autouse=True)
def reference_unless_asked(request, monkeypatch):
    """The front end is the same on each back end, and the reference one needs no compiling."""
    if "device" not in request.fixturenames:
        monkeypatch.setenv("TREMULA_DEVICE", "reference")
