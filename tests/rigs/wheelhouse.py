"""The locked wheels that installing Casemate and E2B's SDK takes, for the Debian test root.

Usage: python -m tests.rigs.wheelhouse prepare [--matrix]
"""

import functools
import hashlib
import re
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from casemate.base.home import cache_dir
from casemate.release import parts
from tests.rigs import pythons
from tests.rigs.debian import building

LOCK = Path(__file__).resolve().parents[2] / "requirements.lock"
BUILD_TOOLS = ("editables", "hatchling", "pip", "uv")


def _add_dependencies(requirement, visited):
    for extra in ("", *requirement.extras):
        if (key := (canonicalize_name(requirement.name), extra)) not in visited:
            visited.add(key)
            for each in map(Requirement, requires(requirement.name) or ()):
                if not each.marker or each.marker.evaluate({"extra": extra}):
                    _add_dependencies(each, visited)


@functools.cache
def select_pins(*requirements):
    """Return the entries of requirements.lock that installing `requirements` takes."""
    visited = set()
    for requirement in requirements:
        _add_dependencies(Requirement(requirement), visited)
    entries = re.split(r"\n(?=\w)", LOCK.read_text())
    return "\n".join(entry for entry in entries if (entry.partition("==")[0], "") in visited)


def _select_all_pins():
    return select_pins("casemate[cloud]", "e2b", *BUILD_TOOLS)


def _compute_path(python_version):
    digest = hashlib.sha256(_select_all_pins().encode()).hexdigest()[:12]
    return cache_dir() / "rigs" / f"wheelhouse-{python_version}-{digest}"


def get_path(python_version):
    if not (path := _compute_path(python_version)).exists():
        pytest.fail(f"{path} is missing: run `python -m tests.rigs.wheelhouse prepare`")
    return path


def prepare(python_version):
    with building(_compute_path(python_version)) as target:
        if target:
            (target / "pins.txt").write_text(_select_all_pins())
            parts.download(target / "pins.txt", target, python_version)


if __name__ == "__main__":
    for version in pythons.parse_versions(__doc__):
        prepare(version)
