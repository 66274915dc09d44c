"""Starts a sandbox from a saved machine: a resume, a fork, or a create from a snapshot."""

import asyncio
import dataclasses
import time
from typing import Any

from casemate.base.errors import CasemateError
from casemate.fleet.records import machine
from casemate.runtime.ipc import CallError
from casemate.runtime.release import Release
from casemate.runtime.sandbox import Sandbox
from casemate.supervisor import agent
from casemate.supervisor.cell import Cell
from casemate.supervisor.live import Live
from casemate.supervisor.monitor import Shape, permits_kernel
from casemate.supervisor.sandboxes import Sandboxes
from casemate.supervisor.store import Saved
from casemate.supervisor.workspaces import Workspaces


def remedy(saved: Saved) -> str:
    if saved.kind == "paused":
        return 'Its files are whole: connect with on_resume="reboot" to start from them'
    return f"Its files are whole: create from {saved.name or saved.id}:files to start from them"


def _used(saved: Saved) -> float:
    """Only a create from a snapshot is a new task. The others go on with the time already used."""
    return 0 if saved.kind == "snapshot" else saved.sandbox.paused - saved.sandbox.origin


def _successor(sandboxes: Sandboxes, saved: Saved, shape: Shape, fields: dict[str, Any]) -> Sandbox:
    old, now = saved.sandbox, time.time()
    if saved.kind != "paused":
        fields = {**fields, "id": sandboxes.new_id(), "started": now}
        old = old.forked
    image = f"{old.image.rpartition('@')[0]}@{shape.image_digest}"
    hardware = {"image": image, "vcpus": shape.vcpus, "memory": shape.memory}
    state = {"origin": now - _used(saved), "paused": 0, "ready": False, "evicted": False}
    return old.model_copy(update={**fields, **hardware, **state})


async def revive(
    sandboxes: Sandboxes,
    workspaces: Workspaces,
    release: Release,
    saved: Saved,
    actor: str,
    memory: bool,
    **fields: Any,
) -> Live:
    """It is recorded before it runs, and has no network until it is claimed."""
    monitor, profile = sandboxes.monitor, saved.sandbox.profile
    if profile not in release.tenant.profiles:
        raise CallError("failed_precondition", f"its profile {profile} is no longer in the policy")
    used, lifetime = _used(saved), release.tenant.profiles[profile].lifetime
    if used > lifetime - 1:
        raise CallError(
            "failed_precondition",
            f"it has run for {used:.0f} s, which uses up the `lifetime` of profile {profile}. "
            "Raise that in the policy to go on",
        )
    shape, memory = saved.shape, memory and saved.fit is not None
    if not memory:
        # The files lie over their own root. All else is as the profile has it now.
        current = sandboxes.select_shape(release, profile)
        shape = dataclasses.replace(current, root=shape.root, disk=shape.disk)
    elif not monitor.can_load(saved.fit or ""):
        raise CallError(
            "failed_precondition",
            f"the memory was saved under {saved.fit}, and does not fit {monitor.fit}. "
            + remedy(saved),
        )
    elif not permits_kernel(monitor, release.tenant.profiles[profile], shape.kernel_name):
        raise CallError(
            "failed_precondition",
            f"the memory holds the {shape.kernel_name} kernel, which profile {profile} no longer "
            f"declares. {remedy(saved)}",
        )

    async def run(cell: Cell) -> None:
        if not memory:
            await monitor.boot(cell, shape)
            return await agent.listening(cell)
        try:
            await monitor.load(cell, shape, folder)
        except CasemateError as error:
            raise CasemateError(f"its memory does not load: {error}. {remedy(saved)}") from error

    facts: dict[str, Any] = {"actor": actor, "memory_kept": memory}
    if saved.kind == "paused":
        facts["event"] = "sandbox.resume"
    else:
        facts |= {"event": "sandbox.create", "snapshot": saved.id, "parent": saved.sandbox.id}
        fields["actor"] = actor
    with sandboxes.shelf.reading(saved) as folder:
        shape = await asyncio.to_thread(sandboxes.images.hold, shape)
        sandbox = _successor(sandboxes, saved, shape, fields)

        async def begin(live: Live) -> None:
            now = sandboxes.shelf.saved.get(saved.id)
            if now.kind != saved.kind if now else saved.kind == "paused":
                raise CasemateError("it has been killed or quarantined")
            sandboxes.agreement.require_home(machine(saved.id))
            await sandboxes.record_start(live, **facts)
            if saved.kind != "paused":
                await sandboxes.wiring.copy(saved.id, sandbox.id, share_budget=saved.kind == "fork")

        async with (
            sandboxes.agreement.admitting(sandbox.id),
            workspaces.lending(profile, sandbox.workspace, folder / "workspace") as furnish,
        ):
            sandboxes.agreement.require_home(machine(saved.id))
            return await sandboxes.start(sandbox, shape, folder / "disk", run, begin, furnish)
