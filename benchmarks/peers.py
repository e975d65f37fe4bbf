"""Imports the peers: PyTorch at its full speed, and the others without their telemetry."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnkit-benchmarks"
_AS_ON_INTEL = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """A file or a folder in the cache, which is written once, and whole or not at all."""
    if not (path := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def _compile(path: Path) -> None:
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=_AS_ON_INTEL, text=True, check=True)


@cache
def import_torch():
    """MKL runs at half speed unless it takes the processor for Intel's. A library that is loaded
    before PyTorch answers that question in its place."""
    ctypes.CDLL(cached("as_on_intel.so", _compile), ctypes.RTLD_GLOBAL)
    import torch

    if torch.backends.mkl.is_available():
        with NamedTemporaryFile("r") as log:
            os.environ["MKL_VERBOSE_OUTPUT_FILE"] = log.name
            with torch.backends.mkl.verbose(torch.backends.mkl.VERBOSE_ON):
                torch.ones(32, 32) @ torch.ones(32, 32)
            del os.environ["MKL_VERBOSE_OUTPUT_FILE"]
            banner = log.readline()
        widest = {"AVX512": "AVX-512", "AVX2": "AVX2"}.get(torch.backends.cpu.get_cpu_capability())
        if widest and widest not in banner:
            raise RuntimeError(
                f"expected MKL to use {widest}, but it reports {banner!r}; call import_torch() "
                "before anything else imports torch"
            )
    return torch


def import_onnxruntime():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def import_openvino():
    sys.modules["openvino_telemetry"] = None  # it then uses its own stub
    import openvino

    return openvino
