"""Pins are resolved by the real apt, from a small archive that is signed here."""

import hashlib
import json
import subprocess
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256
from casemate.base.kernels import KERNELS
from casemate.cli.main import app
from casemate.image import build, resolve
from casemate.image.cache import BuiltImage
from casemate.image.mirrors import VARIABLES, Mirrors
from casemate.image.pins import Lock, Pin
from casemate.image.recipe import Recipe
from casemate.image.resolve import Index
from casemate.image.tools import run
from tests.rigs import advisories

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("apt_settings")]


def package(name, version, pool, extra=""):
    return (
        f"Package: {name}\nVersion: {version}\nArchitecture: amd64\nSize: 1\n{extra}"
        f"Filename: {pool}/{name}_{version}_amd64.deb\nSHA256: {version * 64}\n\n"
    )


SUITES = {
    "trixie": package("app", "1", "pool/main", "Depends: lib\nRecommends: extra\n")
    + package("lib", "1", "pool/main")
    + package("extra", "1", "pool/main")
    + package("linux-image-cloud-amd64", "3", "pool/main", "Depends: linux-image-6.3-cloud\n")
    + package("linux-image-6.3-cloud", "3", "pool/main", "Depends: lib\n")
    + package("linux-image-6.3-cloud-unsigned", "3", "pool/main")
    + package("linux-image-6.4-cloud-unsigned", "4", "pool/main"),
    "trixie-updates": "",
    "trixie-security": package("lib", "2", "pool/updates/main"),
}


@pytest.fixture
def open_index(served, tmp_path, monkeypatch):
    directory, url = served
    for variable in VARIABLES.values():
        monkeypatch.setenv(variable, url)
    (tmp_path / "gpg").mkdir(mode=0o700)
    monkeypatch.setenv("GNUPGHOME", str(tmp_path / "gpg"))
    for name in ("debian", "stranger"):
        run("gpg", "--batch", "--passphrase", "", "--quick-generate-key", name, "ed25519")
    keyring = tmp_path / "keyring.gpg"
    run("gpg", "--output", keyring, "--export", "debian")

    def open_index(signer):
        for suite, packages in SUITES.items():
            dist, index = directory / "dists" / suite, "main/binary-amd64/Packages"
            (dist / index).parent.mkdir(parents=True)
            (dist / index).write_text(packages)
            (dist / "text").write_text(
                f"Codename: {suite}\nComponents: main\nArchitectures: amd64\n"
                "Date: Sat, 09 Aug 2025 00:00:00 UTC\nSHA256:\n"
                f" {hashlib.sha256(packages.encode()).hexdigest()} {len(packages)} {index}\n"
            )
            run("gpg", "-u", signer, "-o", dist / "InRelease", "--clearsign", dist / "text")
        (tmp_path / "index").mkdir()
        return Index(tmp_path / "index", Mirrors(), keyring)

    yield open_index
    subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)


def test_the_newest_of_each_dependency_is_pinned(open_index):
    index = open_index("debian")
    pins = index.resolve(["app"]).packages
    assert {name: (pin.version, pin.archive, pin.sha256) for name, pin in pins.items()} == {
        "app": ("1", "main", "1" * 64),
        "lib": ("2", "security", "2" * 64),
    }
    assert list(index.resolve(["app"], alone=True).packages) == ["app"]
    with pytest.raises(CasemateError, match="nonesuch"):
        index.resolve(["nonesuch"])


def test_the_kernel_metapackage_pins_the_unsigned_image_that_it_stands_for(open_index):
    pins = open_index("debian").resolve(["linux-image-cloud-amd64"], alone=True).packages
    assert {name: pin.store_name for name, pin in pins.items()} == {
        "linux-image-cloud-amd64": "linux-image-6.3-cloud-unsigned_3_amd64.deb"
    }


def test_update_pins_a_declared_image_and_check_then_passes(open_index, tmp_path, monkeypatch):
    index = open_index("debian")
    monkeypatch.setattr(resolve, "Index", lambda *_: index)
    monkeypatch.setattr(resolve, "wanted_packages", lambda _: {"root-python": ["extra"]})
    (tmp_path / "tenants").mkdir()
    (tmp_path / "org.yaml").write_text("version: 1")
    lock = tmp_path / "tenants/t.mine.lock"

    def casemate(packages, *arguments):
        image = f"mine: {{extends: python, packages: [{packages}]}}"
        (tmp_path / "tenants/t.yaml").write_text(f"version: 1\nimages:\n  {image}")
        return CliRunner().invoke(app, [*arguments, "--policies", str(tmp_path), "--json"])

    assert "not pinned" in casemate("app", "check").stdout
    report = json.loads(casemate("app", "image", "update", "t/mine").stdout)
    assert report == {"tenants/t.mine.lock": {"changed": ["app", "extra", "lib"], "closes": []}}
    assert casemate("app", "check").exit_code == 0
    pinned, index.snapshot = lock.read_bytes(), "20300101T000000Z"
    assert casemate("app", "image", "update", "t/mine").exit_code == 0
    # A name that is no package is not read as a pattern.
    assert "t/mine cannot be pinned" in str(casemate("a.p", "image", "update", "t/mine").exception)
    assert lock.read_bytes() == pinned
    assert "stale" in casemate("lib", "check").stdout


def test_an_index_that_debian_did_not_sign_is_refused(open_index):
    with pytest.raises(CasemateError, match="not signed"):
        open_index("stranger")


@pytest.fixture
def newer(served, tmp_path, monkeypatch):
    """Runs `image update` where Debian has the packages given, with their changelogs."""
    directory, url = served
    for variable in VARIABLES.values():
        monkeypatch.setenv(variable, url)
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "org.yaml").write_text("version: 1")

    def update(image, name, version, *uploads, snapshot="20990101T000000Z"):
        shipped = Recipe.read().files[f"nix/locks/{image}.json"]
        pins = Lock.parse(shipped).packages
        tree, path = tmp_path / version, f"pool/main/{name}/{name}_{version}_all.deb"
        for folder in (tree / "DEBIAN", tree / f"usr/share/doc/{name}", (directory / path).parent):
            folder.mkdir(parents=True)
        fields = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
        (tree / "DEBIAN/control").write_text(f"{fields}Maintainer: a\nDescription: a\n")
        log = advisories.changelog(*uploads, (pins[name].version, 1, "  * Old (CVE-2020-1111)"))
        (tree / f"usr/share/doc/{name}/changelog.Debian.gz").write_bytes(log)
        run("dpkg-deb", "--nocheck", "--build", tree, directory / path)
        pins[name] = Pin(path, version, file_sha256(directory / path))
        index = SimpleNamespace(resolve=lambda *_, alone: Lock(snapshot, pins))
        monkeypatch.setattr(resolve, "Index", lambda *_: index)
        chosen = image.removeprefix("root-")
        arguments = ["image", "update", chosen, "--policies", str(tmp_path), "--json"]
        done = CliRunner().invoke(app, arguments)
        return done.exception or json.loads(done.stdout)[f"locks/{image}.lock"]

    return update


def pinned(folder, image, name):
    return Lock.parse(Recipe.read(folder).files[f"nix/locks/{image}.json"]).packages[name].version


def test_update_moves_the_kernel_and_says_which_of_its_fixes_applied(newer, tmp_path, monkeypatch):
    image = advisories.kernel(tmp_path / "kernel")
    monkeypatch.setattr(
        build, "find_kernel", lambda name, _: {KERNELS[name].kernel: BuiltImage(image, "")}
    )
    known = {
        "CVE-2026-1001": advisories.record("kernel/fork.c"),
        "CVE-2026-1002": advisories.record("net/tls/main.c"),
        "CVE-2026-1003": advisories.record("kernel/fork.c", fixes=["7.0"]),
    }
    advisories.write(tmp_path / "cache/cve/vulns", known)
    upload = "6.12.999-1", 2, "  * New upstream:\n    - a (CVE-2026-1002)\n    - b (CVE-2026-1004)"
    report = newer("kernel", "linux-source-6.12", upload[0], upload)
    closes = {each["id"]: each["applied"] for each in report["closes"]}
    assert closes == {"CVE-2026-1001": True, "CVE-2026-1002": False, "CVE-2026-1004": None}
    assert pinned(tmp_path, "kernel", "linux-source-6.12") == "6.12.999-1"
    assert Recipe.read(tmp_path).key("kernel") != Recipe.read().key("kernel")


def test_update_lists_a_roots_fixes_and_never_moves_back(newer, tmp_path):
    report = newer("root-python", "curl", "99-1", ("99-1", 2, "  * Fix CVE-2026-2002."))
    assert [each["id"] for each in report["closes"]] == ["CVE-2026-2002"]
    assert "its pins stay" in str(newer("root-python", "git", "1-1"))
    assert pinned(tmp_path, "root-python", "curl") == "99-1"


def test_pins_older_than_casemates_own_give_way(newer, tmp_path):
    newer("root-python", "curl", "99-1", snapshot="20200101T000000Z")
    assert pinned(tmp_path, "root-python", "curl") == pinned(None, "root-python", "curl")
