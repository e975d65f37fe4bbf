"""What a load did or would do."""

from dataclasses import dataclass, field

from nnkit.checkpoint.manifest import ScalarValue
from nnkit.errors import CheckpointError


@dataclass
class LoadReport:
    """Names of tensors that were `loaded`, and of those among them that were `cast`; of members
    that were `skipped`; of what the file held and the tree lacks (`unexpected`); and the old and
    new value of each of the `changed_scalars`.

    Only a dry run or an error has members that are `missing`, or `mismatched` for the given
    reasons, and then a `problem`: the message of the error.
    """

    loaded: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    changed_scalars: dict[str, tuple[ScalarValue, ScalarValue]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None

    def require_ok(self) -> None:
        """Raises the `CheckpointError` that a dry run only reported."""
        if self.problem is not None:
            error = CheckpointError(self.problem)
            error.report = self
            raise error
