import os
import subprocess
import sys
from pathlib import Path


def run_on(name, features, path, chosen, **environment):
    """Runs some tests with kernels for a lesser processor."""
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path, "-k", chosen],
        env={**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, **environment},
        cwd=Path(__file__).parents[2],
        check=True,
    )
