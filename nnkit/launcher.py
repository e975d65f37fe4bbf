"""Notices an MPI launcher, and has a failure on one rank end the whole job."""

import os
import sys
import time
from functools import partial
from typing import Any

_OUTPUT_SECONDS = 0.2  # for the launcher to pass a traceback on, before it ends the job


def launched_ranks() -> int:
    """As Open MPI, MPICH and its relatives, or Slurm with PMIx give it."""
    if os.environ.get("NNKIT_PARALLEL") == "0":
        return 1
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
    names += ["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ)
    return next((int(os.environ[x]) for x in names if os.environ.get(x, "").isdigit()), 1)


def _end_job(report: Any, *failure: Any) -> None:
    import signal

    mpi = sys.modules.get("mpi4py.MPI")
    has_joined = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    try:
        rank = f"Rank {mpi.COMM_WORLD.rank}" if mpi and has_joined else "A rank"
        print(f"{rank} failed, which ends the job:", file=sys.stderr)
        report(*failure)
        sys.stdout.flush()
        time.sleep(_OUTPUT_SECONDS)
    finally:
        if mpi and has_joined:
            mpi.COMM_WORLD.Abort(1)
        # MPICH lets the others wait for a rank that exits before it joins, unless a signal ends it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def end_job_on_errors() -> None:
    """Called at import, since a rank may fail before it has met the others."""
    if launched_ranks() > 1:
        sys.excepthook = partial(_end_job, sys.excepthook)
