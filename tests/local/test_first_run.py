"""An emulated host boots Debian's kernel until the minimal one is built, and says so."""

import json
from types import SimpleNamespace

import pytest

from casemate.base.home import cache_dir
from casemate.base.kernels import KERNELS
from casemate.image.build import build
from casemate.image.cache import BuiltImage
from casemate.image.recipe import Recipe, list_image_names
from casemate.local import lifecycle, offer
from casemate.local.files import LocalLayout
from casemate.local.publish import publish
from casemate.local.substitution import select_kernels
from casemate.policy.load import load
from casemate.runtime.release import Artifact, Release
from tests.rigs.host import TENANT, Host, eventually, sh

POLICY = """\
version: 1
profiles:
  base: {memory: 192MiB, disk: 256MiB}
  larger: {kernel: debian, memory: 192MiB, disk: 256MiB}
"""


def add_to_cache(cache, name, directory):
    (cache / "keys").mkdir(parents=True, exist_ok=True)
    (cache / "keys" / Recipe.read().key(name)).symlink_to(directory)


@pytest.mark.guest
@pytest.mark.timeout(900)
def test_the_substitute_runs_until_the_minimal_kernel_is_built(tmp_path):
    images, cache = build(["python"], print, kernels=KERNELS), tmp_path / "cache"
    minimal = images.pop("kernel")
    for name, image in images.items():
        add_to_cache(cache, name, image.path.parent)
    host = Host(tmp_path, POLICY)
    host.env |= {"CASEMATE_CACHE": str(cache), "CASEMATE_MONITOR": "qemu"}

    def read_kernel(sandbox):
        (record,) = host.records("--sandbox", sandbox.sandbox_id, "--event", "sandbox.create")
        suffix = sh(sandbox, "uname -r").stdout.strip().partition("-")[2]
        return suffix, record["kernel"], record.get("declared_kernel")

    with host.serving():
        for command in (["up", "--local"], ["status"]):
            assert b"boot Debian's larger kernel" in host.cli(*command).stderr
        assert host.status()["substitute_kernel"] == "debian"
        (record,) = eventually(lambda: host.records("--event", "host.release"))
        assert record["substitute_kernel"] == "debian"
        early, declared = host.create(), host.create("larger")
        assert read_kernel(early) == ("cloud-amd64", "debian", "minimal")
        assert read_kernel(declared) == ("cloud-amd64", "debian", None)
        sh(early, "echo kept > /dev/shm/note")
        early.pause()

        add_to_cache(cache, "kernel", minimal.path.parent)
        assert b"Debian's" not in host.cli("up", "--local").stderr
        status = host.status()
        assert (status["substitute_kernel"], list(status["kernels"])) == (None, list(KERNELS))
        assert [each["id"] for each in status["old_kernels"]] == [early.sandbox_id]
        assert read_kernel(host.create()) == ("casemate", "minimal", None)
        assert sh(early.connect(), "cat /dev/shm/note").stdout == "kept\n"
        assert not host.records("--event", "host.patched")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """It has an empty cache, and is never started."""
    host = Host(tmp_path, POLICY)
    monkeypatch.setenv("CASEMATE_HOME", str(host.home))
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "cache"))
    return host


def test_a_profile_too_small_for_the_substitute_gets_a_compile(host):
    assert select_kernels(host.policies, load(host.policies).tenant(TENANT)) == {"debian"}
    host.policy_file.write_text(POLICY.replace("192MiB", "128MiB", 1))
    assert select_kernels(host.policies, load(host.policies).tenant(TENANT)) == set(KERNELS)


def test_a_host_never_goes_back_from_the_minimal_kernel(host):
    tenant = load(host.policies).tenant(TENANT)
    publish(host.policies, tenant, {"kernel": Artifact(path="/old", sha256="0")})
    assert select_kernels(host.policies, tenant) == set(KERNELS)


def test_a_revocation_adds_no_field_that_a_host_from_before_an_upgrade_would_refuse(host):
    host.cli("key", "create", f"{TENANT}/leaked")
    layout = publish(host.policies, load(host.policies).tenant(TENANT), {})
    layout.run.mkdir()
    before = json.loads(layout.release.read_bytes())
    del before["substitute_kernel"], before["tenant"]["profiles"]["base"]["kernel"]
    layout.release.write_text(json.dumps(before))
    host.cli("key", "revoke", f"{TENANT}/leaked")
    after = json.loads(layout.release.read_bytes())
    assert [len(each.pop("api_keys")) for each in (before, after)] == [2, 1]
    assert after == before


@pytest.mark.parametrize(
    ("monitor", "expected"),
    [("qemu", [True, True]), ("firecracker", [True, False, False])],
)
def test_a_host_with_kvm_gets_the_declared_kernels(host, monkeypatch, monitor, expected):
    substitutions = []

    def build_images(roots, progress, policies, kernels):
        return dict.fromkeys(list_image_names(roots, kernels), BuiltImage(cache_dir() / "x", "0"))

    def start_host(layout, _):
        release = Release.model_validate_json(layout.release.read_bytes())
        assert ("kernel" in release.images) != release.substitute_kernel
        substitutions.append(release.substitute_kernel)
        layout.config.write_text(json.dumps({"monitor": monitor}))

    monkeypatch.setattr("casemate.image.tenants.build", build_images)
    monkeypatch.setattr(lifecycle.doctor, "require_host", lambda *_: None)
    monkeypatch.setattr(lifecycle.offer, "make", lambda *_: offer.Offer("auto"))
    monkeypatch.setattr(lifecycle.hosts, "start", start_host)
    monkeypatch.setattr(lifecycle.hosts, "wait_until_ready", lambda _: {"monitor": monitor})
    monkeypatch.setattr(lifecycle, "verify_local", lambda _: SimpleNamespace(ok=True))
    for _ in range(2):
        lifecycle.up(host.policies, None, print)
    assert substitutions == expected
    assert LocalLayout.of(TENANT).read_monitor() == monitor
