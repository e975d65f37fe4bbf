import pytest


@pytest.fixture(autouse=True)
def _plain_numpy(request, monkeypatch):
    """Each kernel takes a while to compile, so only the tests that ask for them use any."""
    if "kernels" not in request.fixturenames:
        monkeypatch.setenv("NNKIT_JIT", "0")


@pytest.fixture
def kernels():
    pass
