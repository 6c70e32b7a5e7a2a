"""What `bisect` finds out, as data."""

from dataclasses import dataclass, field

from hybridcheck.checks.run import who
from hybridcheck_reference.events import Role, Tier


@dataclass(frozen=True)
class Origin:
    """The first wrong state of a run."""

    step: int
    request: str
    worker: Role
    tier: Tier
    component: str
    layer: int
    position: int
    cell: str  # its name, in words
    operation: str
    holds: str | None  # instead of the right value

    def describe(self) -> list[str]:
        where = f"{self.cell}, layer {self.layer}, of {who(self.request, self.worker)} ({self.tier} tier)"
        lines = [f"Origin, step {self.step}: {where}", f"  It was wrong after {self.operation}."]
        if self.holds:
            lines.append(f"  It holds {self.holds}.")
        return lines


@dataclass(frozen=True)
class Experiment:
    feature: str
    outcome: str  # what happened with the feature off, as the start of a sentence
    is_needed: bool | None  # None if the experiment could not tell


@dataclass
class History:
    """Where a finding came or went."""

    signature: str
    is_fix: bool
    suspects: list[str] = field(default_factory=list)  # as hash and subject. Several if skipped commits hide which
    tried: dict[str, str] = field(default_factory=dict)  # "fails", "passes" or why it was skipped, by commit

    def describe(self) -> list[str]:
        verb = "Fixed" if self.is_fix else "Introduced"
        skipped = [
            f"  Skipped {commit[:9]}: {how}" for commit, how in self.tried.items() if how not in ("fails", "passes")
        ]
        if len(self.suspects) == 1:
            return [f"{verb} by {self.suspects[0]} ({self.signature}; {len(self.tried)} commits run)", *skipped]
        return [
            f"{verb} by one of these; skipped commits hide which ({self.signature}):",
            *(f"  {s}" for s in self.suspects),
            *skipped,
        ]
