"""An archive of made-up logs, written by the real recorder.

Usage: python -m tests.evidence.sample DIR TENANTS
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from casemate.audit.format import timestamp
from casemate.drill.checks import LAYERS
from casemate.recorder.chain import Chain

START, DAYS = datetime(2026, 3, 2, tzinfo=UTC), 7
PERIOD = ("--from", "2026-03-02", "--to", "2026-03-08")
POLICY = """\
version: 1
servers: {address: host.corp.example}
alerts: {webhook: "https://hooks.corp.example/casemate"}
credentials:
  billing: {host: api.billing.example}
  claude: {preset: anthropic}
profiles:
  base:
    limits: {upload: 100MiB, spend: 5 USD}
    egress:
      - {host: api.billing.example, methods: GET, paths: "/v1/invoices/**", credential: billing}
      - {host: api.anthropic.com, methods: POST, paths: /v1/messages, credential: claude}
      - {host: python.mirror.example, preset: python-index}
"""


def at(days, event, **fields):
    time = timestamp(START + timedelta(days=days))
    return {"time": time, "source": "supervisor", "event": event, **fields}


def daily(day, failed=()):
    common = {"actor": "schedule", "run": str(day)}
    times = {"detection": 0.21, "rotation": 0.12, "quarantine": 0.9}
    records = [at(day + 0.1, "check.drift", **common, status="passed", faults=[])]
    for layer, claims in LAYERS.items():
        for check, claim in claims.items():
            status = "failed" if check in failed else "passed"
            facts = {"layer": layer, "check": check, "claim": claim, "seconds": times.get(check)}
            records.append(at(day + 0.1, "check.result", **common, **facts, status=status))
    return [
        *records,
        at(day + 0.1, "check.drill", **common, status="failed" if failed else "passed"),
    ]


def created(day, isolation="hardware"):
    facts = {"sandbox": "3f9c2a7be01d", "profile": "base", "image": f"python@sha256:{'5e' * 32}"}
    return at(day, "sandbox.create", **facts, isolation=isolation)


def write_log(root, tenant, host, *records, days=range(DAYS)):
    log, state = root / "archive" / tenant / "hosts" / host, root / "state" / tenant / host
    for folder in (log, state):
        folder.mkdir(parents=True)
    chain = Chain(log, state, tenant, host)
    release = {"actor": "alice@corp.example", "serial": 12, "commit": "9c2a7b1"}
    usual = [at(days[0], "host.start", deployed=True), at(days[0], "host.release", **release)]
    for day in days:
        usual += [*daily(day), created(day + 0.2), at(day + 0.2, "net.request", verdict="allow")]
    chain.append(sorted([*usual, *records], key=lambda record: record["time"]))
    chain.close()
    return log


def write_triage(root, days=range(DAYS), overdue=0, debian_overdue=None):
    """The minimal kernel's funnel has no `kernel` key, as in releases that had no other."""
    counts = {"rejected": 312, "fixed": 12764, "never_introduced": 1457, "not_compiled": 396}
    common = {"component": "Guest kernel", "release": "6.12"}
    funnels = [common | {"counts": counts | {"affected": 9}, "overdue": overdue}]
    if debian_overdue is not None:
        counts |= {"not_compiled": 250, "not_loaded": 70, "affected": 55, "unknown": 30}
        funnels.append(common | {"kernel": "debian", "counts": counts, "overdue": debian_overdue})
    for day in days:
        run = {"time": at(day + 0.2, "")["time"], "records_date": "2026-03-02", "funnels": funnels}
        (root / "archive" / f"triage-{day}.json").write_text(json.dumps({"v": 1, **run}))


def write_policy(root, names):
    (root / "policies/tenants").mkdir(parents=True)
    (root / "policies/org.yaml").write_text("version: 1\n")
    for name in names:
        (root / f"policies/tenants/{name}.yaml").write_text(POLICY)


def write(root, count):
    names = ["research", "support", *(f"team-{number:03}" for number in range(count - 2))]
    write_policy(root, names)
    who = {"actor": "bob@corp.example", "incident": "20260304-9c2a7b"}
    story = [
        at(2.40, "alert.denials"),
        at(2.41, "sandbox.quarantine", **who, sandbox="3f9c2a7be01d", reason="It scanned for keys"),
        at(2.60, "incident.close", **who, entry="1", text="Nothing left the sandbox"),
        at(4.50, "host.patched", old_kernel="6.12.73-1", kernel="6.12.74-2", seconds=68400),
    ]
    for name in names:
        write_log(root, name, "host-1", *(story if name == "research" else ()))
    write_triage(root)


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]))
