import pytest


@pytest.fixture
def plain(monkeypatch):
    """Compiles no kernel, here or in a child process: for tests that are not about compiling."""
    monkeypatch.setenv("NNKIT_JIT", "0")
