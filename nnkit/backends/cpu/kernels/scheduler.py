"""The native side of the thread pool: the loop that runs a plan, and the loop that helps it.

The caller posts the parts of a step in the helpers' seats, runs the first part itself, and then
takes back any part that is still there. So it never waits for a helper that is asleep or gone.
"""

from llvmlite import ir

from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import (
    ARRAY_DATA,
    address,
    data_of,
    emit_load_i64,
    load_i64,
    new_band,
    store_i64,
)
from nnkit.backends.cpu.llvm.vectors import INDEX, LANE_INDEX, Builder, Value, call_llvm
from nnkit.backends.cpu.target import is_x86
from nnkit.backends.cpu.tasks import (
    ACQUIRE,
    ARRAYS,
    ASLEEP,
    BUSY,
    LOCK,
    MAILBOX_WORDS,
    PARTS,
    RELEASE,
    TASK_BYTES,
)

__all__ = ["run_tasks", "run_turns", "worker_loop"]

_LIST_SIZE = object.__basicsize__  # a list's header is followed by its size, then by its items
_FREE, _TAKEN = 0, 1  # any other value in a seat is a task's address


def _slot(builder: Builder, mailboxes: Value, position: Value) -> Value:
    return builder.gep(builder.inttoptr(mailboxes, INDEX.as_pointer()), [position])


@intrinsic
def _peek(builder: Builder, mailboxes: Value, position: Value) -> Value:
    return builder.load_atomic(_slot(builder, mailboxes, position), "acquire", 8)


@intrinsic
def _post(builder: Builder, mailboxes: Value, position: Value, value: Value) -> None:
    builder.store_atomic(value, _slot(builder, mailboxes, position), "release", 8)


@intrinsic
def _replace(builder: Builder, mailboxes: Value, position: Value, old: Value, new: Value) -> Value:
    """Whether the word held `old`, in which case it now holds `new`."""
    outcome = builder.cmpxchg(_slot(builder, mailboxes, position), old, new, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(outcome, 1), INDEX)


@intrinsic
def _pause(builder: Builder) -> None:
    if is_x86():
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


@intrinsic
def _run_task(builder: Builder, task: Value, arrays: Value) -> Value:
    kernel, args, first, last = (emit_load_i64(builder, task, INDEX(n)) for n in range(4))
    function = builder.inttoptr(kernel, ir.FunctionType(INDEX, [INDEX] * 4).as_pointer())
    return builder.call(function, [args, arrays, first, last])


@intrinsic
def _use_lock(builder: Builder, function: Value, lock: Value) -> None:
    """Acquiring takes a flag, to wait; releasing ignores it."""
    signature = ir.FunctionType(ir.VoidType(), [INDEX, LANE_INDEX])
    builder.call(builder.inttoptr(function, signature.as_pointer()), [lock, LANE_INDEX(1)])


@inlined
def _offer(mailboxes: int, mailbox: int, task: int, arrays: int) -> None:
    _post(mailboxes, mailbox + ARRAYS, arrays)
    _post(mailboxes, mailbox, task)
    if _peek(mailboxes, mailbox + ASLEEP) and _replace(mailboxes, mailbox + ASLEEP, 1, 0):
        _use_lock(load_i64(mailboxes, RELEASE), load_i64(mailboxes, mailbox + LOCK))


@inlined
def _serve(mailboxes: int, mailbox: int) -> bool:
    """Performs the task in a seat, if there is one and nobody else takes it first."""
    task = _peek(mailboxes, mailbox)
    if task > _TAKEN and _replace(mailboxes, mailbox, task, _TAKEN):
        _run_task(task, load_i64(mailboxes, mailbox + ARRAYS))
        _post(mailboxes, mailbox, _FREE)
        return True
    return False


@inlined
def run_tasks(array_list: int, _1: int, _2: int, _3: int) -> int:
    """Runs the tasks that the list's last array points to: their start, their end, and a mailboxes.

    Returns 0, or the address of the task whose check failed. Without a mailboxes, it runs alone.
    """
    count, arrays = load_i64(array_list + _LIST_SIZE, 0), load_i64(array_list + _LIST_SIZE, 1)
    orders = data_of(load_i64(arrays, count - 1))
    task, end, mailboxes = load_i64(orders, 0), load_i64(orders, 1), load_i64(orders, 2)
    has_workers = mailboxes != 0 and _replace(mailboxes, BUSY, 0, 1) != 0
    while task < end:
        parts = load_i64(task, PARTS) if has_workers else 1
        for part in range(1, parts):
            _offer(mailboxes, part * MAILBOX_WORDS, task + part * TASK_BYTES, arrays)
        if _run_task(task, arrays):
            break
        for part in range(1, parts):
            _serve(mailboxes, part * MAILBOX_WORDS)
        for part in range(1, parts):
            while _peek(mailboxes, part * MAILBOX_WORDS) != _FREE:
                _pause()
        task += parts * TASK_BYTES
    if has_workers:
        _post(mailboxes, BUSY, 0)
    return task if task < end else 0


@inlined
def run_turns(args: int, arrays: int, first: int, last: int) -> int:
    """Runs a body's tasks, turn after turn. Its arrays are stand-ins that hold only an address.

    The block has the body; how many arrays change and how many stay; those that stay; the turns.
    """
    changing, staying = load_i64(args, 2), load_i64(args, 3)
    addresses, stand_ins = new_band(), new_band()
    for slot in range(changing + staying):
        store_i64(stand_ins, slot, addresses + 8 * slot - ARRAY_DATA)
    for slot in range(staying):
        at = 4 + 2 * slot
        found = load_i64(args, at + 1) if load_i64(args, at) < 0 else address(arrays, args, at)
        store_i64(addresses, changing + slot, found)
    for turn in range(first, last):
        for slot in range(changing):
            at = 4 + 2 * (staying + turn * changing + slot)
            store_i64(addresses, slot, address(arrays, args, at))
        for task in range(load_i64(args, 0), load_i64(args, 1), TASK_BYTES):
            _run_task(task, stand_ins)
    return 0


@inlined
def worker_loop(mailboxes: int, part: int, spin_count: int, _: int) -> int:
    """Serves a seat for good, and sleeps whenever no plan has run for `spin_count` turns."""
    mailbox = part * MAILBOX_WORDS
    while mailboxes:
        _use_lock(
            load_i64(mailboxes, ACQUIRE), load_i64(mailboxes, mailbox + LOCK)
        )  # a new lock is free
        idle = 0
        while idle < spin_count or _peek(mailboxes, BUSY):
            idle = 0 if _serve(mailboxes, mailbox) else idle + 1
            _pause()
        _post(mailboxes, mailbox + ASLEEP, 1)
    return 0
