"""Writes one `command.end` for each command, even if the call that started it is gone."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from casemate.api.auth import Grant
from casemate.api.context import Context
from casemate.api.guests import CommandReply, Link, malformed
from casemate.guest import wire
from casemate.runtime.ipc import CallError

MAX_SANDBOX_COUNT = 1024
MAX_RECENT_END_COUNT = 64
TIMEOUT_ERROR = "deadline_exceeded"
MAX_FAILURE_COUNT = 5
RETRY_SECONDS = 1.0


def get_exit_code(status: int) -> int:
    """Return a shell's exit code for `status`, which is -N after signal N."""
    return status if status >= 0 else 128 - status


@dataclass(slots=True)
class _SandboxCommands:
    """What this process knows of one sandbox's commands. The agent cannot add to it."""

    # Those that this process started and that have no end yet, with the error of a lost call.
    open_errors: dict[str, str | None] = field(default_factory=dict)
    # The task that writes each recent end.
    end_records: OrderedDict[str, asyncio.Task[None]] = field(default_factory=OrderedDict)
    unverified_count: int = 0


class ExitRecorder:
    """The agent keeps an exit until it is acknowledged, so this needs no durable state."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sandboxes: OrderedDict[str, _SandboxCommands] = OrderedDict()
        self._collectors: dict[str, asyncio.Task[None]] = {}
        self._requested_ids: set[str] = set()

    def _get_commands(self, sandbox_id: str) -> _SandboxCommands:
        commands = self._sandboxes[sandbox_id] = self._sandboxes.pop(sandbox_id, _SandboxCommands())
        if len(self._sandboxes) > MAX_SANDBOX_COUNT:
            self._sandboxes.popitem(last=False)
        return commands

    def add_command(self, sandbox_id: str, command_id: str, error: str | None = None) -> None:
        """Expect an end for it. `error` is why its call ended before the command did."""
        commands = self._get_commands(sandbox_id)
        if command_id not in commands.end_records:
            commands.open_errors[command_id] = error

    def record_end(self, link: Link, command_id: str, **fields: Any) -> asyncio.Task[None]:
        """Both a command's own call and a collector can report its exit. The first counts."""
        commands = self._get_commands(link.grant.sandbox_id)
        if command_id in commands.end_records:
            return commands.end_records[command_id]
        if command_id not in commands.open_errors:
            # It began before a fork or a restart, unless the agent invented it.
            fields["unverified"] = True
            commands.unverified_count += 1
            if commands.unverified_count > wire.MAX_EXIT_COUNT:
                raise CallError("failed_precondition", "the agent reports too many unknown exits")
        elif commands.open_errors.pop(command_id) == TIMEOUT_ERROR:
            fields["error"] = TIMEOUT_ERROR
        task = self._context.submit_record(link, "command.end", command_id=command_id, **fields)
        commands.end_records[command_id] = task
        if len(commands.end_records) > MAX_RECENT_END_COUNT:
            commands.end_records.popitem(last=False)
        return task

    def record_exit(
        self, link: Link, command_id: str, pid: int, reply: CommandReply
    ) -> asyncio.Task[None]:
        """The pid and the exit code are as the guest reports them."""
        if reply.status is None:
            raise malformed()
        error = {"error": TIMEOUT_ERROR} if reply.timed_out else {}
        exit_code = get_exit_code(reply.status)
        return self.record_end(link, command_id, pid=pid, exit_code=exit_code, **error)

    def start_collector(self, sandbox_id: str) -> None:
        """Record the sandbox's unacknowledged exits, until it has no command left."""
        self._requested_ids.add(sandbox_id)
        if sandbox_id not in self._collectors:
            self._collectors[sandbox_id] = asyncio.create_task(self._run_collector(sandbox_id))

    async def _run_collector(self, sandbox_id: str) -> None:
        try:
            while sandbox_id in self._requested_ids:
                self._requested_ids.remove(sandbox_id)
                await self.collect_exits(sandbox_id)
        finally:
            del self._collectors[sandbox_id]

    async def collect_exits(self, sandbox_id: str) -> None:
        """The call count is bounded, since a hostile agent could report exits without end."""
        acknowledged_id, failure_count = "", 0
        for _ in range(wire.MAX_EXIT_COUNT + 1):
            try:
                async with self._context.guests.link(Grant(sandbox_id, None)) as link:
                    open_errors = dict(self._get_commands(sandbox_id).open_errors)
                    link.send({"op": "get_next_exit", "acknowledged_id": acknowledged_id})
                    reply = await link.receive()
                    if not (isinstance(reply, CommandReply) and reply.command_id and reply.pid):
                        # The agent has no exit left, so these commands will never get one.
                        for command_id, error_code in open_errors.items():
                            if error_code:
                                self.record_end(link, command_id, error=error_code)
                        return
                    await asyncio.shield(self.record_exit(link, reply.command_id, reply.pid, reply))
                    acknowledged_id = reply.command_id
            except CallError as error:
                failure_count += 1
                # An agent of the last release does not have this operation.
                if error.code == "failed_precondition" or failure_count == MAX_FAILURE_COUNT:
                    return
                await asyncio.sleep(RETRY_SECONDS)
