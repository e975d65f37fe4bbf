"""The fork-join scheduler: the loop that runs a task list, and the loop of each worker.

Each worker has a mailbox. The caller posts the parts of a task there, runs the first part itself,
and then steals back any part that is still waiting. So it never waits for a sleeping worker.
"""

from llvmlite import ir

from nnkit.backends.cpu import tasks
from nnkit.backends.cpu.llvm.builder import I32, I64, Int, Scalar, Value, builder, call_llvm, i64
from nnkit.backends.cpu.llvm.intrinsics import inlined, intrinsic
from nnkit.backends.cpu.llvm.memory import address, data_of, load_i64, on_stack, store_i64, unpack
from nnkit.backends.cpu.target import is_x86
from nnkit.backends.cpu.tasks import ARRAYS, ASLEEP, BUSY, LOCK, MAILBOX_WORDS, TASK, TASK_BYTES
from nnkit.backends.cpython import ARRAY_DATA, LIST_ITEMS, LIST_SIZE

__all__ = ["run_tasks", "run_turns", "worker_loop"]

_EMPTY, _TAKEN = 0, 1  # any other value in a mailbox is a task's address
_MOST_ARRAYS = 1024  # of a loop's body

_new_table = intrinsic(lambda: on_stack("int64", _MOST_ARRAYS))


def _word(mailbox: Int, position: Int) -> Value:
    return builder.gep(builder.inttoptr(i64(mailbox), I64.as_pointer()), [i64(position)])


@intrinsic
def _load_acquire(mailbox: Int, position: Int) -> Scalar:
    return Scalar(builder.load_atomic(_word(mailbox, position), "acquire", 8))


@intrinsic
def _store_release(mailbox: Int, position: Int, value: Int) -> None:
    builder.store_atomic(i64(value), _word(mailbox, position), "release", 8)


@intrinsic
def _compare_and_swap(mailbox: Int, position: Int, old: Int, new: Int) -> Scalar:
    outcome = builder.cmpxchg(_word(mailbox, position), i64(old), i64(new), "acq_rel", "acquire")
    return Scalar(builder.extract_value(outcome, 1))


@intrinsic
def _pause() -> None:
    if is_x86():
        call_llvm("llvm.x86.sse2.pause", ir.VoidType())


def _call(function: Int, result: Value, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(i64(function), signature.as_pointer()), arguments)


@intrinsic
def _run_units(packed: Scalar, arrays: Int, first: Int, last: Int) -> Scalar:
    task = unpack(tasks.PackedTask, packed, arrays)
    return Scalar(_call(task.kernel, I64, *map(i64, (packed + task.args, arrays, first, last))))


@inlined
def _run_whole(packed: int, arrays: int) -> int:
    return _run_units(packed, arrays, 0, unpack(tasks.PackedTask, packed, arrays).units)  # type: ignore[no-any-return]


@inlined
def _run_part(packed: int, arrays: int, part: int) -> None:
    task = unpack(tasks.PackedTask, packed, arrays)
    units, parts = task.units, task.parts
    _run_units(packed, arrays, units * part // parts, units * (part + 1) // parts)


@intrinsic
def _use_lock(mailboxes: Int, verb: Int, mailbox: Int) -> None:
    """Acquires or releases a worker's lock. The flag says to wait, and releasing ignores it."""
    _call(load_i64(mailboxes, verb), ir.VoidType(), i64(load_i64(mailbox, LOCK)), I32(1))


@inlined
def _mailbox(mailboxes: int, slot: int) -> int:
    return mailboxes + 8 * MAILBOX_WORDS * slot


@inlined
def _post(mailboxes: int, mailbox: int, task: int, arrays: int) -> None:
    _store_release(mailbox, ARRAYS, arrays)
    _store_release(mailbox, TASK, task)
    if _load_acquire(mailbox, ASLEEP) and _compare_and_swap(mailbox, ASLEEP, 1, 0):
        _use_lock(mailboxes, tasks.RELEASE, mailbox)


@inlined
def _serve(mailbox: int, part: int) -> bool:
    """Runs the task in a mailbox, if there is one and no other thread takes it first."""
    task = _load_acquire(mailbox, TASK)
    if task > _TAKEN and _compare_and_swap(mailbox, TASK, task, _TAKEN):
        _run_part(task, load_i64(mailbox, ARRAYS), part)
        _store_release(mailbox, TASK, _EMPTY)
        return True
    return False


@inlined
def run_tasks(array_list: int, _1: int, _2: int, _3: int) -> int:
    """Runs tasks on a Python list of arrays, whose last item holds the `RunArgs`.

    Returns 0, or the address of the task that stopped the run.
    """
    count, arrays = load_i64(array_list + LIST_SIZE, 0), load_i64(array_list + LIST_ITEMS, 0)
    args = unpack(tasks.RunArgs, data_of(arrays, count - 1), arrays)
    task, mailboxes = args.start, args.mailboxes
    has_workers = mailboxes != 0 and _compare_and_swap(mailboxes, BUSY, 0, 1) != 0
    while task < args.end:
        parts = unpack(tasks.PackedTask, task, arrays).parts if has_workers else 1
        if parts > 1:
            for part in range(1, parts):
                _post(mailboxes, _mailbox(mailboxes, part), task, arrays)
            _run_part(task, arrays, 0)
            for part in range(1, parts):
                _serve(_mailbox(mailboxes, part), part)
            for part in range(1, parts):
                while _load_acquire(_mailbox(mailboxes, part), TASK) != _EMPTY:
                    _pause()
        elif _run_whole(task, arrays):
            break
        task += TASK_BYTES
    if has_workers:
        _store_release(mailboxes, BUSY, 0)
    return task if task < args.end else 0


@inlined
def run_turns(packed: int, arrays: int, first: int, last: int) -> int:
    """Runs a loop body's tasks, turn after turn, on fake arrays that have only a data pointer.

    A unit of work is a part. A failed check stops the run, and NumPy then repeats the loop.
    """
    args, addresses, fakes = unpack(tasks.TurnArgs, packed, arrays), _new_table(), _new_table()
    count = args.array_count
    arena = count + args.constant_count
    for slot in range(arena + 1):
        store_i64(fakes, slot, addresses + 8 * slot - ARRAY_DATA)
    for slot in range(args.constant_count):
        store_i64(addresses, count + slot, load_i64(args.constants, slot))
    store_i64(addresses, arena, args.arena + first * load_i64(args.body, 0))
    turns, bands = (0, args.turns), (first, last)
    if not args.shares_bands:
        turns = args.turns * first // args.parts, args.turns * last // args.parts
        bands = 0, args.bands
    for turn in range(turns[0], turns[1]):
        for band in range(bands[0], bands[1]):
            words, outer = args.body + band * load_i64(args.body, 1), turn
            for slot in range(count):
                start = address(arrays, args.arrays, slot * tasks.ADDRESS_WORDS)
                store_i64(addresses, slot, start + load_i64(words, 2 + slot))
            for number in range(args.axis_count):
                axis = number * (count + 1)
                outer, index = divmod(outer, load_i64(args.axes, axis))
                for slot in range(count):
                    shift = index * load_i64(args.axes, axis + 1 + slot)
                    store_i64(addresses, slot, load_i64(addresses, slot) + shift)
            for task in range(args.tasks):
                if _run_whole(words + 8 * (2 + count) + task * TASK_BYTES, fakes):
                    return 1
    return 0


@inlined
def worker_loop(mailboxes: int, slot: int, spin_count: int, _: int) -> int:
    """Serves one mailbox for good. It sleeps after `spin_count` idle spins with no plan running."""
    mailbox = _mailbox(mailboxes, slot)
    while mailboxes:
        _use_lock(mailboxes, tasks.ACQUIRE, mailbox)  # a new lock is free
        idle = 0
        while idle < spin_count or _load_acquire(mailboxes, BUSY):
            idle = 0 if _serve(mailbox, slot) else idle + 1
            _pause()
        _store_release(mailbox, ASLEEP, 1)
    return 0
