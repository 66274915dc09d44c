import ast
import importlib
import io
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

import casemate.guest
from casemate.release import parts
from tests.rigs import debian, pythons, wheelhouse
from tests.rigs.docs import ROOT

PACKAGE = ROOT / "modules/casemate"
IMPORT_MODULES = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
print("{}.{}".format(*sys.version_info), len(sys.argv[1:]))
"""
# What conda-forge's 3.14 and 3.15 lack, of a build against a current glibc, by module.
MISSING_NAMES = {
    "fcntl": r"F_(ADD|GET)_SEALS|F_SEAL_\w+|F_[GS]ET_(FILE_)?RW_HINT|RWH_\w+",
    "mmap": r"MADV_FREE",
    "os": r"copy_file_range|memfd_create|pidfd_open|CLONE_NEW(CGROUP|TIME)|(MFD|RWF)_\w+|P_PIDFD"
    r"|POSIX_SPAWN_CLOSEFROM|TFD_TIMER_CANCEL_ON_SET",
    "select": r"EPOLLEXCLUSIVE",
    "signal": r"pidfd_send_signal",
    "socket": r"AF_QIPCRTR|CAN_BCM_CAN_FD_FRAME|\w*J1939\w*|IPPROTO_MPTCP|SOL_RDS"
    r"|SO_(BINDTOIFINDEX|INCOMING_CPU)|TCP_(CC_INFO|FASTOPEN_\w+|INQ|MD5SIG_EXT|NOTSENT_LOWAT"
    r"|REPAIR_WINDOW|SAVED?_SYN|TX_DELAY|ULP|ZEROCOPY_RECEIVE)",
}


def list_modules():
    names = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    # Importing a __main__ runs its program.
    return sorted(
        ".".join(name.parts).removesuffix(".__init__") for name in names if name.name != "__main__"
    )


def check_imports(python_command, expected_version):
    modules = list_modules()
    result = subprocess.run(
        [*python_command, "-Pc", IMPORT_MODULES, *modules], capture_output=True, text=True
    )
    assert result.stdout.split() == [expected_version, str(len(modules))], result.stderr
    assert "casemate.cloud.stacks" in modules


def find_unportable_names(source):
    """Return each name in `source` that conda's builds lack, or that this interpreter does."""
    used, imported = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                used.add((module, name))
            case ast.Import(names=aliases):
                imported |= {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                imported.add(module)
                used |= {(module, alias.name) for alias in aliases}
    return {
        f"{module}.{name}"
        for module, name in used
        if module in imported & MISSING_NAMES.keys()
        and (
            re.fullmatch(MISSING_NAMES[module], name)
            or not hasattr(importlib.import_module(module), name)
        )
    }


def test_guest_imports_the_standard_library_alone():
    imported = set()
    for path in Path(casemate.guest.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    outside = {name for name in imported if not name.startswith("casemate.guest")}
    assert "asyncio" in outside
    assert {name.partition(".")[0] for name in outside} <= sys.stdlib_module_names


@pytest.mark.slow
def test_every_module_imports_on_the_pinned_version():
    check_imports([sys.executable], pythons.PINNED_VERSION)


@pytest.mark.guest
def test_every_module_imports_on_the_hosts_version(tmp_path):
    """With Debian 13's own interpreter, which is also the oldest supported version."""
    version = pythons.HOST_VERSION
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={version}"
    wheels = wheelhouse.get_path(version)
    install = [find_uv_bin(), "pip", "install", "--quiet", "--no-cache", "--no-index", "--no-deps"]
    # The project's overrides are for the development environment.
    install += ["--no-config", f"--python={sys.executable}", f"--python-version={version}"]
    install += ["--python-platform=x86_64-manylinux_2_40", "--target", tmp_path]
    subprocess.run([*install, *wheels.glob("*.whl")], check=True)
    # As a release carries it to a host.
    zipfile.ZipFile(io.BytesIO(parts.software())).extractall(tmp_path)
    enter = ["bwrap", "--ro-bind", debian.root(), "/", "--dev", "/dev", "--tmpfs", "/tmp"]
    enter += ["--ro-bind", tmp_path, "/srv"]
    check_imports([*enter, "env", "-i", "PYTHONPATH=/srv", "/usr/bin/python3"], version)


def test_host_code_uses_no_name_that_some_cpython_builds_lack():
    """Such a call belongs in base/syscalls.py. Guests always run Debian's build."""
    found = {
        str(path.relative_to(PACKAGE)): names
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "guest")
        and (names := find_unportable_names(path.read_text()))
    }
    assert found == {}


def test_unportable_names_are_found_in_either_form():
    source = "import os\nfrom fcntl import F_SEAL_WRITE, flock\n"
    source += "os.memfd_create(os.getpid(), os.no_such_name)"
    expected = {"fcntl.F_SEAL_WRITE", "os.memfd_create", "os.no_such_name"}
    assert find_unportable_names(source) == expected
