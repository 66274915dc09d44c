"""Puts the supervisor together, and keeps it ticking."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from importlib.metadata import version
from typing import TYPE_CHECKING

from casemate.base.errors import CasemateError
from casemate.base.layout import HostLayout
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig
from casemate.runtime.ipc import CallError, Message
from casemate.runtime.release import LiveRelease, Release
from casemate.supervisor import gauges, monitors, schedule
from casemate.supervisor.backups import Backups
from casemate.supervisor.calls import Calls
from casemate.supervisor.kernels import Kernels
from casemate.supervisor.live import Live
from casemate.supervisor.monitor import Monitor, Shape, Unusable
from casemate.supervisor.parcels import Parcels
from casemate.supervisor.quarantine import Quarantine
from casemate.supervisor.releases import record_releases
from casemate.supervisor.sandboxes import Sandboxes
from casemate.supervisor.saving import Saving
from casemate.supervisor.workspace_orders import WorkspaceOrders
from casemate.supervisor.workspaces import Workspaces

if TYPE_CHECKING:
    from casemate.supervisor.fleet import Fleet

TICK_SECONDS = 0.25
RETRY_SECONDS = 30
# How long a host that is being emptied stays closed after the last word from its rollout.
CLOSED_SECONDS = 120


class Supervisor:
    def __init__(self, layout: HostLayout, config: HostConfig, monitor: Monitor) -> None:
        self._monitor = monitor
        self._deployed = config.deployed
        self._freeze = layout.freeze
        self._release = LiveRelease(layout.release)
        self._prepared: Release | None = None
        self._shapes: set[Shape] = set()
        self._retry_at = 0.0
        self.sandboxes = Sandboxes(layout, config, self._release, monitor)
        self.saving = Saving(self.sandboxes)
        self.quarantine = Quarantine(self.sandboxes, self.saving, layout)
        self.kernels = Kernels(self.sandboxes)
        self.workspaces = Workspaces(self.sandboxes, self.saving, self._release, layout.workspaces)
        self.orders = WorkspaceOrders(self.workspaces, self.sandboxes, self.saving)
        self.parcels = Parcels(layout, self.sandboxes, self.workspaces, self.kernels)
        self.calls = Calls(
            self.sandboxes, self.saving, self._release, self.kernels, self.workspaces
        )
        self.fleet: Fleet | None = None
        if config.fleet:
            # Only a host among several needs an HTTP client.
            from casemate.supervisor import fleet

            parts = self.sandboxes, self.saving, self.workspaces, self.parcels, self.quarantine
            self.fleet = fleet.Fleet(layout, config, self._release, *parts)

    async def holdings(self, _: Message) -> Message:
        """What would be lost with this host."""
        saved = Counter(each.kind == "quarantined" for each in self.sandboxes.shelf.saved.values())
        started = [x for x in self.sandboxes.every() if x.entry.sandbox.started]
        counts = {
            "running": len(started),
            "saved": saved[False],
            "workspaces": len(self.workspaces.names()),
            "quarantined": saved[True],
        }
        others = self.fleet.report() if self.fleet else {}
        if self.fleet:
            stays = counts["quarantined"] and not counts["running"]
            groups = await self.parcels.groups() if stays else []
            others["only_evidence"] = bool(groups) and all(x.quarantined for x in groups)
        return Message({"draining": False, **counts, "empty": not any(counts.values()), **others})

    def _get_state(self, release: Release, profile_name: str) -> str:
        try:
            return self.sandboxes.templates.state(
                self.sandboxes.select_shape(release, profile_name)
            )
        except CallError as error:
            return f"failed: {error}"

    async def ping(self, _: Message) -> Message:
        release = self._prepare()
        states = {name: self._get_state(release, name) for name in release.tenant.profiles}
        boundary = {"monitor": self._monitor.name, "isolation": self._monitor.isolation}
        policy = {"policy": release.tenant.digest, "frozen": self._freeze.exists()}
        wired = self.sandboxes.wiring.whole
        return Message({**boundary, **policy, "profiles": states, "wired": wired})

    async def drain(self, _: Message) -> None:
        sandboxes = self.sandboxes
        sandboxes.room.closed = True
        await self.quarantine.retry()
        await self._pause_lasting(sandboxes.running())
        for live in sandboxes.running():
            await sandboxes.settle(live.cell.name)
        await sandboxes.abandon(sandboxes.running(), "the host was stopped")
        lives = sandboxes.running() + sandboxes.quarantined()
        await sandboxes.kill(lives, actor="operator", reason="the host was stopped")
        # One that was ending already may be saving its workspace.
        for live in sandboxes.every():
            if live.entry.sandbox.workspace:
                await sandboxes.settle(live.cell.name)
        sandboxes.images.keep_only(sandboxes.shapes())
        await sandboxes.agreement.announce()
        await self.sandboxes.journal.record("host.stop", actor="operator")

    async def _pause_lasting(self, lives: list[Live]) -> None:
        lasting = [live for live in lives if live.held and live.seen.on_timeout != "kill"]
        await asyncio.gather(
            *(self.saving.pause_or_end(live, "sandbox.kill", "operator") for live in lasting)
        )

    async def retire(self, request: Message) -> Message:
        """Open the host and count old kernels, or close it and count all. `force` ends them."""
        self._prepare()
        sandboxes, everything = self.sandboxes, request.body.get("everything")
        sandboxes.room.closed_until = math.inf if everything else 0
        try:
            lives = (
                [x for x in sandboxes.running() if x.held] if everything else self.kernels.running()
            )
            if request.body.get("force"):
                await self._pause_lasting(lives)
                for live in lives:
                    await sandboxes.settle(live.cell.name)
                left = [live for live in lives if live.held]
                await sandboxes.kill(left, actor="operator", reason="a rollout replaced its kernel")
            await self._note_patches()
        finally:
            if everything:
                sandboxes.room.closed_until = time.monotonic() + CLOSED_SECONDS
        return Message({"running": len(lives), "frozen": len(sandboxes.quarantined())})

    async def old_kernels(self, _: Message) -> Message:
        self._prepare()
        return Message(self.kernels.report())

    async def _note_patches(self) -> None:
        """A kernel has not been replaced by one that does not boot."""
        self._prepare()
        if any(self.sandboxes.templates.state(shape) == "ready" for shape in self._shapes):
            await self.kernels.record()

    async def watch_kernels(self) -> None:
        while True:
            await self._note_patches()
            await asyncio.sleep(1)

    def _prepare(self) -> Release:
        release = self._release.get()
        self.kernels.follow(release)
        # A boot that failed, as on a busy host, is tried again: no create may come to ask for it.
        if release is not self._prepared or time.monotonic() > self._retry_at:
            self._prepared, self._retry_at = release, time.monotonic() + RETRY_SECONDS
            shapes = set()
            for name in release.tenant.profiles:
                # `ping` reports the cause.
                with contextlib.suppress(CallError):
                    shapes.add(self.sandboxes.select_shape(release, name))
            self.sandboxes.templates.prepare(shapes)
            # Those of the last release stay a while, for creates that are under way.
            self.sandboxes.images.keep_only([*shapes, *self._shapes, *self.sandboxes.shapes()])
            self._shapes = shapes
        return release

    def leave_if_useless(self) -> None:
        """With no monitor it stays only to hold running sandboxes to their limits."""
        if isinstance(self._monitor, Unusable) and self.sandboxes.empty:
            raise self._monitor.cause

    async def tick(self) -> None:
        while True:
            self.leave_if_useless()
            release = self._prepare()
            self.sandboxes.enforce()
            self.workspaces.enforce()
            self.saving.enforce(release.tenant.guardrails.max_paused)
            await asyncio.sleep(TICK_SECONDS)

    async def announce(self) -> None:
        status = (await self.ping(Message())).body
        del status["profiles"], status["wired"]
        status["deployed"] = self._deployed
        while True:
            try:
                journal = self.sandboxes.journal
                return await journal.record("host.start", version=version("casemate"), **status)
            except CallError as error:
                logging.warning("cannot record the start: %s", error)
                await asyncio.sleep(1)


async def serve(layout: HostLayout, config: HostConfig) -> None:
    layout.machines.mkdir(mode=0o700, exist_ok=True)
    try:
        monitor = await monitors.choose(layout, config)
    except CasemateError as error:
        monitor = Unusable(error)
    supervisor = Supervisor(layout, config, monitor)
    supervisor.sandboxes.reconcile()
    supervisor.leave_if_useless()
    reports: dict[str, ipc.Handler] = {"ping": supervisor.ping, "kernels": supervisor.old_kernels}
    handlers: dict[int, dict[str, ipc.Handler]] = {
        config.users["api"]: {**reports, **supervisor.calls.handlers()},
        0: {
            **reports,
            "drain": supervisor.drain,
            "holdings": supervisor.holdings,
            "retire": supervisor.retire,
            **supervisor.quarantine.handlers(),
            **supervisor.orders.handlers(),
            **Backups(supervisor.sandboxes, supervisor.parcels).handlers(),
        },
    }
    if fleet := supervisor.fleet:
        handlers[config.users["api"]] |= fleet.directory.handlers()
        handlers[0] |= fleet.handlers()
    await asyncio.gather(
        *([fleet.run()] if fleet else []),
        supervisor.saving.recover(),
        supervisor.announce(),
        supervisor.sandboxes.wiring.maintain(),
        supervisor.tick(),
        supervisor.watch_kernels(),
        supervisor.quarantine.keep_trying(),
        record_releases(
            layout.release,
            layout.state("supervisor"),
            supervisor.sandboxes.journal,
            monitor.isolation,
        ),
        gauges.watch(layout, supervisor.sandboxes, ships=config.ships_log),
        *([schedule.run_checks(layout)] if config.deployed else []),
        *([schedule.run_backups(layout)] if config.backup_store else []),
        ipc.serve(layout.socket("supervisor"), handlers),
    )
