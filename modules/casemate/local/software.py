"""This very installation of Casemate, as a local host's services run it."""

import os
import shlex
import stat
import subprocess
import sys
import sysconfig
from importlib.util import cache_from_source
from pathlib import Path

import casemate
from casemate.base.layout import SERVICES
from casemate.linux import jail

PACKAGE = Path(casemate.__file__).parent
# Name lookups and the system's roots. On many machines resolv.conf is a link into /run.
_SYSTEM_FILES = (
    "/etc",
    "/run/systemd/resolve",
    "/run/resolvconf",
    "/run/NetworkManager",
    "/mnt/wsl",
)


def python(module: str, *arguments: str) -> list[str]:
    """A command that runs `module` of this package, whatever the environment it starts in."""
    # -B, so that root leaves no files in the user's checkout.
    interpreter = ["env", f"PYTHONPATH={PACKAGE.parent}", sys.executable, "-B", "-P", "-s"]
    return [*interpreter, "-m", module, *arguments]


def directories() -> list[Path]:
    """What a service must see. They may lie under a home that it cannot enter."""
    # The package's parent has its libraries too after `pip install --user`.
    found = {Path(sys.prefix), Path(sys.base_prefix), PACKAGE.parent}
    # An environment's interpreter may be a chain of links, through ~/.local/bin say.
    link = Path(sys.executable)
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        seen = any(map(link.is_relative_to, [*map(str, found), *jail.SYSTEM]))
        # Never so much as the home that holds the installation.
        if not seen and not PACKAGE.is_relative_to(link.parent):
            found.add(link.parent)
    return sorted(found | {path.resolve() for path in found})


def list_service_paths() -> list[Path]:
    """What every confined service may read, beside the system's programs."""
    return [*filter(Path.exists, map(Path, _SYSTEM_FILES)), *directories()]


def installed_in() -> str:
    """The directories that the operator's installer wrote, quoted for a shell."""
    return shlex.join(str(path) for path in directories() if path.parts[:2] != ("/", "usr"))


def compile_services() -> None:
    """Some installers write no bytecode. The services cannot, and start slowly without it."""
    if not Path(cache_from_source(str(PACKAGE / "broker/service.py"))).exists():
        modules = ", ".join(f"casemate.{name}.service" for name in SERVICES)
        subprocess.run([sys.executable, "-Pc", f"import {modules}"], capture_output=True)


def unreadable() -> Path | None:
    """Something that a service could not read, as after an install under a strict umask."""
    sample = [
        *directories(),
        *PACKAGE.rglob("*.py"),
        *Path(sysconfig.get_path("purelib")).glob("*/"),
    ]
    return next((path for path in sample if not path.stat().st_mode & stat.S_IROTH), None)


def stamp() -> str:
    """Changes when the code does, so that `up` knows to restart the services."""
    newest = max(path.stat().st_mtime_ns for path in PACKAGE.rglob("*.py"))
    return f"{PACKAGE}@{newest}"
