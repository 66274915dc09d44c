"""`casemate image update` moves the Firecracker pin, and the other commands then use it."""

import json
import zipfile
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from casemate.cli.main import app
from casemate.firecracker import install, pin
from casemate.image import resolve
from casemate.image.pins import Lock
from casemate.image.recipe import Recipe
from casemate.local import doctor, offer
from casemate.policy.load import load
from casemate.release.authority import ensure_authority
from casemate.release.build import Builder
from casemate.release.keys import ensure_signing_key
from tests.rigs.release import stand_in


@pytest.fixture
def policy_directory(tmp_path, monkeypatch, releases):
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "home"))
    directory = tmp_path / "policies"
    (directory / "tenants").mkdir(parents=True)
    (directory / "org.yaml").write_text("version: 1\n")
    (directory / "tenants/dev.yaml").write_text("version: 1\nprofiles: {base: {image: python}}\n")
    return directory


@pytest.fixture
def newer_debian(monkeypatch):
    """Debian's index, in which each image has gained one package."""
    shipped = Lock.parse(Recipe.read().files["nix/locks/agent.json"]).packages

    def resolve_packages(*_, alone):
        return Lock("20990101T000000Z", {"added": next(iter(shipped.values()))})

    monkeypatch.setattr(resolve, "Index", lambda *_: SimpleNamespace(resolve=resolve_packages))


def run_command(policy_directory, *arguments):
    return CliRunner().invoke(app, [*arguments, "--policies", str(policy_directory)])


def list_locks(policy_directory):
    return {path.stem for path in policy_directory.glob("locks/*")}


@pytest.mark.parametrize(
    ("names", "expected_locks"),
    [
        ([], {"kernel", "agent", "root-python", "firecracker"}),
        (["firecracker"], {"firecracker"}),
        (["agent"], {"agent"}),
    ],
    ids=["default", "firecracker", "agent"],
)
def test_update_moves_what_is_named(
    policy_directory, releases, newer_debian, names, expected_locks
):
    releases.publish("1.90.0")
    result = run_command(policy_directory, "image", "update", *names)
    assert result.exit_code == 0, result.exception
    assert list_locks(policy_directory) == expected_locks
    assert ("-> 1.90.0" in result.stdout) == ("firecracker" in expected_locks)


@pytest.mark.parametrize("names", [[], ["agent", "firecracker"]], ids=["default", "named"])
def test_missing_release_does_not_lose_the_debian_pins(policy_directory, newer_debian, names):
    result = run_command(policy_directory, "image", "update", "--json", *names)
    report = json.loads(result.stdout)
    assert report["locks/agent.lock"]["changed"]
    assert "404" in report[pin.LOCK_FILE]["error"]
    assert list_locks(policy_directory) & {"agent", "firecracker"} == {"agent"}
    if names:
        assert "cannot fetch" in str(result.exception)
    else:
        assert result.exit_code == 0 and "Firecracker's pin was not updated" in result.stderr


def test_release_and_local_host_use_the_deployments_pin(
    policy_directory, releases, monkeypatch, tmp_path
):
    pin.write_lock(policy_directory, pin.Pin((1, 90, 0), releases.publish("1.90.0")))
    monkeypatch.setenv(offer.VARIABLE, "auto")
    monkeypatch.setattr(offer, "lack_of_kvm", lambda: "")
    monkeypatch.setattr(install.shutil, "which", lambda _: None)
    assert doctor._check_firecracker(policy_directory).found.startswith("1.90.0, which")
    assert install.version(tmp_path / offer.make(print, policy_directory).programs) == (1, 90, 0)

    ensure_signing_key(policy_directory)
    ensure_authority(policy_directory, "dev")
    parts = stand_in(tmp_path / "parts") | {"firecracker": None}
    bundle = Builder(policy_directory, load(policy_directory), print, **parts).release("dev")
    with zipfile.ZipFile(bundle.parts[bundle.manifest.target.parts["firecracker"].sha256]) as part:
        assert b"v1.90.0" in part.read("firecracker")


def test_check_reports_a_corrupt_lock(policy_directory):
    (policy_directory / "locks").mkdir()
    (policy_directory / pin.LOCK_FILE).write_text("{}")
    (problem,) = json.loads(run_command(policy_directory, "check", "--json").stdout)["problems"]
    assert problem["file"] == pin.LOCK_FILE
