"""Marks each claim by the evidence. Policy alone makes it declared, and never verified."""

import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from importlib.resources import files
from typing import Any

from casemate.evidence.history import UNKNOWN
from casemate.evidence.pack import Claim, Finding, Host, Mark, Tenant, Triage
from casemate.evidence.wording import listed
from casemate.policy import compiled
from casemate.policy.problems import count

MAX_NAMED = 3
_SQL_PORTS = (1433, 3306, 5432)
STALE = timedelta(days=14)


@cache
def catalogue() -> dict[str, Any]:
    return tomllib.loads((files("casemate.evidence") / "claims.toml").read_text())


@dataclass(frozen=True)
class Evidence:
    tenant: Tenant
    policy: compiled.Tenant | None
    triage: Triage | None
    # By kind: daily runs that were missed, and what the logs lack.
    missed: Counter[str]

    @property
    def hosts(self) -> list[Host]:
        """Those that served in the period, or whose log cannot say."""
        return [host for host in self.tenant.hosts if host.last or host.log != "verified"]

    @property
    def deployed(self) -> bool:
        declared = self.policy and (self.policy.hosts or self.policy.servers)
        return bool(declared) or any(host.deployed for host in self.hosts)

    @property
    def kernels(self) -> set[str]:
        """The guest kernels that a profile declares, or that ran in the period."""
        declared = {profile.kernel for profile in self.tenant.profiles}
        return declared | {use.kernel for host in self.hosts for use in host.kernels}


def some(names: Sequence[str]) -> str:
    more = [f"{len(names) - MAX_NAMED} more"] if len(names) > MAX_NAMED else []
    return listed([*names[:MAX_NAMED], *more])


def weakest(marks: Sequence[Mark]) -> Mark:
    order: tuple[Mark, ...] = ("failed", "not covered", "declared", "verified")
    return next((mark for mark in order if mark in marks), "not covered")


def _by_hosts(
    evidence: Evidence, how: str, test: Callable[[Host], tuple[str, str] | None]
) -> Finding:
    """`test` gives a host's latest outcome and its time. Every host must have passed."""
    results = {host.id: test(host) for host in evidence.hosts}
    if failed := {name: r[1] for name, r in results.items() if r and r[0] == "failed"}:
        return Finding(
            status="failed", how=f"{how}, on {some([*failed])}", when=max(failed.values())
        )
    passed = [result[1] for result in results.values() if result and result[0] == "passed"]
    if passed and len(passed) == len(results):
        return Finding(status="verified", how=how, when=min(passed))
    untested = count(len(results) - len(passed), "host")
    return Finding(
        status="declared", how=f"Not shown on {untested}" if results else "No host's log"
    )


def _layer(evidence: Evidence, layer: str) -> Finding:
    def test(host: Host) -> tuple[str, str] | None:
        found = {c.status for c in host.drill.checks if c.layer == layer} if host.drill else None
        if not (host.drill and found):
            return None
        return next(s for s in ("failed", "not run", "passed") if s in found), host.drill.time

    return _by_hosts(evidence, "The latest drill", test)


def _isolation(evidence: Evidence) -> Finding:
    def test(host: Host) -> tuple[str, str] | None:
        if emulated := [image.last for image in host.images if image.isolation != "hardware"]:
            return "failed", max(emulated)
        # A host that started none has started none unsafely.
        return ("passed", host.last) if host.last else None

    if not any(host.images for host in evidence.hosts):
        return Finding(status="declared", how="No sandbox is on record")
    return _by_hosts(evidence, "The monitor named in each sandbox's record", test)


def _budgets(evidence: Evidence) -> Finding:
    if not (policy := evidence.policy):
        return Finding(status="not covered", how="Its policy is not at hand")
    loose = []
    for name, profile in policy.profiles.items():
        metered = any(
            policy.credentials[r.credential].metered for r in profile.egress if r.credential
        )
        limits = profile.limits
        if profile.egress and (limits.upload is None or (metered and limits.spend is None)):
            loose.append(name)
    if loose:
        return Finding(status="not covered", how=f"A cap is missing in {some(loose)}")
    return Finding(status="declared", how="The profiles' limits")


def _databases(evidence: Evidence) -> Finding:
    if not (policy := evidence.policy):
        return Finding(status="not covered", how="Its policy is not at hand")
    rules = [(name, rule) for name, each in policy.profiles.items() for rule in each.egress]
    if raw := sorted({name for name, r in rules if r.protocol == "tcp" and r.port in _SQL_PORTS}):
        return Finding(status="not covered", how=f"A database is reached by tcp in {some(raw)}")
    forked = sorted({name for name, rule in rules if rule.template})
    how = f"The templates of {some(forked)}" if forked else "No profile names a template"
    return Finding(status="declared", how=how)


def _host(evidence: Evidence) -> Finding:
    def test(host: Host) -> tuple[str, str] | None:
        if not host.drift or (host.drift.status == "passed" and "not applied" in host.drift.counts):
            return None
        return host.drift.status, host.drift.time

    return _by_hosts(evidence, "The latest drift check", test)


def _patching(evidence: Evidence) -> Finding:
    triage, policy = evidence.triage, evidence.policy
    fixes = [fix for host in evidence.hosts for fix in host.fixes]
    if policy and (slow := [f for f in fixes if f.seconds > policy.guardrails.patch_within]):
        how = f"A fix took {max(fix.seconds for fix in slow) / 3600:,.0f} hours"
        return Finding(status="failed", how=how, when=max(fix.time for fix in slow))
    if not (triage and triage.funnels):
        return Finding(status="declared", how="No triage is on record")
    # A kernel that was judged for another tenant, or for comparison, does not count here.
    in_use = evidence.kernels
    funnels = [f for f in triage.funnels if not in_use or f.kernel in (None, *in_use)]
    if overdue := sum(funnel.overdue for funnel in funnels):
        return Finding(
            status="failed", how=f"{overdue:,} overdue at the latest triage", when=triage.time
        )
    if evidence.missed["triage"]:
        return Finding(status="failed", how="The daily triage was missed", when=triage.time)
    if omitted := sorted(in_use - {funnel.kernel for funnel in funnels}):
        how = f"The latest triage left out a kernel in use: {listed(omitted)}"
        return Finding(status="declared", how=how)
    if triage.records_date < f"{datetime.fromisoformat(triage.time) - STALE:%Y-%m-%d}":
        return Finding(status="declared", how=f"The triage read records of {triage.records_date}")
    return Finding(status="verified", how="None overdue at the latest triage", when=triage.time)


def _log(evidence: Evidence) -> Finding:
    if failed := [host.id for host in evidence.hosts if host.log == "failed"]:
        return Finding(status="failed", how=f"The log of {some(failed)} fails verification")
    if evidence.missed["lost"]:
        return Finding(status="failed", how="It lost records, as the exceptions say")
    if evidence.missed["end"] or evidence.missed["log"]:
        return Finding(status="declared", how="The logs do not cover the whole period")
    how = "Each log's hashes and signatures"
    return _by_hosts(evidence, how, lambda host: ("passed", host.last) if host.last else None)


def _operators(evidence: Evidence) -> Finding:
    actions = [action for host in evidence.hosts for action in host.actions]
    if unnamed := [action.time for action in actions if action.actor == "unknown"]:
        return Finding(status="failed", how="An action names nobody", when=max(unnamed))
    if not actions:
        return Finding(status="declared", how="No action is on record")
    return Finding(
        status="verified", how="The actions in the log", when=max(a.time for a in actions)
    )


def _alerts(evidence: Evidence) -> Finding:
    policy = evidence.policy
    ways = ["a webhook"] if policy and policy.alerts else []
    ways += (
        ["mail from Cloud Logging"] if policy and policy.hosts and policy.access.operators else []
    )
    if not ways:
        return Finding(status="not covered", how="They go only to the log")
    return Finding(status="declared", how=f"By {listed(ways)}")


def _schedule(evidence: Evidence) -> Finding:
    if missed := sum(evidence.missed[kind] for kind in ("drill", "drift", "log")):
        return Finding(status="failed", how=f"{count(missed, 'gap')}, listed as exceptions")

    def test(host: Host) -> tuple[str, str] | None:
        ran = host.deployed and host.drill and host.drift
        return ("passed", host.drill.time) if ran and host.drill else None

    return _by_hosts(evidence, "The runs in each log", test)


_JUDGES: dict[str, Callable[[Evidence], Finding]] = {
    "isolation": _isolation,
    "budgets": _budgets,
    "databases": _databases,
    "tenancy": lambda evidence: Finding(status="declared", how="Its own project or servers"),
    "host": _host,
    "patching": _patching,
    "log": _log,
    "operators": _operators,
    "alerts": _alerts,
    "schedule": _schedule,
}
_DEPLOYED_ONLY = ("firewall", "tenancy", "host", "schedule")


def _judge(name: str, entry: dict[str, Any], evidence: Evidence) -> Finding:
    if "never" in entry:
        return Finding(status="not covered", how=entry["never"])
    if evidence.tenant.name == UNKNOWN and name != "log":
        return Finding(status="declared", how="Its log fails verification")
    if name in _DEPLOYED_ONLY and not evidence.deployed:
        return Finding(status="not covered", how="It runs only on a local host")
    profiles = evidence.policy.profiles.values() if evidence.policy else ()
    if name == "workspaces" and evidence.policy and not any(p.workspaces for p in profiles):
        return Finding(status="not covered", how="No profile has a workspace")
    return _layer(evidence, entry["layer"]) if "layer" in entry else _JUDGES[name](evidence)


def claims(all_evidence: Sequence[Evidence]) -> list[Claim]:
    """Over several tenants, a claim has the weakest of their marks."""
    made, frameworks = [], catalogue()["frameworks"]
    for name, entry in catalogue()["claims"].items():
        tenants = {each.tenant.name: _judge(name, entry, each) for each in all_evidence}
        status = weakest([finding.status for finding in tenants.values()])
        alike = {tenant: f for tenant, f in tenants.items() if f.status == status}
        how = next((finding.how for finding in alike.values()), "There is no tenant")
        if len(alike) < len(tenants) or len({finding.how for finding in alike.values()}) > 1:
            others = f" Also {status}: {count(len(alike) - 1, 'tenant')}." if len(alike) > 1 else ""
            how = f"For {next(iter(alike))}: {how[0].lower()}{how[1:]}.{others}"
        made.append(
            Claim(
                id=name,
                text=entry["text"],
                status=status,
                how=how,
                when=min(
                    (finding.when for finding in alike.values() if finding.when), default=None
                ),
                controls={frameworks[key]: ids.split() for key, ids in entry["controls"].items()},
                tenants=tenants,
            )
        )
    return made
