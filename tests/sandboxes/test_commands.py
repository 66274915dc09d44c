"""A command's lifetime in a real guest: descendants, timeouts, unread output and its exit."""

import os
import signal
import time

import pytest
from e2b import CommandExitException, PtySize, SandboxException, TimeoutException

from tests.rigs.host import eventually as wait_until
from tests.rigs.host import sh

pytestmark = pytest.mark.guest

# One sleep for each way to leave a command's group, session, parent, environment or user.
DESCENDANTS = [
    "timeout 900 sleep 900",
    "setsid sleep 900",
    "(env -i setsid sleep 900 &>/dev/null &)",
    "sudo setsid --fork sleep 900",
    "(ulimit -x unlimited; exec setsid sleep 900)",
]


@pytest.fixture(scope="module")
def shared_sandbox(lab):
    with lab.host.create(timeout=900) as sandbox:
        yield sandbox


def count_sleeps(sandbox):
    return int(sh(sandbox, "pgrep -cx sleep").stdout)


def get_exit_code(handle):
    try:
        return handle.wait().exit_code
    except CommandExitException as result:
        return result.exit_code


def get_end_records(host, sandbox, pid):
    records = host.records("--sandbox", sandbox.sandbox_id, "--event", "command.end")
    return [
        (each.get("exit_code"), each.get("error")) for each in records if each.get("pid") == pid
    ]


def test_setsid_keeps_the_exit_code(shared_sandbox):
    assert sh(shared_sandbox, "setsid sh -c 'exit 7'").exit_code == 7


def test_kill_ends_all_descendants_and_no_other_command(shared_sandbox):
    commands = shared_sandbox.commands
    other = commands.run("cat", background=True, stdin=True, timeout=0)
    handle = commands.run(" & ".join([*DESCENDANTS, "wait"]), background=True, timeout=0)
    wait_until(lambda: count_sleeps(shared_sandbox) == len(DESCENDANTS))
    assert handle.kill()
    assert get_exit_code(handle) == 137
    wait_until(lambda: count_sleeps(shared_sandbox) == 0)
    assert sh(shared_sandbox, "kill 0").exit_code == 143
    other.close_stdin()
    assert get_exit_code(other) == 0


def test_terminal_ends_with_its_shell(shared_sandbox):
    terminal = shared_sandbox.pty.create(PtySize(rows=24, cols=80), timeout=180)
    shared_sandbox.pty.send_stdin(terminal.pid, b"tail -f /dev/null &\necho $((6*7))x; exit 5\n")
    chunks = []
    with pytest.raises(CommandExitException) as caught:
        terminal.wait(on_pty=chunks.append)
    assert caught.value.exit_code == 5
    assert b"42x" in b"".join(chunks)


def test_unread_command_finishes_and_loses_no_output(host, shared_sandbox):
    size = 20 << 20
    handle = shared_sandbox.commands.run(f"head -c {size} /dev/zero", background=True, timeout=0)
    assert wait_until(lambda: get_end_records(host, shared_sandbox, handle.pid)) == [(0, None)]
    assert len(handle.wait().stdout) == size
    assert get_end_records(host, shared_sandbox, handle.pid) == [(0, None)]


def test_call_that_times_out_before_its_start_does_not_run(host, shared_sandbox):
    recorder_pid = host.service_pid("recorder")
    os.kill(recorder_pid, signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutException):
            shared_sandbox.commands.run("touch /tmp/ran", timeout=0.3)
        time.sleep(0.2)
    finally:
        os.kill(recorder_pid, signal.SIGCONT)
    filters = "--sandbox", shared_sandbox.sandbox_id, "--event", "command.end"
    wait_until(lambda: [each for each in host.records(*filters) if "pid" not in each])
    assert not shared_sandbox.files.exists("/tmp/ran")


def test_timeout_and_exit_outlast_a_pause_a_fork_and_an_api_restart(host, sandbox):
    reader = sandbox.commands.run("read; exit 3", background=True, stdin=True, timeout=0)
    sleeper = sandbox.commands.run("setsid sleep 900 & wait", background=True, timeout=6)
    sandbox.pause()
    sandbox.connect()
    (fork,) = sandbox.fork()
    with fork:
        fork.commands.send_stdin(reader.pid, "\n")
        assert wait_until(lambda: get_end_records(host, fork, reader.pid)) == [(3, None)]
        api_pid = host.service_pid("api")
        os.kill(api_pid, signal.SIGKILL)
        wait_until(lambda: host.service_pid("api") != api_pid)
        host.wait_until_ready()
        sandbox.commands.send_stdin(reader.pid, "\n")
        assert wait_until(lambda: get_end_records(host, sandbox, reader.pid)) == [(3, None)]
        for each in (sandbox, fork):
            records = wait_until(lambda each=each: get_end_records(host, each, sleeper.pid))
            assert records == [(137, "deadline_exceeded")]
            assert count_sleeps(each) == 0
            assert get_exit_code(each.commands.connect(reader.pid)) == 3


def test_variable_that_linux_would_refuse_is_refused_at_create(create):
    with pytest.raises(SandboxException, match="LARGE has 140006 bytes"):
        create(envs={"LARGE": "x" * 140_000})
