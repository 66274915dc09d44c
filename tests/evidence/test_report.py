import csv
import json
import shutil
import subprocess
import tomllib
from html.parser import HTMLParser
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

from casemate.audit import format as fmt
from casemate.drill.checks import LAYERS
from casemate.evidence import render
from casemate.evidence.pack import Pack
from tests.evidence import sample
from tests.evidence.sample import PERIOD, at, created, daily, write_log, write_triage
from tests.rigs.auditlog import LogHost
from tests.rigs.browser import page_at

ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).with_name("frozen-v1")
HOSTILE = '=1+1"><script>document.title="ran"</script><img src=x onerror=alert(1)>\u202e'


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def report(casemate, root):
    def run(*options):
        shutil.rmtree(root / "pack", ignore_errors=True)
        status, output = casemate("report", "--out", "pack", "--json", *options)
        assert status in (0, 1), output
        pack = json.loads(output)
        jsonschema.validate(pack, json.loads((ROOT / "docs/report.schema.json").read_text()))
        marks = {claim["id"]: claim["status"] for claim in pack["claims"]}
        assert status == ("failed" in marks.values())
        return pack, marks

    return run


@pytest.fixture
def audit(report, root):
    """Over the sample's week, with a good triage each day unless the test wrote its own."""
    sample.write_policy(root, ["t"])

    def run(*options):
        if not any(root.glob("archive/triage-*")):
            write_triage(root)
        return report("--archive", "archive", *(options or PERIOD))

    return run


def marked(marks, status):
    return {name for name, mark in marks.items() if mark == status}


def test_policy_alone_verifies_nothing(report):
    pack, marks = report("--policies", ROOT / "policies")
    assert set(marks.values()) == {"declared", "not covered"}
    assert pack["verdict"].startswith("Declared only") and len(pack["questions"]) == 7
    assert {"tenancy", "firewall", "misuse"} <= marked(marks, "not covered")


def test_a_freeze_is_an_operators_action(audit, root):
    write_log(root, "t", "h", at(2, "freeze.start", actor="bob", reason="release week"))
    action = audit()[0]["tenants"][0]["hosts"][0]["actions"][-1]
    assert (action["event"], action["actor"]) == ("freeze.start", "bob")


def test_a_good_week_is_verified(audit, root):
    write_log(root, "t", "h")
    pack, marks = audit()
    assert marked(marks, "declared") == {"budgets", "databases", "tenancy", "alerts"}
    assert marked(marks, "not covered") == {"misuse", "channels", "workspaces"}
    assert not pack["exceptions"]
    assert all(c["when"] and c["how"] for c in pack["claims"] if c["status"] == "verified")
    (tenant,) = pack["tenants"]
    assert tenant["hosts"][0]["counts"] == {"sandboxes": 7, "allowed": 7}
    first = tenant["access"][0]
    assert (first["access"], first["credential"]) == (
        "GET from api.billing.example at /v1/invoices/**",
        "billing",
    )


@pytest.mark.parametrize(("status", "mark"), [("passed", "verified"), ("failed", "failed")])
def test_workspaces_are_judged_by_the_drill_and_a_restore_is_listed(audit, root, status, mark):
    policy = "version: 1\nworkspaces: {site: {}}\nprofiles: {base: {workspaces: site}}"
    (root / "policies/tenants/t.yaml").write_text(policy)
    *results, summary = daily(6.5)
    wipe = results[-1] | {"layer": "workspaces", "check": "history", "status": status}
    restore = at(3, "workspace.restore", actor="bob", workspace="site", point="good")
    write_log(root, "t", "h", *results, wipe, summary, restore)
    _, marks = audit()
    assert marks["workspaces"] == mark
    assert "workspace.restore" in (root / "pack/actions.csv").read_text()


@pytest.mark.parametrize(
    ("records", "claim", "exceptions"),
    [
        (daily(6.5, failed=["udp"]), "network", 1),
        (daily(3.5, failed=["udp"]), None, 1),
        (daily(7.5, failed=["udp"]), None, 0),
        ([created(1, "emulated")], "isolation", 0),
        ([at(6.5, "check.drift", status="failed", faults=["swap is on"])], "host", 1),
        ([at(2, "host.patched", old_kernel="a", kernel="b", seconds=73 * 3600)], "patching", 0),
        ([at(2, "host.release", actor="unknown")], "operators", 0),
        ([at(2, "log.repair", lost=3, reason="a power cut")], "log", 1),
        (
            daily(6.5, failed=["udp"]) + [r | {"status": "not run"} for r in daily(6.6)],
            "network",
            2,
        ),
    ],
)
def test_evidence_fails_its_own_claim_and_no_other(audit, root, records, claim, exceptions):
    write_log(root, "t", "h", *records)
    pack, marks = audit()
    assert marked(marks, "failed") == {claim} - {None} and len(pack["exceptions"]) == exceptions


def declare_kernel(root, tenant, kernel):
    policy = f"version: 1\nprofiles: {{base: {{kernel: {kernel}}}}}"
    (root / f"policies/tenants/{tenant}.yaml").write_text(policy)


def test_the_kernel_that_ran_is_listed_beside_the_declared_one(audit, root):
    substituted = created(1) | {"kernel": "debian", "declared_kernel": "minimal"}
    resumed = created(2) | {"kernel": "minimal", "event": "sandbox.resume"}
    patched = at(3, "host.patched", old_kernel="a", kernel="b", seconds=1)
    write_log(root, "t", "h", substituted, resumed, patched, patched | {"kernel_name": "debian"})
    write_triage(root, debian_overdue=0)
    declare_kernel(root, "u", "debian")
    pack, marks = audit()
    assert [tenant["profiles"][0]["kernel"] for tenant in pack["tenants"]] == ["minimal", "debian"]
    (host,) = pack["tenants"][0]["hosts"]
    uses = [
        (k["kernel"], k["declared_kernel"], k["sandboxes"], k["resumes"]) for k in host["kernels"]
    ]
    assert uses == [("minimal", None, 7, 1), ("debian", "minimal", 1, 0)]
    assert [fix["kernel_name"] for fix in host["fixes"]] == ["minimal", "debian"]
    assert [funnel["kernel"] for funnel in pack["triage"]["funnels"]] == ["minimal", "debian"]
    text = Tags((root / "pack/report.html").read_text()).text
    assert "debian, substituted for the declared minimal" in text and "not loaded" in text
    assert "minimal kernel" not in text and marks["patching"] == "verified"


@pytest.mark.parametrize("use", ["declared", "sandbox.create", "sandbox.resume"])
def test_a_triage_that_left_out_a_kernel_in_use_verifies_nothing(audit, root, use):
    if use == "declared":
        declare_kernel(root, "t", "debian")
        write_log(root, "t", "h")
    else:
        write_log(root, "t", "h", created(1) | {"event": use, "kernel": "debian"})
    (claim,) = (each for each in audit()[0]["claims"] if each["id"] == "patching")
    assert claim["status"] == "declared" and claim["how"].endswith("a kernel in use: debian")


def test_an_overdue_cve_fails_only_the_tenants_that_use_its_kernel(audit, root):
    write_log(root, "t", "h")
    declare_kernel(root, "u", "debian")
    write_triage(root, debian_overdue=2)
    (claim,) = (each for each in audit()[0]["claims"] if each["id"] == "patching")
    assert [claim["tenants"][name]["status"] for name in "tu"] == ["verified", "failed"]


def test_a_check_that_did_not_run_verifies_nothing(audit, root):
    skipped = [
        record | {"status": "not run"} for record in daily(6.5) if record.get("check") == "dns"
    ]
    write_log(root, "t", "h", *skipped, daily(6.5)[-1] | {"status": "not run"})
    assert audit()[1]["network"] == "declared"


def test_missed_runs_are_exceptions(audit, root):
    write_log(root, "t", "h", created(6.9), days=[0, 1, 4])
    write_triage(root, days=[0, 1, 2, 3, 4])
    pack, marks = audit()
    texts = [each["text"] for each in pack["exceptions"]]
    assert texts == [
        "No triage is on record from 2026-03-06 04:48 to 2026-03-09 00:00",
        *(
            f"No {kind} is on record from {stretch}"
            for kind in ("drill", "drift check")
            for stretch in (
                "2026-03-03 02:24 to 2026-03-06 02:24",
                "2026-03-06 02:24 to 2026-03-08 21:36",
            )
        ),
    ]
    assert marked(marks, "failed") == {"schedule", "patching"}


def test_hosts_and_tenants_that_are_gone_come_from_the_archive_alone(report, root):
    note = at(1, "incident.open", actor="bob", incident="i", entry="e", text="Both hosts have this")
    write_log(root, "gone", "first", note, at(2.5, "host.stop"), days=[0, 1, 2])
    write_log(root, "gone", "second", note, days=range(1, 7))
    write_triage(root)
    pack, marks = report("--archive", "archive", *PERIOD)
    (tenant,) = pack["tenants"]
    assert [host["last"][:10] for host in tenant["hosts"]] == ["2026-03-04", "2026-03-08"]
    assert (tenant["policy"], pack["exceptions"], marks["schedule"]) == (None, [], "verified")
    assert [(i["closed"], len(i["entries"])) for i in tenant["incidents"]] == [(False, 1)]


def test_nothing_is_taken_from_a_changed_log(audit, root):
    (segment,) = fmt.segments(write_log(root, "t", "h", *daily(6.5, failed=["udp"])))
    segment.write_bytes(segment.read_bytes().replace(b'"failed"', b'"passed"'))
    pack, marks = audit()
    assert (marks["log"], marks["network"]) == ("failed", "declared")
    assert "fails verification" in pack["exceptions"][0]["text"]


def test_a_log_that_hides_its_tenant_is_not_left_out(audit, root):
    write_log(root, "t", "good")
    (write_log(root, "t", "bad") / fmt.KEY_FILE).unlink()
    assert audit(*PERIOD, "--tenant", "t")[1]["log"] == "failed"


def test_a_time_with_no_log_is_not_verified(audit, root):
    write_log(root, "t", "first", days=[0, 1])
    write_log(root, "t", "second", days=[5, 6])
    pack, marks = audit()
    assert [each["text"] for each in pack["exceptions"]] == [
        "Its log ends here with no record of a stop, so its end may be missing",
        "No host's log is on record from 2026-03-03 04:48 to 2026-03-07 00:00",
    ]
    assert (marks["schedule"], marks["log"]) == ("failed", "declared")


def test_an_older_incident_is_listed_while_it_is_open(audit, root):
    entries = [
        at(-9 + day, f"incident.{event}", actor="bob", incident=name, text="x")
        for day, (name, event) in enumerate([("a", "open"), ("b", "open"), ("b", "close")])
    ]
    write_log(root, "t", "h", *entries)
    assert [incident["id"] for incident in audit()[0]["tenants"][0]["incidents"]] == ["a"]


def test_a_local_hosts_log_is_held_to_its_pins(casemate, report, root):
    sample.write_policy(root, ["t"])
    host = LogHost(root / "home/hosts/t", "t")
    host.write(2, 2)
    assert casemate("audit", "verify")[0] == 0 and report()[1]["log"] == "verified"
    host.rewrite(host.lines()[:3])
    assert report()[1]["log"] == "failed"


def test_any_change_to_a_pack_is_found_with_the_public_key_alone(casemate, report, root):
    report("--policies", ROOT / "policies")
    key, pack = shutil.copy(root / "home/keys/report.pub", root), root / "pack"
    shutil.rmtree(root / "home")

    def verify():
        return casemate("report", "verify", pack, "--key", key)

    assert verify() == (0, f"{pack} is as it was signed.\n")
    stock = "openssl pkeyutl -verify -pubin -inkey $0 -rawin -in SHA256SUMS -sigfile SHA256SUMS.sig"
    subprocess.run(["sh", "-ec", f"{stock}; sha256sum -c SHA256SUMS", key], cwd=pack, check=True)
    for path in list(pack.iterdir()):
        whole = path.read_bytes()
        path.write_bytes(whole + b" ")
        assert verify()[0] == 1, path
        path.unlink()
        assert verify()[0] == 1, path
        path.write_bytes(whole)
    (pack / "summary.html").touch()
    assert "summary.html is not part of the pack" in verify()[1]
    report("--policies", ROOT / "policies")
    assert "another key signed it" in verify()[1]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = set(), set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(audit, root):
    records = [
        at(1, "incident.open", actor=HOSTILE, incident=HOSTILE, text=HOSTILE),
        at(2, "check.drift", status="failed", faults=[HOSTILE]),
        created(3) | {"image": HOSTILE, "isolation": HOSTILE},
    ]
    write_log(root, "t", "<b onclick=x>host", *records)
    audit()
    return root / "pack"


def test_markup_and_formulas_stay_text(hostile):
    page = Tags((hostile / "report.html").read_text())
    assert not page.names & {"script", "img", "link"} and not page.attributes & {"onclick", "src"}
    assert page.text.count(HOSTILE[:-1] + "\\u202e") == 6 and "\u202e" not in page.text
    with (hostile / "incidents.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert row["text"] == row["actor"] == f"'{HOSTILE[:-1]}\\u202e"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="NOT RUN: chromium is not on PATH")
def test_a_browser_shows_them_as_text(hostile, root):
    page = page_at((hostile / "report.html").as_uri(), root / "profile")
    assert "<title>Sandbox evidence" in page and "&lt;script&gt;" in page and "<img" not in page


def test_the_published_schema_is_current():
    assert (ROOT / "docs/report.schema.json").read_text() == render.schema()


def test_a_frozen_pack_still_opens(casemate):
    assert casemate("report", "verify", FROZEN, "--key", FROZEN.with_suffix(".pub"))[0] == 0
    assert Pack.model_validate_json((FROZEN / "report.json").read_bytes()).tenants[0].hosts


def test_each_layer_of_the_drill_decides_a_claim():
    claims = tomllib.loads(files("casemate.evidence").joinpath("claims.toml").read_text())["claims"]
    assert set(LAYERS) <= {claim.get("layer") for claim in claims.values()}
