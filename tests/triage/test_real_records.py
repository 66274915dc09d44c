"""The kernel CNA's real records, against the kernel that is shipped."""

import json
import posixpath
import re
import shutil
import subprocess
import tarfile
import tomllib
from pathlib import Path

import pytest

from casemate.image import build
from casemate.image.recipe import flake_dir
from casemate.triage import feeds, kernels, records, verdicts
from casemate.triage.versions import ZERO, branch, parse, standing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# At least this many affect Firecracker's CI configuration at 6.12.30; docs/advisories.md says how.
IN_FIRECRACKERS = 900
SUBSYSTEMS = ("IO_URING", "NETFILTER", "NF_", "IP_SET", "NET_SCH", "NET_CLS", "BPF")


@pytest.fixture(scope="module")
def data(shared):
    return shared / "kernel-cves"


@pytest.fixture(scope="module")
def known(data):
    return records.read(data)


@pytest.fixture(scope="module")
def shipped():
    return build.build_kernel("minimal", print, None)["kernel"].path


@pytest.fixture(scope="module")
def debian_image():
    return build.build_kernel("debian", print, None)["kernel-debian"].path


@pytest.fixture(scope="module")
def source():
    return build.build_kernel_source(print, None).path


def test_every_version_case_holds(data, known):
    by_id = {each.id: each for each in known.all}
    assert sum(not each.rejected and not each.fault for each in known.all) == 14_626
    for case in json.loads((data / "version-cases.json").read_text()):
        record = by_id[case["cve"]]
        found = standing(record.ranges, record.affected_by_default, parse(case["kernel"]))
        assert ("rejected" if record.rejected else found.status) == case["expected"], case


def affected(pairs, version):
    """By a .dyad file: some flaw has reached this release, and its fix has not."""

    def reached(release):
        mainline = not any(release[len(branch(release)) :])
        return release <= version and (mainline or branch(release) == branch(version))

    for flaw, fix in pairs:
        if fix != ZERO and branch(fix) == branch(version):
            if reached(flaw) and version < fix:
                return True
        # A line with no fix on this branch is closed by any fix that came after its flaw.
        elif reached(flaw) and not any(
            f != ZERO and (flaw <= f or f == fix) and reached(f) for _, f in pairs
        ):
            return True
    return False


def test_no_version_is_cleared_that_the_dyad_says_is_affected(data, known):
    by_id, compared = {each.id: each for each in known.all}, 0
    with tarfile.open(data / "kernel-cves.tar.xz") as archive:
        for member in archive:
            if not (member.name.endswith(".dyad") and "/published/" in member.name):
                continue
            record = by_id[Path(member.name).stem]
            lines = archive.extractfile(member).read().decode().splitlines()
            pairs = [tuple(map(parse, x.split(":")[::2])) for x in lines if x[:1].isdigit()]
            edges = {each for pair in pairs for each in pair if each[0] >= 3}
            before = {(a, b, c - 1, 0) for a, b, c, _ in edges if c}
            for version in edges | before | {(6, 12, n, 0) for n in (0, 30, 90, 104, 123)}:
                if affected(pairs, version):
                    compared += 1
                    found = standing(record.ranges, record.affected_by_default, version)
                    assert found.status in ("affected", "unknown"), (record.id, version)
    print(f"{compared} affected versions were compared")
    assert compared > 50_000


def test_the_shipped_kernel_taken_as_6_12_30(data, known, shipped):
    exploits = feeds.exploits_for(data, pytest.fail)
    found = verdicts.judge(known, kernels.guest(shipped, "6.12.30"), exploits)
    compiled = set(shipped.with_name("sources").read_text().split())
    for record, verdict in zip(known.all, found, strict=True):
        assert verdict.status != "not_compiled" or not compiled & set(record.files), record.id
    left = {each.id for each in found if each.status == "affected"}
    assert 0 < len(left) <= IN_FIRECRACKERS / 2
    needs = {name: set().union(*sets) for name, sets in exploits.kernelctf.items()}
    barred = {name for name in needs if any(each.startswith(SUBSYSTEMS) for each in needs[name])}
    assert len(barred) > 50 and not barred & left


def test_the_makefiles_rule_out_no_file_that_was_compiled(shipped):
    by_configuration = kernels.host(shipped.with_name("config").read_text(), shipped)
    for file in shipped.with_name("sources").read_text().split():
        assert by_configuration.presence([file]).status != "not_compiled", file
    assert by_configuration.presence(["io_uring/rw.c"]).status == "not_compiled"


def test_no_file_that_debians_binaries_name_is_ruled_out(debian_image, source):
    """WARN and BUG put their source file's path in the kernel, or in a module of the initramfs."""
    initramfs = build.build_kernel("debian", print, None)["initramfs-debian"].path
    binaries = debian_image.read_bytes() + initramfs.read_bytes()
    strings = re.findall(rb"(?<![\w./-])[\w./-]+\.[chS](?=\0)", binaries)
    named = {posixpath.normpath(each.decode()) for each in strings}
    named &= set(source.with_name("tree").read_text().split())
    print(f"{len(named)} files are named")
    assert len(named) > 1000 and "net/netfilter/nf_tables_api.c" in named
    kernel = kernels.read_prebuilt(debian_image, source)
    for file in named:
        assert kernel.presence([file]).status in ("affected", "unknown"), file
    assert kernel.presence(["fs/xfs/xfs_file.c"]).status == "not_loaded"


def test_the_prebuilt_method_dismisses_nothing_that_the_minimal_kernel_has(
    data, known, shipped, source, tmp_path
):
    shutil.copy(shipped.with_name("config"), tmp_path)
    for name in ("modules.order", "modules.loaded"):
        (tmp_path / name).touch()
    inferred = kernels.read_prebuilt(tmp_path / "image", source, "6.12.104")
    for file in shipped.with_name("sources").read_text().split():
        assert inferred.presence([file]).status in ("affected", "unknown"), file
    exploits = feeds.exploits_for(data, pytest.fail)
    exact = verdicts.judge(known, kernels.guest(shipped, "6.12.104"), exploits)
    remaining = {each.id for each in verdicts.judge(known, inferred, exploits) if each.remains}
    print(f"{len(remaining)} remain, and {sum(each.remains for each in exact)} by the sources")
    assert {each.id for each in exact if each.status == "affected"} <= remaining


@pytest.mark.skipif(not shutil.which("kernel-hardening-checker"), reason="it is not on the PATH")
def test_each_departure_from_the_hardening_checker_is_declared(shipped):
    command = ["kernel-hardening-checker", "-m", "json", "-c", shipped.with_name("config")]
    checks = json.loads(subprocess.check_output(command))
    failed = {
        c["option_name"].removeprefix("CONFIG_") for c in checks if not c["check_result_bool"]
    }
    declared = tomllib.loads((flake_dir() / "nix/kernel/hardening.toml").read_text())["exception"]
    assert failed == {name for each in declared if each["reason"] for name in each["options"]}
