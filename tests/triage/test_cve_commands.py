import gzip
import json
import os
import subprocess
import tarfile
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import jsonschema
import pytest
import referencing

from casemate.firecracker import pin
from casemate.image import sbom
from casemate.triage import feeds
from tests.rigs import advisories
from tests.rigs.advisories import record

PLAIN, HIGH, LOW, CTF, KEV, UNFIXED, GONE, MOVED = (f"CVE-2026-100{n}" for n in range(8))
RECORDS = {
    PLAIN: record("kernel/fork.c", title="\x1b[2J[red]flaw"),
    HIGH: record("fs/ext4/inode.c", score=9.8),
    LOW: record("kernel/fork.c", score=3.3),
    CTF: record("kernel/fork.c", score=2),
    KEV: record("kernel/fork.c", score=1, fixes=["7.0"]),
    UNFIXED: record("kernel/fork.c", score=0.5, fixes=["7.0"]),
    GONE: record("net/tls/main.c"),
    MOVED: record("net/moved.c", score=0.1, fixes=["7.0"]),
}
CATALOGUE = json.dumps({"vulnerabilities": [{"cveID": KEV}]})


def day(offset):
    return (datetime.now(UTC) + timedelta(days=offset)).date()


def publish(checkout, days):
    rows = "".join(f"{name}\t{day(-days.get(name, 1))}\n" for name in RECORDS)
    (checkout / "published-dates.tsv").write_text(rows)


@pytest.fixture
def checkout(tmp_path):
    folder = advisories.write(tmp_path / "vulns", RECORDS)
    advisories.write(folder, {"CVE-2019-25161": record("kernel/fork.c")}, "rejected")
    (folder / "kev.json").write_text(CATALOGUE)
    entries = [{"cve": CTF, "submissions": [{"kernel_config": ["CONFIG_NET"]}]}]
    (folder / "kernelctf.json").write_text(json.dumps(entries))
    publish(folder, {})
    return folder


@pytest.fixture
def triage(casemate, checkout):
    return lambda *arguments: casemate("cve", "triage", "--records", checkout, *arguments)


def decide(tmp_path, *decisions):
    text = json.dumps({"version": 1, "decisions": decisions})
    (tmp_path / "policies/cve-decisions.yaml").write_text(text)


def decision(cve, days=9, **changes):
    facts = {"decision": "accepted", "reason": "why", "owner": "pat", "expires": str(day(days))}
    return {"cve": cve, **facts, **changes}


def overdue(done):
    return {each["id"] for each in done.json if each["overdue"]}


def test_triage_judges_the_deployments_firecracker_pin(triage, tmp_path):
    pin.write_lock(tmp_path / "policies", pin.Pin((1, 90, 0), "a" * 64))
    assert "Firecracker 1.90.0" in triage().out


def test_the_exploited_come_first_and_then_the_scores(triage):
    done = triage("--json")
    assert (done.status, done.err) == (0, "")
    assert [each["id"] for each in done.json[:7]] == [KEV, CTF, HIGH, PLAIN, LOW, UNFIXED, MOVED]
    assert (done.json[2]["fixed_in"], done.json[2]["removed_by"]) == ("6.12.60", ["EXT4_FS"])
    assert all(each["reason"] for each in done.json)
    assert {each["component"] for each in done.json} == {"guest", "firecracker"}


def test_the_funnel_adds_up_and_a_title_stays_text(triage):
    words = " ".join(triage().out.split())
    assert "9 CVEs -1 rejected 8 left -1 not compiled 7 left 7 remain: 6 affected, 1 unk" in words
    assert "\x1b" not in words and "[red]flaw" in words and "Firecracker 1." in words


def test_it_says_when_the_records_are_older_than_the_kernel(triage):
    assert "only up to 6.12.60" in triage("--kernel-version", "6.12.61").err
    assert "not at all" in triage("--kernel-version", "8.1").err


def test_a_fix_past_patch_within_fails_until_it_is_decided(triage, checkout, tmp_path):
    publish(checkout, dict.fromkeys((HIGH, KEV, UNFIXED, GONE), 5))
    done = triage("--json")
    assert (done.status, overdue(done)) == (1, {HIGH, KEV})
    assert triage("--since", "3d").status == 1
    decide(tmp_path, decision([HIGH, KEV]))
    done = triage()
    assert done.status == 0 and f"{KEV} is known to be exploited" in done.err
    (tmp_path / "policies/org.yaml").write_text("version: 1\nguardrails: {patch_within: 1h}")
    assert overdue(triage("--json")) == {PLAIN, LOW, CTF}


@pytest.mark.parametrize("changes", [{"days": -1}, {"component": "host"}])
def test_an_expired_decision_or_anothers_does_not_count(triage, checkout, tmp_path, changes):
    publish(checkout, {HIGH: 5})
    decide(tmp_path, decision(HIGH, **changes))
    assert overdue(triage("--json")) == {HIGH}


@pytest.mark.parametrize(
    ("decisions", "cause"),
    [
        ([decision(HIGH, owner=" ")], "owner"),
        ([decision(HIGH, expires="never")], "not a date"),
        ([decision("GHSA-1")], "not a CVE"),
        ([decision(HIGH, kernel="debain")], "did you mean 'debian'"),
        ([decision(HIGH, component="host", kernel="debian")], "remove `kernel`"),
        ([decision(HIGH), decision(HIGH, kernel=["debian", "minimal"])], "decided twice"),
        ([decision(HIGH), decision([LOW, HIGH])], "decided twice"),
    ],
)
def test_a_faulty_decision_is_refused_with_its_line(triage, casemate, tmp_path, decisions, cause):
    decide(tmp_path, *decisions)
    for done in (triage(), casemate("check")):
        said = done.out + done.err
        assert done.status == 1 and cause in said and "cve-decisions.yaml:1" in said


def test_since_shows_only_what_is_new(triage, checkout):
    publish(checkout, dict.fromkeys(RECORDS.keys() - {LOW}, 30))
    listed = [each["id"] for each in triage("--json", "--since", day(-2)).json]
    assert [name for name in listed if name in RECORDS] == [LOW]


def test_an_archive_gives_the_same_verdicts_and_a_cut_one_none(triage, casemate, checkout):
    with tarfile.open(archive := checkout / "records.tar", "w") as opened:
        opened.add(checkout / "cve", "vulns-abc/cve")
    assert casemate("cve", "triage", "--json", "--records", archive).json == triage("--json").json
    with tarfile.open(archive) as opened:
        os.truncate(archive, opened.getmembers()[-1].offset)
    done = casemate("cve", "triage", "--records", archive)
    assert done.status == 2 and "not a whole tar archive" in done.err


def test_no_records_is_an_error_and_not_a_clean_result(casemate, tmp_path):
    (tmp_path / "empty/published").mkdir(parents=True)
    for arguments in ([], ["--records", tmp_path / "empty"], ["--records", tmp_path / "absent"]):
        assert casemate("cve", "triage", *arguments).status == 2


def test_a_hosts_configuration_is_judged(triage, tmp_path, built_kernels):
    (tmp_path / "config").write_text(advisories.config("6.12.48", "NET"))
    found = {each["id"]: each for each in triage("--json", "--host-config", "config").json}
    assert (found[HIGH]["status"], found[HIGH]["component"]) == ("not_compiled", "host")
    assert found[HIGH]["kernel"] is None and not built_kernels


def test_hosts_that_are_alike_are_judged_once_with_their_firecracker(triage, monkeypatch):
    host = SimpleNamespace(software=lambda: (advisories.config("6.12.48", "NET"), "1.16.1"))
    fleet = SimpleNamespace(hosts=lambda: [host, host])
    monkeypatch.setattr("casemate.cli.rollout.deployed_fleet", lambda *_: fleet)
    done = triage("--host", "lab")
    out = done.out
    assert done.status == 1 and "1 past patch_within" in done.err
    assert out.count("Host kernel 6.12.48") == out.count("Firecracker 1.16.1") == 1
    assert "CVE-2026-122192" in out and "Guest" not in out


@pytest.fixture
def validate(shared):
    if not (folder := shared / "schemas").exists():
        pytest.skip(f"{folder} is missing")
    schemas = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    registry = referencing.Registry(
        retrieve=lambda uri: referencing.Resource.from_contents(schemas[uri.split("/")[-1]])
    )

    def validate(document, name):
        kind = jsonschema.validators.validator_for(schemas[name])
        kind(schemas[name], registry=registry, format_checker=kind.FORMAT_CHECKER).validate(
            document
        )

    return validate


@pytest.fixture
def vex(triage, tmp_path):
    decide(tmp_path, decision(LOW, decision="not_affected"), decision(CTF, -1))
    return triage("--openvex").json


@pytest.fixture
def bill(tmp_path):
    rows = "linux-source-6.12\t6.12.50-1\tlinux\t6.12.50-1\ng++\t4:14-1\tgcc-defaults\t1.2\n"
    (tmp_path / "packages.tsv").write_text(rows)
    return lambda name: json.loads(sbom.render(name, "0" * 64, tmp_path / "packages.tsv"))


def test_openvex_states_each_verdict_of_the_sboms_kernel(vex, bill):
    said = {each["vulnerability"]["name"]: each for each in vex["statements"]}
    statuses = [said[name]["status"] for name in (HIGH, LOW, CTF, GONE, MOVED)]
    assert statuses == [*("affected", "not_affected") * 2, "under_investigation"]
    assert "pat, until" in said[LOW]["impact_statement"]
    _, kernel = bill("kernel")["components"]
    assert said[HIGH]["products"][0]["@id"] == kernel["purl"]
    assert bill("root-x")["components"][2]["purl"] == (
        "pkg:deb/debian/g%2B%2B@4%3A14-1?distro=debian-13&upstream=gcc-defaults%401.2"
    )


def test_openvex_and_cyclonedx_fit_their_schemas(validate, vex, bill):
    validate(vex, "openvex_json_schema.json")
    for name in ("kernel", "root-x"):
        validate(bill(name), "bom-1.6.SNAPSHOT.schema.json")
    with pytest.raises(jsonschema.ValidationError):
        validate({**bill("kernel"), "components": [{}]}, "bom-1.6.SNAPSHOT.schema.json")


def commit(folder, date):
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    environment = os.environ | {"GIT_COMMITTER_DATE": f"{date}T00:00:00Z"}
    for command in ("init -q", "config uploadpack.allowFilter true", "add .", "commit -qm x"):
        subprocess.run([*git, *command.split()], check=True, env=environment)


def test_update_fetches_all_three_and_keeps_what_it_cannot_refresh(casemate, tmp_path, monkeypatch):
    origin, research, kev = tmp_path / "origin", tmp_path / "research", tmp_path / "feed"
    commit(advisories.write(origin, {KEV: RECORDS[KEV], LOW: RECORDS[LOW]}), "2026-01-02")
    (entry := research / f"pocs/linux/kernelctf/{CTF}_lts").mkdir(parents=True)
    flaw = {"cve": CTF, "requirements": {"kernel_config": ["CONFIG_TLS"]}}
    (entry / "metadata.json").write_text(json.dumps({"vulnerability": flaw}))
    (entry / "exploit.c").touch()
    commit(research, "2026-01-02")
    kev.write_text(CATALOGUE)
    for variable, place in zip(feeds.SOURCES, (origin, kev, research), strict=True):
        monkeypatch.setenv(variable, place.as_uri())
    assert casemate("cve", "update").out == "2 records, 1 known exploited, 1 from kernelCTF\n"
    assert not list(feeds.folder().rglob("exploit.c"))

    (origin / f"cve/published/2026/{LOW}.json").unlink()
    advisories.write(origin, {LOW: RECORDS[LOW]}, "rejected")
    commit(advisories.write(origin, {CTF: RECORDS[CTF]}), "2026-03-04")
    kev.write_text("<html>Try again later</html>")
    done = casemate("cve", "update")
    assert done.status == 2 and "kev was not refreshed" in done.err
    for place in ([], ["--records", origin]):
        kev_entry, ctf_entry, rejected, *_ = casemate("cve", "triage", "--json", *place).json
        assert kev_entry["exploited"] and kev_entry["published"].startswith("2026-01-02")
        assert "needs TLS" in ctf_entry["reason"] and ctf_entry["published"][:7] == "2026-03"
        assert (rejected["id"], rejected["status"]) == (LOW, "rejected")


def test_the_report_has_the_funnel_of_the_last_real_triage(casemate, triage):
    triage()
    triage("--kernel-version", "6.12.99")
    guest, _ = casemate("report", "--json").json["triage"]["funnels"]
    assert (guest["counts"]["rejected"], guest["counts"]["affected"]) == (1, 6)


def test_a_record_that_cannot_be_read_becomes_overdue(triage, checkout):
    advisories.write(checkout, {GONE: {"a later format": True}})
    assert triage().status == 0
    publish(checkout, {GONE: 5})
    assert overdue(triage("--json")) == {GONE}


@pytest.mark.parametrize("shallow", [False, True])
def test_records_with_no_dates_are_not_taken_for_new(casemate, checkout, tmp_path, shallow):
    (checkout / "published-dates.tsv").unlink()
    if shallow:
        commit(checkout, day(-30))
        (checkout / "README").touch()
        commit(checkout, day(0))
        clone = ["git", "clone", "-q", "--depth=1", checkout.as_uri()]
        subprocess.run([*clone, checkout := tmp_path / "clone"], check=True)
    done = casemate("cve", "triage", "--json", "--records", checkout)
    assert done.status == 1 and "no dates" in done.err and HIGH in overdue(done)


def test_it_says_when_the_records_are_old_though_they_know_the_kernel(triage, checkout):
    publish(checkout, dict.fromkeys(RECORDS, 40))
    assert "days old" in triage().err


@pytest.mark.parametrize("damage", ["a hole", "a changed byte"])
def test_an_archive_that_is_damaged_inside_is_refused(casemate, checkout, damage):
    with tarfile.open(archive := checkout / "records.tar", "w") as opened:
        opened.add(checkout / "cve", "cve")
    with tarfile.open(archive) as opened:
        last, data = opened.getmembers()[-1].offset, archive.read_bytes()
    if damage == "a hole":
        archive.write_bytes(data[:last] + bytes(512) + data[last + 512 :])
    else:
        archive.write_bytes(gzip.compress(data + bytes(1 << 18), 0).replace(b"6.12.60", b"6.12.40"))
    done = casemate("cve", "triage", "--records", archive)
    assert done.status == 2 and "not a whole tar archive" in done.err


def test_openvex_speaks_of_each_hosts_configuration_and_not_of_all_linux(triage, monkeypatch):
    configs = advisories.config("6.12.48", "NET"), advisories.config("6.12.48", "EXT4_FS")
    hosts = [SimpleNamespace(software=lambda text=text: (text, "1.18.0")) for text in configs]
    fleet = SimpleNamespace(hosts=lambda: hosts)
    monkeypatch.setattr("casemate.cli.rollout.deployed_fleet", lambda *_: fleet)
    statements = triage("--host", "lab", "--openvex").json["statements"]
    clear, flawed = (each for each in statements if each["vulnerability"]["name"] == HIGH)
    assert (clear["status"], flawed["status"]) == ("not_affected", "affected")
    assert clear["products"] != flawed["products"] and "cpe:" not in str(clear)
