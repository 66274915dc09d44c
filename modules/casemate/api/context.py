"""What the api's handlers share."""

import asyncio
import contextlib
import re
from typing import Any

from aiohttp import web

from casemate.api.auth import Gate, Grant
from casemate.api.guests import SLOW_SECONDS, Guests, Link
from casemate.api.peers import Peers
from casemate.base.layout import HostLayout
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig
from casemate.runtime.journal import Journal
from casemate.runtime.release import LiveRelease
from casemate.runtime.sandbox import SANDBOX_ID, Sandbox, Snapshot
from casemate.runtime.selection import Selection, place


class Context:
    def __init__(self, layout: HostLayout, config: HostConfig) -> None:
        self.host_id = config.host_id
        self.release = LiveRelease(layout.release)
        self.supervisor = ipc.Client(layout.socket("supervisor"))
        self.broker = ipc.Client(layout.socket("broker"))
        self.gate = Gate(self.release, layout.token_key)
        self.guests = Guests(self.supervisor, self.gate)
        self.peers = Peers(layout, self.supervisor, several=bool(config.fleet))
        self._journal = Journal(layout)
        self._unrecorded: set[asyncio.Task[None]] = set()

    async def record(self, link: Link, event: str, **fields: Any) -> None:
        policy = self.release.get().tenant.digest
        common = {**link.sandbox.audit_fields(), "actor": link.grant.actor, "policy": policy}
        await self._journal.record(event, **common, **fields)

    def submit_record(self, link: Link, event: str, **fields: Any) -> asyncio.Task[None]:
        """Return a task that ends when the record is written, however long the recorder is down."""

        async def persist() -> None:
            while True:
                with contextlib.suppress(ipc.CallError):
                    return await self.record(link, event, **fields)
                await asyncio.sleep(1)

        task = asyncio.create_task(persist())
        self._unrecorded.add(task)
        task.add_done_callback(self._unrecorded.discard)
        return task

    async def record_past(self, link: Link, event: str, **fields: Any) -> None:
        """What has already happened cannot be refused, so it waits for the recorder."""
        await asyncio.wait([self.submit_record(link, event, **fields)], timeout=1)

    async def act(self, method: str, grant: Grant, **fields: Any) -> dict[str, Any]:
        """Have the supervisor do something to a sandbox, in its caller's name."""
        call = {"id": grant.sandbox_id, "actor": grant.actor, **fields}
        return (await self.supervisor.call(method, call, timeout=SLOW_SECONDS)).body

    async def select[Item: (Sandbox, Snapshot)](
        self, model: type[Item], selection: Selection
    ) -> list[Item]:
        method = "listing" if model is Sandbox else "snapshots"
        items: list[Item] = []
        call = selection.model_dump(mode="json")
        while True:
            part = (await self.supervisor.call(method, call)).body
            items += map(model.model_validate_json, part["items"])
            if not part["more"]:
                return items
            call |= {"after": place(items[-1]), "count": selection.count - len(items)}

    async def get(self, sandbox_id: str) -> Sandbox:
        return Sandbox.model_validate((await self.supervisor.call("get", {"id": sandbox_id})).body)

    async def find(self, request: web.Request) -> tuple[Grant, Sandbox]:
        """The sandbox in a REST path. One outside the key's profiles does not exist."""
        key, sandbox_id = self.gate.key(request), request.match_info["id"]
        if re.fullmatch(SANDBOX_ID, sandbox_id):
            sandbox = await self.get(sandbox_id)
            if key.opens(sandbox.profile):
                return Grant(sandbox_id, key), sandbox
        raise ipc.CallError("not_found", f"sandbox {sandbox_id[:40]} was not found")
