import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from casemate.base.operator import login
from casemate.drill.aftermath import held_in
from tests.rigs.host import PATIENCE, eventually, proc_status, sh

pytestmark = pytest.mark.guest


def quarantine(host, target, *options, status=0):
    done = host.cli("quarantine", target, *options, "--json", check=False)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def restart(host, service):
    os.kill(pid := host.service_pid(service), signal.SIGKILL)
    eventually(lambda: host.service_pid(service) != pid)
    host.wait_until_ready()


def chatter(sandbox, upstream):
    url = f"https://api.corp.example:{upstream.port}/{sandbox.sandbox_id}"
    sandbox.commands.run(f"while :; do curl -s {url}; done", background=True, timeout=0)

    def heard():
        return sum(seen.target == f"/{sandbox.sandbox_id}" for seen in upstream.requests)

    eventually(heard)
    return heard


def test_a_sandbox_is_cut_off_kept_and_recorded(host, upstream):
    sandbox = host.create()
    target = f"lab/{sandbox.sandbox_id}"
    snapshot = sandbox.create_snapshot()
    sh(sandbox, "echo on-$((6*7))-disk > file; sync; echo in-$((6*7))-memory > /dev/shm/file")
    heard = chatter(sandbox, upstream)
    report = quarantine(host, target, "--reason", "it probed")
    count = heard()
    folders = [Path(each["folder"]) for each in report["sandboxes"]]
    words = ["on-42-disk", "in-42-memory"]
    kept = {word for folder in folders for f in folder.iterdir() for word in held_in(f, words)}
    assert len(folders) == 2 and kept == set(words)
    for attempt in (
        lambda: sandbox.commands.run("true"),
        sandbox.connect,
        lambda: host.create(snapshot.snapshot_id),
    ):
        with pytest.raises(SandboxException):
            attempt()
    assert not sandbox.kill() and not Sandbox.delete_snapshot(snapshot.snapshot_id, **host.sdk)
    assert heard() == count and all(folder.exists() for folder in folders)
    records = host.records("--sandbox", sandbox.sandbox_id, "--event", "sandbox.quarantine")
    facts = [(r["actor"], r["login"], r["reason"], r["incident"]) for r in records]
    assert facts == [("alice", login(), "it probed", report["incident"])] * 2
    story = host.cli("audit", "timeline", sandbox.sandbox_id).stdout.decode()
    assert story.index("sandbox.create") < story.index("net.request") < story.index("actor=alice")
    assert quarantine(host, target, "--discard")["sandboxes"] == []
    assert not any(folder.exists() for folder in folders)
    assert host.cli("quarantine", target, check=False).returncode == 2


def test_one_that_cannot_be_saved_stays_frozen_and_outlives_its_timeout(host, upstream):
    sandbox = host.create(timeout=600)
    heard = chatter(sandbox, upstream)
    # The supervisor is in the tests' mount namespace.
    shelf = host.layout.state("supervisor") / "saved"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1M", "full", shelf], check=True)
    try:
        sandbox.set_timeout(10 * PATIENCE)
        ends = time.time() + 10 * PATIENCE + 1
        (held,) = quarantine(host, f"lab/{sandbox.sandbox_id}", status=2)["sandboxes"]
        assert "sandbox.quarantine" in host.events(sandbox)
        # Each retry of the save continues the monitor for a moment.
        eventually(lambda: proc_status(host.monitor_pid(sandbox))["State"].startswith("T"))
        count = heard()
        assert "fault" in held and not sandbox.kill()
        with pytest.raises(SandboxException):
            sandbox.commands.run("true")
        restart(host, "api")
        restart(host, "broker")
        time.sleep(max(0, ends - time.time()))
        assert heard() == count and host.cgroup(sandbox).pids()
    finally:
        subprocess.run(["umount", "--lazy", shelf], check=True)
    restart(host, "supervisor")
    eventually(lambda: "folder" in quarantine(host, "lab", "--list")["sandboxes"][0])
    assert heard() == count
    quarantine(host, f"lab/{sandbox.sandbox_id}", "--discard")


def test_one_whose_monitor_dies_unsaved_keeps_its_disk(host):
    sandbox = host.create()
    sh(sandbox, "echo on-$((6*7))-disk > file; sync")
    state = host.layout.machines / "cells" / sandbox.sandbox_id / "state"
    # So that what the monitor saves cannot be collected.
    state.rename(state.with_name("elsewhere"))
    state.symlink_to("nowhere/state")
    quarantine(host, f"lab/{sandbox.sandbox_id}", status=2)
    os.kill(host.monitor_pid(sandbox), signal.SIGKILL)
    eventually(lambda: "sandbox.lost" in host.events(sandbox))
    (kept,) = quarantine(host, "lab", "--list")["sandboxes"]
    assert not kept["memory"] and any(held_in(Path(kept["folder"], "disk"), ["on-42-disk"]))
    quarantine(host, f"lab/{sandbox.sandbox_id}", "--discard")


def test_a_whole_tenant_stays_closed_until_it_is_lifted(host):
    running, paused = host.create(), host.create()
    paused.pause()
    report = quarantine(host, "lab", "--reason", "a key leaked", "--incident", "INC-7")
    try:
        assert [each["id"] for each in report["sandboxes"]] == [running.sandbox_id]
        restart(host, "supervisor")
        for attempt in (host.create, paused.connect, paused.kill):
            with pytest.raises(Exception, match="quarantined this tenant"):
                attempt()
    finally:
        assert quarantine(host, "lab", "--lift")["closed_hosts"] == []
    assert paused.connect().commands.run("echo back").stdout == "back\n"
    assert paused.kill() and not running.is_running()
    host.cli("incident", "close", "lab", "INC-7", "The key is revoked")
    events = [r["event"] for r in host.records() if r.get("incident") == "INC-7"]
    assert {*events[:2]} == {"sandbox.quarantine", "host.quarantine"}
    assert events[2:] == ["sandbox.seize", "incident.close"]
    quarantine(host, f"lab/{running.sandbox_id}", "--discard")


def test_keys_secrets_and_releases_name_who_made_them(host, monkeypatch):
    def last(event, action):
        records = [r for r in host.records("--event", event) if r["name"] in ("ci", "pager")]
        return records and records[-1]["action"] == action and records[-1]["actor"]

    for actor, command, event, action in (
        ("bob", "key create lab/ci", "host.key", "added"),
        ("carol", "secret rotate lab/pager", "host.secret", "replaced"),
        ("dan", "key revoke lab/ci", "host.key", "removed"),
    ):
        monkeypatch.setitem(host.env, "GITHUB_ACTOR", actor)
        host.cli(*command.split(), stdin=b"pager-token")
        assert eventually(lambda: last(event, action)) == actor  # noqa: B023
    releases = host.records("--event", "host.release")
    assert [record["actor"] for record in releases[-4:]] == ["alice", "bob", "carol", "dan"]
    host.cli("audit", "rotate-key", "lab")
    assert host.records("--event", "log.key")[-1]["actor"] == "dan"
    host.cli("incident", "open", "lab", "Signed with the new key")
    assert host.cli("audit", "verify").stdout.startswith(b"lab: verified")
