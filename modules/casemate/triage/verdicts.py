"""A verdict on each record, and the order in which those that remain deserve attention."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from casemate.triage.exploits import Exploits
from casemate.triage.kernels import Kernel
from casemate.triage.records import Record, Records
from casemate.triage.versions import ZERO, Standing, Status, branch, spell, standing, upstream


@dataclass(slots=True)
class Verdict:
    id: str
    status: Status
    reason: str
    # "guest", "host" or "firecracker", and which release of it.
    component: str
    release: str
    title: str = ""
    score: float | None = None
    exploited: bool = False
    kernelctf: bool = False
    published: datetime | None = None
    # The rest are for those that remain.
    fixed_in: str | None = None
    # Whether taking `fixed_in` needs no change of branch.
    fix_at_hand: bool = False
    removed_by: list[str] = field(default_factory=list)
    # Whether a shared header is all that speaks for it.
    weak: bool = False
    # Whether its record could not be read.
    unread: bool = False
    decision: dict[str, Any] | None = None
    overdue: bool = False
    # Which guest kernel, by its key in KERNELS. None for the other components.
    kernel: str | None = None

    @property
    def remains(self) -> bool:
        return self.status in ("affected", "unknown")

    def is_since(self, start: datetime | None, undated: datetime) -> bool:
        """One with no date is as new as it can be. Firecracker's have none, and few remain."""
        if start and self.component == "firecracker":
            return self.remains
        return not start or (self.published or undated) >= start

    def rank(self) -> tuple[object, ...]:
        """Most records have no score, so those come between the high and the medium ones."""
        score = 6.95 if self.score is None else self.score
        urgency = not self.exploited, not self.kernelctf, -score
        return not self.remains, *(urgency if self.remains else ()), self.weak, self.id


def ranked(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return sorted(verdicts, key=Verdict.rank)


def judge(records: Records, kernel: Kernel, exploits: Exploits) -> list[Verdict]:
    verdicts = []
    for record in records.all:
        by_version = _by_version(record, kernel, records)
        verdict = Verdict(
            *(record.id, by_version.status, by_version.reason, kernel.component, kernel.release),
            title=record.title,
            score=record.score,
            exploited=record.id in exploits.known,
            kernelctf=record.id in exploits.kernelctf,
            published=records.published.get(record.id),
            unread=bool(record.fault),
            kernel=kernel.name,
        )
        if verdict.remains and not record.fault:
            _by_files(verdict, record, kernel, exploits)
        if verdict.remains and (fix := by_version.fixed_in):
            verdict.fixed_in = spell(fix)
            verdict.fix_at_hand = branch(fix) == branch(kernel.version)
        verdicts.append(verdict)
    return verdicts


def _by_version(record: Record, kernel: Kernel, records: Records) -> Standing:
    if record.rejected:
        return Standing("rejected", "the kernel's CNA rejected it")
    if record.fault:
        return Standing("unknown", f"the record cannot be read: {record.fault}")
    found = standing(record.ranges, record.affected_by_default, kernel.version)
    fix = kernel.backports.get(record.id)
    if not fix or found.status not in ("affected", "unknown"):
        return found
    patched = upstream(fix.version)
    if patched < found.since:
        return found
    if fix.own:
        return Standing("fixed", f"Debian backported the fix in {fix.version}")
    if patched > (records.newest_release(kernel.version) or ZERO):
        return Standing("fixed", f"Debian's changelog has the fix in {fix.version}")
    # The record knows of that release, and does not count it. The fix may have been a part.
    reason = f"Debian's changelog has a fix in {fix.version}, and the record does not"
    return found._replace(status="unknown", reason=reason)


def _by_files(verdict: Verdict, record: Record, kernel: Kernel, exploits: Exploits) -> None:
    presence = kernel.presence(record.files)
    if presence.status in ("not_compiled", "not_loaded"):
        verdict.status, verdict.reason = presence.status, presence.reason
        return
    verdict.reason += f"; {presence.reason}"
    verdict.weak, verdict.removed_by = presence.weak, kernel.removed_by(record.files)
    if presence.status == "unknown":
        verdict.status = "unknown"
    elif lacking := exploits.lacking(record.id, kernel.options):
        verdict.status = "unknown"
        verdict.reason += f"; its known exploit needs {', '.join(lacking)}, which is off"


def staleness(records: Records, kernel: Kernel) -> str | None:
    newest = records.newest_release(kernel.version)
    if newest and newest >= kernel.version:
        return None
    known = f"only up to {spell(newest)}" if newest else "not at all"
    warning = (
        f"The records are older than the {kernel.name or kernel.component} kernel, "
        f"{kernel.release}: they know its branch {known}. Later flaws are missing, and some that "
        "remain may be fixed."
    )
    if unheard := len(kernel.backports.keys() - {record.id for record in records.all}):
        warning += f" Debian's changelog names {unheard:,} CVEs that they lack."
    return warning
