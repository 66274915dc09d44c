"""The life of each sandbox, from create to clean-up."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.layout import HostLayout
from casemate.fleet.records import id_prefix
from casemate.runtime.config import HostConfig
from casemate.runtime.ipc import CallError
from casemate.runtime.journal import Journal
from casemate.runtime.release import LiveRelease, Release
from casemate.runtime.sandbox import Mount, Sandbox
from casemate.supervisor import agent, autopsy, disks, network
from casemate.supervisor.agreement import Agreement
from casemate.supervisor.cell import Cell, Cells
from casemate.supervisor.images import Images
from casemate.supervisor.live import Live
from casemate.supervisor.monitor import Monitor, Shape, permits_kernel
from casemate.supervisor.room import Room
from casemate.supervisor.shelf import Shelf
from casemate.supervisor.store import Entry, Store, Unsaved, saved_from
from casemate.supervisor.templates import BOOT_SECONDS, Templates
from casemate.supervisor.wiring import Wiring

POOL = "pool"

Step = Callable[[Live], Awaitable[None]]

log = logging.getLogger(__name__)


class Sandboxes:
    def __init__(
        self, layout: HostLayout, config: HostConfig, release: LiveRelease, monitor: Monitor
    ) -> None:
        state = layout.state("supervisor")
        self._prefix = id_prefix(config.host_id)
        self.agreement = Agreement()
        self._release = release
        self.monitor = monitor
        self.store = Store(state / "state.db")
        self.cells = Cells(config, layout.machines / "cells")
        self._live: dict[str, Live] = {}
        self._starting = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        self.room = Room(self._live.values(), release, config.max_sandboxes, state)
        self.journal = Journal(layout)
        self.wiring = Wiring(layout)
        self.shelf = Shelf(self.store, state / "saved")
        self.images = Images(state / "images")
        self.templates = Templates(
            monitor, self.cells, self.images, self.room, layout.machines / "templates"
        )
        # For a sandbox with a workspace, just before its machine is stopped.
        self.parting: Step | None = None

    def reconcile(self) -> None:
        """Take back what still runs, and finish off the rest."""
        self.wiring.kept.update(self.shelf.saved)
        for entry in self.store.entries():
            sandbox = entry.sandbox
            live = self._live[sandbox.id] = Live(entry, self.cells.take(sandbox.id, entry.uid))
            if entry.ending:
                live.task = asyncio.create_task(self._clean_up(live))
            elif sandbox.ready and live.cell.adopt(entry.namespace_inode):
                if live.in_service:
                    self.wiring.remember(sandbox, live.cell)
                live.task = asyncio.create_task(self._watch(live))
            else:
                self.end(live, "sandbox.lost", reason="it ended while the supervisor was down")
        self.cells.sweep(keep=set(self._live))

    @property
    def empty(self) -> bool:
        return not self._live

    def every(self) -> list[Live]:
        """With those that are starting, ending or quarantined."""
        return list(self._live.values())

    def running(self) -> list[Live]:
        return [live for live in self._live.values() if live.task and live.in_service]

    def quarantined(self) -> list[Live]:
        """Those that are not saved yet."""
        lives = self._live.values()
        return [x for x in lives if x.entry.quarantine is not None and not x.entry.ending]

    def find(self, sandbox_id: str) -> Live:
        live = self._live.get(sandbox_id)
        if live is None or live.task is None or not live.in_service:
            raise CallError("not_found", f"sandbox {sandbox_id} was not found")
        return live

    def named(self, sandbox_id: str) -> list[Live]:
        """The sandbox if it is there, even while it starts or ends."""
        return [self._live[sandbox_id]] if sandbox_id in self._live else []

    def machines(self) -> list[Shape]:
        return [live.entry.shape for live in self._live.values()]

    def shapes(self) -> list[Shape]:
        return [*self.machines(), *self.shelf.shapes()]

    def new_id(self) -> str:
        return self._prefix + secrets.token_hex(8)

    def select_shape(self, release: Release, profile_name: str) -> Shape:
        """Raises `CallError` if this host may not boot the kernel that `release` has for it."""
        shape = Shape.of(release, profile_name)
        profile = release.tenant.profiles[profile_name]
        if not permits_kernel(self.monitor, profile, shape.kernel_name):
            raise CallError(
                "failed_precondition",
                f"the {profile.kernel} kernel is not built; run `casemate up --local` to build it",
            )
        return shape

    async def clone(
        self,
        profile: str,
        actor: str | None,
        workspace: Mount | None = None,
        furnish: Step | None = None,
    ) -> Live:
        """Restore a machine for `claim` to hand out. With no actor it is for the warm pool."""
        release = self._release.get()
        template = await self.templates.get(self.select_shape(release, profile))
        shape = template.shape
        sandbox = Sandbox(
            id=self.new_id(),
            profile=profile,
            actor=actor or POOL,
            image=f"{release.tenant.profiles[profile].image}@{shape.image_digest}",
            vcpus=shape.vcpus,
            memory=shape.memory,
            disk=shape.disk,
            workspace=workspace,
        )
        restore = template.snapshot.restore
        return await self.start(sandbox, shape, template.disk, restore, furnish=furnish)

    async def start(
        self,
        sandbox: Sandbox,
        shape: Shape,
        disk: Path,
        run: Callable[[Cell], Awaitable[None]],
        begin: Step | None = None,
        furnish: Step | None = None,
    ) -> Live:
        """Give `run` a new cell with a copy of `disk`, once there is room and `begin` is done."""
        async with self._starting, contextlib.AsyncExitStack() as stack:
            if sandbox.id in self._live:
                raise CallError("unavailable", f"sandbox {sandbox.id} is still starting or ending")
            self.room.require_machine(spare=sandbox.actor == POOL)
            stack.enter_context(self.room.disk_for(disks.used(disk)))
            cell = self.cells.take(sandbox.id)
            entry = Entry(sandbox=sandbox, uid=cell.uid, shape=shape, fit=self.monitor.fit)
            live = self._live[sandbox.id] = Live(entry, cell)
            async with live.saving, self._starting_up(live):
                self.store.put(entry)
                if begin:
                    await begin(live)
                await asyncio.to_thread(cell.build, self.monitor.limits(shape))
                await asyncio.to_thread(disks.clone, disk, cell.disk)
                cell.disk.chmod(0o600)
                if furnish:
                    await furnish(live)
                async with asyncio.timeout(BOOT_SECONDS):
                    await run(cell)
                entry.namespace_inode = cell.network.inode
                live.task = asyncio.create_task(self._watch(live))
        return live

    async def claim(self, live: Live, **fields: Any) -> None:
        """Make a clone its caller's."""
        async with self.agreement.admitting(live.cell.name):
            entry, now = self.find(live.cell.name).entry, time.time()
            if entry.sandbox.started:
                raise CallError("not_found", f"sandbox {entry.sandbox.id} is taken")
            self.room.require_quota()
            start = {"started": now, "origin": now}
            entry.sandbox = entry.sandbox.model_copy(update=fields | start)
        async with self._starting_up(live):
            # Stored first, so that after a crash the create still gets its ending.
            self.store.put(entry)
            await self.record_start(live, "sandbox.create")

    async def record_start(self, live: Live, event: str, **fields: Any) -> None:
        sandbox = live.entry.sandbox
        facts = sandbox.model_dump(include={"vcpus", "memory", "disk", "only_hosts"})
        boundary = {"monitor": self.monitor.name, "isolation": self.monitor.isolation}
        facts["kernel"] = live.entry.shape.kernel_name
        profile = self._release.get().tenant.profiles.get(sandbox.profile)
        if profile and profile.kernel != facts["kernel"]:
            facts["declared_kernel"] = profile.kernel
        await self.record(sandbox, event, **facts, **boundary, **fields)

    async def open(self, live: Live, seconds: float) -> None:
        """Give a sandbox its network and its time, once its start is in the log."""
        sandbox = live.entry.sandbox
        if sandbox.ready or not sandbox.started:
            raise CallError("not_found", f"sandbox {sandbox.id} is not waiting to be opened")
        async with self._starting_up(live):
            await self.wiring.attach(sandbox, self.find(sandbox.id).cell)
            self.room.require_open()
            self._set_deadline(live, seconds)

    @contextlib.asynccontextmanager
    async def _starting_up(self, live: Live) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error) or "it took too long"
            await self._wait(self.end(live, "sandbox.fail", reason=reason))
            raise CallError("unavailable", f"the sandbox did not start: {reason}") from error

    async def set_timeout(self, live: Live, seconds: float, actor: str) -> None:
        await self.record(live.entry.sandbox, "sandbox.timeout", actor=actor, seconds=seconds)
        self._set_deadline(live, seconds)

    def _set_deadline(self, live: Live, seconds: float) -> None:
        """Never past its profile's lifetime."""
        entry = self.find(live.cell.name).entry
        deadline = min(time.time() + seconds, self.latest(entry.sandbox))
        self.amend(live, deadline=deadline, ready=True)

    def amend(self, live: Live, **fields: Any) -> None:
        entry = self.find(live.cell.name).entry
        if entry.sandbox.id in self.shelf.saved:
            # It may have been quarantined while it was resuming.
            self.shelf.find(entry.sandbox.id, "paused")
        # What cannot be stored does not take effect.
        amended = entry.model_copy(update={"sandbox": entry.sandbox.model_copy(update=fields)})
        if amended.sandbox.ready and entry.sandbox.id in self.shelf.saved:
            # From here on the resumed sandbox is the only one.
            self.shelf.remove(entry.sandbox.id, amended)
        else:
            self.store.put(amended)
        entry.sandbox = amended.sandbox

    async def settle(self, sandbox_id: str) -> None:
        """Wait for a save or a clean-up that is under way."""
        for live in self.named(sandbox_id):
            async with live.saving:
                if live.task and live.entry.ending:
                    await self._wait(live.task)

    def latest(self, sandbox: Sandbox) -> float:
        profile = self._release.get().tenant.profiles.get(sandbox.profile)
        return sandbox.origin + profile.lifetime if profile else sandbox.deadline

    async def kill(self, lives: list[Live], **fields: Any) -> None:
        await self._wait(*(self.end(live, "sandbox.kill", **fields) for live in lives))

    async def abandon(self, lives: list[Live], reason: str) -> None:
        """End those of them that no caller holds."""
        endings = [
            self.end(live, "sandbox.fail" if live.entry.sandbox.started else None, reason=reason)
            for live in lives
            if not live.held and live.entry.quarantine is None
        ]
        await self._wait(*endings)

    def enforce(self) -> None:
        """End what has outlived its time, and keep the host's disk from filling."""
        now, crowded = time.time(), self.room.disk_nearly_full
        for live in self.running():
            sandbox = live.entry.sandbox
            if crowded and sandbox.actor == POOL:
                # It is nobody's, and a write that failed may have damaged its files.
                self.end(live, None)
            timed_out = now >= sandbox.deadline and sandbox.on_timeout == "kill"
            if sandbox.ready and not live.pausing and (timed_out or now >= self.latest(sandbox)):
                self.end(live, "sandbox.expire")
        freeing = any(live.entry.ending and live.cell.disk.exists() for live in self._live.values())
        if not freeing and self.running() and crowded:
            largest = max(self.running(), key=lambda live: live.cell.disk_used())
            reason = "the host's disk was nearly full, and this sandbox used the most"
            self.end(largest, "sandbox.kill", actor="supervisor", reason=reason)

    async def _watch(self, live: Live) -> None:
        with autopsy.ready(live.cell) as filtered:
            await live.cell.exited()
            seccomp = await asyncio.to_thread(filtered)
        live.task = None
        if seccomp:
            self.end(live, "sandbox.lost", reason="its monitor broke its filter", seccomp=True)
        else:
            self.end(live, "sandbox.lost", reason="the guest shut down, or its monitor died")

    def end(self, live: Live, event: str | None, **fields: Any) -> asyncio.Task[None]:
        if live.task and live.entry.ending:
            return live.task
        if live.task:
            live.task.cancel()
        # A clone that nobody claimed has no story to end, unless it failed or had a workspace.
        if not live.entry.sandbox.started and event != "sandbox.fail":
            mount = live.entry.sandbox.workspace
            event = "workspace.detach" if mount else None
            fields = {"workspace": mount.name} if mount else {}
        live.entry.ending = {"event": event, **fields}
        live.task = asyncio.create_task(self._clean_up(live))
        return live.task

    async def _wait(self, *clean_ups: asyncio.Task[None]) -> None:
        """A clean-up outlasts this only while the recorder is down or the disk is full."""
        if clean_ups:
            parts = any(x.entry.sandbox.workspace and x.task in clean_ups for x in self.every())
            await asyncio.wait(clean_ups, timeout=10 + parts * agent.FLUSH_SECONDS)

    async def _clean_up(self, live: Live) -> None:
        """Stopping never waits for the log, but the record is kept until the log has it."""
        entry, cell = live.entry, live.cell
        assert entry.ending
        if entry.sandbox.workspace and self.parting:
            # Nothing may keep a sandbox from ending, not even a crash in the next moments.
            with contextlib.suppress(Exception):
                self.store.put(entry)
            with contextlib.suppress(Exception):
                await self.parting(live)
        while True:
            try:
                # A full disk must not keep a sandbox from being removed.
                with contextlib.suppress(Exception):
                    self.store.put(entry)
                await asyncio.to_thread(cell.stop)
                if entry.quarantine is not None and cell.name not in self.shelf.saved:
                    self._keep_disk(entry, cell)
                await self._dismantle(cell, entry.ending)
                break
            except (OSError, CasemateError):
                log.exception("cannot remove %s yet", cell.name)
                await asyncio.sleep(1)
        while entry.ending["event"]:
            with contextlib.suppress(CallError):
                await self.record(entry.sandbox, **entry.ending)
                break
            await asyncio.sleep(1)
        # A row that stayed would be ended again by the next supervisor, which would free its user.
        while cell.name in self._live:
            try:
                self.store.delete(cell.name)
                del self._live[cell.name]
            except Unsaved:
                await asyncio.sleep(1)

    def _keep_disk(self, entry: Entry, cell: Cell) -> None:
        """Of a quarantined sandbox that ended unsaved. A link needs no room."""
        if cell.disk.exists():
            with self.shelf.draft() as folder:
                (folder / "disk").hardlink_to(cell.disk)
                if entry.sandbox.workspace and cell.workspace.exists():
                    (folder / "workspace").hardlink_to(cell.workspace)
                self.shelf.put(saved_from(entry, folder, time.time(), False, "quarantined"))

    async def _dismantle(self, cell: Cell, ending: dict[str, Any]) -> None:
        with contextlib.suppress(CasemateError, CallError):
            ending["dropped_packets"] = await asyncio.to_thread(
                network.dropped_packets, cell.network
            )
        await self.wiring.detach(cell.name, keep=cell.name in self.shelf.saved)
        await self.cells.destroy(cell)

    async def record(self, sandbox: Sandbox, event: str, **fields: Any) -> None:
        common = {**sandbox.audit_fields(), "policy": self._release.get().tenant.digest}
        await self.journal.record(event, **{**common, **fields})
