"""Installs the third-party clients that tests/clients/pins lists into the shared cache.

To upgrade, edit the files there, and in that directory run:
    npm install --package-lock-only --omit-lockfile-registry-resolved
    uv pip compile --upgrade --generate-hashes --no-header --no-annotate \\
        requirements.in -o requirements.lock
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from casemate.base.home import cache_dir

PINS_DIRECTORY = Path(__file__).resolve().parents[1] / "clients/pins"
NPM_PIN_FILES = ("package.json", "package-lock.json")


def install_npm_packages(directory):
    directory.mkdir()
    for name in NPM_PIN_FILES:
        shutil.copy(PINS_DIRECTORY / name, directory)
    options = ["--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "ci", *options], cwd=directory, check=True)


def install_python_packages(directory):
    uv = find_uv_bin()
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, directory], check=True)
    command = [uv, "pip", "install", "-q", "--no-config", "--python", directory / "bin/python"]
    command += [
        "--require-hashes",
        "--compile-bytecode",
        "-r",
        PINS_DIRECTORY / "requirements.lock",
    ]
    subprocess.run(command, check=True)


def install_conda_packages(directory):
    # The programs are written in Go, and need none of the libraries that their packages list.
    command = ["micromamba", "create", "-qy", "--no-deps", "-p", directory, "-c", "conda-forge"]
    subprocess.run([*command, *(PINS_DIRECTORY / "conda.txt").read_text().split()], check=True)


@dataclass(frozen=True)
class PackageSet:
    name: str
    installer_program: str
    pin_files: tuple[str, ...]
    bin_directory: str
    install: Callable[[Path], None]

    @property
    def directory(self):
        pins = b"".join((PINS_DIRECTORY / name).read_bytes() for name in self.pin_files)
        return get_install_root() / f"{self.name}-{hashlib.sha256(pins).hexdigest()[:12]}"

    @property
    def completion_marker(self):
        return self.directory / "installed"


PACKAGE_SETS = (
    PackageSet("python", sys.executable, ("requirements.lock",), "bin", install_python_packages),
    PackageSet("npm", "npm", NPM_PIN_FILES, "node_modules/.bin", install_npm_packages),
    PackageSet("conda", "micromamba", ("conda.txt",), "bin", install_conda_packages),
)


def get_install_root():
    return cache_dir() / "rigs/clients"


def list_pinned_bin_directories():
    return [str(packages.directory / packages.bin_directory) for packages in PACKAGE_SETS]


def build_search_path():
    """Return a PATH in which the pinned clients precede the machine's programs."""
    return os.pathsep.join([*list_pinned_bin_directories(), os.environ["PATH"]])


def find_program(name):
    """Return the path of the client `name`, or None if it is not installed."""
    # The machine's Python does not have the pinned libraries.
    directories = list_pinned_bin_directories() if name == "python" else [build_search_path()]
    return shutil.which(name, path=os.pathsep.join(directories))


def install_clients():
    get_install_root().mkdir(parents=True, exist_ok=True)
    with (get_install_root() / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        for packages in PACKAGE_SETS:
            if packages.completion_marker.exists():
                continue
            if not shutil.which(packages.installer_program):
                print(f"NOT INSTALLED: {packages.pin_files[0]} needs {packages.installer_program}")
                continue
            shutil.rmtree(packages.directory, ignore_errors=True)
            packages.install(packages.directory)
            packages.completion_marker.touch()
