import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from casemate.base.errors import CasemateError, Finding
from casemate.base.layout import HostLayout
from casemate.crypto.apikeys import KeyStore
from casemate.crypto.secrets import SecretStore
from casemate.release import keys, manifest, parts
from casemate.runtime.release import LiveRelease
from casemate.supervisor.monitor import Shape

ROOT = Path(__file__).resolve().parents[2]


def test_the_serial_rises_only_with_the_content(operator):
    first = operator.publish()
    again = operator.publish()
    assert (first.changed, again.changed, again.signed()) == (True, False, first.signed())
    changes = (
        lambda: operator.allow("b.example"),
        lambda: SecretStore(operator.policies, "dev").set("llm", b"value"),
        lambda: KeyStore(operator.policies, "dev").create("ci", None, None),
    )
    for serial, change in enumerate(changes, 2):
        change()
        assert [operator.publish().manifest.serial for _ in range(2)] == [serial, serial]
    operator.allow("c.example", "other")
    assert not operator.publish().changed


@pytest.mark.parametrize("other_kernel", ["debian", "minimal"])
def test_a_release_installs_with_only_the_declared_kernels(operator, host, other_kernel):
    profiles = f"{{a: {{kernel: debian}}, b: {{kernel: {other_kernel}}}}}"
    (operator.policies / "tenants/dev.yaml").write_text(f"version: 1\nprofiles: {profiles}\n")
    operator.publish()
    host.install()
    release = LiveRelease(HostLayout(host.directory).release).get()
    assert ("kernel" in release.images, release.substitute_kernel) == (
        other_kernel == "minimal",
        False,
    )
    shape = Shape.of(release, "a")
    contents = [image.path.read_text() for image in (shape.kernel, shape.initramfs)]
    assert contents == ["kernel-debian", "initramfs-debian"]
    assert Shape.of(release, "b").kernel_name == other_kernel


def test_another_operator_agrees_and_needs_no_key_until_something_changes(
    operator, tmp_path, monkeypatch
):
    first = operator.publish().signed()
    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("GITHUB_ACTOR", "someone-else")
    assert operator.publish().signed() == first
    operator.allow("b.example")
    preview = operator.builder().release("dev", [first])
    assert (preview.manifest.serial, preview.manifest.author) == (2, "someone-else")
    with pytest.raises(CasemateError, match="no private key"):
        preview.signed()


def test_hosts_that_disagree_get_a_serial_above_them_all(operator):
    one = operator.publish().signed()
    operator.allow("b.example")
    rival, two = operator.builder().release("dev").signed(), operator.publish().signed()
    assert operator.builder().release("dev", [one, two, rival]).signed() == two
    for host in ("a.example", "b.example"):
        operator.allow(host)
        assert operator.builder().release("dev", [one, rival]).manifest.serial == 2


def test_a_manifest_that_no_listed_key_signed_never_stands(operator):
    forged = operator.publish().signed().replace(b'"serial":1', b'"serial":7')
    bundle = operator.builder().release("dev", [forged])
    assert (bundle.changed, bundle.manifest.serial) == (True, 8)
    assert "no key in org.yaml signed" in operator.notes[-1]


def test_an_unusable_last_manifest_stops_the_release(operator):
    signed = operator.publish().signed()
    for last, words in (
        (b"", "damaged"),
        (signed.replace(b'"v":1', b'"v":2'), "newer"),
        (signed.replace(b'"dev"', b'"other"'), "a release for 'other'"),
        (signed.replace(b'"serial":1', b'"serial":99999999999'), "forged"),
    ):
        with pytest.raises(Finding, match=words):
            operator.builder().release("dev", [last])


def test_a_release_holds_no_secret_in_the_clear_and_none_that_is_unused(operator):
    store = SecretStore(operator.policies, "dev")
    store.set("llm", b"plain-value")
    store.set("retired", b"plain-value")
    api_key = KeyStore(operator.policies, "dev").create("ci", None, None)
    bundle = operator.publish()
    policy = bundle.parts[bundle.manifest.target.parts["policy"].sha256].read_text()
    assert list(json.loads(policy)["release"]["secrets"]) == ["llm"]
    assert not any(text in policy for text in ("plain-value", api_key, "PRIVATE KEY"))


def test_the_manifest_names_the_author_and_the_commit(operator, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTOR", raising=False)

    def git(*arguments):
        return subprocess.check_output(["git", "-C", operator.policies, *arguments], text=True)

    assert operator.builder().release("dev").manifest.commit is None
    git("init", "-q")
    git("config", "user.email", "zoë@a.example")
    git("add", ".")
    git("-c", "user.name=Z", "-c", "commit.gpgsign=false", "commit", "-qm", "Start")
    head, bundle = git("rev-parse", "HEAD").strip(), operator.publish()
    assert (bundle.manifest.author, bundle.manifest.commit) == ("zoë@a.example", head)
    assert bundle.signed().isascii()
    operator.allow("b.example")
    assert operator.publish().manifest.commit == f"{head}-dirty"


def test_parts_that_a_host_has_are_left_out(operator, tmp_path):
    bundle = operator.publish()
    wanted, *held = bundle.parts
    bundle.write(tmp_path / "upload", without=held)
    assert [path.name for path in (tmp_path / "upload/parts").iterdir()] == [wanted]


def test_the_software_part_ignores_litter_and_times(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PACKAGE", tmp_path / "casemate")
    for name in ("a.py", "unit.j2", "__pycache__/a.pyc", ".a.swp", "a.py~", "image/flake/x.nix"):
        (parts.PACKAGE / name).parent.mkdir(parents=True, exist_ok=True)
        (parts.PACKAGE / name).write_text("")
    first = parts.software()
    os.utime(parts.PACKAGE / "a.py", (1e9, 1e9))
    (parts.PACKAGE / "a.py").chmod(0o700)
    assert parts.software() == first
    assert zipfile.ZipFile(io.BytesIO(first)).namelist()[1:] == [
        "casemate/a.py",
        "casemate/unit.j2",
    ]


def wheel_at(directory):
    info = "thing-1.dist-info"
    files = {
        f"{info}/METADATA": b"Metadata-Version: 2.1\nName: thing\nVersion: 1\n",
        f"{info}/WHEEL": b"Wheel-Version: 1.0\n",
    }
    directory.mkdir()
    (path := directory / "thing-1-cp313-cp313-manylinux_2_28_x86_64.whl").write_bytes(
        parts.archive(files)
    )
    return path


@pytest.mark.slow
def test_wheels_come_by_hash_through_pips_settings_once(tmp_path, monkeypatch):
    wheel, notes = wheel_at(tmp_path / "index"), []
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    monkeypatch.setattr(parts, "LOCK", tmp_path / "lock")
    parts.LOCK.write_text("thing==1\n")
    with pytest.raises(CasemateError, match="ashes"):
        parts.libraries(notes.append)
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    parts.LOCK.write_text(f"thing==1 --hash=sha256:{digest}\n")
    path = parts.libraries(notes.append)
    path.write_bytes(parts.archive({wheel.name: b"something else"}))
    assert zipfile.ZipFile(parts.libraries(notes.append)).read(wheel.name) == wheel.read_bytes()
    wheel.unlink()
    assert parts.libraries(notes.append) == path
    assert zipfile.ZipFile(path).namelist() == [wheel.name]


def test_hosts_install_what_the_tests_ran_with():
    """After `./dev lock`, run `python -m tests.release.relock`."""
    tested = (ROOT / "requirements.lock").read_text()
    lines = [
        re.fullmatch(r"(\S+)==\S+ (--hash=\S+)", x) for x in parts.LOCK.read_text().splitlines()
    ]
    assert [line[1] for line in lines if line[2] not in tested] == []
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {line[1] for line in lines}
    assert {canonicalize_name(Requirement(each).name) for each in wanted} - names == {"pip"}
    assert not any("pulumi" in name for name in names)


def test_the_first_format_still_reads(frozen):
    trusted = json.loads((frozen / "trust.json").read_text())["keys"]
    found = manifest.read((frozen / "manifest.json").read_bytes(), "dev", trusted)
    assert (found.trusted, found.manifest.serial, len(found.manifest.target.parts)) == (True, 1, 7)


@pytest.mark.slow
@pytest.mark.guest
def test_the_commands_make_the_same_release_in_any_process(real_operator, tmp_path):
    def casemate(*arguments, seed="0"):
        command = [sys.executable, "-m", "casemate", "--policies", operator.policies, "release"]
        firecracker = str(operator.parts["firecracker"])
        env = os.environ | {"PYTHONHASHSEED": seed, "CASEMATE_FIRECRACKER": firecracker}
        return subprocess.check_output([*command, *arguments], env=env, text=True)

    operator, tenants = real_operator, real_operator.policies / "tenants"
    (tenants / "new.yaml").write_text((tenants / "dev.yaml").read_text())
    assert "new.ca.pem" in casemate("init")
    assert casemate("init") == "No key is missing.\n"
    assert keys.private_path(casemate("keygen").strip()).exists()
    assert "Release 1 of new (new)" in casemate("build", "new", tmp_path / "out")
    again = json.loads(casemate("build", "new", tmp_path / "out", "--json", seed="1"))
    assert (again["changed"], again["serial"]) == (False, 1)
    assert (tmp_path / "out/installer.py").exists()
