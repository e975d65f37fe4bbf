"""The files of a run: the latest checkpoints, the best weights and the history."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from nnkit import checkpoint
from nnkit.checkpoint.files import Draft, PathLike, reporting
from nnkit.errors import CheckpointError, FileError
from nnkit.train.identity import Identity, difference
from nnkit.visitors.load import load
from nnkit.visitors.members import Tree
from nnkit.visitors.save import save

Record: TypeAlias = dict[str, Any]

_IDENTITY, _SETTINGS, _EPOCH = "run", "settings", "epoch"  # in the metadata of checkpoints
_RECORD = '{"step": '  # how each line of the history starts
_STEP = re.compile(r"step-(\d+)\.safetensors")


class Folder:
    """A run has one `identity`, but its `settings` may change on the way."""

    def __init__(self, path: PathLike, identity: Identity, settings: Identity, keep: int) -> None:
        self.path, self._identity, self._keep = Path(path), identity, keep
        self._settings = settings
        self._earlier: list[Identity] = []  # all that have trained here, with the latest last
        self._best, self._history = self.path / "best.safetensors", self.path / "history.jsonl"
        self._metadata = {_IDENTITY: json.dumps(identity)}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Raises, and changes nothing, if another run has written here or is doing so now."""
        with ExitStack() as stack:
            with reporting("use the folder", self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(self.path))
                self._require_own()
                for leftover in self.path.glob(".nnkit-*.tmp"):  # of a save that was killed
                    leftover.unlink()
            yield

    def _checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = filter(None, map(_STEP.fullmatch, os.listdir(self.path)))
        return [self.path / match[0] for match in sorted(found, key=lambda match: int(match[1]))]

    def _require_own(self) -> None:
        witnesses = self._checkpoints()[-1:] or [x for x in [self._best] if x.exists()]
        problem = None
        for path in witnesses:
            with _advising(path), checkpoint.open(path) as file:
                metadata = file.metadata
            problem = f"fit did not write {path.name}"
            if _IDENTITY in metadata:
                problem = difference(self._identity, json.loads(metadata[_IDENTITY]))
            if (
                not problem and metadata.get(_EPOCH, "1") != "1"
            ):  # the first precedes any checkpoint
                problem = f"its checkpoints are gone, and a new start would overwrite {path.name}"
            self._earlier = json.loads(metadata.get(_SETTINGS, "[]"))
        if not witnesses and not _RECORD.startswith(self._lines()[0][: len(_RECORD)]):
            problem = f"fit did not write {self._history.name}"
        if problem:
            raise CheckpointError(
                f"{self.path} holds another run: {problem}; give this run a folder of its own"
            )

    def changes(self) -> list[str]:
        """The settings that differ from those of the last checkpoint."""
        latest = self._earlier[-1] if self._earlier else self._settings
        return [name for name, value in self._settings.items() if latest.get(name) != value]

    def require_same_settings(self) -> None:
        """For a call with no step left. Any stage of a program that trains in stages passes."""
        if self._earlier and self._settings not in self._earlier:
            raise CheckpointError(
                f"{self.path} holds another run: it is finished, and differs in "
                f"{' and '.join(self.changes())}; give this run a folder of its own, or pass "
                "epochs=0 to load that one"
            )

    def resume(self, tree: Tree, only: str | None = None) -> None:
        for path in self._checkpoints()[-1:]:
            with _advising(path):
                load(tree, path, only)

    def load_best(self, model: Tree) -> int:
        """Returns the epoch of those weights, or 0 if there are none."""
        if not self._best.exists():
            return 0
        load(model, self._best)
        with checkpoint.open(self._best) as file:
            return int(file.metadata.get(_EPOCH, 0))

    def _lines(self) -> list[str]:
        exists = self._history.exists()
        return (self._history.read_text("utf-8-sig", "replace") if exists else "").split("\n")

    def rewind_history(self, count: int) -> list[Record]:
        """Drops what was written after the checkpoint, which is about to be written again."""
        with reporting("write", self._history):
            lines = list(filter(str.strip, self._lines()))[:count]
            try:
                records = [json.loads(line) for line in lines]
            except ValueError as error:
                raise CheckpointError(
                    f"{self._history} is damaged ({error}); delete it to resume without it"
                ) from None
            with Draft(self._history) as draft:
                draft.file.write("".join(f"{line}\n" for line in lines).encode())
                draft.publish()
        return [{key: math.nan if x is None else x for key, x in row.items()} for row in records]

    def append(self, record: Record) -> None:
        plain = {key: x if math.isfinite(x) else None for key, x in record.items()}
        with reporting("write", self._history), open(self._history, "ab") as file:
            file.write(f"{json.dumps(plain)}\n".encode())

    def save_best(self, model: Tree, epoch: int) -> None:
        save(model, self._best, metadata=self._metadata | {_EPOCH: str(epoch)})

    def save(self, tree: Tree, step: int) -> None:
        with reporting("write", self._history), open(self._history, "ab") as file:
            os.fsync(file.fileno())  # the checkpoint counts on its records
        settings = [*(x for x in self._earlier if x != self._settings), self._settings]
        metadata = self._metadata | {_SETTINGS: json.dumps(settings)}
        save(tree, self.path / f"step-{step:08}.safetensors", metadata=metadata)
        with reporting("tidy", self.path):
            for old in self._checkpoints()[: -self._keep]:
                old.unlink()


@contextmanager
def _advising(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot resume from {path}: {error}\nIf it is damaged, delete it, and the run resumes "
            "from the checkpoint before it"
        ) from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(
                f"another run is writing to {folder}; stop it, or use another folder"
            ) from None
        except OSError:  # not every file system has locks
            pass
        yield
    finally:
        with suppress(OSError):  # a forked child would hold it on
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
