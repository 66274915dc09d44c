"""An emulated KVM host: a plain Debian 13 server in a VM that can itself run guests.

Usage, as root: python -m tests.rigs.vm prepare    download and build it
                python -m tests.rigs.vm shell      start one, and log in to it
"""

import contextlib
import hashlib
import inspect
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from casemate.linux import tools
from tests.rigs import debian

USER = "admin"
# QEMU's own network. The second address is, to the VM, the loopback of the tests' namespace.
ADDRESS, OUTSIDE = "10.0.2.15", "10.0.2.2"
BOOT_SECONDS = 600
# Less the features that are slower when emulated.
CPU = "max,-erms,-fsrm,-la57"


def _build(target):
    root = target / "root"
    debian.copy(root)
    debian.add_operator(root, target / "key", USER)
    files = {
        "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
        "etc/systemd/network/link.network": f"[Match]\nType=ether\n[Network]\nAddress={ADDRESS}/24",
        # Only the root disk's drivers, since unpacking more is slow under emulation.
        "etc/initramfs-tools/conf.d/small": "MODULES=list\nRESUME=none\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    script = """
        mount -t proc proc /proc
        apt-get -qq update
        apt-get -qq install --no-install-recommends initramfs-tools
        printf '%s\\n' virtio_pci virtio_blk ext4 >> /etc/initramfs-tools/modules
        apt-get -qq install --no-install-recommends linux-image-cloud-amd64
        echo update_initramfs=no > /etc/initramfs-tools/update-initramfs.conf
        systemctl enable systemd-networkd
        systemctl mask systemd-networkd-wait-online
    """
    env = {"PATH": tools.SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive"}
    inside = ["unshare", "--net", "--pid", "--fork", "--mount", "chroot", root]
    subprocess.run([*inside, "sh", "-ec", script], env=env, check=True)
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(root / name, target / name)
    (target / "host-key").write_text(debian.host_key(root))
    make_disk(target / "disk", root, 16 << 30)
    shutil.rmtree(root)


def make_disk(path, directory, size):
    with path.open("wb") as file:
        file.truncate(size)
    subprocess.run(["mkfs.ext4", "-q", "-d", directory, path], check=True)


def _image():
    recipe = hashlib.sha256(inspect.getsource(_build).encode()).hexdigest()[:8]
    return debian.repository().with_name(f"vm-{recipe}-{debian.repository().name}")


def prepare():
    debian.prepare()
    with debian.building(_image()) as target:
        if target:
            _build(target)


def isolate():
    """For a command. pytest has done this already."""
    os.unshare(os.CLONE_NEWNET)
    tools.run("ip", "link", "set", "lo", "up")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Vm:
    """Runs inside `with`. What it writes survives a reboot, and ends with the block.

    `second_disk` is /dev/vdb: a size in bytes for a blank one, or an image to start from.
    Each of `forward` is a port of the VM, which `ports` then maps to one of 127.0.0.1.
    """

    user = USER

    def __init__(self, directory, *, second_disk=None, forward=(), memory_mib=4096):
        self._image = _image()
        if not self._image.exists():
            pytest.fail(f"{self._image} is missing: run `python -m tests.rigs.vm prepare` as root")
        self.directory = directory
        self.key = self._image / "key"
        self.console = directory / "console.log"
        self.ports = {port: _free_port() for port in (22, *forward)}
        self.port = self.ports[22]
        self.host_key = (self._image / "host-key").read_text()
        self.known_hosts = directory / "known_hosts"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {self.host_key}\n")
        self.ssh_config = directory / "ssh_config"
        self.ssh_config.write_text(
            f"Host vm\n HostName 127.0.0.1\n Port {self.port}\n User {USER}\n"
            f" IdentityFile {self.key}\n IdentitiesOnly yes\n BatchMode yes\n"
            f" UserKnownHostsFile {self.known_hosts}\n ConnectTimeout 60\n"
            " ServerAliveInterval 60\n"
        )
        self.ssh = ["ssh", "-F", str(self.ssh_config), "vm"]
        self._disks = [self._image / "disk"]
        if isinstance(second_disk, int):
            self._disks.append(directory / "second-disk")
            with self._disks[-1].open("wb") as file:
                file.truncate(second_disk)
        elif second_disk:
            self._disks.append(second_disk)
        # With two processors QEMU 7.2 races, and the VM or its guests crash within minutes. One
        # rewrites the other's virtualization flags (`cpu_clear_ignne`), or runs stale code.
        self._size = ["-m", str(memory_mib), "-smp", "1"]

    def __enter__(self):
        assert not tools.run("ip", "route", "show", "default"), (
            "a VM runs only in a network namespace with no way out"
        )
        forwards = "".join(f",hostfwd=tcp:127.0.0.1:{o}-:{i}" for i, o in self.ports.items())
        # The emulated processor needs no mitigations, and they halve its speed.
        kernel = "root=/dev/vda rw console=ttyS0 quiet mitigations=off"
        argv = [
            *("qemu-system-x86_64", "-M", "q35", "-accel", "tcg", "-cpu", CPU, *self._size),
            *("-nodefaults", "-display", "none", "-serial", f"file:{self.console}"),
            *("-kernel", self._image / "vmlinuz", "-initrd", self._image / "initrd.img"),
            *("-append", kernel, "-device", "virtio-rng-pci"),
            *("-netdev", f"user,id=n,ipv6=off{forwards}"),
            *("-device", "virtio-net-pci,netdev=n,romfile="),
        ]
        for disk in self._disks:
            argv += ["-drive", f"file={disk},format=raw,if=virtio,snapshot=on"]
        # It ends with this process, however that ends.
        self._qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "--", *argv],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "TMPDIR": str(self.directory)},
        )
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self._boot = None
            self._wait()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._qemu.wait()

    def _wait(self):
        deadline = time.monotonic() + BOOT_SECONDS
        while True:
            done = self.run("cat /proc/sys/kernel/random/boot_id", check=False)
            if done.returncode == 0 and done.stdout != self._boot:
                self._boot = done.stdout
                return
            alive = self._qemu.poll() is None and time.monotonic() < deadline
            assert alive, f"the VM did not start: {done.stderr} See {self.console}"
            time.sleep(1)

    def argv(self, command):
        """Runs a shell command in the VM, as root."""
        return [*self.ssh, shlex.join(["sudo", "sh", "-c", command])]

    def run(self, command, *, check=True, stdin=""):
        done = subprocess.run(self.argv(command), input=stdin, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def reboot(self):
        self.run("systemctl reboot", check=False)
        self._wait()


def _shell():
    isolate()
    with tempfile.TemporaryDirectory() as directory, Vm(Path(directory)) as vm:
        subprocess.run(vm.ssh)


if __name__ == "__main__":
    if sys.argv[1:] not in (["prepare"], ["shell"]):
        sys.exit(__doc__)
    prepare()
    if sys.argv[1] == "shell":
        _shell()
