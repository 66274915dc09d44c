"""The real Pulumi CLI on a file backend, with the policy pack and a stand-in for the provider."""

import base64
import json
import os
import shutil
import subprocess
import sys

import pytest
import tenacity

from casemate.crypto.secrets import SecretStore
from casemate.policy.load import load
from casemate.release import keys, parts
from casemate.release.authority import ensure_authority
from tests.rigs import gcp_provider
from tests.rigs.gcp import OPERATOR_TOKEN
from tests.rigs.gcp_hosts import BUSY, DRAINED, Hosts
from tests.rigs.gcp_policy import FULL, full, write_policy, write_tenant
from tests.rigs.release import fake_firecracker

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3000),
    pytest.mark.skipif(not shutil.which("pulumi"), reason="NOT RUN: needs the Pulumi CLI"),
    pytest.mark.skipif(os.geteuid() != 0, reason="NOT RUN: only root gets a closed namespace"),
]

SECRET = b"canary-5f0c1e9a7b3d"
OPEN_FIREWALL = """
import pulumi_gcp
pulumi_gcp.compute.Firewall(
    "planted",
    network="casemate",
    source_ranges=["0.0.0.0/0"],
    allows=[{"protocol": "tcp", "ports": ["22"]}],
)
"""


class Repository:
    def __init__(self, root):
        self.root, self.policies = root / "repository", root / "repository/policies"
        self.state, self.log = root / "state", root / "steps"
        self.state.mkdir()

    def pulumi(self, *arguments):
        """As someone who uses no `casemate up`."""
        done = subprocess.run(
            ["pulumi", "--non-interactive", *arguments],
            cwd=self.root / "stacks/tenant",
            env=os.environ | {"PULUMI_CONFIG_PASSPHRASE": "", "PULUMI_PYTHON_CMD": sys.executable},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout

    def steps(self):
        """What the provider was asked to do since the last call."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return [tuple(json.loads(line)) for line in lines]

    def stored(self):
        return b"".join(path.read_bytes() for path in self.state.rglob("*") if path.is_file())


@pytest.fixture
def repository(tmp_path, monkeypatch, casemate, google):
    made = Repository(tmp_path)
    assert casemate("init", made.root)[0] == 0
    (made.policies / "tenants/dev.yaml").unlink()
    write_policy(made.policies, {"research": FULL})
    keys.ensure_signing_key(made.policies)
    ensure_authority(made.policies, "research")
    SecretStore(made.policies, "research").set("llm", SECRET)
    for name, value in {
        "PATH": f"{gcp_provider.install(tmp_path / 'bin')}:{os.environ['PATH']}",
        "GCP_STEPS": made.log,
        "PULUMI_HOME": tmp_path / "pulumi",
        "PULUMI_BACKEND_URL": f"file://{made.state}",
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "CASEMATE_POLICIES": made.policies,
        "CASEMATE_FIRECRACKER": fake_firecracker(tmp_path / "firecracker"),
        "CASEMATE_SETTLE_SECONDS": 0,
    }.items():
        monkeypatch.setenv(name, str(value))
    return made


def manifest(google):
    return json.loads(google.bucket("corp-research-releases")["manifest.json"])["manifest"]


def test_a_tenants_life(repository, google, casemate, monkeypatch):
    from casemate.cloud import stacks

    pack, software = "--policy-pack=../../policies/crossguard", parts.software()
    assert repository.pulumi("stack", "init", "research")[0] == 0
    status, said = repository.pulumi("preview", pack)
    assert status == 0 and "casemate-cis" in said, said
    assert repository.steps() == [] and google.calls == []

    status, said = repository.pulumi("up", "--yes", "--skip-preview", pack)
    assert status == 0, said
    made = repository.steps()
    assert len(made) > 80 and {step for step, *_ in made} == {"create"}
    assert manifest(google)["serial"] == 1
    sealing_key = SecretStore(repository.policies, "research").private_key_path.read_bytes()
    assert google.secrets == {("corp-research", "sealing-key"): [sealing_key]}

    status, said = repository.pulumi("up", "--yes", "--skip-preview", "--expect-no-changes", pack)
    assert status == 0 and repository.steps() == [], said
    # Casemate's own code is part of a release.
    assert manifest(google)["serial"] == 1 or parts.software() != software

    # A new secret changes no resource.
    before = manifest(google)
    SecretStore(repository.policies, "research").set("llm", SECRET)
    status, _, said = casemate("up", "research")
    assert status == 2 and "Steps: release 1." in said and manifest(google) == before, said

    # A policy edit, with an API that is not ready at first, and a stray quota project.
    rule = {"host": "git.corp.test", "port": 22, "protocol": "tcp", "networks": "10.20.3.0/24"}
    write_tenant(repository.policies, "research", full(rule))
    repository.log.with_suffix(".fault").write_text("to-private-22")
    monkeypatch.setattr(stacks, "RETRY_WAIT", tenacity.wait_none())
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "some-other-project")
    status, out, said = casemate("up", "research", "--yes", "--json")
    assert status == 0 and "trying again" in said, said
    assert json.loads(out)[0]["policy"] == load(repository.policies).tenant("research").digest
    edits = {("update", "Firewall", "to-internet"), ("create", "Firewall", "to-private-22")}
    assert set(repository.steps()) == edits
    assert manifest(google)["serial"] == before["serial"] + 1
    assert manifest(google)["target"]["parts"]["policy"] != before["target"]["parts"]["policy"]

    stored = repository.stored()
    signing_key = keys.private_path(load(repository.policies).org.release_keys[0]).read_bytes()
    sealed = SecretStore(repository.policies, "research").sealed()["llm"].encode()
    secrets = (SECRET, sealed, sealing_key.strip(), signing_key.split(b"\n")[1])
    assert b"corp-research-releases" in stored
    assert not [
        each for each in (*secrets, OPERATOR_TOKEN.encode(), b"ciphertext") if each in stored
    ]

    status, said = repository.pulumi("destroy", "--yes")
    assert status != 0 and "protected" in said and repository.steps() == [], said

    (repository.policies / "tenants/research.yaml").unlink()
    status, said = repository.pulumi("up", "--yes", "--skip-preview")
    assert status != 0 and "casemate down research" in said and repository.steps() == [], said
    status, out, _ = casemate("cloud", "stacks", "--json")
    assert (status, json.loads(out)) == (1, [{"tenant": "research", "state": "orphaned"}])

    down = ("down", "research", "--delete-project", "corp-research")
    status, _, said = casemate(*down)
    assert status == 2 and "corp-research" in said and repository.steps() == []
    google.missing_permissions.add("resourcemanager.projects.delete")
    assert casemate(*down, "--yes")[0] == 2
    google.missing_permissions.clear()
    status, _, said = casemate(*down, "--yes")
    assert status == 0, said
    deleted = {name for _, _, name in repository.steps()}
    assert deleted >= {"hosts", "vpc", "lien", "budget", "releases", "host-adds-logs"}
    kept = {"audit", "audit-key", "audit-key-user", "audit-reader user:pat@corp.test", "disks-key"}
    kept |= {"all-logs", "sink-adds-logs"}
    assert kept <= {name for _, _, name in made} - deleted
    assert google.deleted_projects == ["corp-research"]
    records = [json.loads(text) for text in google.bucket("corp-research-audit").values()]
    assert [each["event"] for each in records] == ["disposal.start"] * 2 + ["disposal.end"]
    assert casemate("cloud", "stacks", "--json")[:2] == (0, "[]\n")


def test_a_state_with_the_oslogin_item_can_be_updated_and_destroyed(
    repository, google, casemate, tmp_path
):
    """Earlier releases declared that item, and Google refuses to delete it."""
    state_file = tmp_path / "state.json"

    def add_oslogin_item():
        assert repository.pulumi("stack", "export", "--file", state_file)[0] == 0
        state = json.loads(state_file.read_text())
        resources = state["deployment"]["resources"]
        (settings,) = (each for each in resources if each["urn"].endswith("::metadata-casemate"))
        (group,) = (each for each in resources if each["urn"].endswith("GroupManager::hosts"))
        inputs = settings["inputs"] | {"key": "enable-oslogin", "value": "TRUE"}
        urn = settings["urn"].replace("metadata-casemate", "metadata-enable-oslogin")
        item = settings | {"urn": urn, "id": "enable-oslogin", "inputs": inputs, "outputs": inputs}
        resources.insert(resources.index(settings), item)
        group["dependencies"].append(urn)
        state_file.write_text(json.dumps(state))
        assert repository.pulumi("stack", "import", "--file", state_file)[0] == 0
        repository.steps()

    assert repository.pulumi("stack", "init", "research")[0] == 0
    status, output = repository.pulumi("up", "--yes", "--skip-preview")
    assert status == 0, output

    add_oslogin_item()
    status, _, output = casemate("up", "research", "--yes")
    assert status == 0 and repository.steps() == [], output
    assert "metadata-enable-oslogin" not in repository.pulumi("stack", "export")[1]

    add_oslogin_item()
    status, _, output = casemate("down", "research", "--delete-project", "corp-research", "--yes")
    assert status == 0, output
    assert {"metadata-casemate", "hosts", "vpc"} <= {name for *_, name in repository.steps()}
    assert google.deleted_projects == ["corp-research"]


@pytest.mark.vm
def test_a_lower_count_removes_only_drained_hosts(repository, google, casemate, monkeypatch):
    up = ("up", "--yes", "--skip-preview", "--policy-pack=../../policies/crossguard")
    write_tenant(repository.policies, "research", full(count=2))
    assert repository.pulumi("stack", "init", "research")[0] == 0
    status, said = repository.pulumi(*up)
    assert status == 0 and ("create", "RegionPerInstanceConfig", "etcd-2") in repository.steps(), (
        said
    )
    seed = google.secrets["corp-research", "etcd-seed"][0]
    assert base64.b64encode(seed) not in repository.stored()

    hosts = Hosts(google, monkeypatch, a=BUSY, b=BUSY)
    write_tenant(repository.policies, "research", full(count=1))
    before = manifest(google)
    for status, *said in (repository.pulumi(*up), casemate("up", "research", "--yes")):
        assert status != 0 and "casemate drain research b" in "".join(said), said
    assert {name for *_, name in repository.steps()} <= {"budget"}
    assert manifest(google) == before and hosts.left() == ["a", "b"]

    hosts.held["a"] = DRAINED
    status, _, said = casemate("up", "research", "--yes")
    assert status == 0 and hosts.left() == ["b"], said
    steps = set(repository.steps())
    assert {(step, name) for step, kind, name in steps if kind == "RegionInstanceGroupManager"} == {
        ("update", "hosts"),
        ("delete", "etcd"),
    }


@pytest.mark.parametrize("name", ["PULUMI_CONFIG_PASSPHRASE", "PULUMI_CONFIG_PASSPHRASE_FILE"])
def test_an_operators_passphrase_locks_nobody_out(repository, monkeypatch, tmp_path, name):
    from casemate.cloud.stacks import open_stacks

    assert repository.pulumi("stack", "init", "research")[0] == 0
    assert repository.pulumi("config", "set", "--secret", "label", "shared")[0] == 0
    (tmp_path / "phrase").write_text("mine")
    monkeypatch.setenv(name, str(tmp_path / "phrase"))
    with open_stacks(repository.policies, load(repository.policies), print) as stacks:
        assert stacks.select("research").get_config("label").value == "shared"


def test_down_deletes_only_the_project_that_is_named(repository, google, casemate, tmp_path):
    project = {"type": "gcp:organizations/project:Project", "custom": True, "id": "p"}
    project["urn"] = f"urn:pulumi:research::casemate-tenant::{project['type']}::project"
    project["inputs"] = {"projectId": "corp-research"}
    (tmp_path / "s").write_text(json.dumps({"version": 3, "deployment": {"resources": [project]}}))
    assert repository.pulumi("stack", "init", "research")[0] == 0
    assert repository.pulumi("stack", "import", "--file", tmp_path / "s")[0] == 0
    # The stack is reached even though the tenant has moved to servers.
    write_tenant(
        repository.policies,
        "research",
        {"servers": [{"address": "a.corp.test"}], "profiles": {"base": {}}},
    )
    status, _, said = casemate("down", "research", "--delete-project", "corp-help", "--yes")
    assert status == 2 and "is corp-research, not corp-help" in said, said
    assert repository.steps() == [] and google.calls == []


def test_a_planted_open_firewall_is_blocked(repository, google, casemate):
    with (repository.root / "stacks/tenant/__main__.py").open("a") as program:
        program.write(OPEN_FIREWALL)
    status, _, said = casemate("up", "research", "--yes")
    assert status == 1 and "planted breaks CIS 3.6" in said, said
    assert repository.steps() == [] and not google.objects
    assert b"research" not in repository.stored()


def test_the_first_org_run_moves_its_state_to_the_bucket(
    repository, google, casemate, monkeypatch, tmp_path
):
    from casemate.cloud import stacks

    monkeypatch.delenv("PULUMI_BACKEND_URL")
    monkeypatch.setattr(stacks, "backend_url", lambda _: f"file://{repository.state}")
    google.missing_buckets.add("corp-logs-state")
    status, out, said = casemate("cloud", "org", "--yes", "--json")
    assert status == 0, said
    assert json.loads(out)["GCP_DEPLOY_ACCOUNT"] == "ci-deploy@corp-logs.iam.gserviceaccount.com"
    assert not list((tmp_path / "home/bootstrap").iterdir())
    (pem,) = google.secrets["corp-logs", "release-signing-key"]
    assert pem.split(b"\n")[1] not in repository.stored()
    google.missing_buckets.clear()
    assert casemate("cloud", "org", "--dry", "--json")[:2] == (0, "{}\n")
