"""What one host's log shows of a period. Nothing is taken from a log that fails verification."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from casemate.audit import format as fmt
from casemate.audit.format import Record
from casemate.audit.pins import audited_tenants, local_log, pinned
from casemate.audit.search import search
from casemate.audit.summary import happening
from casemate.audit.verify import Problem, Report, verify
from casemate.base.errors import CasemateError
from casemate.base.home import home
from casemate.base.kernels import MINIMAL
from casemate.base.layout import DRILL
from casemate.drill.checks import overall
from casemate.evidence.pack import (
    Action,
    Check,
    Drift,
    Drill,
    Exceptional,
    Fix,
    Host,
    Image,
    KernelUse,
)

# A daily run may start late, and after a boot it waits an hour.
LONGEST_GAP = timedelta(hours=26)
# No tenant can have this name.
UNKNOWN = "(unknown)"
_COUNTED = {"sandbox.create": "sandboxes", "command.start": "commands"}
_ACTIONS = {"host.release", "host.key", "host.secret", "host.lift", "log.key", "sandbox.discard"}
_ACTIONS |= {"backup.restore"}
_ACTIONS |= {"workspace.restore", "workspace.export", "workspace.delete"}
_ACTIONS |= {"freeze.start", "freeze.lift", "host.drain", "host.reopen", "host.forget"}


@dataclass(frozen=True)
class Period:
    """Times as the log writes them, which compare as text."""

    start: str
    end: str


@dataclass
class History:
    tenant: str
    host: Host
    exceptions: list[Exceptional] = field(default_factory=list)
    # By incident, each entry with what its copies on other hosts share.
    incidents: dict[str, dict[object, Action]] = field(default_factory=lambda: defaultdict(dict))
    # When each kind of scheduled check really ran.
    runs: dict[str, list[str]] = field(default_factory=lambda: {"drill": [], "drift": []})
    # The log's first and last records, in or out of the period, and whether it ends in a stop.
    born: str = ""
    seen: str = ""
    stopped: bool = False
    losses: int = 0


def gaps(times: Sequence[str], start: str, end: str) -> Iterator[tuple[str, str]]:
    """The stretches of a period that are too long to have had a daily run."""
    for before, after in itertools.pairwise([start, *sorted(times), end]):
        if datetime.fromisoformat(after) - datetime.fromisoformat(before) > LONGEST_GAP:
            yield before, after


def _verified(archive: Path | None) -> Iterator[tuple[Report, str]]:
    """Each log that can be found, and how far its key can be trusted."""
    if archive:
        folders = {
            path.parent for name in ("audit-*.jsonl", fmt.KEY_FILE) for path in archive.rglob(name)
        }
        # The shipper puts there what differed from an object that it could not replace.
        for log in sorted(folder for folder in folders if folder.name != "conflicts"):
            yield _check(log, None, None, None), "the key beside it in the archive"
        return
    for tenant in audited_tenants():
        if fmt.segments(log := local_log(tenant)) or pinned(tenant)[0]:
            key, checkpoint = pinned(tenant)
            trust = "the operator's pinned key and checkpoint" if key else "the log's own key"
            yield _check(log, tenant, key, checkpoint), trust
    for key_file in sorted(home().glob(f"audit/*/hosts/*/{fmt.KEY_FILE}")):
        tenant, mark = key_file.parents[2].name, key_file.with_name("checkpoint.json")
        if mark.exists():
            pins = fmt.read_public_key(key_file), fmt.read_checkpoint(mark)
            report = _check(key_file.with_name("log"), tenant, *pins)
            yield report, "the key enrolled at its deploy, and the last fetch's checkpoint"
        else:
            yield Report(key_file.parent, tenant), ""


def _check(log: Path, tenant: str | None, key: Any, checkpoint: Any) -> Report:
    try:
        return verify(log, key, checkpoint, tenant=tenant)
    except (CasemateError, FileNotFoundError):
        return Report(
            log, tenant, problems=[Problem("key", "its public key is missing or damaged")]
        )


def histories(archive: Path | None, period: Period) -> Iterator[History]:
    for report, trust in _verified(archive):
        tenant, name = report.tenant or UNKNOWN, report.host_id or report.log.name
        facts: dict[str, Any] = {"id": name, "trust": trust, "records": report.records}
        if report.ok and report.records:
            yield _Reader(tenant, period, facts).read(report)
        elif report.ok:
            text = "Its log has never been fetched"
            fault = Exceptional(tenant=tenant, host=name, text=text)
            yield History(tenant, Host(log="missing", **facts), [fault])
        else:
            # In an archive, only the log says whose it is.
            tenant = UNKNOWN if archive else tenant
            text = f"The log in {report.log} fails verification: {report.problems[0].message}"
            fault = Exceptional(tenant=tenant, host=name, text=text)
            yield History(tenant, Host(log="failed", **facts), [fault])


class _Reader:
    def __init__(self, tenant: str, period: Period, facts: dict[str, Any]) -> None:
        self._period = period
        self._history = History(tenant, Host(log="verified", **facts))
        self._facts: dict[str, Any] = {"actions": [], "fixes": []}
        self._counts, self._alerts = Counter[str](), Counter[str]()
        self._images: dict[tuple[str, str], Image] = {}
        self._kernels: dict[tuple[str, str, str | None], KernelUse] = {}
        self._checks: dict[str, list[Check]] = defaultdict(list)

    def read(self, report: Report) -> History:
        history, facts, period = self._history, self._facts, self._period
        # A live log has grown since it was verified.
        for record in itertools.islice(search(report.log), report.records):
            time, event = record["time"], record["event"]
            history.born, history.seen = min(history.born or time, time), time
            if event in ("host.start", "host.stop"):
                history.stopped = event == "host.stop"
                facts["deployed"] = facts.get("deployed") or record.get("deployed", False)
            elif event == "log.open":
                facts["key"] = record["key"]
            if time < period.start and "incident" in record:
                # It may still be open.
                self._action(event, record)
            elif period.start <= time < period.end:
                facts.setdefault("first", time)
                facts["last"] = time
                if record.get("profile") != DRILL:
                    try:
                        self._take(event, record)
                    except (KeyError, TypeError, ValidationError):
                        self._except(record, f"Record {record['seq']} could not be understood")
        facts |= {"counts": dict(self._counts), "alerts": dict(self._alerts)}
        facts |= {"images": [*self._images.values()], "checkpoint": report.as_json()["checkpoint"]}
        facts["kernels"] = [*self._kernels.values()]
        history.host = history.host.model_copy(update=facts)
        return history

    def _except(self, record: Record, text: str) -> None:
        place = {"tenant": self._history.tenant, "host": self._history.host.id}
        self._history.exceptions.append(Exceptional(**place, time=record["time"], text=text))

    def _take(self, event: str, record: Record) -> None:
        if event.startswith("net."):
            if verdict := record.get("verdict"):
                self._counts["allowed" if verdict == "allow" else "denied"] += record.get(
                    "count", 1
                )
            return
        if name := _COUNTED.get(event):
            self._counts[name] += 1
        if event in _ACTIONS or "incident" in record:
            self._action(event, record)
        if event in ("sandbox.create", "sandbox.resume"):
            self._count_kernel_use(event, record)
        if event == "sandbox.create":
            self._image(record)
        elif event.startswith("alert."):
            self._alerts[event.removeprefix("alert.")] += 1
        elif event.startswith("check."):
            self._check(event.removeprefix("check."), record)
        elif event == "host.patched":
            self._facts["fixes"].append(Fix.model_validate(record))
        elif event == "log.gap" or (event == "log.repair" and "lost" in record):
            self._history.losses += 1
            self._except(record, f"The log lost records: {record['reason']}")

    def _action(self, event: str, record: Record) -> None:
        told = {
            k: v for k, v in record.items() if k not in ("actor", "entry", "incident", "images")
        }
        text = record.get("text") or happening(told).removeprefix(event).strip()
        text = f"sandbox {record['sandbox']}: {text}" if "sandbox" in record else text
        action = Action(time=record["time"], actor=record["actor"], event=event, text=text)
        if "incident" in record:
            entries = self._history.incidents[record["incident"]]
            entries[record.get("entry") or (record["host_id"], record["seq"])] = action
        if not event.startswith("incident.") and action.time >= self._period.start:
            self._facts["actions"].append(action)

    def _image(self, record: Record) -> None:
        key, time = (record["image"], record["isolation"]), record["time"]
        known = self._images.get(key)
        self._images[key] = Image(
            image=key[0],
            isolation=key[1],
            first=known.first if known else time,
            last=time,
            sandboxes=known.sandboxes + 1 if known else 1,
        )

    def _count_kernel_use(self, event: str, record: Record) -> None:
        # A record with no `kernel` is from a release that had only the minimal kernel.
        key = record["profile"], record.get("kernel", MINIMAL), record.get("declared_kernel")
        known = self._kernels.get(key)
        self._kernels[key] = KernelUse(
            profile=key[0],
            kernel=key[1],
            declared_kernel=key[2],
            first=known.first if known else record["time"],
            last=record["time"],
            sandboxes=(known.sandboxes if known else 0) + (event == "sandbox.create"),
            resumes=(known.resumes if known else 0) + (event == "sandbox.resume"),
        )

    def _check(self, kind: str, record: Record) -> None:
        if kind == "result":
            self._checks[record["run"]].append(Check.model_validate(record))
        elif kind == "drill":
            self._drill(record, self._checks.pop(record["run"], []))
        elif kind == "drift":
            drift = Drift.model_validate(record)
            if drift.status != "not run":
                self._facts["drift"] = drift
                self._history.runs["drift"].append(drift.time)
            if drift.status == "failed":
                self._except(record, f"The host had drifted: {'; '.join(drift.faults)}")

    def _drill(self, record: Record, checks: list[Check]) -> None:
        skipped = [check for check in checks if check.status == "not run"]
        if 2 * len(skipped) < len(checks):
            self._history.runs["drill"].append(record["time"])
        if skipped and self._facts.get("deployed"):
            cause = f"{len(skipped)} of its {len(checks)} checks: {skipped[0].detail}"
            self._except(record, f"A drill could not run {cause}")
        if failed := [check.claim for check in checks if check.status == "failed"]:
            self._except(record, f"A drill found that this did not hold: {'; '.join(failed)}")
        # A failure stands until that check has run again.
        last = self._facts.get("drill")
        standing = {c.check: c for c in last.checks if c.status == "failed"} if last else {}
        checks = [standing.get(c.check, c) if c.status == "not run" else c for c in checks]
        status = overall([check.status for check in checks])
        self._facts["drill"] = Drill.model_validate(record | {"checks": checks, "status": status})
