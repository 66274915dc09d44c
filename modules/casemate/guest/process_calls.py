"""The host's requests about commands."""

import asyncio
import contextlib
import os
import signal
from collections import deque
from typing import Any

from casemate.guest import wire
from casemate.guest.call import Call, Handler, Reply
from casemate.guest.contract import DEFAULT_USER
from casemate.guest.exits import PendingExits
from casemate.guest.identity import Identity
from casemate.guest.output import Subscriber
from casemate.guest.processes import Process
from casemate.guest.wire import Refusal


class ProcessCalls:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._processes: dict[int, Process] = {}
        # The agent's own, which callers do not see.
        self._own: dict[int, Process] = {}
        # The tags and results of finished commands, newest first, for clients that reconnect.
        self._results: deque[tuple[str, Reply]] = deque(maxlen=wire.MAX_EXIT_COUNT)
        self._pending_exits = PendingExits()

    def handlers(self) -> dict[str, Handler]:
        names = ("start", "connect", "list", "signal", "stdin", "close_stdin", "resize", "set_env")
        handlers = {name: getattr(self, name) for name in (*names, "expire")}
        return {**handlers, "get_next_exit": self._pending_exits.get_next_exit}

    def reap(self) -> None:
        """As process 1, the agent also collects every orphan."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if process := self._processes.get(child[0]) or self._own.get(child[0]):
                    process.reaped(child[1])

    async def run(self, argv: list[str], cwd: str) -> int:
        """As the default user, with none of the caller's variables. Returns its status."""
        request = {"argv": argv, "cwd": cwd, "user": DEFAULT_USER, "env": {}, "tag": ""}
        process = Process({**request, "stdin": False, "size": None}, {})
        self._own[process.pid] = process
        try:
            return await process.finished
        finally:
            del self._own[process.pid]

    async def set_env(self, call: Call) -> None:
        self._identity.choose(call["env"])

    async def start(self, call: Call) -> None:
        if call.is_disconnected():
            raise Refusal("unavailable", "the host canceled the call before the command started")
        process = Process(call.request, self._identity.env)
        self._processes[process.pid] = process
        if process.command_id:
            self._pending_exits.add_command(process.command_id)
        process.finished.add_done_callback(lambda _: self._store_result(process))
        await self._follow(process, call, process.command_id)

    def _store_result(self, process: Process) -> None:
        if self._processes.get(process.pid) is process:
            del self._processes[process.pid]
        result = _get_result(process)
        self._results.appendleft((process.summary["tag"], result))
        self._pending_exits.add_exit(process.command_id, result)

    async def connect(self, call: Call) -> Reply | None:
        try:
            process = self._find(call)
        except Refusal:
            selected_tag = call.request.get("tag")
            for tag, result in self._results:
                if tag == selected_tag if selected_tag else result["pid"] == call["pid"]:
                    await call.send({"pid": result["pid"]})
                    return result
            raise
        await self._follow(process, call, "")
        return None

    async def _follow(self, process: Process, call: Call, command_id: str) -> None:
        """Send a command's pid, output and result. It runs on if the host disconnects.

        With a `command_id`, the connection stays open until the host acknowledges the result.
        """
        subscriber = Subscriber(call.writer)

        async def send_result() -> None:
            ends: list[asyncio.Future[Any]] = [process.finished, subscriber.overflowed]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            await subscriber.flush()
            # A muted subscriber can get here by an earlier overflow.
            await asyncio.shield(process.finished)
            call.writer.write(wire.json_frame(_get_result(process)))
            if command_id:
                await asyncio.Future()

        def handle_control_byte(byte: bytes) -> None:
            subscriber.mute()
            if byte == wire.CANCEL and not process.finished.done():
                process.signal(signal.SIGKILL)
            if byte != wire.MUTE:
                self._pending_exits.acknowledge(command_id)

        call.writer.write(wire.json_frame({"pid": process.pid, "command_id": command_id}))
        process.subscribers.add(subscriber)
        sender = asyncio.create_task(send_result())
        try:
            await call.until_hang_up(sender, handle_control_byte)
            if sender.done():
                sender.result()
            call.writer.close()
        finally:
            sender.cancel()
            subscriber.mute()
            process.subscribers.remove(subscriber)
            self._pending_exits.detach_command(command_id)

    async def list(self, _: Call) -> Reply:
        return {"processes": [process.summary for process in self._processes.values()]}

    async def signal(self, call: Call) -> None:
        self._find(call).signal(call["signal"])

    async def expire(self, call: Call) -> None:
        for process in self._processes.values():
            if process.command_id == call["command_id"]:
                process.expire()

    async def stdin(self, call: Call) -> None:
        data = await call.data()
        await self._find(call).write(data)

    async def close_stdin(self, call: Call) -> None:
        await self._find(call).close_stdin()

    async def resize(self, call: Call) -> None:
        self._find(call).resize(call["size"])

    def _find(self, call: Call) -> Process:
        key = "tag" if call.request.get("tag") else "pid"
        for process in self._processes.values():
            if process.summary[key] == call[key]:
                return process
        raise Refusal("not_found", f"no command has {key} {call[key]!r}")


def _get_result(process: Process) -> Reply:
    ids = {"pid": process.pid, "command_id": process.command_id}
    return {**ids, "status": process.finished.result(), "timed_out": process.timed_out}
