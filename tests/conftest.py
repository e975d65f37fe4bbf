import os
import signal

import pytest

import nnkit as nn


def pytest_addoption(parser):
    text = "the optional packages are installed: fail on a skip, and run all blocks of the manual"
    parser.addoption("--complete", action="store_true", help=text)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


def _refuse_skip(report, config):
    if report.skipped and config.getoption("complete"):
        report.outcome, report.longrepr = "failed", f"--complete forbids: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache, unless one is chosen."""
    os.environ.setdefault("NNKIT_CACHE", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell starts a background job with Ctrl-C ignored, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    """Wraps a function so that one test covers both ways of running it."""
    return nn.compile if request.param == "compiled" else lambda function: function
