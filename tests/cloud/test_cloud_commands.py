import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from casemate.base.errors import CasemateError
from casemate.cli import cloud
from casemate.cloud import repository, routes, tunnel
from casemate.cloud.names import Site
from casemate.policy.load import PolicyError, load
from casemate.release.keys import private_path
from tests.rigs.gcp_policy import FULL, PEER, SMALL, full, write_policy, write_tenant

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    made = write_policy(tmp_path / "repository/policies", {"research": FULL, "help": SMALL})
    monkeypatch.setenv("CASEMATE_POLICIES", str(made))
    return made


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        *(
            ({"machine_type": name}, "nested")
            for name in ("e2-standard-8", "n2d-standard-8", "c4a-standard-8", "m3-ultramem-32")
        ),
        ({"machine_type": "c3-standard-192-metal"}, "Shielded"),
        ({"machine_type": "c3-standard-16"}, "4, 8, 22"),
        ({"subnet": "8.8.0.0/22"}, "private"),
        ({"subnet": "10.250.0.0/27", "count": 9}, "too small"),
        ({"subnet": "10.20.0.0/22"}, "overlaps"),
        ({"networks": [{"vpc": PEER, "ranges": "fd00:1::/64"}]}, "IPv6"),
        ({"networks": [{"vpc": PEER, "ranges": r} for r in ("10.1.0.0/16", "10.2.0.0/16")]}, "2 t"),
        (
            {
                "networks": [
                    {"vpc": "projects/corp-help/global/networks/casemate", "ranges": "10.1.0.0/16"}
                ]
            },
            "tenant's network",
        ),
    ],
)
def test_check_refuses_hosts_that_cannot_work(folder, hosts, words):
    write_tenant(folder, "research", full(**hosts))
    with pytest.raises(PolicyError) as refusal:
        load(folder)
    assert words in " ".join(map(str, refusal.value.problems))


def test_a_later_generation_has_a_project_that_no_other_tenant_can(folder):
    write_tenant(folder, "research", full(generation=2))
    assert Site.of(load(folder), "research").project == "corp-research--2"
    write_tenant(folder, "research--2", SMALL)
    with pytest.raises(PolicyError):
        load(folder)


def test_plan_lists_resources_and_points_out_a_missing_route(folder, casemate):
    write_tenant(folder, "research", full({"host": "a.test", "networks": "10.30.0.0/24"}))
    status, out, said = casemate("plan", "research", "--json")
    assert status == 0
    assert {tuple(each) for each in json.loads(out)} == {("tenant", "type", "name", "inputs")}
    assert said.count("no route") == 1 and "10.30.0.0/24" in said and "10.30." not in out


def test_tenants_that_peer_with_one_network_need_different_subnets(folder):
    for subnet, clashes in (("10.250.0.0/22", 1), ("10.250.4.0/22", 0)):
        write_tenant(folder, "help", full(subnet=subnet))
        policy = load(folder)
        assert len([*routes.clashes(Site.of(policy, name) for name in policy.tenants)]) == clashes


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("CASEMATE_SHARED"), reason="CASEMATE_SHARED is not set")
def test_the_shared_example_plans(casemate):
    example = Path(os.environ["CASEMATE_SHARED"], "examples/policies")
    status, out, _ = casemate("plan", "--policies", example)
    assert status == 0 and "3 x c3-standard-22" in out and "USD a month" in out
    assert "no route to all of 10.20.0.0/24" in out


def test_check_and_help_do_not_import_pulumi(folder):
    probe = "from casemate.cli.main import app; import sys\n"
    probe += "for words in (['check'], ['plan', '--help']): app(words, standalone_mode=False)\n"
    probe += "assert not [name for name in sys.modules if 'pulumi' in name]"
    assert subprocess.check_output([sys.executable, "-c", probe]).startswith(b"ok: 2 tenants")


def test_init_writes_a_repository_and_a_key_outside_it(casemate, tmp_path):
    root = tmp_path / "new"
    assert casemate("init", root)[0] == 0
    assert {path.name for path in root.iterdir()} == {"policies", "stacks", "hosts", ".github"}
    (public,) = load(root / "policies").org.release_keys
    assert private_path(public).is_relative_to(tmp_path / "home") and private_path(public).exists()


def test_this_repository_has_the_files_that_init_writes():
    for name, text in repository.files().items():
        if not name.endswith(".gitignore"):
            assert (ROOT / name).read_text() == text, name


@pytest.mark.skipif(not shutil.which("actionlint"), reason="NOT RUN: needs actionlint")
def test_the_workflows_are_valid(casemate, tmp_path):
    casemate("init", tmp_path)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(
    ("file", "tenants"),
    [
        ("policies/tenants/help.pub", ["help"]),
        ("policies/secrets/research/llm.json", ["research"]),
        ("policies/keys/help/agent.json", ["help"]),
        ("policies/tenants/roots.pem", ["help", "research"]),
        ("stacks/tenant/__main__.py", ["help", "research"]),
        ("README.md", []),
    ],
)
def test_changed_names_the_tenants_that_a_commit_touches(folder, casemate, file, tenants):
    def git(*words):
        who = ["-c", "user.name=t", "-c", "user.email=t@corp.test"]
        subprocess.run(["git", *who, *words], cwd=folder.parent, check=True, capture_output=True)

    git("init")
    git("add", ".")
    git("commit", "-m", "First")
    (folder.parent / file).parent.mkdir(parents=True, exist_ok=True)
    (folder.parent / file).write_text("new")
    git("add", ".")
    assert casemate("cloud", "changed", "--since=HEAD")[1].split() == tenants
    assert casemate("cloud", "changed", "--since=")[1].split() == ["help", "research"]


def test_doctor_names_missing_roles_and_tools(folder, casemate, google, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    google.missing_permissions = {"billing.budgets.create", "resourcemanager.projects.create"}
    status, out, _ = casemate("doctor", "research", "--json")
    assert status == 2
    assert {check["name"]: check["found"] for check in json.loads(out) if not check["ok"]} == {
        "pulumi": "missing",
        "gcloud": "missing",
        "release keys": "0 listed",
        "folder roles": "missing roles/resourcemanager.projectCreator",
        "billing roles": "missing roles/billing.costsManager",
    }


def test_a_tunnel_leads_to_a_running_host(policy, google, monkeypatch, tmp_path):
    (tmp_path / "gcloud").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    google.instances = [
        {"instance": f"projects/p/zones/europe-west4-{zone}/instances/{name}", "instanceStatus": s}
        for zone, name, s in (("a", "research-a", "STOPPING"), ("b", "research-b", "RUNNING"))
    ]
    assert " ".join(tunnel.command(Site.of(policy, "research"), 9443, None)[1:]) == (
        "compute start-iap-tunnel research-b 8443 --local-host-port=localhost:9443 "
        "--zone=europe-west4-b --project=corp-research"
    )


def test_a_quarantine_goes_to_every_cloud_host(casemate, folder, google, monkeypatch, tmp_path):
    answer = {"host_id": "b", "result": {"whole": True, "sandboxes": []}}
    (tmp_path / "gcloud").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/$3\n'
        f"[ $3 = b ] || {{ echo no route >&2; exit 1; }}\necho '{json.dumps(answer)}'\n"
    )
    (tmp_path / "gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    google.instances = [
        {"instance": f"projects/p/zones/z/instances/{name}", "instanceStatus": "RUNNING"}
        for name in "ab"
    ]
    status, *said = casemate("quarantine", "research", "--policies", folder)
    assert (
        status == 2 and "starts no sandbox on b" in "".join(said) and "a: no route" in "".join(said)
    )
    assert "casemate.response.onhost /var/lib/casemate supervise" in (tmp_path / "b").read_text()


def run_program(folder, stack):
    from casemate.cloud import programs
    from casemate.cloud.graph import record

    record("casemate-tenant", stack, lambda: programs.tenant(folder))


def test_pitfall_the_program_refuses_another_quota_project(folder, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "some-other-project")
    with pytest.raises(Exception, match="would override"):
        run_program(folder, "research")


def test_a_stack_with_no_tenant_file_is_not_emptied(folder):
    with pytest.raises(Exception, match="casemate down gone"):
        run_program(folder, "gone")


def test_up_asks_even_when_no_resource_changes():
    with pytest.raises(CasemateError, match="add --yes"):
        cloud._approve(False, {})


@pytest.mark.parametrize(
    "words",
    [
        ["research"],
        ["--delete-project=corp-research"],
        ["research", "--local", "--delete-project=corp-research"],
    ],
)
def test_down_leaves_the_cloud_alone_unless_told(folder, casemate, google, words):
    google.missing_buckets.add("corp-logs-state")
    status, _, said = casemate("down", *words, "--yes")
    assert status == 2 and "--delete-project" in said and google.calls == []


@pytest.mark.parametrize(("gh", "status"), [("echo abc", 0), ("echo def", 1), ("exit 1", 1)])
def test_only_the_head_of_main_is_deployed(tmp_path, gh, status):
    workflow = yaml.safe_load(repository.workflows()[".github/workflows/casemate-deploy.yml"])
    *_, check, deploy = workflow["jobs"]["deploy"]["steps"]
    assert deploy["run"].startswith("casemate up")
    (tmp_path / "gh").write_text(f"#!/bin/sh\n{gh}\n")
    (tmp_path / "gh").chmod(0o755)
    environment = {"PATH": str(tmp_path), "GITHUB_SHA": "abc"}
    assert subprocess.run(["/bin/bash", "-ec", check["run"]], env=environment).returncode == status


def test_the_workflows_use_the_pinned_python():
    text = "".join(repository.workflows().values())
    expected = (ROOT / ".python-version").read_text().strip()
    versions = re.findall(r'python-version: "(.*)"', text)
    assert versions == [expected] * text.count("actions/setup-python@") != []


def test_outside_actions_are_pinned_by_commit():
    used = re.findall(r"uses: (\w\S+)", "".join(repository.workflows().values()))
    assert used and [each for each in used if not re.search(r"@[0-9a-f]{40}$", each)] == []
