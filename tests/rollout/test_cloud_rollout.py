"""The procedure and its signed manifests, over three cloud hosts whose shells are simulated."""

import contextlib
import json
import subprocess
from types import SimpleNamespace

import pytest

from casemate.base.errors import CasemateError, Finding
from casemate.crypto.apikeys import KeyStore
from casemate.policy.load import load
from casemate.release import keys
from casemate.release.build import Builder
from casemate.rollout import cloud, deployed, procedure, servers
from casemate.rollout.procedure import Rollout
from tests.rigs.gcp import FakeGoogle
from tests.rigs.gcp_policy import Publisher
from tests.rigs.release import fake_images, stand_in

NAMES = ("a", "b", "c")


class Tenant:
    def __init__(self, folder, google):
        self.parts = stand_in(folder / "parts")
        self.publisher = Publisher(folder / "policies", google, **self.parts)
        self.publisher.publish()
        self.old = self.kernel("a")
        self.parts["images"] = fake_images(folder / "images", "2")
        self.new = self.parts["images"]["kernel"].sha256
        self.failing, self.due, self.busy, self.log = set(), set(), {}, []
        self.frozen = set()

    def manifest(self):
        return json.loads(self.publisher.manifest())["manifest"]

    def kernel(self, name):
        manifest = self.manifest()
        return manifest["hosts"].get(name, manifest["target"])["parts"]["image:kernel"]["sha256"]

    def shell(self, site, name, zone, script):
        if "systemctl restart" in script:
            self.log.append("".join(each for each in NAMES if self.kernel(each) == self.new))
        elif "manifest.json" in script:
            return self.publisher.manifest().decode().strip()
        elif "casemate.host.health" in script:
            kernel = {"version": "", "sha256": self.kernel(name)}
            policy = site.tenant.digest
            return json.dumps(
                {"state": "ready", "faults": [], "policy": policy, "kernels": {"minimal": kernel}}
            )
        elif "probe" in script and name in self.failing and self.kernel(name) == self.new:
            raise CasemateError("base: the guest crashed")
        elif "force" in script:
            self.log.append(f"end {self.busy.pop(name)} on {name}")
        elif "retire" in script:
            return json.dumps({"running": self.busy.get(name, 0), "frozen": name in self.frozen})
        elif "vmlinuz" in script:
            return "6.12.1-amd64 6.12.2-amd64" if name in self.due else "6.12.2-amd64"
        elif "reboot" in script:
            self.log.append(f"reboot {name}")
            self.due.remove(name)
        elif "boot_id" in script:
            return str(name in self.due)
        return "{}"

    def roll(self):
        folder = self.publisher.folder
        steps = Rollout(cloud.CloudFleet(folder, load(folder), "research", print), 0, print)
        self.log.clear()
        try:
            steps.run()
        finally:
            self.results = [report["result"] for report in steps.reports.values()]


@pytest.fixture
def tenant(tmp_path, monkeypatch):
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv(keys.VARIABLE, raising=False)
    with FakeGoogle() as google:
        google.stand_in(monkeypatch).instances = [
            {"instance": f"zones/z/instances/{name}", "instanceStatus": "RUNNING"} for name in NAMES
        ]
        tenant = Tenant(tmp_path, google)
        monkeypatch.setattr(cloud, "_read", tenant.shell)
        monkeypatch.setattr(deployed, "Builder", lambda *given: Builder(*given, **tenant.parts))
        monkeypatch.setattr(procedure, "POLL_SECONDS", 0)
        yield tenant


def test_hosts_move_in_turn_and_only_then_drain_and_reboot(tenant):
    tenant.busy, tenant.due = {"a": 2, "b": 1}, {"b"}
    tenant.roll()
    assert tenant.log == ["a", "ab", "abc", "end 2 on a", "end 1 on b", "reboot b"]
    final = tenant.manifest()
    assert not final["hosts"] and tenant.kernel("a new host") == tenant.new
    tenant.roll()
    assert (tenant.log, tenant.manifest(), tenant.results) == ([], final, ["current"] * 3)


@pytest.mark.parametrize(("failing", "log"), [("a", ["a", ""]), ("b", ["a", "ab", "a", ""])])
def test_a_failed_check_takes_every_moved_host_back_and_ends_nothing(tenant, failing, log):
    tenant.failing, tenant.busy, tenant.due = {failing}, {"a": 1}, {"a"}
    with pytest.raises(Finding, match=f"{failing} failed: base: the guest crashed"):
        tenant.roll()
    assert tenant.log == log and tenant.results[0] == "restored" != tenant.results[2]
    assert {tenant.kernel(name) for name in NAMES} == {tenant.old}
    assert tenant.manifest()["serial"] == len(log) + 1


def test_a_rollout_that_was_cut_short_still_has_its_way_back(tenant):
    folder = tenant.publisher.folder
    fleet = cloud.CloudFleet(folder, load(folder), "research", print)
    fleet.prepare()
    fleet.move("a")
    fleet.move("b")
    tenant.failing = {"a"}
    with pytest.raises(Finding):
        tenant.roll()
    assert {tenant.kernel(name) for name in NAMES} == {tenant.old}


def test_what_no_trusted_key_signed_is_never_signed_as_the_way_back(tenant):
    forged = tenant.publisher.manifest().replace(tenant.old.encode(), b"f" * 64)
    tenant.publisher.replace("manifest.json", forged)
    with pytest.raises(CasemateError, match="none to go back to"):
        tenant.roll()
    assert tenant.publisher.manifest() == forged


def test_a_host_that_stays_on_the_old_release_fails_its_check(tenant, monkeypatch):
    monkeypatch.setattr(tenant, "kernel", lambda _: tenant.old)
    with pytest.raises(Finding, match="did not take up the release"):
        tenant.roll()


@pytest.mark.parametrize(
    ("running", "installed", "newer"),
    [
        ("6.12.9+deb13-amd64", "6.12.9+deb13-amd64 6.12.10+deb13-amd64", "6.12.10+deb13-amd64"),
        ("6.12.9+deb13-cloud-amd64", "6.12.8+deb13-cloud-amd64 6.12.10+deb13-amd64", None),
        ("6.12.9+deb13-amd64", "6.12.10+deb13-cloud-amd64", None),
        ("6.1.0-9-amd64", "6.1.0-10-amd64", "6.1.0-10-amd64"),
        ("6.12.9", "", None),
    ],
)
def test_a_reboot_is_due_for_a_later_kernel_of_the_same_flavour(running, installed, newer):
    def read(script):
        machine = f"uname() {{ echo {running}; }}; ls() {{ printf 'vmlinuz-%s\\n' {installed}; }}"
        return subprocess.check_output(["sh", "-c", f"{machine}\n{script}"], text=True)

    assert deployed.Deployed("a", read, None).newer_kernel() == newer


@pytest.mark.parametrize("failing", [set(), {"a"}])
def test_what_up_ships_during_a_rollout_is_not_undone(tenant, monkeypatch, failing):
    shipped = []

    def shell(site, name, zone, script):
        try:
            return tenant.shell(site, name, zone, script)
        finally:
            if "probe" in script and not shipped:
                KeyStore(tenant.publisher.folder, "research").create("replacement", None, None)
                tenant.publisher.publish()
                shipped.append(tenant.manifest())

    tenant.failing = failing
    monkeypatch.setattr(cloud, "_read", shell)
    with pytest.raises(CasemateError, match="another release was published") as caught:
        tenant.roll()
    assert caught.value.exit_status == 2 and [tenant.manifest()] == shipped
    assert "not serving" not in tenant.results


def test_after_an_interruption_another_release_is_still_tried_on_one_host(tenant, tmp_path):
    folder = tenant.publisher.folder
    fleet = cloud.CloudFleet(folder, load(folder), "research", print)
    fleet.prepare()
    fleet.move("a")
    fleet.move("b")
    tenant.parts["images"] = fake_images(tmp_path / "later", "3")
    tenant.new = tenant.parts["images"]["kernel"].sha256
    tenant.roll()
    assert tenant.log == ["a", "ab", "abc"]


def test_a_connection_lost_while_draining_takes_no_host_back(tenant, monkeypatch):
    def shell(site, name, zone, script):
        if "force" in script:
            raise CasemateError("lost the connection")
        return tenant.shell(site, name, zone, script)

    tenant.busy = {"b": 1}
    monkeypatch.setattr(cloud, "_read", shell)
    with pytest.raises(CasemateError, match="b: it was not drained") as caught:
        tenant.roll()
    assert caught.value.exit_status == 2 and tenant.log == ["a", "ab", "abc"]


def test_a_host_with_an_unsaved_quarantined_sandbox_is_not_rebooted(tenant):
    tenant.due, tenant.frozen = {"a", "b"}, {"a"}
    tenant.roll()
    assert tenant.log == ["a", "ab", "abc", "reboot b"]


def test_a_server_that_up_has_reached_meanwhile_is_left_alone(tenant, monkeypatch):
    folder = tenant.publisher.folder
    fleet = servers.ServerFleet(folder, load(folder), "research", print)
    fleet._servers = {"a": None}
    fleet._stages.prepare({"a": ("a", tenant.publisher.manifest())})
    fleet._stages.forward("a")
    KeyStore(folder, "research").create("replacement", None, None)
    link = SimpleNamespace(text=lambda _: tenant.publisher.publish().decode().strip())
    monkeypatch.setattr(servers, "entry", lambda _: ())
    monkeypatch.setattr(servers, "connect", lambda: contextlib.nullcontext(link))
    with pytest.raises(procedure.Overtaken):
        fleet.restore("a")
