"""A Debian 13 server with real systemd, in a container with a network namespace of its own.

It shares this machine's kernel, so it gets no way to change it: /sys and /proc/sys are read-only
but for its own network's settings, its cgroups lie below one made for it, and it has neither the
capabilities nor the system calls for modules, swap and the clock.
"""

import contextlib
import os
import secrets
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from casemate.base import syscalls
from casemate.linux import tools
from tests.rigs import debian
from tests.rigs.host import eventually

# The tests' end of the link to the first container. Their namespace leads no further.
OUTSIDE = "10.213.0.1"
DROPPED = "CAP_SYS_MODULE,CAP_SYS_TIME,CAP_SYS_RAWIO,CAP_SYSLOG,CAP_AUDIT_CONTROL"


def _own_cgroups():
    """Where this process is in the hierarchies that systemd tracks processes with."""
    top = Path("/sys/fs/cgroup")
    mounts = {"": top if (top / "cgroup.controllers").exists() else top / "unified"}
    mounts["name=systemd"] = top / "systemd"
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, kind, path = line.split(":", 2)
        if kind in mounts and mounts[kind].exists():
            yield mounts[kind] / path.lstrip("/")


class Container:
    """Runs inside `with`."""

    user, port = "admin", 22

    def __init__(self, directory, number=0, key=None, shared=None):
        """Containers with different numbers reach each other through the tests' namespace.

        The directory `shared` is its /mnt.
        """
        self._binds = [f"--bind={shared}:/mnt"] if shared else []
        if os.geteuid() or not shutil.which("systemd-nspawn"):
            pytest.fail("the container needs root, and Debian's systemd-container package")
        self.root, self.key = directory / "root", key or directory / "key"
        self._link = f"server{number}"
        self._outside, self.address = (f"10.213.{number}.{end}" for end in (1, 2))
        self.console = directory / "console.log"
        debian.copy(self.root)
        debian.add_operator(self.root, self.key, self.user)
        self.host_key = debian.host_key(self.root)

    def __enter__(self):
        assert not tools.run("ip", "route", "show", "default"), "the tests' namespace has a way out"
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.root)
            self._boot(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _boot(self, stack):
        name = f"casemate-test-{secrets.token_hex(4)}"
        cgroups = [parent / name for parent in _own_cgroups()]
        for cgroup in cgroups:
            cgroup.mkdir()
            stack.callback(_remove, cgroup)
        join = "".join(f"echo 0 > {cgroup}/cgroup.procs; " for cgroup in cgroups)
        argv = [
            *("systemd-nspawn", "--boot", "--register=no", "--keep-unit", "--settings=no"),
            *(f"--directory={self.root}", f"--machine={name}", "--private-network"),
            *("--link-journal=no", "--resolv-conf=off", "--timezone=off", "--console=read-only"),
            *(f"--drop-capability={DROPPED}", "--system-call-filter=~@swap @module @clock"),
            *self._binds,
        ]
        # In a mount namespace with a /run of its own, nspawn leaves nothing on this machine.
        script = f'{join}mount -t tmpfs none /run; exec "$@"'
        with self.console.open("wb") as console:
            nspawn = subprocess.Popen(
                ["setpriv", "--pdeathsig=TERM", "unshare", "-m", "sh", "-ec", script, "-", *argv],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                env={"PATH": tools.SYSTEM_PATH, "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"},
            )
        stack.callback(nspawn.wait)
        stack.callback(nspawn.kill)

        def init():
            assert nspawn.poll() is None, self.console.read_text()
            children = Path(f"/proc/{nspawn.pid}/task/{nspawn.pid}/children").read_text().split()
            with contextlib.suppress(OSError):
                return [p for p in children if Path(f"/proc/{p}/comm").read_text() == "systemd\n"]

        (self._init,) = eventually(init)
        pidfd = syscalls.open_pidfd(int(self._init))
        stack.callback(os.close, pidfd)
        stack.callback(_kill, pidfd)
        link = f"link add {self._link} type veth peer name eth0 netns {self._init}"
        tools.run("ip", "-batch", "-", stdin=f"{link}\n{_up(self._link, self._outside)}")
        stack.callback(tools.run, "ip", "link", "delete", self._link)
        Path(f"/proc/sys/net/ipv4/conf/{self._link}/forwarding").write_text("1")
        others = f"route add 10.213.0.0/16 via {self._outside}\n"
        self.run("ip -batch -", stdin=_up("eth0", self.address) + others)
        eventually(self._answers, 120)

    def _answers(self):
        with contextlib.suppress(OSError), socket.create_connection((self.address, 22), 5):
            return not self.run("[ ! -e /run/nologin ]", check=False).returncode

    def argv(self, command):
        """Runs a shell command as the container's root, with the limits of its services."""
        enter = ["nsenter", "--all", f"--target={self._init}"]
        drop = ",".join(f"-{name[4:].lower()}" for name in DROPPED.split(","))
        shell = ["env", "-i", f"PATH={tools.SYSTEM_PATH}", "sh", "-c", command]
        return [*enter, "setpriv", f"--bounding-set={drop}", *shell]

    def run(self, command, *, check=True, stdin=""):
        done = subprocess.run(self.argv(command), input=stdin, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done


def _up(link, address):
    return f"address add {address}/30 dev {link}\nlink set {link} up\n"


def _kill(pidfd):
    """With its first process, the kernel ends every other in the container."""
    with contextlib.suppress(ProcessLookupError):
        syscalls.send_signal(pidfd, signal.SIGKILL)
    select.select([pidfd], [], [], 60)


def _remove(cgroup):
    def removed():
        with contextlib.suppress(OSError):
            for directory, _, _ in os.walk(cgroup, topdown=False):
                Path(directory).rmdir()
        return not cgroup.exists()

    eventually(removed)
