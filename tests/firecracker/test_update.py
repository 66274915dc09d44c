"""Moving a deployment's pin, against a loopback mock of the releases."""

import json

import pytest

from casemate.base.errors import CasemateError
from casemate.firecracker import install, pin
from casemate.firecracker.pin import Pin
from casemate.firecracker.update import update_pin
from tests.rigs.firecracker_releases import build_archive, get_archive_path

CHECKSUM_PATH = f"{get_archive_path('1.90.0')}.sha256.txt"


@pytest.fixture
def policy_directory(tmp_path, releases):
    (tmp_path / "policies").mkdir()
    return tmp_path / "policies"


def test_update_pins_the_published_checksum(releases, policy_directory):
    expected = Pin((1, 90, 0), releases.publish("1.90.0"))
    assert update_pin(policy_directory, print) == (pin.SHIPPED, expected)
    lock = json.loads((policy_directory / "locks/firecracker.lock").read_text())
    assert lock == {"format": 1, "version": "1.90.0", "sha256": expected.sha256}
    assert pin.read_effective_pin(policy_directory) == expected
    assert install.version(install.at_hand(policy_directory)) == (1, 90, 0)


def test_another_machine_downloads_only_the_locked_archive(
    releases, policy_directory, monkeypatch, tmp_path
):
    releases.publish("1.90.0")
    update_pin(policy_directory, print)
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "second-cache"))
    assert install.version(install.obtain(print, policy_directory)) == (1, 90, 0)
    # The release's archive and checksum are both replaced after the pin was made.
    releases.publish("1.90.0", build_archive("1.90.0", links=["extra"]))
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "third-cache"))
    update_pin(policy_directory, print)
    with pytest.raises(CasemateError, match="not the pinned file"):
        install.obtain(print, policy_directory)


@pytest.mark.parametrize("latest", ["1.90.0", "1.89.7", "1.9.99"])
def test_pin_never_moves_backwards(releases, policy_directory, latest):
    pin.write_lock(policy_directory, locked := Pin((1, 90, 0), "a" * 64))
    releases.publish(latest)
    assert update_pin(policy_directory, print) == (locked, locked)
    assert pin.read_effective_pin(policy_directory) == locked


@pytest.mark.parametrize("version", [(1, 17, 0), pin.SHIPPED.version])
def test_shipped_pin_overrides_a_lock_that_is_not_later(policy_directory, version):
    pin.write_lock(policy_directory, Pin(version, "a" * 64))
    assert pin.read_effective_pin(policy_directory) == pin.SHIPPED


@pytest.mark.parametrize(
    ("path", "body", "expected_error"),
    [
        (CHECKSUM_PATH, None, "cannot fetch .*404"),
        (CHECKSUM_PATH, b"<html>\xff", "does not hold the SHA-256"),
        (CHECKSUM_PATH, b"a" * 64 + b"  firecracker-v1.90.0-aarch64.tgz\n", "does not hold"),
        (CHECKSUM_PATH, b"a" * 64 + b"  firecracker-v1.90.0-x86_64.tgz\n", "not the pinned file"),
        (get_archive_path("1.90.0"), None, "cannot download"),
    ],
    ids=["no checksum", "page", "other archive", "wrong checksum", "no archive"],
)
def test_faulty_release_is_not_pinned(releases, policy_directory, path, body, expected_error):
    releases.publish("1.90.0")
    releases.files[path] = body
    with pytest.raises(CasemateError, match=expected_error):
        update_pin(policy_directory, print)
    assert not list(policy_directory.iterdir())


@pytest.mark.parametrize(
    ("latest", "expected_error"),
    [("2.0.0", "new major version"), ("1.90.0-dev", "does not redirect to a tag")],
)
def test_unsupported_release_is_not_pinned(releases, policy_directory, latest, expected_error):
    releases.publish(latest)
    with pytest.raises(CasemateError, match=expected_error):
        update_pin(policy_directory, print)
    assert not list(policy_directory.iterdir())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"format": 2, "version": "1.90.0", "sha256": "%s"}' % (b"a" * 64),
        b'{"format": 1, "version": "1.90.0/../x", "sha256": "%s"}' % (b"a" * 64),
        b'{"format": 1, "version": "1.90.0", "sha256": "../x"}',
    ],
    ids=["empty", "binary", "list", "deep", "format", "version", "sha256"],
)
def test_corrupt_lock_is_an_error_and_never_the_shipped_pin(policy_directory, content):
    (policy_directory / "locks").mkdir()
    (policy_directory / pin.LOCK_FILE).write_bytes(content)
    with pytest.raises(CasemateError, match=r"firecracker\.lock: it is corrupt"):
        pin.read_effective_pin(policy_directory)
