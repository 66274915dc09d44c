"""A newcomer's machine: plain Debian 13, and a user with sudo whose home is closed to others.

It has its own files, /run and /dev, and the tests' network namespace. It shares this machine's
cgroups, as every local host does, and reads its built images.
"""

import contextlib
import secrets
import shutil
import socket
import subprocess
from pathlib import Path

from uv import find_uv_bin

from casemate.base.home import cache_dir
from casemate.linux.jail import SYSTEM_PATH
from casemate.local import slots
from tests.rigs import debian, pythons, wheelhouse

# Not chroot, under which bubblewrap cannot work.
ENTER = """
mount --bind "$1" "$1" && mount -o remount,bind,suid,dev,exec "$1" && cd "$1"
mount -t proc proc proc && mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys && mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
mount --bind -o ro "$2" srv/cache
pivot_root . mnt && umount -l /mnt
shift 2 && exec "$@"
"""
CACHE = Path("/srv/cache")
SETTINGS = {
    "CASEMATE_CACHE": CACHE,
    "CASEMATE_MONITOR": "qemu",
    "LANG": "C.UTF-8",
    "PIP_NO_INDEX": "1",
    "UV_OFFLINE": "1",
}


class Laptop:
    def __init__(self, root):
        self.root, self.user = root, f"user{secrets.token_hex(4)}"
        self.home = Path("/home", self.user)
        self.python_version = pythons.HOST_VERSION

    def run(self, script, *, check=True):
        """As the user, in their home."""
        enter = ["unshare", "--mount", "sh", "-ec", ENTER, "-", self.root, cache_dir()]
        login = [
            "setpriv",
            "--reuid=1000",
            "--regid=1000",
            "--init-groups",
            "env",
            "-iC",
            self.home,
        ]
        python = f".local/share/uv/python/cpython-{self.python_version}-linux-x86_64-gnu"
        path = f"{self.home}/.local/bin:{self.home}/{python}/bin:/usr/bin:/bin"
        env = SETTINGS | {"HOME": self.home, "PATH": path}
        wheels = CACHE / wheelhouse.get_path(self.python_version).relative_to(cache_dir())
        env |= {"PIP_FIND_LINKS": wheels, "UV_FIND_LINKS": wheels}
        variables = (f"{name}={value}" for name, value in env.items())
        done = subprocess.run(
            [*enter, *login, *variables, "bash", "-ec", script],
            env={"PATH": SYSTEM_PATH},
            umask=0o022,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def select_python(self, version):
        """Make `python3` Debian's own, or another version that uv installs in the user's home."""
        self.python_version = version
        if version != pythons.HOST_VERSION:
            pythons.write_download_list(version, self.file("/srv/pythons.json"), CACHE)
            # No link in ~/.local/bin: a venv made through one cannot find a moved conda build.
            options = "--no-bin --python-downloads-json-url /srv/pythons.json"
            self.run(f"uv python install {options} {version}")

    def file(self, path):
        """Where a path in the machine is, from outside."""
        return self.root / (self.home / path).relative_to("/")


@contextlib.contextmanager
def laptop(directory, tenant):
    """`tenant` may have a local host on it."""
    machine = Laptop(directory / "root")
    with contextlib.ExitStack() as stack:
        # Installing and removing so many files takes far longer on a disk.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8G", "laptop", directory], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", directory], check=True)
        debian.copy(machine.root)
        debian.add_operator(machine.root, directory / "key", machine.user)
        machine.file(".").chmod(0o750)
        for name in (CACHE, "/dev/net", "/dev/pts"):
            machine.file(name).mkdir(exist_ok=True)
        subprocess.run(["cp", "-a", "/dev/net/tun", machine.file("/dev/net")], check=True)
        shutil.copy(find_uv_bin(), machine.file("/usr/bin"))
        machine.file("/etc/hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        machine.file("/etc/apt/apt.conf.d/agree").write_text('APT::Get::Assume-Yes "true";\n')
        # Its host's user ids and cgroup must be no other host's on this machine.
        slot = slots.claim(machine.home / ".local/share/casemate/hosts" / tenant)
        stack.callback(slot.release)
        stack.callback(slot.cgroup.destroy)
        shutil.copytree(slots.CLAIMS, machine.file(slots.CLAIMS), symlinks=True)
        yield machine
