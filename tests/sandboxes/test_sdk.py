"""The unmodified E2B SDK against a real host."""

import time

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)

from casemate.local import client, hosts
from tests.rigs.host import eventually, sh

pytestmark = pytest.mark.guest


def test_command_gives_its_output_and_status(sandbox):
    result = sh(sandbox, "echo out > /dev/stdout; echo érr >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "érr\n", 3)


def test_command_takes_user_directory_and_environment(create):
    sandbox = create(envs={"A": "create", "B": "create"})
    show = 'echo "$(whoami) $PWD $A $B"'
    assert sh(sandbox, show).stdout == "user /home/user create create\n"
    result = sh(sandbox, show, user="root", cwd="/etc", envs={"B": "run"})
    assert result.stdout == "root /etc create run\n"
    with pytest.raises(InvalidArgumentException, match="/missing"):
        sh(sandbox, "true", cwd="/missing")
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sh(sandbox, "true", user="nobody-here")


def test_background_command_can_be_listed_fed_and_rejoined(sandbox):
    started = sandbox.commands.run("sort", background=True, stdin=True)
    started.disconnect()
    assert [process.pid for process in sandbox.commands.list()] == [started.pid]
    rejoined = sandbox.commands.connect(started.pid)
    sandbox.commands.send_stdin(started.pid, "b\na\n")
    sandbox.commands.close_stdin(started.pid)
    assert rejoined.wait().stdout == "a\nb\n"
    assert sandbox.commands.list() == []


def test_killing_a_command_ends_its_children(sandbox):
    started = sandbox.commands.run("sleep 1000 | sleep 1001", background=True)
    eventually(lambda: sh(sandbox, "pgrep -cx sleep").stdout == "2\n")
    assert started.kill()
    eventually(lambda: sh(sandbox, "pgrep -cx sleep").stdout == "0\n")
    assert not sandbox.commands.kill(started.pid)


def test_command_is_killed_at_its_timeout(host, sandbox):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("timeout 900 sleep 1000 | cat", timeout=2)
    filters = "--sandbox", sandbox.sandbox_id, "--event", "command.end"
    assert eventually(lambda: host.records(*filters))[0]["error"] == "deadline_exceeded"
    eventually(lambda: sh(sandbox, "pgrep -cx sleep").stdout == "0\n")
    assert sandbox.commands.list() == []


def test_end_of_an_abandoned_command_is_recorded(host, sandbox):
    started = sandbox.commands.run("read; seq 200000; exit 7", background=True, stdin=True)
    started.disconnect()
    sandbox.commands.send_stdin(started.pid, "\n")
    filters = "--sandbox", sandbox.sandbox_id, "--event", "command.end"
    assert eventually(lambda: host.records(*filters))[0]["exit_code"] == 7


def test_kill_ends_the_sandbox_and_its_streams(host, sandbox):
    started = sandbox.commands.run("sleep 1000", background=True)
    assert sandbox.is_running()
    assert sandbox.kill()
    with pytest.raises(SandboxException, match="was killed"):
        started.wait()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    assert not host.cgroup(sandbox).pids()
    assert not host.disk(sandbox).exists()


def test_status_has_every_page_of_sandboxes(host, create, monkeypatch):
    monkeypatch.setattr(client, "PAGE", 1)
    made = {create().sandbox_id for _ in range(2)}
    assert made <= {each["sandboxID"] for each in hosts.status(host.layout)["sandboxes"]}


def test_list_and_info(host, create):
    labelled, _ = create(metadata={"job": "a&b=c d%41"}), create("sealed")
    query = SandboxQuery(metadata={"job": "a&b=c d%41"})
    (found,) = Sandbox.list(query, **host.sdk).next_items()
    assert found.sandbox_id == labelled.sandbox_id
    pages = Sandbox.list(limit=1, order="asc", **host.sdk)
    assert [pages.next_items()[0].template_id for _ in range(2)] == ["base", "sealed"]
    assert not pages.has_next
    info = labelled.get_info()
    assert (info.template_id, info.cpu_count, info.memory_mb) == ("base", 1, 256)
    assert (info.end_at - info.started_at).total_seconds() >= 300


async def test_async_sdk(host):
    async with await AsyncSandbox.create("base", **host.sdk) as sandbox:
        assert (await sandbox.commands.run("echo $((6*7))")).stdout == "42\n"


def test_clones_differ_in_entropy_and_name_and_keep_time(create):
    show = "head -c16 /dev/urandom | od -An -tx1; cat /proc/sys/kernel/random/boot_id; uname -n"
    first, second = create(), create()
    lines = [sh(sandbox, show).stdout.splitlines() for sandbox in (first, second)]
    assert len(lines[0]) == 3
    assert all(a != b for a, b in zip(*lines, strict=True))
    before = time.time()
    guest = float(sh(first, "sleep 2; date +%s.%N").stdout)
    assert before < guest < time.time() + 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"network": {"deny_out": ["203.0.113.9"]}}, "denyOut"),
        ({"network": {"allow_out": ["other.billing.example"]}}, "only narrow"),
        ({"network": {"allow_out": ["*.billing.example"]}}, "only narrow"),
        ({"network": {"allow_out": ["203.0.113.9"]}}, "names only"),
        ({"network": {"allow_public_traffic": True}}, "allowPublicTraffic"),
        ({"network": {"dns_servers": ["203.0.113.9"]}}, "not supported"),
        ({"memory_mb": 4096}, "not supported"),
        ({"timeout": 100_000}, "lifetime"),
        ({"profile": "missing"}, "base, brief"),
    ],
)
def test_what_cannot_be_honoured_is_refused(create, options, named):
    with pytest.raises(SandboxException, match=named):
        create(**options)


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({"allow_internet_access": False}, "403 403 "),
        (
            {"network": {"deny_out": ["0.0.0.0/0"], "allow_out": ["API.billing.example"]}},
            "200 403 ",
        ),
    ],
)
def test_caller_can_narrow_its_profile(create, upstream, options, statuses):
    urls = "https://api.billing.example/v1/x https://python.mirror.example/simple/x/"
    curl = f"curl -s -o /dev/null -o /dev/null -w '%{{http_code}} ' {urls}"
    assert sh(create(**options), curl).stdout == statuses
    assert len(upstream.requests) == statuses.count("200")


def test_terminal(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"sleep 1000\n")
    eventually(lambda: sh(sandbox, "pgrep -x sleep").stdout)
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    eventually(lambda: not sh(sandbox, "pgrep -x sleep").stdout)
    sandbox.pty.stream_input(terminal.pid, [b"stty size\n", b"exit 5\n"])
    shown = []
    with pytest.raises(CommandExitException) as caught:
        terminal.wait(on_pty=shown.append)
    assert caught.value.exit_code == 5
    assert b"30 100" in b"".join(shown)


def test_connect_gives_a_working_token_and_never_shortens(host, create):
    sandbox = create(timeout=600)
    ends = sandbox.get_info().end_at
    assert (
        sh(Sandbox.connect(sandbox.sandbox_id, timeout=5, **host.sdk), "echo hi").stdout == "hi\n"
    )
    assert sandbox.get_info().end_at == ends
    (sample,) = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total <= 256 << 20


def test_repeated_create_gives_the_same_sandbox(create):
    assert create(idempotency_key="once").sandbox_id == create(idempotency_key="once").sandbox_id


def test_api_needs_a_key(host, create):
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 40)
    for method, path in (("GET", "/v2/sandboxes"), ("GET", "/status"), ("DELETE", "/sandboxes/x")):
        assert httpx.request(method, host.url + path).status_code == 401


def test_token_opens_one_sandbox(host, create):
    mine, other = create(), create()

    def list_commands(sandbox):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": mine._envd_access_token}
        return httpx.post(f"{host.url}/process.Process/List", json={}, headers=headers).status_code

    assert (list_commands(mine), list_commands(other)) == (200, 401)


def test_key_opens_only_its_profiles(host, create):
    other = create("base")
    key = host.cli("key", "create", "lab/scoped", "--profile", "sealed").stdout.decode().strip()
    scoped = {**host.sdk, "api_key": key}
    with pytest.raises(SandboxException, match="does not open"):
        create("base", api_key=key)
    own = create("sealed", api_key=key)
    assert [found.sandbox_id for found in Sandbox.list(**scoped).next_items()] == [own.sandbox_id]
    assert not Sandbox.kill(other.sandbox_id, **scoped)
    assert other.is_running()
    assert key not in "".join(path.read_text() for path in host.policies.rglob("*.json"))


def test_revoking_a_key_ends_its_tokens_and_streams(host):
    key = host.cli("key", "create", "lab/leaked").stdout.decode().strip()
    sandbox = host.create(api_key=key)
    running = sandbox.commands.run("sleep 1000", background=True)
    host.cli("key", "revoke", "lab/leaked")
    for call in (running.wait, sandbox.commands.list, sandbox.kill):
        with pytest.raises(AuthenticationException):
            call()
    assert Sandbox.kill(sandbox.sandbox_id, **host.sdk)


def test_key_expires(host):
    key = host.cli("key", "create", "lab/brief", "--expires", "1s").stdout.decode().strip()
    time.sleep(1)
    assert httpx.get(f"{host.url}/status", headers={"X-API-Key": key}).status_code == 401
    assert b"expired" in host.cli("key", "list").stdout


def test_health_check_needs_no_key(host):
    assert httpx.get(f"{host.url}/healthz").text == "ready\n"
