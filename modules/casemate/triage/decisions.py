"""The reviewed file of decisions on what remains, and what is past its time."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from casemate.base.kernels import KERNELS, MINIMAL
from casemate.policy.document import Document
from casemate.policy.fields import MayBeBlank, Model, OneOrMore, Text, Version, matching, one_of
from casemate.policy.problems import Invalid, PolicyError, Problem, show
from casemate.triage.records import CVE

if TYPE_CHECKING:
    from casemate.triage.verdicts import Verdict

FILE = "cve-decisions.yaml"


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise Invalid(f"{show(text)} is not a date", "write it as YYYY-MM-DD") from None


_Words = Annotated[str, matching(r"(?s).+", "text", "say it in a few words")]


class Decision(Model):
    cve: OneOrMore[Annotated[str, matching(CVE, "a CVE", "write it as CVE-2026-31431")]]
    component: Annotated[str, one_of("component", ("guest", "host", "firecracker"))] = "guest"
    # For the component `guest`. A reason that holds for one kernel may not hold for another.
    kernel: OneOrMore[Annotated[str, one_of("kernel", KERNELS)]] = (MINIMAL,)
    decision: Annotated[str, one_of("decision", ("accepted", "not_affected"))]
    reason: _Words
    owner: _Words
    # The last day on which it holds, in UTC.
    expires: Annotated[date, Text(_day)]

    def list_subjects(self) -> list[tuple[str, str, str | None]]:
        """Return each CVE, component and guest kernel that the decision covers."""
        kernels = dict.fromkeys(self.kernel) if self.component == "guest" else (None,)
        return [(cve, self.component, kernel) for cve in self.cve for kernel in kernels]


class _File(Model):
    version: Version
    decisions: Annotated[tuple[Decision, ...], MayBeBlank(tuple)] = Field(())


def read(policies: Path) -> Sequence[Decision]:
    if not (policies / FILE).exists():
        return ()
    problems: list[Problem] = []
    document = Document(policies, FILE, problems)
    file = document.validate(_File)
    seen = set()
    for number, each in enumerate(file.decisions if file else ()):
        location = ("decisions", number)
        if each.component != "guest" and "kernel" in each.model_fields_set:
            cause = f"`kernel` names a guest kernel, and the component is {each.component}"
            document.report(location, cause, "remove `kernel`")
        for subject in each.list_subjects():
            if subject in seen:
                document.report(location, f"{subject[0]} is decided twice", "keep one")
            seen.add(subject)
    if problems or not file:
        raise PolicyError(problems)
    return file.decisions


def apply(
    verdicts: Iterable["Verdict"],
    decisions: Sequence[Decision],
    *,
    patch_within: int,
    now: datetime,
) -> None:
    """Give each verdict its decision, and mark the overdue. No decision changes a status."""
    decided = {subject: each for each in decisions for subject in each.list_subjects()}
    for verdict in (each for each in verdicts if each.remains):
        stands = False
        if found := decided.get((verdict.id, verdict.component, verdict.kernel)):
            stands = now.date() <= found.expires
            facts = found.model_dump(exclude={"cve", "component", "kernel"})
            verdict.decision = {**facts, "expired": not stands}
        # A record that cannot be read may have a fix, and one with no date may be of any age.
        pressing = verdict.fix_at_hand or verdict.exploited or verdict.kernelctf or verdict.unread
        late = not verdict.published or now - verdict.published > timedelta(seconds=patch_within)
        verdict.overdue = pressing and late and not stands
