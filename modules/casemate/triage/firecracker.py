"""Firecracker's advisories. It publishes no feed of them, so they come with Casemate."""

from dataclasses import dataclass

from casemate.triage.exploits import Exploits
from casemate.triage.verdicts import Verdict
from casemate.triage.versions import ZERO, parse

# The list was last compared with Firecracker's changelog at this release.
REVIEWED = "1.19.0"


@dataclass(frozen=True)
class Advisory:
    id: str
    title: str
    # The first release with the fix, on each branch that got it. Later branches all have it.
    fixes: tuple[str, ...]
    introduced: str | None = None
    score: float | None = None
    # What it takes that no guest is given.
    needs: str = ""


ADVISORIES = (
    Advisory("CVE-2019-18960", "vsock: missing bounds check", ("0.18.1", "0.19.1"), needs="vsock"),
    Advisory("CVE-2020-16843", "network: heavy traffic freezes the device", ("0.20.1", "0.21.2")),
    Advisory("CVE-2020-27174", "serial: unbounded buffer", ("0.21.3", "0.22.1")),
    Advisory(
        "CVE-2026-1386",
        "jailer: a planted link overwrites a file of the host",
        ("1.13.2", "1.14.1"),
    ),
    Advisory(
        "CVE-2026-5747",
        "virtio-PCI: out-of-bounds write",
        ("1.14.4", "1.15.1"),
        introduced="1.13.0",
        needs="PCI",
    ),
    Advisory(
        "CVE-2026-122192",
        "a failed remap after a restore exposes the monitor's memory",
        ("1.16.2", "1.17.0"),
        introduced="0.23.0",
        score=7.5,
        needs="a balloon or virtio-mem",
    ),
)


def judge(release: str, exploits: Exploits) -> list[Verdict]:
    version, verdicts = parse(release), []
    for each in ADVISORIES:
        verdict = Verdict(each.id, "affected", "", "firecracker", release, each.title, each.score)
        verdict.exploited = each.id in exploits.known
        own = next((fix for fix in each.fixes if parse(fix)[:2] >= version[:2]), each.fixes[-1])
        if version >= parse(own):
            verdict.status, verdict.reason = "fixed", f"fixed in {own}"
        elif version < (parse(each.introduced) if each.introduced else ZERO):
            verdict.status = "never_introduced"
            verdict.reason = f"introduced later, in {each.introduced}"
        else:
            unused = f"; it needs {each.needs}, which no guest is given" if each.needs else ""
            verdict.reason = f"not fixed until {own}{unused}"
            verdict.fixed_in, verdict.fix_at_hand = own, True
        verdicts.append(verdict)
    return verdicts


def staleness(release: str) -> str | None:
    if parse(release) <= parse(REVIEWED):
        return None
    return f"Casemate knows Firecracker's advisories only up to {REVIEWED}, and this is {release}."
