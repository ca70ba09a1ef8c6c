import pytest


@pytest.fixture(autouse=True)
def _on_the_simulator(monkeypatch):
    """Many of these kernels are broken on purpose, so none may reach a GPU."""
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.delenv("FLYDSL_SANITIZE", raising=False)
