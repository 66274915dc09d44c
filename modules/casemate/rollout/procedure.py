"""The steps of a rollout, whatever the hosts are. Nothing is ended until every host has passed."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from casemate.base.errors import CasemateError, Finding
from casemate.base.layout import Service

Report = dict[str, Any]
READY_SECONDS = 900
POLL_SECONDS = 3.0


class Halt(CasemateError):
    """A failure after which going back would do harm."""


class Overtaken(Halt):
    def __init__(self) -> None:
        super().__init__(
            "another release was published meanwhile, and going back would undo it. "
            "See `casemate status`, and run the rollout again from the latest policy"
        )


def answer(text: str) -> Report:
    """What `Host.ask` got back, which a broken release may have garbled."""
    try:
        report = {**json.loads(text)}
        counts = {name: int(report.get(name, 0)) for name in ("running", "frozen")}
        return {**counts, "skipped": [*report.get("skipped", ())]}
    except (ValueError, TypeError, OverflowError):
        raise CasemateError("its answer could not be read") from None


class Host(Protocol):
    name: str

    def health(self, seconds: float) -> Report:
        """As `casemate status` has it, once the host has started or failed."""

    def ask(self, service: Service, method: str, **body: Any) -> Report:
        """Call one of its services as root."""

    def newer_kernel(self) -> str | None:
        """One that is installed, and that a reboot would start."""

    def reboot(self) -> None:
        """Returns once it is back."""


@dataclass(frozen=True)
class Goal:
    # The digests that a host reports once it runs the release.
    policy: str
    # By kernel name.
    kernels: dict[str, str]
    # Whether any host has yet to take it.
    new: bool


class Fleet(Protocol):
    def hosts(self) -> Sequence[Host]: ...

    def prepare(self) -> Goal:
        """Build the release, and learn what each host would go back to. It changes no host."""

    def move(self, name: str) -> None: ...

    def moved(self) -> list[str]:
        """Those that may have the new release, from this run or from one that was cut short."""

    def restore(self, name: str) -> None: ...

    def finish(self) -> None:
        """Make the release the one that every host runs, new ones included."""


class Rollout:
    def __init__(self, fleet: Fleet, drain: float, progress: Callable[[str], None]) -> None:
        self._fleet, self._drain, self._progress = fleet, drain, progress
        self.reports: dict[str, Report] = {}

    def run(self) -> None:
        """Raises `Finding` if it went back and all serve, and `CasemateError` if some do not."""
        goal = self._fleet.prepare()
        hosts = {host.name: host for host in self._fleet.hosts()}
        self.reports = {name: {"server": name, "result": "untouched"} for name in hosts}
        try:
            for name, host in hosts.items():
                if goal.new:
                    self._progress(f"{name}: taking the release")
                    self._fleet.move(name)
                self._check(host, goal)
                self.reports[name]["result"] = "moved" if goal.new else "current"
            for name in hosts:
                self._settle(hosts[name], goal)
        except (CasemateError, OSError) as error:
            self.reports[name]["error"] = str(error)
            if isinstance(error, Halt):
                raise CasemateError(f"{name}: {error}") from None
            raise self._go_back(hosts, name, f"{name} failed: {error}") from None
        if goal.new:
            self._fleet.finish()

    def _check(self, host: Host, goal: Goal | None) -> None:
        self._progress(f"{host.name}: booting snapshots, and trying a sandbox of each profile")
        health = host.health(READY_SECONDS)
        if health["state"] != "ready":
            raise CasemateError("; ".join(health["faults"]) or f"it is {health['state']}")
        kernels = {name: each["sha256"] for name, each in health.get("kernels", {}).items()}
        if goal and (health["policy"], kernels) != (goal.policy, goal.kernels):
            raise CasemateError("its services did not take up the release")
        # This opens a host that an earlier drain closed.
        host.ask("supervisor", "retire")
        for profile in host.ask("api", "probe")["skipped"]:
            self._progress(f"{host.name}: did not try {profile}, being full or in quarantine")
        self._note(host, health)

    def _note(self, host: Host, health: Report) -> None:
        keys = ("kernel", "kernels", "old_kernels", "patched")
        self.reports[host.name] |= {key: health.get(key) for key in keys}

    def _settle(self, host: Host, goal: Goal) -> None:
        try:
            kernel = None if self._holds_evidence(host) else host.newer_kernel()
            self.reports[host.name]["ended"] = self._empty(host, everything=bool(kernel))
            if not kernel or self._holds_evidence(host, everything=True):
                self._note(host, host.health(READY_SECONDS))
                return
        except CasemateError as error:
            # A lost connection is no reason to take the fix from every host.
            raise Halt(
                f"it was not drained: {error}\nEvery host passed its check, and keeps the release. "
                "Run the rollout again to finish."
            ) from None
        self._progress(f"{host.name}: rebooting into {kernel}")
        host.reboot()
        self.reports[host.name]["rebooted"] = True
        self._check(host, goal)
        if host.newer_kernel():
            self._progress(f"{host.name}: did not start {kernel}; check its boot loader")

    def _holds_evidence(self, host: Host, *, everything: bool = False) -> bool:
        if frozen := host.ask("supervisor", "retire", everything=everything)["frozen"]:
            self._progress(f"{host.name}: no reboot while a quarantined sandbox is not saved")
        return bool(frozen)

    def _empty(self, host: Host, *, everything: bool) -> int:
        """Wait for the sandboxes on an old kernel, or for all. Returns how many had to be ended."""
        deadline, said = time.monotonic() + self._drain, 0
        while left := host.ask("supervisor", "retire", everything=everything)["running"]:
            if time.monotonic() >= deadline:
                host.ask("supervisor", "retire", everything=everything, force=True)
                return int(left)
            if left != said:
                self._progress(f"{host.name}: waiting for sandboxes to end: {(said := left)}")
            time.sleep(max(0, min(POLL_SECONDS, deadline - time.monotonic())))
        return 0

    def _go_back(self, hosts: dict[str, Host], failed: str, cause: str) -> CasemateError:
        if not (moved := self._fleet.moved()):
            return CasemateError(f"{cause}\nThe release was not changed, so nothing was undone.")
        broken: list[str] = []
        # The one that failed is the last to have moved, and needs it most.
        for name in reversed(moved):
            self._progress(f"{name}: going back")
            try:
                self._fleet.restore(name)
                self.reports[name]["result"] = "restored"
                self._check(hosts[name], None)
            except Halt as error:
                return CasemateError("\n".join([cause, *broken, f"{name}: {error}"]))
            except (CasemateError, OSError) as error:
                self.reports[name]["result"] = "not serving"
                broken.append(f"{name} does not serve after going back: {error}")
        if failed not in moved:
            broken.append(f"{failed} was not changed, and may not serve.")
        undone = "Changes to policy, secrets and API keys in this release are not in force."
        if broken:
            return CasemateError("\n".join([cause, *broken, undone]))
        return Finding(f"{cause}\nEvery host serves the release that it had before. {undone}")
