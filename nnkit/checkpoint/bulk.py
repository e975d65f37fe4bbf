"""Reads many whole tensors at once: on several threads, or by mapping their files.

Arrays lie on `ctypes` memory that no other array overlaps, so a field may take one as it is.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nnkit.backends.cpu import threads
from nnkit.checkpoint.blocks import Block, Blockwise, fill, whole
from nnkit.checkpoint.entries import Entry, File
from nnkit.checkpoint.files import reporting

SMALL = 1 << 17  # bytes; smaller tensors share their memory and their read with their neighbours
_PIECE = 1 << 22  # bytes that one thread reads at a time
_MOST_THREADS = 8  # more only wait for memory
_page_offsets = count(0, 21 * 64)  # arrays that a kernel walks together should not start alike


class _Run(NamedTuple):
    """Tensors that follow one another in a file: one large one, or several small ones."""

    file: File
    start: int
    end: int
    entries: list[Entry]


def read_all(tensors: Mapping[str, Blockwise]) -> dict[str, Block]:
    plain, others = {}, {}
    for name, tensor in tensors.items():
        if type(tensor) is Entry and type(tensor.storage) is File and tensor.view is None:
            plain[name] = tensor
        else:
            others[name] = tensor
    order = sorted(plain, key=lambda name: (id(plain[name].storage), plain[name].start))
    runs = _runs([plain[name] for name in order])
    large = [name for name, tensor in others.items() if tensor.form.nbytes >= SMALL]
    size = sum(run.end - run.start for run in runs) + sum(others[x].form.nbytes for x in large)

    arrays: dict[str, Any] = dict.fromkeys(tensors)
    with _workers(size) as each:
        arrays.update(zip(order, _read_runs(runs, each), strict=True))
        forms = [others[name].form for name in large]
        empties = [np.ndarray(x.array_shape, x.dtype, _allocate(x.nbytes)) for x in forms]
        arrays.update(zip(large, each(fill, empties, map(others.pop, large)), strict=True))
    arrays.update(zip(others, map(whole, others.values()), strict=True))
    return arrays


def _runs(entries: Sequence[Entry]) -> list[_Run]:
    groups: list[list[Entry]] = []
    file, start, end = None, 0, -1
    for entry in entries:
        _, form, storage, first, _, _ = entry
        filled = first - start
        joins = first == end and storage is file and filled < _PIECE - SMALL and form.nbytes < SMALL
        if not joins or filled % form.itemsize:
            groups.append(group := [])
            file, start = storage, first
        group.append(entry)
        end = first + form.nbytes if form.nbytes < SMALL else -1
    return [
        _Run(x[0].storage.locate("")[0], x[0].start, x[-1].start + x[-1].form.nbytes, x)
        for x in groups
    ]


def _read_runs(runs: Sequence[_Run], each: Callable[..., Iterator[Any]]) -> list[Block]:
    """The workers only read. This thread checks each piece as it arrives."""

    def read(file: File, piece: memoryview, offset: int) -> memoryview:
        file.read_into(piece, offset)
        return piece

    # All memory is reserved first, so that neighbouring tensors can share huge pages.
    memories = [_allocate(run.end - run.start) for run in runs]
    views = [memoryview(memory).cast("B") for memory in memories]
    jobs = [
        (run.file, view[at : at + _PIECE], run.start + at)
        for run, view in zip(runs, views, strict=True)
        for at in range(0, len(view) or 1, _PIECE)
    ]
    pieces = each(read, *zip(*jobs, strict=True)) if jobs else iter(())
    arrays: list[Block] = []
    for (file, start, end, entries), memory, view in zip(runs, memories, views, strict=True):
        name, form, _, _, checksum, _ = entries[0]
        if form.nbytes >= SMALL:
            digest = xxhash.xxh3_64(form.label)
            for _ in range(start, end, _PIECE):
                piece = next(pieces)
                digest.update(piece if checksum else b"")
            if checksum is not None and digest.hexdigest() != checksum:
                raise file.mismatch(name)
            arrays.append(np.ndarray(form.array_shape, form.dtype, memory))
            continue
        next(pieces)
        for name, form, _, at, checksum, _ in entries:
            at -= start
            if checksum is not None and checksum != xxhash.xxh3_64_hexdigest(
                form.label + view[at : at + form.nbytes]
            ):
                raise file.mismatch(name)
            arrays.append(np.ndarray(form.array_shape, form.dtype, memory, at))
    return arrays


def _allocate(size: int) -> Any:
    if size < SMALL:
        return _on(np.empty(size, np.uint8))
    offset = next(_page_offsets) % mmap.PAGESIZE
    memory = mmap.mmap(-1, size + offset, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # faulting small pages in costs more than the read
        memory.madvise(mmap.MADV_HUGEPAGE)
    return _on(memory, offset)


def _on(memory: Any, offset: int = 0) -> Any:
    return (ctypes.c_char * (len(memory) - offset)).from_buffer(memory, offset)


@contextmanager
def _workers(size: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` that runs ahead on other threads, if there are enough bytes to pay for them."""
    if size < 2 * _PIECE or threads.count == 1:
        yield map
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(min(threads.count, _MOST_THREADS))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def map_all(tensors: Mapping[str, Blockwise]) -> dict[str, Block]:
    """Like `read_all`, but what already lies in its file as an aligned array is not copied.

    The mapping is private: a write to an array copies the page, and never reaches the file.
    """
    places: dict[File, list[tuple[int, str, Entry]]] = {}
    for name, tensor in tensors.items():
        if type(tensor) is Entry and tensor.view is None and tensor.storage.is_mappable:
            file, offset = tensor.storage.locate(tensor.name)
            places.setdefault(file, []).append((offset + tensor.start, name, tensor))
    arrays: dict[str, Block] = {}
    for file, entries in places.items():
        with reporting("map", file.path):
            memory = _on(mmap.mmap(file.raw.fileno(), 0, access=mmap.ACCESS_COPY))
        if len(memory) < file.size:
            raise file.damaged("it is cut short")
        view, taken = memoryview(memory).cast("B"), 0
        for start, name, entry in sorted(entries):
            form = entry.form
            if start < taken or start % form.itemsize or not form.nbytes:
                continue
            taken = start + form.nbytes
            if entry.checksum is not None:
                (digest := xxhash.xxh3_64(form.label)).update(view[start:taken])
                if digest.hexdigest() != entry.checksum:
                    raise file.mismatch(entry.name)
            arrays[name] = np.ndarray(form.array_shape, form.dtype, memory, start)
    arrays |= read_all({name: tensor for name, tensor in tensors.items() if name not in arrays})
    return {name: arrays[name] for name in tensors}
