"""Overwrites the fields of a whole step in one C call.

No signal handler and no other thread runs within a C call that keeps the GIL. That makes the step
atomic with no lock, and without the system calls that deferring signals would take.
"""

import sys
from collections.abc import Sequence
from itertools import chain, repeat
from operator import attrgetter, call, ne
from typing import TYPE_CHECKING, TypeAlias

from nnkit.autograd.variable import Variable
from nnkit.graph.primitives import Array

if TYPE_CHECKING:
    from nnkit.backends.cpu.plan import Plan

_storage = attrgetter("_data")
_OWN_REFERENCES = 3  # the field, its plan's inputs, and the argument of `getrefcount`


# A plan, its arguments, and the fields that follow them among its inputs and that it writes.
Overwrite: TypeAlias = tuple["Plan", list[Array], Sequence[Variable]]


def overwrite(work: Sequence[Overwrite], counters: Sequence[Variable], counts: list[Array]) -> None:
    """Runs each plan, and gives the `counters` their new `counts`."""
    fields = [field for _, _, own in work for field in own]
    while True:
        runs = [plan.prepared([*given, *map(_storage, own)]) for plan, given, own in work]
        shared = map(ne, map(sys.getrefcount, map(_storage, fields)), repeat(_OWN_REFERENCES))
        counting = map(setattr, counters, repeat("_data"), counts)
        # These are lazy, and `any` drives them. It stops at a shared field; the rest is all falsy.
        if not any(chain(shared, map(call, runs), counting)):
            return
        runs.clear()
        for field in fields:
            field._unshare()
