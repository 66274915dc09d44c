"""Pause and resume, snapshots and forks, on real guests."""

import contextlib
import os
import signal
import sqlite3
import time

import pytest
from e2b import NotFoundException, Sandbox, SandboxException, SandboxQuery, SandboxState

from tests.rigs.host import PATIENCE, eventually, sh

pytestmark = pytest.mark.guest

# It keeps a number in memory alone, and adds one for each line that it is sent.
COUNTER = "n=41; while read; do echo $((++n)) > /dev/shm/count; done"
BILLING = "curl -sS https://api.billing.example/v1/x"


def count(sandbox, command):
    before = sh(sandbox, "cat /dev/shm/count").stdout
    sandbox.commands.send_stdin(command.pid, "\n")
    return int(eventually(lambda: (n := sh(sandbox, "cat /dev/shm/count").stdout) != before and n))


def counter(sandbox):
    return sandbox.commands.run(COUNTER, background=True, stdin=True, timeout=0)


def skew(sandbox):
    """How far the guest's clock is outside the time that it took to ask."""
    before, told, after = time.time(), float(sh(sandbox, "date +%s.%N").stdout), time.time()
    return max(before - told, told - after, 0)


def saved_folders(host):
    return list((host.layout.state("supervisor") / "saved").iterdir())


@pytest.fixture
def kept(host):
    """Takes more sandboxes to kill, and checks that then nothing saved is left."""
    more = []
    yield more
    for sandbox in more:
        sandbox.kill()
    for snapshot in Sandbox.list_snapshots(**host.sdk).next_items():
        Sandbox.delete_snapshot(snapshot.snapshot_id, **host.sdk)
    assert not saved_folders(host)


def test_pause_frees_the_machine_and_resume_brings_back_its_memory(host, kept, sandbox, upstream):
    command = counter(sandbox)
    address = sh(sandbox, "getent hosts api.billing.example").stdout.split()[0]
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert not host.cgroup(sandbox).pids()
    paused = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED]), **host.sdk).next_items()
    assert [each.sandbox_id for each in paused] == [sandbox.sandbox_id]
    with pytest.raises(Exception, match="paused"):
        sandbox.commands.run("true")
    time.sleep(2 * PATIENCE)
    sandbox.connect()
    assert count(sandbox, command) == 42
    assert skew(sandbox) < PATIENCE
    assert sh(sandbox, f"{BILLING} --resolve api.billing.example:443:{address}").stdout == "ok"
    life = [event for event in host.events(sandbox) if event.startswith("sandbox.")]
    assert life == ["sandbox.create", "sandbox.pause", "sandbox.resume"]


def test_forks_share_a_past_and_nothing_else(host, kept, sandbox):
    command = counter(sandbox)
    sandbox.files.write("note", "before")
    kept += (forks := sandbox.fork(count=2))
    forks[0].files.write("note", "after")
    family = [sandbox, *forks]
    assert [each.files.read("note") for each in family] == ["before", "after", "before"]
    assert [count(each, command) for each in family] == [42, 42, 42]
    assert len({sh(each, "od -N16 /dev/urandom").stdout for each in family}) == 3
    for each in family:
        names = sh(
            each, "uname -n; cat /etc/hostname; getent hosts 127.0.1.1 | xargs -n1 | tail -1"
        )
        assert names.stdout.split() == [each.sandbox_id] * 3
        assert skew(each) < PATIENCE
    assert len({each._envd_access_token for each in family}) == 3
    (made, *_) = host.records("--sandbox", forks[0].sandbox_id)
    assert (made["event"], made["parent"]) == ("sandbox.create", sandbox.sandbox_id)
    assert not saved_folders(host)


def test_neither_pause_nor_fork_renews_a_budget(kept, create, upstream):
    send = "head -c 6000 /dev/zero | curl -sS -T- https://other.billing.example/"
    sandbox = create("metered", timeout=100 * PATIENCE)
    assert sh(sandbox, send).stdout == "ok"
    kept += sandbox.fork(timeout=600)
    sandbox.pause()
    sandbox.connect(timeout=600)
    for each in (sandbox, *kept):
        assert "limits.upload" in sh(each, send).stdout


def test_neither_pause_nor_fork_renews_a_lifetime(kept, create):
    sandbox = create("metered", timeout=600)
    end = sandbox.get_info().end_at.timestamp()
    time.sleep(3 * PATIENCE)

    def gain(step):
        """Beyond the time that the step took. A renewed lifetime would gain the sleep."""
        began = time.time()
        kept.append(step())
        return kept[-1].get_info().end_at.timestamp() - end - (time.time() - began)

    assert gain(lambda: sandbox.fork(timeout=600)[0]) < 0
    assert gain(lambda: sandbox.pause() and sandbox.connect(timeout=600)) < 0


def test_a_resume_with_no_lifetime_left_is_refused_and_loses_nothing(host, kept, create):
    sandbox, policy = create("metered"), host.policy_file.read_text()
    sandbox.files.write("note", "whole")
    sandbox.pause()
    try:
        host.policy_file.write_text(policy.replace("lifetime: 10m", "lifetime: 1s"))
        host.up()
        with pytest.raises(SandboxException, match="uses up the `lifetime`"):
            sandbox.connect()
    finally:
        host.policy_file.write_text(policy)
        host.up()
    assert sandbox.connect().files.read("note") == "whole"


def test_a_fork_is_as_narrow_as_its_parent(kept, sandbox, upstream):
    sandbox.update_network({"deny_out": ["0.0.0.0/0"]})
    kept += sandbox.fork()
    for each in (sandbox, *kept):
        assert "leave out api.billing.example" in sh(each, BILLING).stdout
    with pytest.raises(SandboxException, match="only narrow"):
        sandbox.update_network({"allow_out": ["other.billing.example"]})
    sandbox.update_network({})
    assert sh(sandbox, BILLING).stdout == "ok"


def test_a_snapshot_outlasts_its_source_and_opens_only_to_keys_of_its_profile(host, kept, create):
    source = create(envs={"KEPT": "yes"})
    command = counter(source)
    source.create_snapshot(name="ready")
    source.files.write("note", "newer")
    snapshot = source.create_snapshot(name="ready")
    source.kill()
    listed = Sandbox.list_snapshots(**host.sdk).next_items()
    assert [each.snapshot_id for each in listed] == [snapshot.snapshot_id] == ["lab/ready:default"]
    warm, cold = create(snapshot.snapshot_id), create("ready:files")
    assert count(warm, command) == 42
    assert not cold.commands.list()
    assert [sh(each, "echo $KEPT; cat note").stdout for each in (warm, cold)] == ["yes\nnewer"] * 2
    with pytest.raises(SandboxException, match="cannot be named base"):
        warm.create_snapshot(name="base")

    key = host.cli("key", "create", "lab/other", "--profile", "sealed").stdout.decode().strip()
    other = {**host.sdk, "api_key": key}
    assert not Sandbox.list_snapshots(**other).next_items()
    assert not Sandbox.delete_snapshot("ready", **other)
    with pytest.raises(SandboxException, match="no profile or snapshot"):
        host.create("ready", api_key=key)


def test_timeout_can_pause_and_traffic_can_resume(kept, create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    command = counter(sandbox)
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    with pytest.raises(NotFoundException, match="paused"):
        sandbox.fork()
    assert not sandbox.is_running()
    assert count(sandbox, command) == 42
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_retention_ends_a_paused_sandbox(host, kept, create):
    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    assert sandbox.get_info().lifecycle["paused_retention"] == 3600
    sandbox.set_paused_retention(1)
    sandbox.pause(keep_memory=False)
    eventually(lambda: "sandbox.expire" in host.events(sandbox) and not saved_folders(host))
    with pytest.raises(NotFoundException):
        sandbox.connect()


def test_supervisor_killed_during_a_save_loses_nothing(host, kept, create):
    # On a slow host, the restart alone can outlast the default timeout of 300 s.
    sandbox = create(timeout=600 * PATIENCE)
    command = counter(sandbox)
    pid, written = host.service_pid("supervisor"), host.disk(sandbox).with_name("state")
    with contextlib.suppress(Exception):
        sandbox.pause(request_timeout=0.05, retries=0)
    deadline = time.monotonic() + 60 * PATIENCE
    while not (written.stat().st_size or written.with_name("memory").stat().st_size):
        assert time.monotonic() < deadline
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: host.service_pid("supervisor") != pid)
    host.wait_until_ready()
    assert "sandbox.pause" not in host.events(sandbox)
    assert count(sandbox, command) == 42


def test_a_resume_and_a_fork_that_outlast_their_api_leave_nothing(host, kept, create):
    paused, parent = create(), create()
    paused.pause()
    api, recorder = map(host.service_pid, ("api", "recorder"))
    # Each then waits for its record.
    os.kill(recorder, signal.SIGSTOP)
    try:
        for call in (paused.connect, parent.fork):
            with contextlib.suppress(Exception):
                call(request_timeout=0.5, retries=0)
        os.kill(api, signal.SIGKILL)
        eventually(lambda: host.service_pid("api") != api)
    finally:
        os.kill(recorder, signal.SIGCONT)
    eventually(lambda: "sandbox.fail" in host.events(paused), 30)
    assert sh(paused.connect(), "echo back").stdout == "back\n"
    # This waits its turn behind the fork.
    parent.pause()
    parent.kill()
    eventually(lambda: not saved_folders(host), 30)


def test_what_is_paused_outlasts_down_and_a_misfit_keeps_its_files(host, kept, create):
    fitting, misfit = create(lifecycle={"on_timeout": "pause"}), create()
    command = counter(fitting)
    misfit.files.write("note", "whole")
    misfit.pause()
    host.cli("down")
    # As if another monitor had saved it.
    with contextlib.closing(sqlite3.connect(host.layout.state("supervisor") / "state.db")) as db:
        change = "UPDATE saved SET saved = json_set(saved, '$.fit', 'Monitor 0.1') WHERE id = ?"
        db.execute(change, (misfit.sandbox_id,))
        db.commit()
    host.up()
    assert count(fitting.connect(), command) == 42
    with pytest.raises(SandboxException, match=r'under Monitor 0\.1.*on_resume="reboot"'):
        misfit.connect()
    assert misfit.connect(on_resume="reboot").files.read("note") == "whole"
