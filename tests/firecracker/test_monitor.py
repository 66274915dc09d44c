"""What the supervisor asks of Firecracker, the jail it builds, and what it refuses."""

import asyncio
import gc
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import yaml

from casemate.base.errors import CasemateError
from casemate.firecracker.cpu_template import build_cpu_template
from casemate.supervisor import firecracker
from casemate.supervisor import firecracker_api as api
from casemate.supervisor import firecracker_threads as threads
from casemate.supervisor.firecracker_threads import timer_charged_to
from casemate.supervisor.monitor import processor
from tests.rigs import jailer

pytestmark = pytest.mark.guest


@pytest.fixture
async def clone(monitor_with, new_cell, shape):
    monitor = monitor_with()
    snapshot = await monitor.snapshot(new_cell(monitor), shape, lambda: asyncio.sleep(0))
    cell = new_cell(monitor)
    await snapshot.restore(cell)
    (cell.pid,) = cell.cgroup.pids()
    cell.jail, cell.snapshot = Path(f"/proc/{cell.pid}/root"), snapshot
    cell.monitor = monitor
    return cell


@pytest.fixture
def check():
    """Validates a request as Firecracker does, which refuses fields that it does not know."""
    path = Path(os.environ.get("CASEMATE_SHARED", ""), "data/firecracker/firecracker-api.yaml")
    if not path.exists():
        pytest.skip("NOT RUN: CASEMATE_SHARED names no folder with Firecracker's API spec")
    spec = yaml.safe_load(path.read_text())
    for definition in spec["definitions"].values():
        if "properties" in definition:
            definition["additionalProperties"] = False

    def check(method, target, body):
        patterns = {re.sub(r"{(\w+)}", r"(?P<\1>\\w+)", p): o for p, o in spec["paths"].items()}
        (pattern,) = (pattern for pattern in patterns if re.fullmatch(pattern, target))
        assert re.fullmatch(pattern, target).groupdict().items() <= body.items()
        operation = patterns[pattern][method.lower()]
        assert 204 in operation["responses"]
        (schema,) = (each["schema"] for each in operation["parameters"] if each["in"] == "body")
        jsonschema.Draft4Validator({**schema, "definitions": spec["definitions"]}).validate(body)

    return check


def test_every_request_follows_the_published_spec(check, clone, tmp_path):
    sent = jailer.requests(tmp_path / "bin")
    for request in sent:
        check(*request)
    known = [list(value) for value in vars(api).values() if isinstance(value, api.Request)]
    assert known
    assert all(request in sent for request in known)
    for wrong in ({"state": "Stopped"}, {"state": "Paused", "extra": 1}, {}):
        with pytest.raises(jsonschema.ValidationError):
            check("PATCH", "/vm", wrong)


def test_guest_gets_three_limited_drives_a_link_and_nothing_else(clone, tmp_path):
    sent = jailer.requests(tmp_path / "bin")
    assert [path for _, path, _ in sent] == [
        *("/machine-config", "/cpu-config", "/boot-source"),
        *("/drives/agent", "/drives/root", "/drives/disk"),
        *("/network-interfaces/net", "/actions", "/vm", "/snapshot/create"),
        *("/snapshot/load", "/vm"),
    ]
    drives = [body for _, path, body in sent if path.startswith("/drives/")]
    assert [drive["is_read_only"] for drive in drives] == [True, True, False]
    assert all(drive.get("rate_limiter", {}).keys() == {"bandwidth", "ops"} for drive in drives)
    assert {"8250.nr_uarts=0", "pci=off"} <= set(sent[2][2]["boot_args"].split())
    # It is resumed only once its filters have been seen.
    assert sent[-2][2]["resume_vm"] is False


@pytest.mark.parametrize(("version", "hides_amx"), [("1.18.0", True), ("1.19.0", False)])
async def test_guest_boots_with_the_cpu_template_for_its_version_and_host(
    monitor_with, new_cell, shape, monkeypatch, tmp_path, version, hides_amx
):
    host_flags = firecracker.read_cpu_flags() | {"amx_tile"}
    assert "sse2" in host_flags
    monkeypatch.setattr(firecracker, "read_cpu_flags", lambda: host_flags)
    monitor = monitor_with(version=version)
    await monitor.boot(new_cell(monitor), shape)
    bodies = {path: body for _, path, body in jailer.requests(tmp_path / "bin")}
    leaves = {entry["leaf"] for entry in bodies.get("/cpu-config", {}).get("cpuid_modifiers", [])}
    assert leaves == {"0x1", "0x80000001", *(["0x7", "0xd"] if hides_amx else [])}


def test_amx_template_follows_the_published_spec(check):
    template = build_cpu_template((1, 18, 0), {"amx_tile", "avx_vnni"})
    check("PUT", "/cpu-config", template.to_request_body())


@pytest.mark.parametrize(
    ("nested", "cpu_flags", "expected"),
    [
        ("N", [], True),
        ("0", [], True),
        ("Y", [], False),
        (None, [], False),
        ("N", ["amx_tile"], False),
    ],
)
def test_memory_saved_with_no_cpu_template_loads_only_where_none_is_needed(
    monitor_with, monkeypatch, tmp_path, nested, cpu_flags, expected
):
    (parameters := tmp_path / "kvm_intel/parameters").mkdir(parents=True)
    if nested:
        (parameters / "nested").write_text(f"{nested}\n")
    monkeypatch.setattr("casemate.supervisor.firecracker.KERNEL_MODULES", tmp_path)
    monkeypatch.setattr("casemate.supervisor.firecracker.read_cpu_flags", lambda: cpu_flags)
    series = ".".join(os.uname().release.split(".")[:2])
    monitor = monitor_with(version="1.18.0")
    assert monitor.can_load(f"Firecracker 1.18.0 on Linux {series} and {processor()}") == expected
    assert monitor.can_load(monitor.fit)
    assert not monitor.can_load(monitor.fit.replace("1.18.0", "1.17.0"))


@pytest.fixture
async def writer(monitor_with, new_cell, shape):
    monitor, shape = monitor_with(), replace(shape, workspace_drive=True)
    snapshot = await monitor.snapshot(new_cell(monitor), shape, lambda: asyncio.sleep(0))
    await snapshot.restore(new_cell(monitor))
    cell = new_cell(monitor)
    cell.workspace.touch()
    os.truncate(cell.workspace, 1 << 30)
    await snapshot.restore(cell)
    return cell


def test_workspace_takes_the_place_of_a_drive_that_honours_flushes(writer, tmp_path):
    sent = jailer.requests(tmp_path / "bin")
    made, patched = (body for _, path, body in sent if path == "/drives/workspace")
    assert (made["cache_type"], made["is_read_only"]) == ("Writeback", False)
    assert sent[-1][2] == patched == {"drive_id": "workspace", "path_on_host": "/vm/workspace"}
    (pid,) = writer.cgroup.pids()
    assert Path(f"/proc/{pid}/root/vm/workspace").samefile(writer.workspace)
    assert b"fsize=%d\0" % (1 << 30) in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_requests_for_a_workspace_follow_the_published_spec(check, writer, tmp_path):
    for request in jailer.requests(tmp_path / "bin"):
        check(*request)


def test_clone_cannot_write_what_it_shares(clone):
    assert (clone.jail / "vm/memory").read_bytes().startswith(b"saved")
    for name in ("kernel", "agent", "root", "memory", "state"):
        with pytest.raises(OSError, match="Read-only"):
            (clone.jail / "vm" / name).open("r+b")
    assert (clone.jail / "vm/disk").samefile(clone.disk)
    assert clone.disk.stat().st_uid == clone.uid


def test_snapshot_is_taken_back_from_the_templates_user(clone):
    for path in clone.snapshot.directory.iterdir():
        assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (0, 0o444)
    assert (clone.snapshot.directory / "memory").stat().st_blocks < 100


async def test_what_was_saved_is_out_of_the_monitors_reach(clone, tmp_path):
    for step in (clone.monitor.freeze, clone.monitor.save, clone.monitor.thaw):
        await step(clone)
    (tmp_path / "kept").mkdir()
    clone.collect(tmp_path / "kept")
    (clone.jail / "vm/new-memory").write_bytes(b"changed")
    assert (tmp_path / "kept/memory").read_bytes().startswith(b"saved")


def test_jail_is_small_and_leaves_nothing_on_the_host(clone):
    with pytest.raises(OSError, match="No space"):
        (clone.jail / "log").write_bytes(bytes(1 << 20))
    (clone.jail / "left").touch()
    assert sorted(path.name for path in clone.directory.rglob("*")) == [
        "disk",
        "jail",
        "memory",
        "program",
        "state",
    ]
    assert str(clone.directory) not in Path("/proc/self/mountinfo").read_text()


def test_link_in_place_of_the_socket_is_not_followed(clone, tmp_path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(tmp_path / "other"))
        other.listen()
        (clone.jail / api.SOCKET).unlink()
        (clone.jail / api.SOCKET).symlink_to(tmp_path / "other")
        with pytest.raises(CasemateError, match="replaced"):
            api.connect(clone.pid)


def test_clone_outlives_its_snapshot(clone, tmp_path):
    del clone.snapshot
    gc.collect()
    assert not list((tmp_path / "snapshots").iterdir())
    assert (clone.jail / "vm/memory").read_bytes().startswith(b"saved")


@pytest.mark.parametrize("filters", ["none", "main"])
async def test_unfiltered_monitor_gets_no_sandbox(
    monitor_with, new_cell, shape, monkeypatch, tmp_path, filters
):
    monkeypatch.setattr(threads, "FILTER_SECONDS", 0.1)
    monitor = monitor_with(filters=filters)
    with pytest.raises(CasemateError, match="no seccomp filter"):
        await monitor.snapshot(new_cell(monitor), shape, lambda: asyncio.sleep(0))
    assert not list((tmp_path / "snapshots").iterdir())


def test_filter_inherited_from_the_supervisor_does_not_count(monkeypatch):
    monkeypatch.setattr(threads, "FILTER_SECONDS", 0.1)

    def under_a_filter():
        jailer.filter_this_thread()
        pid = os.posix_spawnp("sleep", ["sleep", "60"], {})
        try:
            threads.require_filters(pid)
        finally:
            os.kill(pid, 9)
            os.waitpid(pid, 0)

    with ThreadPoolExecutor(1) as thread, pytest.raises(CasemateError, match="no seccomp"):
        thread.submit(under_a_filter).result()


def test_vm_whose_timer_thread_is_not_found_is_refused(kvm, cgroup):
    if Path("/proc/2/comm").read_text() != "kthreadd\n":
        pytest.skip("a container sees no kernel threads")
    with pytest.raises(CasemateError, match="0 new kvm-pit"), timer_charged_to(cgroup):
        pass


async def test_refused_request_gives_its_cause_as_inert_text(monitor_with, new_cell, shape):
    monitor = monitor_with(refuse="/actions")
    with pytest.raises(CasemateError) as raised:
        await monitor.snapshot(new_cell(monitor), shape, lambda: asyncio.sleep(0))
    expected = """Firecracker refused PUT /actions: "a fault" the log's \\x1b[2J cause"""
    assert str(raised.value) == expected


async def test_jailer_that_fails_gives_its_cause(monitor_with, new_cell, shape, tmp_path):
    monitor = monitor_with()
    (tmp_path / "bin/jailer").write_text("#!/bin/sh\necho cannot mknod >&2; exit 1\n")
    with pytest.raises(CasemateError, match="did not start: cannot mknod"):
        await monitor.snapshot(new_cell(monitor), shape, lambda: asyncio.sleep(0))
