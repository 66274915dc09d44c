"""Runs tests on real Firecracker, inside the emulated KVM host.

Usage, as root: python -m tests.rigs.nested [PYTEST ARGUMENTS]
                python -m tests.rigs.nested --run MODULE

By default it runs the sandbox tests and Firecracker's own. `firecracker` and `jailer` come from
CASEMATE_FIRECRACKER, or else from PATH. They are never downloaded.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from casemate.base.home import cache_dir
from casemate.base.kernels import KERNELS
from casemate.firecracker import install, pin
from casemate.image.build import build
from casemate.image.recipe import Recipe
from tests.rigs import debian, vm

PROJECT = Path(__file__).resolve().parents[2]
DEFAULT = ["tests/firecracker", "tests/sandboxes", "tests/response"]
TEST_TOOLS = ["e2b", "hypothesis", "jsonschema", "pytest", "pytest-asyncio", "pytest-timeout"]
PYTHON = "3.13"
SITE = f"venv/lib/python{PYTHON}/site-packages"
SETUP = f"""
    set -e
    apt-get -qq update
    apt-get -qq install --no-install-recommends bubblewrap e2fsprogs git nftables
    mount /dev/vdb /mnt
    python3 -m venv --without-pip /mnt/venv
    echo /mnt/project/modules > /mnt/{SITE}/casemate.pth
    install /mnt/firecracker/* /usr/local/bin
"""
IN_PROJECT = (
    "cd /mnt/project && CASEMATE_CACHE=/mnt/cache CASEMATE_MONITOR=auto CASEMATE_PATIENCE=5"
)
PYTEST = "/mnt/venv/bin/python -m pytest --require-guests --basetemp=/var/tmp/tests --timeout=1500"


def _compile(directory, place):
    """Ahead of time and by the VM's own Python, since compiling under emulation is slow."""
    libraries = debian.root() / "usr/lib/x86_64-linux-gnu"
    python = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    python += [debian.root() / "usr/bin/python3", "-B", "-m", "compileall"]
    subprocess.run([*python, "-qq", "-d", place, directory])


def _libraries():
    wanted = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    # These serve only a deploy.
    wanted = [each for each in wanted if "infra" not in each]
    pins = "\n".join(re.findall(r"(?m)^\S+==[^\\]+", (PROJECT / "requirements.lock").read_text()))
    digest = hashlib.sha256(repr((wanted, TEST_TOOLS, pins)).encode()).hexdigest()[:12]
    path = debian.root().with_name(f"libraries-{digest}")
    with debian.building(path) as target:
        if target:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", target]
            pip += ["--no-warn-conflicts"]
            pip += ["--python-version", PYTHON, "--only-binary=:all:", "-c", "/dev/stdin"]
            subprocess.run([*pip, *wanted, *TEST_TOOLS], input=pins, text=True, check=True)
            _compile(target, f"/mnt/{SITE}")
    return path


def stage(tree):
    """What the VM mounts at /mnt: this checkout, its libraries and images, and Firecracker."""
    programs = install.at_hand()
    if programs is None:
        sys.exit(f"NOT RUN: there is no firecracker on PATH, and {install.VARIABLE} is not set")
    (tree / "firecracker").mkdir(parents=True)
    for name in pin.PROGRAMS:
        shutil.copy(programs / name, tree / "firecracker")
    hidden = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(PROJECT, tree / "project", ignore=hidden)
    for name, image in build(["python"], print, kernels=KERNELS).items():
        shutil.copytree(
            image.path.parent, tree / "cache/keys" / Recipe.read().key(name), copy_function=os.link
        )
    _compile(tree / "project/modules", "/mnt/project/modules")
    shutil.copytree(_libraries(), tree / SITE, copy_function=os.link)
    (tree / SITE / "casemate-0.dist-info").mkdir()
    metadata = distribution("casemate").read_text("METADATA")
    (tree / SITE / "casemate-0.dist-info/METADATA").write_text(metadata)


def main(arguments):
    vm.prepare()
    with tempfile.TemporaryDirectory(dir=cache_dir() / "rigs") as name:
        directory = Path(name)
        stage(directory / "tree")
        vm.make_disk(directory / "disk", directory / "tree", 4 << 30)
        vm.isolate()
        with vm.Vm(directory, second_disk=directory / "disk", memory_mib=6144) as host:
            host.run(SETUP)
            print(host.run("firecracker --version | head -1; uname -sr").stdout, flush=True)
            command = f"{PYTEST} {shlex.join(arguments or DEFAULT)}"
            if arguments[:1] == ["--run"]:
                command = f"unshare -n /mnt/venv/bin/python -m {shlex.join(arguments[1:])}"
            argv = host.argv(f"{IN_PROJECT} {command}")
            return subprocess.run(argv, stdin=subprocess.DEVNULL).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
