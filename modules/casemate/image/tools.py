"""Runs the machine's own apt, Nix and skopeo."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from casemate.base.errors import CasemateError

Progress = Callable[[str], None]


class ToolError(CasemateError):
    """A program failed. The message is what it said."""


def require(program: str) -> str:
    """The path of a program, or an error that says where to get it."""
    if path := shutil.which(program):
        return path
    remedy = "build them on Debian or Ubuntu"
    if program.startswith("nix"):
        remedy = "install Nix (`sudo apt-get install nix-bin`)"
    elif program == "skopeo":
        remedy = "install it (`sudo apt-get install skopeo`)"
    raise CasemateError(f"building images needs `{program}`: {remedy}")


def build_command(program: str, *args: str | Path) -> list[str | Path]:
    """A command line whose process gets SIGTERM when the calling thread ends, by any signal."""
    if sys.platform != "linux":
        return [require(program), *args]
    # `timeout 0` only forwards the signal. apt changes its user id, which would cancel the request.
    wrapper = require("setpriv"), "--pdeathsig=TERM", require("timeout"), "--foreground", "0"
    return [*wrapper, require(program), *args]


def run(program: str, *args: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run a program to its end, and return its standard output."""
    return run_raw(program, *args, env=env).decode(errors="replace")


def run_raw(program: str, *args: str | Path, env: Mapping[str, str] | None = None) -> bytes:
    done = subprocess.run(
        build_command(program, *args),
        env={**os.environ, "LC_ALL": "C", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise ToolError(f"{Path(program).name} failed: {said}")
    return done.stdout
