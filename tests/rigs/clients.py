"""Runs third-party client programs through the real broker, as a guest would run them.

`python -m tests.rigs.clients prepare` installs the pinned clients, and `./dev clients` runs the
tests. The fixtures are in tests/clients/conftest.py, and test_curl.py there is an example:

    def test_download(broker_host, start_upstream, start_sandbox):
        upstream = start_upstream("api.test")  # Port 443 of every name. port=80 is plain HTTP.
        broker_host.publish({"host": "api.test"})
        sandbox = start_sandbox()  # After publish: it receives that profile's guest settings.
        assert sandbox.run("curl", "-sS", "https://api.test/").stdout == "ok"

A sandbox is a network and mount namespace, and needs root. Its only route is a redirect to the
broker, which also answers its DNS queries. Its root file system is a copy-on-write view of the
machine's, in which the guest agent's own code writes the trust files and the profile's files.
`sandbox.home` is HOME and the working directory, and has the same path outside the sandbox.

Programs: claude, codex, pnpm, yarn, poetry, hf, gh, git-lfs, and python with the libraries of
tests/clients/pins/requirements.in (see `run_python`). Others come from PATH. A test whose program
is missing is skipped as NOT RUN.
"""

import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from casemate.broker.network import Network
from casemate.guest.identity import Identity
from casemate.policy.guest import guest_settings
from casemate.policy.load import load
from casemate.runtime.sandbox import ADDRESSES
from tests.rigs import client_programs
from tests.rigs.broker import IDENTITY

# Below the ephemeral range, so that no listener of tests.rigs.broker.Guest has it.
REDIRECT_PORT = 15001
# Update checks, telemetry and metadata lookups. None could leave the namespace.
BACKGROUND_TRAFFIC_SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DO_NOT_TRACK": "1",
    "GH_NO_UPDATE_NOTIFIER": "1",
    "GH_TELEMETRY": "false",
    "GOTOOLCHAIN": "local",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "METADATA_SERVER_DETECTION": "none",
    "NO_GCE_CHECK": "true",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "YARN_ENABLE_TELEMETRY": "0",
    "npm_config_update_notifier": "false",
    "pnpm_config_update_notifier": "false",
}


def require_program(name):
    """Return the path of the client `name`, or skip the test."""
    if not (path := client_programs.find_program(name)):
        pytest.skip(f"NOT RUN: {name} is not installed; use ./dev clients")
    return path


class ClientSandbox:
    """Attaches to `host`, a tests.rigs.broker.Host, and keeps its files under `directory`."""

    def __init__(self, host, directory, sandbox_id="sandbox1", profile="base"):
        self.id, self.home = sandbox_id, directory / "home"
        self.home.mkdir(parents=True)
        settings = guest_settings(load(host.policies).tenant("acme"), profile)
        request = {"env": settings.env, "files": settings.files, "hostname": sandbox_id}
        request["authority"] = host.call("authority")["certificate"]
        self.env = BACKGROUND_TRAFFIC_SETTINGS | {
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "PATH": client_programs.build_search_path(),
            "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
        }
        # Namespaces belong to a thread, and its child processes inherit them.
        self._namespace_thread = ThreadPoolExecutor(1)
        listeners = self._call_inside(_create_network)
        self._call_inside(_create_root, directory, self.home)
        self.env |= self._call_inside(_write_guest_files, request)
        _use_original_destination(host.network)
        host.call("attach", {**IDENTITY, "id": sandbox_id, "profile": profile}, listeners)

    def _call_inside(self, function, *arguments, **options):
        return self._namespace_thread.submit(function, *arguments, **options).result()

    def close(self):
        self._namespace_thread.shutdown()

    def run(self, program, *arguments, env=None, cwd=None, input="", timeout=120, check=True):
        """Return the CompletedProcess, with text output. `check` asserts exit status 0."""
        # The PID namespace ends every descendant. The shell keeps the client from being PID 1.
        command = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit']
        command += ["sh", require_program(program), *arguments]
        options = {"env": self.env | (env or {}), "cwd": cwd or self.home, "input": input}
        options |= {"timeout": timeout, "capture_output": True, "text": True, "errors": "replace"}
        result = self._call_inside(subprocess.run, command, **options)
        assert not (check and result.returncode), (
            f"{program} exited with status {result.returncode}:\n{result.stdout}\n{result.stderr}"
        )
        return result

    def run_python(self, source, *arguments, **options):
        """Run `source`, which may be indented, with the pinned Python libraries."""
        return self.run("python", "-c", textwrap.dedent(source), *arguments, **options)


def _run_command(*command, text=None):
    subprocess.run(command, input=text, text=True, check=True)


def _create_network():
    """Move the calling thread to a new network namespace. Return the broker's two listeners."""
    os.unshare(os.CLONE_NEWNET)
    _run_command("ip", "link", "set", "lo", "up")
    _run_command("ip", "route", "add", str(ADDRESSES), "dev", "lo", "src", "127.0.0.1")
    redirect = f"ip daddr {ADDRESSES} ip protocol tcp redirect to {REDIRECT_PORT}"
    chain = f"chain output {{ type nat hook output priority -100; {redirect}; }}"
    _run_command("nft", "-f", "-", text=f"table ip clients {{\n{chain}\n}}\n")
    dns_listener = socket.socket(type=socket.SOCK_DGRAM)
    dns_listener.bind(("127.0.0.1", 53))
    return [socket.create_server(("127.0.0.1", REDIRECT_PORT), backlog=512), dns_listener]


def _create_root(directory, home):
    """Move the calling thread to a new mount namespace, whose root is an overlay of /."""
    os.unshare(os.CLONE_NEWNS)
    _run_command("mount", "--make-rprivate", "/")
    layers = directory / "layers"
    layers.mkdir()
    _run_command("mount", "-t", "tmpfs", "tmpfs", layers)
    upper, work, root = (layers / name for name in ("upper", "work", "root"))
    for path in (upper, work, root):
        path.mkdir()
    options = f"lowerdir=/,upperdir={upper},workdir={work}"
    _run_command("mount", "-t", "overlay", "-o", options, "overlay", root)
    install_root = client_programs.get_install_root()
    # The overlay omits other file systems. The test's own files are shared in both directions.
    for path in map(Path, ("/dev", "/proc", "/sys", install_root, home)):
        if path.exists():
            target = root / path.relative_to("/")
            target.mkdir(parents=True, exist_ok=True)
            _run_command("mount", "--rbind", path, target)
    (root / "old-root").mkdir()
    # After chroot, the kernel would refuse the user namespaces that some clients create.
    _run_command("pivot_root", root, root / "old-root")
    os.chdir("/")
    _run_command("umount", "--lazy", "/old-root")


def _write_guest_files(request):
    """Write what the guest agent writes at the first boot, and return its variables."""
    Path("/etc/resolv.conf").unlink(missing_ok=True)
    Path("/etc/resolv.conf").write_text("nameserver 127.0.0.1\n")
    # Identity.assume would also set the machine's clock and host name.
    identity = Identity(new_disk=True)
    identity._given = request["env"]
    identity._furnish(request, request["hostname"])
    return identity.env


def _use_original_destination(network):
    """Have the FakeNetwork `network` ask the kernel about redirected connections."""
    get_fake_destination = network.destination

    def get_destination(sock):
        if sock.getsockname()[1] == REDIRECT_PORT:
            return Network().destination(sock)
        return get_fake_destination(sock)

    network.destination = get_destination


if __name__ == "__main__" and sys.argv[1:] == ["prepare"]:
    client_programs.install_clients()
