"""The native side of the thread pool: the loop that runs a plan, and the loop that helps it.

The caller posts the parts of a step in the helpers' seats, runs the first part itself, and then
takes back any part that is still there. So it never waits for a helper that is asleep or gone.
"""

from llvmlite import ir

from nnkit.backends.cpu.library.lanes import INDEX, Builder, Value, call_llvm
from nnkit.backends.cpu.library.lifting import lifted, native
from nnkit.backends.cpu.library.memory import emit_word, word
from nnkit.backends.cpu.target import is_x86
from nnkit.backends.cpu.tasks import ARRAYS, BUSY, FINISHED, PARTS, SEATS, SPACING, TASK_BYTES

__all__ = ["help_out", "run_tasks"]


def _slot(builder: Builder, board: Value, position: Value) -> Value:
    return builder.gep(builder.inttoptr(board, INDEX.as_pointer()), [position])


@lifted
def _peek(builder: Builder, board: Value, position: Value) -> Value:
    return builder.load_atomic(_slot(builder, board, position), "acquire", 8)


@lifted
def _post(builder: Builder, board: Value, position: Value, value: Value) -> None:
    builder.store_atomic(value, _slot(builder, board, position), "release", 8)


@lifted
def _exchange(builder: Builder, board: Value, position: Value, value: Value) -> Value:
    return builder.atomic_rmw(
        "xchg", _slot(builder, board, position), value, "acq_rel"
    )


@lifted
def _increment(builder: Builder, board: Value, position: Value) -> None:
    builder.atomic_rmw("add", _slot(builder, board, position), INDEX(1), "acq_rel")


@lifted
def _pause(builder: Builder) -> None:
    if is_x86():
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@lifted
def _perform(builder: Builder, task: Value, arrays: Value) -> Value:
    kernel, block, first, last = (emit_word(builder, task, INDEX(n)) for n in range(4))
    function = builder.inttoptr(kernel, ir.FunctionType(INDEX, [INDEX] * 4).as_pointer())
    return builder.call(function, [block, arrays, first, last])


@native
def _serve(board: int, seat: int) -> bool:
    """Performs the task in a seat, if there is one and nobody else takes it first."""
    position = SEATS + seat * SPACING
    task = _exchange(board, position, 0) if _peek(board, position) else 0
    if task:
        _perform(task, word(board, ARRAYS))
        _increment(board, FINISHED)
    return task != 0


@native
def run_tasks(task: int, end: int, arrays: int, board: int) -> int:
    """Returns 0, or the address of the task whose check failed. Without a board, runs alone."""
    helped = board != 0 and _exchange(board, BUSY, 1) == 0
    if helped:
        _post(board, ARRAYS, arrays)
    while task < end:
        parts = word(task, PARTS) if helped else 1
        if parts > 1:
            _post(board, FINISHED, 1)
            for seat in range(1, parts):
                _post(board, SEATS + seat * SPACING, task + seat * TASK_BYTES)
        if _perform(task, arrays):
            break
        if parts > 1:
            for seat in range(1, parts):
                _serve(board, seat)
            while _peek(board, FINISHED) < parts:
                _pause()
        task += parts * TASK_BYTES
    if helped:
        _post(board, BUSY, 0)
    return task if task < end else 0


@native
def help_out(board: int, seat: int, patience: int, _: int) -> int:
    """Serves a seat, and returns once no plan has run for `patience` turns."""
    idle = 0
    while idle < patience:
        idle = 0 if _serve(board, seat) or _peek(board, BUSY) else idle + 1
        _pause()
    return 0
