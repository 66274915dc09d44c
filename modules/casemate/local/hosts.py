"""Starts, inspects and stops local hosts for the operator."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.home import private_dir
from casemate.base.text import get_last_line
from casemate.local import software
from casemate.local.client import ApiError
from casemate.local.files import LocalLayout
from casemate.local.offer import Offer

READY_SECONDS = 600


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """One `up` or `down` at a time."""
    with (private_dir("hosts") / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _with_sudo(verb: str, command: list[str]) -> list[str]:
    if not os.geteuid():
        return command
    if not shutil.which("sudo"):
        raise CasemateError("the supervisor needs root, and there is no sudo; run as root")
    return ["sudo", "-p", f"Password for %p, to {verb} the supervisor: ", "--", *command]


def _as_root(verb: str, layout: LocalLayout, *arguments: str) -> None:
    command = software.python("casemate.local.root", verb, str(layout.root), *arguments)
    if subprocess.run(_with_sudo(verb, command), stdin=subprocess.DEVNULL).returncode:
        raise CasemateError(f"could not {verb} the host of {layout.tenant}")


def ask(layout: LocalLayout, *call: str) -> str:
    """The answer to a call that only root may make."""
    return read_as_root("casemate.runtime.ask", str(layout.root), *call)


def root_command(module: str, *arguments: str) -> list[str]:
    return _with_sudo("ask", software.python(module, *arguments))


def read_as_root(module: str, *arguments: str) -> str:
    command = root_command(module, *arguments)
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise CasemateError(done.stderr.strip())
    return done.stdout


def run_preflight(*, qemu: bool) -> None:
    """Raises `CasemateError` with whatever would stop a host on this machine."""
    software.compile_services()
    command = _with_sudo("test", software.python("casemate.local.preflight", *["qemu"] * qemu))
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise CasemateError(get_last_line(result.stderr))


def _keeper(layout: LocalLayout) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError):
        if layout.running():
            return dict(json.loads(layout.keeper_status.read_bytes()))
    return {"software": None, "services": {}}


def start(layout: LocalLayout, offer: Offer) -> bool:
    """False if it already runs this software. Such a host takes a new release by itself."""
    if _keeper(layout)["software"] == software.stamp():
        return False
    software.compile_services()
    _as_root("start", layout, *offer)
    return True


def stop(layout: LocalLayout) -> bool:
    """False if there was nothing to stop."""
    if not layout.run.exists():
        return False
    _as_root("stop", layout)
    return True


def status(layout: LocalLayout) -> dict[str, Any]:
    """`state` is "ready", "starting", "stopped", or "crashed" when the keeper died."""
    report: dict[str, Any] = {"tenant": layout.tenant, "state": "stopped"}
    if not layout.running():
        return {**report, "state": "crashed"} if layout.run.exists() else report
    services, api = _keeper(layout)["services"], layout.api(timeout=30)
    report.update(state="starting", url=api.url, services=services)
    if services and all(service["pid"] for service in services.values()):
        with contextlib.suppress(ApiError):
            report.update(api.call("GET", "/status"), sandboxes=api.sandboxes())
            if all(state == "ready" for state in report["profiles"].values()):
                report["state"] = "ready"
    return report


def wait_until_ready(layout: LocalLayout) -> dict[str, Any]:
    deadline = time.monotonic() + READY_SECONDS
    before = {name: each["restarts"] for name, each in _keeper(layout)["services"].items()}
    while (report := status(layout))["state"] != "ready":
        if report["state"] != "starting":
            raise CasemateError(f"the host's keeper ended: {_last_words(layout, 'keeper')}")
        for name, service in report["services"].items():
            if service["restarts"] > before.get(name, 0) + 1:
                raise CasemateError(f"the {name} does not start: {_last_words(layout, name)}")
        for profile, state in report.get("profiles", {}).items():
            if state.startswith("failed"):
                raise CasemateError(f"{layout.tenant}/{profile} {state}")
        if time.monotonic() > deadline:
            raise CasemateError(f"the host is not ready; see {layout.output('keeper').parent}")
        # Asking often would take the processor from a slow host's boot.
        time.sleep(0.1 + (time.monotonic() - deadline + READY_SECONDS) / 30)
    return report


def _last_words(layout: LocalLayout, name: str) -> str:
    path = layout.output(name)
    return f"{get_last_line(path.read_text(errors='replace'))}\nThere is more in {path}"
