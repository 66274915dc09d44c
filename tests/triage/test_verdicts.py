import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.base.errors import CasemateError
from casemate.image import changelog
from casemate.triage import firecracker, kernels, records, verdicts, versions
from casemate.triage.exploits import Exploits
from casemate.triage.kbuild import Kbuild
from tests.rigs import advisories
from tests.rigs.advisories import record

CVE = "CVE-2026-100080"
QUICK = settings(derandomize=True, deadline=None, max_examples=200)


def verdict(tmp_path, kernel, content, exploits=None, dyad=""):
    advisories.write(tmp_path, {CVE: content})
    (tmp_path / f"cve/published/2026/{CVE}.dyad").write_text(dyad)
    (found,) = verdicts.judge(records.read(tmp_path), kernel, exploits or Exploits())
    assert found.reason
    return found


@pytest.mark.parametrize(
    ("version", "status", "fixed_in"),
    [
        ("4.19.1", "never_introduced", None),
        ("5.0", "affected", "7.0"),
        ("6.12.9", "affected", "6.12.60"),
        ("6.12.60", "fixed", None),
        ("v6.12.100+deb13-amd64", "fixed", None),
        ("6.13.5", "affected", "7.0"),
        ("7.0.0", "fixed", None),
    ],
)
def test_a_fix_covers_its_own_branch_and_the_mainline(tmp_path, image, version, status, fixed_in):
    found = verdict(tmp_path, kernels.guest(image, version), record("kernel/fork.c"))
    assert (found.status, found.fixed_in) == (status, fixed_in)
    assert found.fix_at_hand == (fixed_in == "6.12.60")


def test_the_first_of_two_fixes_is_not_enough(tmp_path, image):
    found = verdict(tmp_path, kernels.guest(image), record("kernel/rt.c", fixes=("6.1", "6.12.60")))
    assert (found.status, found.fixed_in) == ("affected", "6.12.60")


def test_a_backported_flaw_that_only_the_dyad_has_counts(tmp_path, image):
    content, dyad = record("kernel/fork.c", since="6.14"), "6.12.55:a:6.12.55:b\n6.12.40:c:0:0\n"
    content["containers"]["cna"]["affected"][0]["versions"].pop(2)
    statuses = [
        verdict(tmp_path, kernels.guest(image, version), content, dyad=dyad).status
        for version in ("6.12.39", "6.12.50", "6.12.55")
    ]
    assert statuses == ["never_introduced", "affected", "fixed"]


@pytest.mark.parametrize("bad", ["", "6", "six", "6.13-rc1", "6.12.x", "6.12.3.4.5", "6.١٢"])
def test_a_version_that_is_none_is_refused(bad):
    with pytest.raises(CasemateError, match="not a kernel release"):
        versions.upstream(bad)


@pytest.mark.parametrize(
    ("files", "status", "removed_by"),
    [
        ("fs/ext4/inode.c fs/ext4/verity.c", "affected", ["EXT4_FS"]),
        ("kernel/bpf.c net/socket.c", "affected", ["BPF", "NET"]),
        ("kernel/bpf.c kernel/fork.c", "affected", []),
        ("kernel/rt.c", "affected", []),
        ("include/net/tls.h net/tls/main.c", "affected", []),
        ("fs/ext4/verity.c Documentation/a.rst", "not_compiled", []),
        ("arch/arm64/boot.S", "not_compiled", []),
        ("drivers/wifi/main.c drivers/wifi/Kconfig drivers/wifi/new/a.c", "not_compiled", []),
        ("drivers/wifi/moved.c", "unknown", []),
        ("net/tls/main.c kernel/new/a.c", "unknown", []),
        ("net/tls/main.c kernel/Makefile", "unknown", []),
        ("drivers/wifi/Kconfig", "unknown", []),
        ("scripts/sorttable.c", "unknown", []),
        ("", "unknown", []),
    ],
)
def test_only_files_that_are_surely_left_out_dismiss(tmp_path, image, files, status, removed_by):
    found = verdict(tmp_path, kernels.guest(image), record(*files.split()))
    assert (found.status, found.removed_by) == (status, removed_by)
    assert found.weak == files.startswith("include/")


@QUICK
@given(st.lists(st.sampled_from(advisories.LEFT_OUT) | st.text("a/.c", max_size=8)), st.data())
def test_no_other_file_hides_a_compiled_one(tmp_path_factory, others, data):
    folder = tmp_path_factory.getbasetemp() / "property"
    kernel = kernels.guest(folder / "image" if folder.exists() else advisories.kernel(folder))
    files = [*others, data.draw(st.sampled_from(advisories.COMPILED))]
    assert kernel.presence(files).status == "affected"
    assert kernel.presence(others).status != "affected"


@pytest.mark.parametrize(
    ("version", "file", "status"),
    [
        ("6.12.48", "net/tls/main.c", "unknown"),
        ("6.12.48", "net/socket.c", "affected"),
        ("6.12.48", "fs/ext4/verity.c", "not_compiled"),
        ("6.12.48", "drivers/wifi/main.c", "not_compiled"),
        ("6.12.48", "kernel/bpf.c", "not_compiled"),
        ("6.12.48", "include/net/tls.h", "unknown"),
        ("6.12.60", "net/socket.c", "fixed"),
        ("6.1.100", "fs/ext4/verity.c", "unknown"),
    ],
)
def test_a_host_is_judged_by_version_and_configuration(tmp_path, image, version, file, status):
    config = advisories.config(version, "NET", "EXT4_FS") + "CONFIG_TLS=m\n"
    assert verdict(tmp_path, kernels.host(config, image), record(file)).status == status


def test_a_hosts_configuration_must_be_whole(image):
    with pytest.raises(CasemateError, match="not whole"):
        kernels.host(advisories.config("6.12.1", "NET")[:60], image)


OWN, LISTED = f"  * [x86] a: fix\n    it ({CVE})", f"  * New upstream:\n    - a: fix it ({CVE})"


@pytest.mark.parametrize(
    ("older", "newer", "fixes", "status"),
    [
        (OWN, "", "6.12.60", "fixed"),
        (OWN, '  * Revert "a: fix it"', "6.12.60", "affected"),
        (OWN, f'  * Revert "a: fix it" ({CVE})', "6.12.60", "affected"),
        (OWN, f'  * Revert "a: fix it ({CVE})"', "6.12.60", "affected"),
        (f'  * Revert "a: break it" ({CVE})', "", "6.12.60", "fixed"),
        (f"  * Mend what the fix for {CVE} broke", "", "6.12.60", "affected"),
        # The record knows better, until it is older than the upload.
        (LISTED, "", "6.12.60", "unknown"),
        (LISTED, "", "7.0", "fixed"),
    ],
)
def test_debians_changelog(tmp_path, older, newer, fixes, status):
    uploads = ("6.12.50-2", 2, newer or "  * Rebuild."), ("6.12.50-1", 1, older)
    image = advisories.kernel(tmp_path / "kernel", *uploads, ("6.11.1-1", 1, OWN))
    content = record("kernel/fork.c", fixes=[fixes])
    assert verdict(tmp_path, kernels.guest(image), content).status == status
    assert verdict(tmp_path, kernels.guest(image, "6.12.50"), content).status == "affected"


def test_a_backport_does_not_fix_a_flaw_that_came_back_later(tmp_path):
    image = advisories.kernel(tmp_path / "k", ("6.12.50-1", 2, "  * New."), ("6.12.9-1", 1, OWN))
    content = record("kernel/fork.c", since="6.12.20")
    assert verdict(tmp_path, kernels.guest(image), content).status == "affected"


@pytest.mark.parametrize(
    ("needs", "status"), [([{"TLS"}], "unknown"), ([{"TLS"}, {"NET"}], "affected")]
)
def test_an_exploit_that_needs_an_absent_option_is_a_doubt(tmp_path, image, needs, status):
    exploits = Exploits(kernelctf={CVE: needs})
    assert verdict(tmp_path, kernels.guest(image), record("kernel/rt.c"), exploits).status == status


VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "0", "6.12.*", "*", "unknown", "6.1-rc1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@QUICK
@given(st.data())
def test_a_damaged_record_is_read_without_a_crash(data):
    node = content = record("kernel/fork.c", score=5)
    while True:
        key = data.draw(st.sampled_from(list(node) if type(node) is dict else range(len(node))))
        if type(node[key]) not in (dict, list) or not data.draw(st.integers(0, 5)):
            break
        node = node[key]
    node[key] = data.draw(VALUES)
    found = records.read_record(CVE, json.dumps(content).encode())
    assert found.fault or versions.standing(found.ranges, True, (6, 12, 0, 0)).reason


@pytest.mark.parametrize("content", [[], {}, record("net/tls/main.c", since="soon")])
def test_a_record_that_cannot_be_read_is_unknown(tmp_path, image, content):
    found = verdict(tmp_path, kernels.guest(image), content)
    assert found.status == "unknown" and "cannot be read" in found.reason


PIECES = st.sampled_from(
    [*advisories.MAKEFILES.splitlines(), "else", "endif", "a-y += a.o ../ b/", "b-y := a.o /", "="]
)


@QUICK
@given(st.lists(PIECES | st.text(max_size=9)), st.sampled_from([*advisories.COMPILED, "a.c"]))
def test_any_makefile_gives_a_route(lines, file):
    assert Kbuild("\n".join(["==> Makefile <==", *lines])).routes(file)


def test_a_condition_that_is_not_understood_counts_as_met():
    text = "ifdef CONFIG_A\nobj-y += a.o\nelse\nobj-y += b.o\nendif\nobj-$(if $(CONFIG_C),y) += c.o"
    rules = Kbuild(f"==> Makefile <==\n{text}")
    assert [rules.routes(f"{name}.c") for name in "abc"] == [[("A",)], [()], [()]]


def test_a_changelog_that_is_none_is_refused(tmp_path):
    (path := tmp_path / "log").write_bytes(gzip.compress(b"x" * 999)[:-9])
    with pytest.raises(CasemateError, match="not a Debian changelog"):
        changelog.read(path)


@pytest.mark.parametrize(
    ("release", "remaining"),
    [
        ("1.18.0", {}),
        ("1.16.2", {}),
        ("1.16.1", {"CVE-2026-122192": "1.16.2"}),
        ("1.15.0", {"CVE-2026-122192": "1.16.2", "CVE-2026-5747": "1.15.1"}),
        ("1.12.0", {"CVE-2026-122192": "1.16.2", "CVE-2026-1386": "1.13.2"}),
    ],
)
def test_firecracker(release, remaining):
    found = firecracker.judge(release, Exploits())
    assert {each.id: each.fixed_in for each in found if each.remains} == remaining


def test_firecrackers_advisories_were_reviewed_for_the_pinned_release():
    from casemate.firecracker.pin import SHIPPED, format_version

    assert not firecracker.staleness(format_version(SHIPPED.version))
    assert firecracker.staleness("99.0.0")
