"""The native side of the thread pool: the loop that runs a plan, and the loop that helps it.

The caller posts the parts of a step in the helpers' seats, runs the first part itself, and then
takes back any part that is still there. So it never waits for a helper that is asleep or gone.
"""

from llvmlite import ir

from nnkit.backends.cpu.llvm.intrinsics import lifted, native
from nnkit.backends.cpu.llvm.memory import (
    ARRAY_DATA,
    address,
    data_of,
    emit_word,
    new_band,
    set_word,
    word,
)
from nnkit.backends.cpu.llvm.vectors import INDEX, LANE_INDEX, Builder, Value, call_llvm
from nnkit.backends.cpu.target import is_x86
from nnkit.backends.cpu.tasks import (
    ACQUIRE,
    ALARM,
    ARRAYS,
    ASLEEP,
    BUSY,
    PARTS,
    RELEASE,
    SEAT_WORDS,
    TASK_BYTES,
)

__all__ = ["help_out", "run_tasks", "run_turns"]

_LIST_SIZE = object.__basicsize__  # a list's header is followed by its size, then by its items
_FREE, _TAKEN = 0, 1  # any other value in a seat is a task's address


def _slot(builder: Builder, board: Value, position: Value) -> Value:
    return builder.gep(builder.inttoptr(board, INDEX.as_pointer()), [position])


@lifted
def _peek(builder: Builder, board: Value, position: Value) -> Value:
    return builder.load_atomic(_slot(builder, board, position), "acquire", 8)


@lifted
def _post(builder: Builder, board: Value, position: Value, value: Value) -> None:
    builder.store_atomic(value, _slot(builder, board, position), "release", 8)


@lifted
def _replace(builder: Builder, board: Value, position: Value, old: Value, new: Value) -> Value:
    """Whether the word held `old`, in which case it now holds `new`."""
    outcome = builder.cmpxchg(_slot(builder, board, position), old, new, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(outcome, 1), INDEX)


@lifted
def _pause(builder: Builder) -> None:
    if is_x86():
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@lifted
def _perform(builder: Builder, task: Value, arrays: Value) -> Value:
    kernel, block, first, last = (emit_word(builder, task, INDEX(n)) for n in range(4))
    function = builder.inttoptr(kernel, ir.FunctionType(INDEX, [INDEX] * 4).as_pointer())
    return builder.call(function, [block, arrays, first, last])


@lifted
def _use_lock(builder: Builder, function: Value, lock: Value) -> None:
    """Acquiring takes a flag, to wait; releasing ignores it."""
    signature = ir.FunctionType(ir.VoidType(), [INDEX, LANE_INDEX])
    builder.call(builder.inttoptr(function, signature.as_pointer()), [lock, LANE_INDEX(1)])


@native
def _offer(board: int, seat: int, task: int, arrays: int) -> None:
    _post(board, seat + ARRAYS, arrays)
    _post(board, seat, task)
    if _peek(board, seat + ASLEEP) and _replace(board, seat + ASLEEP, 1, 0):
        _use_lock(word(board, RELEASE), word(board, seat + ALARM))


@native
def _serve(board: int, seat: int) -> bool:
    """Performs the task in a seat, if there is one and nobody else takes it first."""
    task = _peek(board, seat)
    if task > _TAKEN and _replace(board, seat, task, _TAKEN):
        _perform(task, word(board, seat + ARRAYS))
        _post(board, seat, _FREE)
        return True
    return False


@native
def run_tasks(array_list: int, _1: int, _2: int, _3: int) -> int:
    """Runs the tasks that the list's last array points to: their start, their end, and a board.

    Returns 0, or the address of the task whose check failed. Without a board, it runs alone.
    """
    count, arrays = word(array_list + _LIST_SIZE, 0), word(array_list + _LIST_SIZE, 1)
    orders = data_of(word(arrays, count - 1))
    task, end, board = word(orders, 0), word(orders, 1), word(orders, 2)
    helped = board != 0 and _replace(board, BUSY, 0, 1) != 0
    while task < end:
        parts = word(task, PARTS) if helped else 1
        for part in range(1, parts):
            _offer(board, part * SEAT_WORDS, task + part * TASK_BYTES, arrays)
        if _perform(task, arrays):
            break
        for part in range(1, parts):
            _serve(board, part * SEAT_WORDS)
        for part in range(1, parts):
            while _peek(board, part * SEAT_WORDS) != _FREE:
                _pause()
        task += parts * TASK_BYTES
    if helped:
        _post(board, BUSY, 0)
    return task if task < end else 0


@native
def run_turns(block: int, arrays: int, first: int, last: int) -> int:
    """Runs a body's tasks, turn after turn. Its arrays are stand-ins that hold only an address.

    The block has the body; how many arrays change and how many stay; those that stay; the turns.
    """
    changing, staying = word(block, 2), word(block, 3)
    addresses, stand_ins = new_band(), new_band()
    for slot in range(changing + staying):
        set_word(stand_ins, slot, addresses + 8 * slot - ARRAY_DATA)
    for slot in range(staying):
        at = 4 + 2 * slot
        found = word(block, at + 1) if word(block, at) < 0 else address(arrays, block, at)
        set_word(addresses, changing + slot, found)
    for turn in range(first, last):
        for slot in range(changing):
            at = 4 + 2 * (staying + turn * changing + slot)
            set_word(addresses, slot, address(arrays, block, at))
        for task in range(word(block, 0), word(block, 1), TASK_BYTES):
            _perform(task, stand_ins)
    return 0


@native
def help_out(board: int, part: int, patience: int, _: int) -> int:
    """Serves a seat for good, and sleeps whenever no plan has run for `patience` turns."""
    seat = part * SEAT_WORDS
    while board:
        _use_lock(word(board, ACQUIRE), word(board, seat + ALARM))  # a new lock is free
        idle = 0
        while idle < patience or _peek(board, BUSY):
            idle = 0 if _serve(board, seat) else idle + 1
            _pause()
        _post(board, seat + ASLEEP, 1)
    return 0
