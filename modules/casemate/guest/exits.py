"""Keeps each command's exit until the host acknowledges that it is in the audit log."""

import asyncio

from casemate.guest import wire
from casemate.guest.call import Call, Reply

# The call that started a command normally reports its exit within this time.
REPORT_DELAY_SECONDS = 1.0


class PendingExits:
    def __init__(self) -> None:
        self._running_ids: set[str] = set()
        # Those whose start call is still open.
        self._attached_ids: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._overdue: dict[str, Reply] = {}
        self._changed = asyncio.Event()

    def add_command(self, command_id: str) -> None:
        self._running_ids.add(command_id)
        self._attached_ids.add(command_id)

    def detach_command(self, command_id: str) -> None:
        self._attached_ids.discard(command_id)

    def add_exit(self, command_id: str, result: Reply) -> None:
        if command_id in self._running_ids:
            self._running_ids.remove(command_id)
            delay = REPORT_DELAY_SECONDS if command_id in self._attached_ids else 0
            self._timers[command_id] = asyncio.get_running_loop().call_later(
                delay, self._mark_overdue, command_id, result
            )

    def _mark_overdue(self, command_id: str, result: Reply) -> None:
        del self._timers[command_id]
        self._overdue[command_id] = result
        if len(self._overdue) > wire.MAX_EXIT_COUNT:
            del self._overdue[next(iter(self._overdue))]
        self._changed.set()

    def acknowledge(self, command_id: str) -> None:
        self._running_ids.discard(command_id)
        self._overdue.pop(command_id, None)
        if timer := self._timers.pop(command_id, None):
            timer.cancel()
        self._changed.set()

    async def get_next_exit(self, call: Call) -> Reply:
        """Wait for an unacknowledged exit. The reply is empty once there can be none."""

        async def wait_for_exit() -> Reply:
            while not self._overdue and (self._running_ids or self._timers):
                self._changed.clear()
                await self._changed.wait()
            return next(iter(self._overdue.values()), {})

        self.acknowledge(call["acknowledged_id"])
        waiter = asyncio.create_task(wait_for_exit())
        await call.until_hang_up(waiter)
        return {} if waiter.cancel() else waiter.result()
