"""Checks of a deployed host, with testinfra. `casemate doctor --host` and the tests share them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ValidationError
from testinfra.backend.base import BaseBackend, CommandResult  # type: ignore[import-untyped]
from testinfra.host import Host  # type: ignore[import-untyped]

from casemate.base.errors import CasemateError
from casemate.host import operations, units
from casemate.host.link import Link
from casemate.host.needs import read_survey, survey_script
from casemate.host.site import API_PORT, CURRENT, LAYOUT, PYTHON
from casemate.host.state import Desired
from casemate.linux.cgroups import CONTROLLERS
from casemate.policy.fields import Name
from casemate.runtime.release import Release

# A deploy repairs drift. A fault needs a person, and a warning may.
Status = Literal["ok", "drift", "fault", "warning", "not applied"]
_CLOCK_REMEDY = "not synchronized; let the host reach a time server"


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    found: str = ""

    @property
    def bad(self) -> bool:
        return self.status in ("drift", "fault")


def _unless(good: bool, otherwise: Status, name: str, found: str) -> Result:
    return Result(name, "ok") if good else Result(name, otherwise, found)


class _Backend(BaseBackend):  # type: ignore[misc]
    """Runs testinfra's commands over the deploy's connection, with its host key check and sudo."""

    NAME = "pyinfra"

    def __init__(self, link: Link) -> None:
        super().__init__(link.name)
        self._link = link
        self._encoding = "UTF-8"

    def run(self, command: str, *args: str, **kwargs: Any) -> CommandResult:
        command = self.get_command(command, *args)
        _, output = self._link.attempt(f"({command}\n); printf '\\n%d\\n' $?")
        stdout, _, status = output.stdout.rpartition("\n")
        if not status.isdigit():
            raise CasemateError(output.stderr or "lost the connection")
        return self.result(int(status), self.encode(command), stdout, output.stderr)


class _Kernel(BaseModel):
    version: str
    sha256: str


class _OldKernel(BaseModel):
    id: str
    profile: str
    state: str
    kernel: str


class _Patched(BaseModel):
    old_kernel: str
    kernel: str
    fix_known: str | None
    replaced: str
    seconds: int


class Shell(Protocol):
    def read(self, script: str, /) -> str: ...

    def text(self, path: object) -> str: ...


class _Health(BaseModel):
    """All that a host may add to the operator's report."""

    state: Literal["ready", "starting", "failed", "stopped"]
    faults: list[str]
    monitor: str = ""
    isolation: str = ""
    policy: str = ""
    frozen: bool = False
    profiles: dict[Name, str] = {}
    kernel: _Kernel | None = None
    kernels: dict[Name, _Kernel] = {}
    old_kernels: list[_OldKernel] = []
    patched: _Patched | None = None


def health(link: Shell, seconds: float = 30) -> dict[str, Any]:
    """The report of `casemate.host.health`, which waits that long for a host that is starting."""
    if not link.text(LAYOUT.config):
        return {"state": "not deployed", "faults": []}
    answer = link.read(f"{PYTHON} -m casemate.host.health {seconds}")
    try:
        return _Health.model_validate_json(answer).model_dump()
    except ValidationError:
        raise CasemateError("its report on its health is malformed") from None


class Sight(BaseModel):
    """What is wrong with each of etcd's nodes and each peer, as one host finds them."""

    etcd: dict[str, str] = {}
    peers: dict[str, str] = {}

    @property
    def quorum(self) -> bool:
        return list(self.etcd.values()).count("") * 2 > len(self.etcd)


def sight(link: Shell, seconds: float = 0) -> Sight:
    try:
        return Sight.model_validate_json(link.read(f"{PYTHON} -m casemate.host.probe {seconds}"))
    except ValidationError:
        raise CasemateError("its report on the fleet is malformed") from None


def check(link: Link, desired: Desired, published: Release | None) -> list[Result]:
    """`published` is what the policy folder would publish now, where that is known."""
    backend = _Backend(link)
    host = Host(backend)
    backend.set_host(host)
    if not host.file(str(CURRENT)).exists:
        return [Result("release", "drift", "none is installed")]
    return [
        *_declared(host, desired),
        *_release(host, link, published),
        *_exposure(host, desired),
        *_machine(host),
        _serving(link),
        *(_fleet(link) if desired.site.fleet else ()),
        *_shared(host, desired.site.shared),
    ]


def _declared(host: Host, desired: Desired) -> Iterator[Result]:
    needs = desired.needs()
    for each in read_survey(needs, host.check_output(survey_script(needs))):
        if each.due:
            wanted, found = each.need.wanted or "nothing", each.found or "nothing"
            yield Result(each.need.name, "drift", f"wanted {wanted}; found {found}")
        else:
            yield _unless(each.met, "not applied", each.need.name, each.obstacle)


def _release(host: Host, link: Link, published: Release | None) -> Iterator[Result]:
    paths = operations.altered(link)
    yield _unless(not paths, "drift", "release files", f"not as signed: {' '.join(paths)}")
    if published:
        file = host.file(str(LAYOUT.release))
        running = json.loads(file.content_string) if file.exists else {}
        wanted = published.model_dump(mode="json")
        for key, name in {"tenant": "policy", "secrets": "secrets", "api_keys": "API keys"}.items():
            same = running.get(key) == wanted[key]
            yield _unless(same, "drift", name, "the policy folder has changes to deploy")


def _exposure(host: Host, desired: Desired) -> Iterator[Result]:
    for name in desired.units:
        # The supervisor is root, and no score would be low.
        if name.endswith(".service") and name != units.unit_of("supervisor"):
            said = host.run("LC_ALL=C systemd-analyze security %s | tail -n 1", name).stdout
            score = re.search(r": ([0-9]+\.[0-9])", said)
            good = score and float(score[1]) <= units.MAX_EXPOSURE
            found = score[1] if score else "no score"
            yield Result(f"exposure of {name}", "ok" if good else "drift", found)
    listeners = host.socket.get_listening_sockets()
    clear = {each for each in listeners if each.startswith("tcp") and each.endswith(f":{API_PORT}")}
    clear -= {f"tcp://127.0.0.1:{API_PORT}"}
    yield _unless(not clear, "fault", "clear text on loopback only", " ".join(sorted(clear)))


def _machine(host: Host) -> Iterator[Result]:
    yield _unless(host.file("/dev/kvm").exists, "fault", "KVM", "there is no /dev/kvm")
    present = host.run("cat /sys/fs/cgroup/cgroup.controllers").stdout.split()
    missing = " ".join(name for name in CONTROLLERS if name not in present)
    yield _unless(not missing, "fault", "cgroup v2 controllers", f"missing: {missing}")
    flaws = "cd /sys/devices/system/cpu/vulnerabilities && grep -l ^Vulnerable *"
    found = " ".join(host.run(flaws).stdout.split())
    yield _unless(not found, "warning", "processor flaws", f"{found}; update kernel and microcode")
    synced = host.run("timedatectl show -P NTPSynchronized").stdout.strip() == "yes"
    yield _unless(synced, "warning", "clock", _CLOCK_REMEDY)
    waiting = host.file("/run/reboot-required").exists
    yield _unless(not waiting, "warning", "security updates", "one is waiting for a reboot")


def _fleet(link: Link) -> Iterator[Result]:
    try:
        found = sight(link)
    except CasemateError as error:
        yield Result("fleet", "fault", str(error).rpartition("\n")[2])
        return
    for kind, faults in (("etcd", found.etcd), ("peer", found.peers)):
        for place, fault in faults.items():
            yield _unless(not fault, "fault", f"{kind} at {place}", fault)


def _shared(host: Host, place: str | None) -> Iterator[Result]:
    if place and place.startswith("/"):
        there = host.file(place).is_directory
        yield _unless(there, "fault", "shared directory", f"there is no {place}")


def _serving(link: Link) -> Result:
    try:
        report = health(link)
    except CasemateError as error:
        report = {"state": "failed", "faults": str(error).splitlines()[-1:]}
    found = "; ".join(report["faults"]) or report["state"]
    return _unless(report["state"] == "ready", "fault", "serving", found)
