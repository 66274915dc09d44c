"""Puts the pack together from the policy, the logs and the triage runs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from casemate.audit.format import timestamp
from casemate.base import operator
from casemate.base.errors import CasemateError
from casemate.crypto.apikeys import KeyStore
from casemate.evidence import pack, triage_runs
from casemate.evidence.claims import Evidence, catalogue, claims, some, weakest
from casemate.evidence.history import UNKNOWN, History, Period, gaps, histories
from casemate.evidence.wording import EVERYWHERE, access
from casemate.policy import compiled
from casemate.policy.fields import METHODS
from casemate.policy.load import Policy
from casemate.policy.problems import count, suggest
from casemate.policy.providers import describe_provider_access
from casemate.policy.units import format_duration

_NAMES = {"drill": "drill", "drift": "drift check", "triage": "triage", "log": "host's log"}


def _profiles(tenant: compiled.Tenant) -> Iterator[pack.Profile]:
    for name, profile in tenant.profiles.items():
        shown = profile.model_dump(mode="json", exclude_none=True)
        limits = {key: shown[key] for key in ("lifetime", "vcpus", "memory", "disk")}
        declared = tenant.images.get(profile.image)
        yield pack.Profile(
            name=name,
            image=f"{profile.image} ({declared.oci})"
            if declared and declared.oci
            else profile.image,
            kernel=profile.kernel,
            reproducible=not (declared and declared.oci),
            limits={key: str(value) for key, value in (limits | shown["limits"]).items()},
        )


def _access(tenant: compiled.Tenant) -> Iterator[pack.Access]:
    for name, profile in tenant.profiles.items():
        for rule in profile.egress:
            bare = rule.model_copy(update={"credential": None})
            words = access(bare, rule.methods or METHODS, rule.paths or (EVERYWHERE,))
            words += ", as far as a read-only profile may" * profile.read_only
            credential = tenant.credentials.get(rule.credential or "")
            if credential and credential.metered:
                words += f"; {describe_provider_access(credential)}"
            yield pack.Access(
                profile=name, access=words, credential=rule.credential, rule=rule.origin
            )


def _incidents(logs: Sequence[History], period: Period) -> Iterator[pack.Incident]:
    merged: dict[str, dict[object, pack.Action]] = defaultdict(dict)
    for history in logs:
        for name, entries in history.incidents.items():
            merged[name] |= entries
    for name, entries in sorted(merged.items()):
        ordered = sorted(entries.values(), key=lambda entry: entry.time)
        closed = any(entry.event == "incident.close" for entry in ordered)
        if not closed or ordered[-1].time >= period.start:
            yield pack.Incident(id=name, closed=closed, entries=ordered)


def _tenant(
    name: str, policy: compiled.Tenant | None, folder: Path, logs: Sequence[History], period: Period
) -> pack.Tenant:
    place = "no longer in the policy"
    if policy:
        cloud = policy.hosts and f"Google Cloud, {policy.hosts.region}"
        place = cloud or (count(len(policy.servers), "own server") if policy.servers else "local")
    keys = KeyStore(folder, name).keys().values() if policy else ()
    return pack.Tenant(
        name=name,
        policy=policy and policy.digest,
        place=place if policy or folder.is_dir() else "unknown",
        profiles=list(_profiles(policy)) if policy else [],
        access=list(_access(policy)) if policy else [],
        keys=[pack.Key.model_validate(key.model_dump(mode="json")) for key in keys],
        hosts=[history.host for history in logs],
        incidents=list(_incidents(logs, period)),
    )


def _missed(kind: str, stretch: tuple[str, str], **place: str) -> pack.Exceptional:
    start, end = (time[:16].replace("T", " ") for time in stretch)
    text = f"No {_NAMES[kind]} is on record from {start} to {end}"
    return pack.Exceptional(**place, time=stretch[0], text=text)


def _lapses(
    name: str, logs: Sequence[History], period: Period, deployed: bool
) -> Iterator[tuple[str, pack.Exceptional]]:
    """A host owes its checks while it lives, and the tenant owes a log until it is stopped."""
    lives = sorted((each for each in logs if each.host.deployed), key=lambda each: each.born)
    covered, stopped = period.start or (lives[0].born if lives else period.end), False
    for history in (each for each in lives if each.born < period.end):
        place = {"tenant": name, "host": history.host.id}
        start, end = max(period.start, history.born), min(period.end, history.seen)
        for kind, times in history.runs.items():
            for stretch in gaps(times, start, end) if start < end else ():
                yield kind, _missed(kind, stretch, **place)
        if start <= end and not history.stopped and any(gaps([], end, period.end)):
            text = "Its log ends here with no record of a stop, so its end may be missing"
            yield "end", pack.Exceptional(**place, time=end, text=text)
        for stretch in () if stopped else gaps([], covered, start):
            yield "log", _missed("log", stretch, tenant=name)
        if history.seen >= covered or history is lives[0]:
            covered, stopped = max(covered, end), history.stopped
    for stretch in gaps([], covered, period.end) if (deployed or lives) and not stopped else ():
        yield "log", _missed("log", stretch, tenant=name)


def _answers(tenants: Sequence[pack.Tenant], policy: Policy | None) -> dict[str, str]:
    hosts = [host for tenant in tenants for host in tenant.hosts]
    fixes = [fix.seconds for host in hosts for fix in host.fixes]
    aim = (
        f"The policy allows {format_duration(policy.org.guardrails.patch_within)}. "
        if policy
        else ""
    )
    slowest = f"the slowest took {max(fixes, default=0) / 3600:,.1f} hours"
    incidents = [incident for tenant in tenants for incident in tenant.incidents]
    unclosed = sum(not incident.closed for incident in incidents)
    drilled = [host.drill.time for host in hosts if host.drill]
    took = f"Of {len(fixes):,} on record, {slowest}." if fixes else "None is on record."
    held = f"The signed logs hold {count(len(incidents), 'incident')}, {unclosed} not closed."
    last = f"last on {max(drilled, default='')[:10]}"
    rehearsed = f"On {len(drilled):,} of {count(len(hosts), 'host')}, {last}."
    return {
        "fixes": aim + took,
        "incidents": held if hosts else "No log was at hand.",
        "drills": rehearsed if drilled else "No drill is on record.",
    }


def _verdict(marked: Sequence[pack.Claim], exceptions: int) -> str:
    marks = Counter(claim.status for claim in marked)
    if marks["failed"]:
        return f"{count(marks['failed'], 'claim')} failed, with {count(exceptions, 'exception')}."
    if not marks["verified"]:
        return "Declared only: nothing here has been verified."
    return (
        f"No claim failed, with {count(exceptions, 'exception') if exceptions else 'no exception'}."
    )


def gather(
    policy: Policy | None,
    folder: Path,
    archive: Path | None,
    only: Collection[str],
    start: datetime | None,
    end: datetime | None,
) -> pack.Pack:
    now = datetime.now(UTC)
    period = Period(timestamp(start) if start else "", timestamp(min(end or now, now)))
    declared = policy.tenants if policy else {}
    logs: dict[str, list[History]] = defaultdict(list)
    for history in histories(archive, period):
        # This machine may also hold the logs of another policy folder.
        if archive or history.tenant in declared:
            logs[history.tenant].append(history)
    if archive and not logs:
        raise CasemateError(f"there is no audit log under {archive}")
    known = sorted({*declared, *logs})
    if unknown := [name for name in only if name not in known]:
        raise CasemateError(f"there is no tenant {some(unknown)}; {suggest(unknown[0], known)}")
    runs = [run for run in triage_runs.kept(archive) if period.start <= run.time < period.end]
    begun = period.start or min((run.time for run in runs), default=period.end)
    lapses = list(gaps([run.time for run in runs], begun, period.end))
    exceptions, evidence = [_missed("triage", stretch) for stretch in lapses], []
    for name in (name for name in known if not only or name in (*only, UNKNOWN)):
        its = declared.get(name)
        missed = list(_lapses(name, logs[name], period, bool(its and (its.hosts or its.servers))))
        exceptions += [each for history in logs[name] for each in history.exceptions]
        exceptions += [exception for _, exception in missed]
        losses = sum(history.losses for history in logs[name])
        counts = Counter(kind for kind, _ in missed) + Counter(triage=len(lapses), lost=losses)
        tenant = _tenant(name, its, folder, logs[name], period)
        evidence.append(Evidence(tenant, its, runs[-1] if runs else None, counts))
    marked, tenants = claims(evidence), [each.tenant for each in evidence]
    status, answers = {claim.id: claim.status for claim in marked}, _answers(tenants, policy)
    questions = [
        pack.Question(
            **each | {"answer": each["answer"].format_map(answers)},
            status=weakest([status[name] for name in each["claims"]]),
        )
        for each in catalogue()["questions"]
    ]
    return pack.Pack(
        made=timestamp(now),
        by=operator.operator(folder),
        casemate=version("casemate"),
        commit=operator.commit(folder) if policy else None,
        start=period.start or None,
        end=period.end,
        notice=catalogue()["notice"],
        verdict=_verdict(marked, len(exceptions)),
        questions=questions,
        claims=marked,
        exceptions=exceptions,
        triage=runs[-1] if runs else None,
        tenants=tenants,
    )
