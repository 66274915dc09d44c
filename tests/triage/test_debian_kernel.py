"""Triage of Debian's prebuilt kernel, alone and beside the minimal kernel."""

import json

import pytest

from casemate.base.errors import CasemateError
from casemate.image import build, changelog, sbom
from casemate.image.locks import Move
from casemate.image.pins import Pin
from casemate.triage import feeds, kernels
from casemate.triage.closed import Closings
from tests.rigs import advisories
from tests.rigs.advisories import record
from tests.triage.test_cve_commands import day, decide, decision

COMMON, BUILT_IN, UNLOADED = (f"CVE-2026-200{number}" for number in range(3))
RECORDS = {
    COMMON: record("kernel/fork.c"),
    BUILT_IN: record("fs/ext4/verity.c", "io_uring/rw.c"),
    UNLOADED: record("net/tls/main.c"),
}
BOTH = ("--kernel", "minimal", "--kernel", "debian")


@pytest.fixture
def run_triage(casemate, image, tmp_path):
    """Triage records that are `age_days` old, under a policy with a profile for each kernel."""
    checkout = advisories.write(tmp_path / "vulns", RECORDS)
    with image.with_name("tree").open("a") as tree:
        tree.write("\nio_uring/rw.c")
    (tmp_path / "policies/tenants").mkdir()

    def run(*arguments, declared=("minimal", "debian"), age_days=1):
        dates = "".join(f"{name}\t{day(-age_days)}\n" for name in RECORDS)
        (checkout / "published-dates.tsv").write_text(dates)
        tenant = {"version": 1, "profiles": {name: {"kernel": name} for name in declared}}
        (tmp_path / "policies/tenants/t.yaml").write_text(json.dumps(tenant))
        return casemate("cve", "triage", "--records", checkout, *arguments)

    return run


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("io_uring/rw.c", "affected"),
        ("fs/erofs/super.c", "affected"),
        # In a loaded module, and in another that is not loaded.
        ("lib/shared.c", "affected"),
        # Built in whenever its module is configured.
        ("fs/nfs/nfsroot.c", "affected"),
        ("fs/xfs/xfs_file.c kernel/fork.c", "affected"),
        ("fs/binfmt_misc.c", "not_loaded"),
        ("fs/nfs/dir.c", "not_loaded"),
        ("fs/xfs/xfs_file.c fs/ext4/verity.c", "not_loaded"),
        ("fs/xfs/libxfs/xfs_ag.c", "not_loaded"),
        ("fs/xfs/xfs_rtalloc.c", "not_compiled"),
        ("arch/arm64/boot.S", "not_compiled"),
        ("fs/xfs/xfs_file.c fs/xfs/xfs.h", "unknown"),
        ("fs/erofs/internal.h", "unknown"),
        ("fs/nfs/dir.c fs/nfs/internal.h", "unknown"),
        ("net/tls/main.c include/net/tls.h", "unknown"),
        ("fs/xfs/moved.c", "unknown"),
        ("kernel/rt.c", "unknown"),
    ],
)
def test_only_code_of_modules_that_never_load_is_dismissed(debian_image, source, files, expected):
    assert kernels.read_prebuilt(debian_image, source).presence(files.split()).status == expected


def test_makefiles_of_another_branch_dismiss_no_module(debian_image, source):
    kernel = kernels.read_prebuilt(debian_image, source, "6.18.1")
    assert kernel.presence(["fs/binfmt_misc.c"]).status == "unknown"


def test_a_loaded_module_that_matches_none_is_refused(debian_image, source):
    debian_image.with_name("modules.loaded").write_text("erofs.ko\n")
    with pytest.raises(CasemateError, match=r"modules\.order lacks"):
        kernels.read_prebuilt(debian_image, source)


@pytest.mark.parametrize(
    ("declared", "arguments", "expected"),
    [
        ([], [], ["minimal"]),
        (["debian"], [], ["debian"]),
        (["debian", "minimal"], [], ["minimal", "debian"]),
        (["minimal"], ["--kernel", "Debian", "--kernel", "debian"], ["debian"]),
    ],
)
def test_only_the_selected_kernels_are_built(
    run_triage, built_kernels, declared, arguments, expected
):
    verdicts = run_triage("--json", *arguments, declared=declared).json
    assert [each["kernel"] for each in verdicts if each["id"] == COMMON] == expected
    assert built_kernels == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--kernel debain", "did you mean 'debian'"), ("--kernel debian --host t", "a guest kernel")],
)
def test_a_wrong_kernel_option_is_refused(run_triage, built_kernels, arguments, cause):
    result = run_triage(*arguments.split())
    assert result.status == 2 and cause in result.err and not built_kernels


def test_the_kernels_are_shown_side_by_side(run_triage):
    words = " ".join(run_triage().out.split())
    assert "Guest kernel 6.12.51-1 (debian) 3 CVEs -1 not loaded 2 left 2 remain" in words
    assert "GUEST KERNEL minimal 6.12.50-1 debian 6.12.51-1 remain 1 2 affected 1 2" in words
    assert "in this kernel only 0 1" in words


@pytest.mark.parametrize(
    ("scope", "expected"),
    [
        ({}, ["debian"]),
        ({"kernel": "debian"}, ["minimal"]),
        ({"kernel": ["minimal", "debian"]}, []),
    ],
)
def test_a_decision_covers_only_the_kernels_that_it_names(run_triage, tmp_path, scope, expected):
    decide(tmp_path, decision(COMMON, **scope), decision(BUILT_IN, kernel="debian"))
    result = run_triage("--json", age_days=9)
    assert [each["kernel"] for each in result.json if each["overdue"]] == expected
    assert result.status == len(expected)
    assert all(f"({name}): 1." in result.err for name in expected)


def test_openvex_names_each_kernel_as_its_sbom_does(run_triage, debian_image):
    statements = run_triage("--openvex").json["statements"]
    minimal, debian = (each for each in statements if each["vulnerability"]["name"] == UNLOADED)
    bill = sbom.render("kernel-debian", "1" * 64, debian_image.with_name("packages.tsv"))
    (product,) = debian["products"]
    assert product["@id"] == json.loads(bill)["components"][1]["purl"]
    assert product["hashes"] == {"sha-256": "1" * 64} != minimal["products"][0]["hashes"]
    assert minimal["justification"] == "vulnerable_code_not_present"
    assert debian["justification"] == "vulnerable_code_not_in_execute_path"


def test_a_run_is_kept_only_if_it_has_every_declared_kernel(run_triage, casemate):
    run_triage("--kernel", "minimal")
    assert casemate("report", "--json", "--out", "first").json["triage"] is None
    run_triage(*BOTH, age_days=9)
    funnels = casemate("report", "--json", "--out", "second").json["triage"]["funnels"]
    overdue = [(each["kernel"], each["overdue"]) for each in funnels]
    assert overdue == [("minimal", 1), ("debian", 2), (None, 0)]


@pytest.mark.parametrize("has_source", [True, False])
def test_a_move_of_the_prebuilt_kernel_lists_what_it_closes(
    casemate, debian_image, tmp_path, monkeypatch, has_source
):
    def fail_build(*_):
        raise CasemateError("the mirror is unreachable")

    advisories.write(feeds.folder() / "vulns", RECORDS)
    text = f"  * New upstream:\n    - a ({BUILT_IN})\n    - b ({UNLOADED})"
    (tmp_path / "log.gz").write_bytes(advisories.changelog(("6.12.60-1", 2, text)))
    monkeypatch.setattr(Closings, "_uploads", lambda *_: changelog.read(tmp_path / "log.gz"))
    if not has_source:
        monkeypatch.setattr(build, "build_kernel_source", fail_build)
    old, new = (Pin(f"pool/main/l/linux/{v}.deb", v, "") for v in ("6.12.51-1", "6.12.60-1"))
    move = Move({"linux-image-cloud-amd64": (old, new)}, "")
    closed = Closings(debian_image, print).of(move, kernel=True)
    expected = {COMMON: True, BUILT_IN: True, UNLOADED: False}
    unjudged = dict.fromkeys((BUILT_IN, UNLOADED))
    assert {each.id: each.applied for each in closed} == (expected if has_source else unjudged)
