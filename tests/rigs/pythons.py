"""Relocatable CPython builds, packed so that uv can install them with no network.

Usage: python -m tests.rigs.pythons prepare [--matrix]
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from casemate.base.home import cache_dir
from casemate.release import parts
from tests.rigs.debian import building

HOST_VERSION = parts.PYTHON
PINNED_VERSION = (Path(__file__).resolve().parents[2] / ".python-version").read_text().strip()
SUPPORTED_VERSIONS = ("3.13", "3.14", "3.15")
_PRINT_BUILD = "import json, sys; print(json.dumps([sys.base_prefix, sys.version_info[:3]]))"


def parse_versions(usage):
    """Return the versions that the command line asks to prepare."""
    match sys.argv[1:]:
        case ["prepare"]:
            return (HOST_VERSION, PINNED_VERSION)
        case ["prepare", "--matrix"]:
            return SUPPORTED_VERSIONS
    sys.exit(usage)


def _get_directory(version):
    return cache_dir() / "rigs" / f"python-{version}"


def write_download_list(version, path, cache_directory=None):
    """Write a file for $UV_PYTHON_DOWNLOADS_JSON_URL, whose reader sees `cache_directory`."""
    directory = _get_directory(version)
    if not directory.exists():
        pytest.fail(f"{directory} is missing: run `python -m tests.rigs.pythons prepare`")
    major, minor, patch = json.loads((directory / "version.json").read_text())
    archive = (cache_directory or cache_dir()) / "rigs" / directory.name / "python.tar.gz"
    download = {
        "name": "cpython",
        "arch": {"family": "x86_64", "variant": None},
        "os": "linux",
        "libc": "gnu",
        "major": major,
        "minor": minor,
        "patch": patch,
        "url": archive.as_uri(),
    }
    path.write_text(json.dumps({f"cpython-{major}.{minor}.{patch}-linux-x86_64-gnu": download}))


def _find_relocatable_python(version):
    """conda's and uv's builds find their libraries through $ORIGIN. Others are tied to a path."""
    find = [find_uv_bin(), "python", "find", "--system", version]
    executable = subprocess.run(find, capture_output=True, text=True).stdout.strip()
    if executable and b"$ORIGIN" in Path(executable).read_bytes():
        return executable
    subprocess.run([find_uv_bin(), "python", "install", "--no-bin", version], check=True)
    return subprocess.check_output([*find, "--managed-python"], text=True).strip()


def _drop_absolute_link(member):
    """uv refuses an archive that has one."""
    return None if member.linkname.startswith("/") else member


def prepare(version):
    with building(_get_directory(version)) as target:
        if target:
            command = [_find_relocatable_python(version), "-Ic", _PRINT_BUILD]
            prefix, full_version = json.loads(subprocess.check_output(command))
            (target / "version.json").write_text(json.dumps(full_version))
            with tarfile.open(target / "python.tar.gz", "w:gz", compresslevel=0) as archive:
                archive.add(Path(prefix).resolve(), "python", filter=_drop_absolute_link)


if __name__ == "__main__":
    # The Debian test root has the hosts' version.
    for version in set(parse_versions(__doc__)) - {HOST_VERSION}:
        prepare(version)
