import pytest


@pytest.fixture(autouse=True)
def _on_the_reference_back_end(request, monkeypatch):
    if "device" not in request.fixturenames:
        monkeypatch.setenv("TREMULA_DEVICE", "reference")
