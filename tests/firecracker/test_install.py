import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from casemate.base.errors import CasemateError
from casemate.firecracker import install, pin
from tests.rigs import jailer
from tests.rigs.firecracker_releases import build_archive

pytestmark = pytest.mark.usefixtures("releases")


def test_pinned_release_is_fetched_once(monkeypatch, tmp_path, releases):
    cache, sha256 = tmp_path / "cache", releases.publish("1.18.0")
    monkeypatch.setattr(pin, "SHIPPED", pin.Pin((1, 18, 0), sha256))
    directory = install.obtain(print, None)
    releases.files.clear()
    jailer = (directory / "jailer").read_bytes()
    (directory / "jailer").write_bytes(b"planted")
    assert install.obtain(print, None) == install.at_hand() == directory
    assert (directory / "jailer").read_bytes() == jailer
    assert install.version(directory) == (1, 18, 0)
    files = {path.name: path.stat().st_mode & 0o7777 for path in cache.rglob("*") if path.is_file()}
    assert files == {"firecracker": 0o755, "jailer": 0o755, f"{sha256}.tgz": 0o644}


def test_download_with_another_hash_is_refused(tmp_path, releases):
    releases.publish(pin.format_version(pin.SHIPPED.version))
    with pytest.raises(CasemateError, match="not the pinned file"):
        install.obtain(print, None)
    assert not (tmp_path / "cache").exists()


def test_failed_download_names_the_way_round():
    with pytest.raises(CasemateError, match=install.VARIABLE):
        install.obtain(print, None)


def test_site_brings_an_archive_or_a_directory(monkeypatch, tmp_path):
    (tmp_path / "mine.tgz").write_bytes(build_archive("1.19.0"))
    for source in (tmp_path / "mine.tgz", jailer.install(tmp_path / "bin")):
        monkeypatch.setenv(install.VARIABLE, str(source))
        assert install.version(install.obtain(print, None)) == (1, 19, 0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (build_archive("1.16.2"), r"has Firecracker 1\.16\.2; Casemate needs 1\.17\.0"),
        (build_archive("1.9.1"), r"needs 1\.17\.0"),
        (build_archive(machine="aarch64"), "no firecracker or jailer for x86_64"),
        (build_archive(programs=["firecracker"], links=["jailer"]), "no jailer"),
        (build_archive()[:150], "damaged"),
        (b"<html>Not found</html>", "no release archive"),
    ],
    ids=["old", "older", "arm", "link", "cut", "page"],
)
def test_unfit_archive(tmp_path, data, cause):
    (tmp_path / "mine.tgz").write_bytes(data)
    with pytest.raises(CasemateError, match=cause):
        install.from_local(tmp_path / "mine.tgz")


def test_unfit_directory(tmp_path):
    programs = jailer.install(tmp_path / "bin")
    (jailer.install(tmp_path / "new", version="1.17.0") / "jailer").replace(programs / "jailer")
    with pytest.raises(CasemateError, match="take both from one release"):
        install.version(programs)
    with pytest.raises(CasemateError, match="no file named jailer"):
        install.from_local(tmp_path / "new")
    with pytest.raises(CasemateError, match="cannot read"):
        install.from_local(tmp_path / "absent")


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.integers(0, 250), st.binary(max_size=8))
def test_damaged_archive_gives_the_right_programs_or_a_message(tmp_path, at, junk):
    whole = build_archive()
    (tmp_path / "mine.tgz").write_bytes(whole[:at] + junk + whole[at + 1 :])
    try:
        directory = install.from_local(tmp_path / "mine.tgz")
    except CasemateError:
        return
    for name in pin.PROGRAMS:
        assert (directory / name).read_text() == f"#!/bin/sh\necho {name.title()} v1.18.0\n"
