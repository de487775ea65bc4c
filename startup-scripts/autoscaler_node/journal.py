"""What a supervisor must remember across its own restart."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Claim:
    """A task that this VM has popped, and owns until it is settled."""

    task: str
    queue: str
    slots: list[int]
    worker: str
    popped_at: float
    run: str = ""
    """Names the task's processes. Empty until they are started."""
    pid: int = 0
    """The agent's."""
    queue_name: str = ""
    out_of_disk: bool = False
    """When it ended."""


@dataclass
class Journal:
    admitted: bool = False
    closing: bool = False
    """Asked to drain after its tasks, which cannot be taken back."""
    preempted: bool = False
    """The VM is about to end. Its tasks are left for the controller to put back."""
    handed_back: list[str] = field(default_factory=list)
    """Tasks that have died of this VM's full disk, and are left for the controller to put back."""
    unfit: str = ""
    """Why this VM cannot run tasks."""
    drained: bool = False
    declined: int = 0
    """The number of the last "if idle" drain request that found the VM busy."""
    finished: int = 0
    popping: bool = False
    lost_pops: int = 0
    """Pops that may have left a task in no queue and with no worker. The controller looks for those."""
    claims: list[Claim] = field(default_factory=list)
    failures: int = 0
    failures_in_a_row: int = 0
    failing_since: float = 0
    outcomes: list[dict[str, Any]] = field(default_factory=list)
    packages: list[dict[str, str]] = field(default_factory=list)
    first_free_gb: dict[str, float] = field(default_factory=dict)
    """By folder, before the first task."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Journal:
        return cls(**{**saved, "claims": [Claim(**claim) for claim in saved.get("claims", [])]})
