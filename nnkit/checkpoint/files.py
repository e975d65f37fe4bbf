"""Replaces a file all at once, and reports what the operating system refuses."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeAlias

from nnkit.errors import FileError, MissingFileError

PathLike: TypeAlias = str | os.PathLike[str]


@contextmanager
def reporting(action: str, path: PathLike) -> Iterator[None]:
    """Rewords an `OSError` so that it names the user's path, never a temporary one."""
    try:
        yield
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        reworded = kind(f"cannot {action} {os.fspath(path)}: {error.strerror or error}")
        reworded.errno = error.errno
        raise reworded from error


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well, and is on disk by then.

    A symbolic link is followed, and a file that is replaced passes on its permissions.
    """
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    old = os.stat(target) if os.path.exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError("it exists and is not a regular file")
    if old and not os.access(target, os.W_OK):
        raise PermissionError("it is read-only")
    temporary = os.path.join(folder, f".nnkit-{os.urandom(8).hex()}.tmp")
    mode = stat.S_IMODE(old.st_mode) if old else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                os.chmod(temporary, mode)  # the umask narrowed it
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
    if os.name == "posix":  # the rename is durable only once the folder is
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
