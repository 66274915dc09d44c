"""E2B's process service. Each command is recorded here, where no guest can change the record."""

import asyncio
import base64
import contextlib
import secrets
import signal
import time
from typing import Any

from aiohttp import web

from casemate.api import interpreter, messages, routing
from casemate.api.auth import Grant
from casemate.api.context import Context
from casemate.api.errors import parse
from casemate.api.exits import ExitRecorder, get_exit_code
from casemate.api.guests import SLOW_SECONDS, CommandReply, Link, gone, malformed
from casemate.api.stream import Stream, respond
from casemate.guest import wire
from casemate.runtime.ipc import CallError

# A command may be slow to read its input. The wait ends sooner if the command or sandbox does.
INPUT_SECONDS = 24 * 3600
# A client that does not read blocks its call, so a collector follows any command this long.
COLLECTOR_DELAY_SECONDS = 5
DISCONNECT_POLL_SECONDS = 0.25
RECORD_WAIT_SECONDS = 1
# How long after a command's deadline the agent may take to report that it killed the command.
TIMEOUT_GRACE_SECONDS = 2
_OUTPUTS = {wire.STDOUT: "stdout", wire.STDERR: "stderr", wire.PTY: "pty"}
_KEEPALIVE: dict[str, Any] = {"event": {"keepalive": {}}}


async def _event(stream: Stream, kind: str, fields: dict[str, Any]) -> None:
    await stream.write({"event": {kind: fields}})


def _end_event(reply: CommandReply) -> dict[str, Any]:
    if (status := reply.status) is None:
        raise malformed()
    # `exited` tells a signal from an exit with the same code.
    text = f"signal: {-status}" if status < 0 else f"exit status {status}"
    event = {"exitCode": get_exit_code(status), "exited": status >= 0, "status": text}
    return {**event, "error": text if status else None}


def _get_pid(reply: CommandReply) -> int:
    if reply.pid is None:
        raise malformed()
    return reply.pid


def _create_timeout_error() -> CallError:
    return CallError("deadline_exceeded", "the command ran past its timeout")


def _get_remaining_seconds(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.001)


def _check_caller(stream: Stream, deadline: float | None) -> None:
    """Raise if the call has already failed for its caller."""
    if deadline is not None and time.monotonic() >= deadline:
        raise CallError("deadline_exceeded", "the timeout passed before the command started")
    if stream.is_disconnected():
        raise CallError("canceled", "the caller disconnected before the command started")


async def _launch(
    link: Link, stream: Stream, request: dict[str, Any], deadline: float | None
) -> CommandReply:
    """Start a command and return the reply with its pid. On any failure, cancel the start."""
    _check_caller(stream, deadline)
    link.send({"op": "start", **request, "timeout": _get_remaining_seconds(deadline)})

    async def watch_caller() -> None:
        try:
            while True:
                await asyncio.sleep(DISCONNECT_POLL_SECONDS)
                _check_caller(stream, deadline)
        except CallError as error:
            link.send_control_byte(wire.CANCEL)
            # The last release's agent ignores that, and its reply has the pid for the timeout.
            await asyncio.sleep(TIMEOUT_GRACE_SECONDS)
            link.close(error)

    watcher = asyncio.create_task(watch_caller())
    try:
        reply = await link.reply(SLOW_SECONDS)
        _get_pid(reply)
        # The last release's agent cannot cancel a start. The caller's timer ends that command.
        if reply.command_id:
            _check_caller(stream, deadline)
    except CallError:
        link.send_control_byte(wire.CANCEL)
        _check_caller(stream, deadline)
        raise
    finally:
        watcher.cancel()
    return reply


async def _relay(link: Link, stream: Stream) -> CommandReply | None:
    """Pass output on until the command's result comes, or the caller leaves."""
    while not stream.abandoned:
        match await link.receive():
            case CommandReply() as reply:
                return reply
            case (int(kind), bytes(data)) if kind in _OUTPUTS:
                await _event(stream, "data", {_OUTPUTS[kind]: base64.b64encode(data).decode()})
            case _:
                raise malformed()
        # Frames that are already buffered would otherwise hold the loop.
        await asyncio.sleep(0)
    return None


class Commands:
    def __init__(self, context: Context) -> None:
        self._gate = context.gate
        self._guests = context.guests
        self._get = context.get
        self._record = context.record
        self._record_past = context.record_past
        self._exits = ExitRecorder(context)
        context.guests.on_links_lost = self._exits.start_collector

    def routes(self) -> list[web.RouteDef]:
        calls = {
            "Start": self.start,
            "Connect": self.connect,
            "List": self.listing,
            "SendInput": self.send_input,
            "StreamInput": self.stream_input,
            "Update": self.update,
            "CloseStdin": self.close_stdin,
            "SendSignal": self.send_signal,
        }
        rpcs = (web.post(f"/process.Process/{name}", call) for name, call in calls.items())
        return [*rpcs, web.get("/health", self.health)]

    async def start(self, request: web.Request) -> web.StreamResponse:
        grant = self._gate.grant(request)

        async def produce(stream: Stream) -> None:
            start, seconds = parse(messages.Start, await stream.request()), stream.seconds()
            # The caller's timeout includes any wait for a resume or for the recorder.
            deadline = seconds and time.monotonic() + seconds
            async with self._guests.link(grant) as link:
                await self._run(link, stream, start, routing.user(request), deadline)

        return await respond(request, produce, _KEEPALIVE)

    async def _run(
        self, link: Link, stream: Stream, start: messages.Start, user: str, deadline: float | None
    ) -> None:
        command, command_id = start.process, secrets.token_hex(8)
        argv = [command.cmd, *command.args]
        what = {"argv": argv, "user": user, "cwd": command.cwd, "command_id": command_id}
        await self._record(link, "command.start", **what, env=sorted(command.envs))
        streams = {"stdin": start.stdin, "size": start.pty and start.pty.rows_and_columns}
        request = {**what, **streams, "env": command.envs, "tag": start.tag}
        try:
            started = await _launch(link, stream, request, deadline)
        except CallError as error:
            # If a pause cut the link and the command did start, a collector adds its exit.
            await self._record_past(link, "command.end", command_id=command_id, error=error.code)
            raise
        pid, sandbox_id = _get_pid(started), link.grant.sandbox_id
        self._exits.add_command(sandbox_id, command_id)
        timer = asyncio.get_running_loop().call_later(
            COLLECTOR_DELAY_SECONDS, self._exits.start_collector, sandbox_id
        )
        try:
            result = await self._wait_for_result(link, stream, started, deadline)
            record = self._exits.record_exit(link, command_id, pid, result)
        except CallError as error:
            # The last release's agent does not return `command_id`, and keeps no exits.
            if started.command_id and await self._sandbox_exists(sandbox_id):
                self._exits.add_command(sandbox_id, command_id, error.code)
                self._exits.start_collector(sandbox_id)
            else:
                record = self._exits.record_end(link, command_id, pid=pid, error=error.code)
                await asyncio.wait([record], timeout=RECORD_WAIT_SECONDS)
            raise
        finally:
            timer.cancel()
        await asyncio.wait([record], timeout=RECORD_WAIT_SECONDS)
        if record.done():
            link.send_control_byte(wire.ACKNOWLEDGE)
        else:
            self._exits.start_collector(sandbox_id)
        if result.timed_out:
            raise _create_timeout_error()
        await _event(stream, "end", _end_event(result))

    async def _sandbox_exists(self, sandbox_id: str) -> bool:
        try:
            await self._get(sandbox_id)
        except CallError as error:
            return error.code != "not_found"
        return True

    async def _wait_for_result(
        self, link: Link, stream: Stream, started: CommandReply, deadline: float | None
    ) -> CommandReply:
        """Follow a command to its end, even after its caller has left."""
        if deadline is not None and started.command_id:
            deadline += TIMEOUT_GRACE_SECONDS
        try:
            async with asyncio.timeout(_get_remaining_seconds(deadline)):
                await _event(stream, "start", {"pid": started.pid})
                if (result := await _relay(link, stream)) is None:
                    link.mute()
                    result = await link.skip_output(None)
                return result
        except TimeoutError:
            link.close()
            # The agent's own timer is late by the duration of any snapshot.
            expire = {"op": "expire", "command_id": started.command_id}
            kill = {"op": "signal", "pid": started.pid, "signal": signal.SIGKILL}
            with contextlib.suppress(CallError):
                # A grant with no key does not resume a paused sandbox.
                grant = Grant(link.grant.sandbox_id, None)
                await self._guests.ask(grant, expire if started.command_id else kill)
            raise _create_timeout_error() from None

    async def connect(self, request: web.Request) -> web.StreamResponse:
        grant = self._gate.grant(request)

        async def produce(stream: Stream) -> None:
            select = parse(messages.Select, await stream.request())
            async with self._guests.link(grant) as link:
                stream.on_abandon = link.close
                link.send({"op": "connect", **select.process.model_dump()})
                await _event(stream, "start", {"pid": _get_pid(await link.reply())})
                if result := await _relay(link, stream):
                    await _event(stream, "end", _end_event(result))

        return await respond(request, produce, _KEEPALIVE)

    async def listing(self, request: web.Request) -> web.Response:
        reply = await self._guests.ask(self._gate.grant(request), {"op": "list"})
        processes = [
            {
                "pid": p.pid,
                "tag": p.tag or None,
                "config": {"cmd": p.argv[0], "args": p.argv[1:], "envs": p.env, "cwd": p.cwd},
            }
            for p in reply.processes
            if not p.tag.startswith(interpreter.TAG)
        ]
        return web.json_response({"processes": processes})

    async def send_input(self, request: web.Request) -> web.Response:
        grant = self._gate.grant(request)
        call = parse(messages.SendInput, await request.read())
        await self._feed(grant, call.process, call.input)
        return web.json_response({})

    async def stream_input(self, request: web.Request) -> web.StreamResponse:
        grant = self._gate.grant(request)

        async def produce(stream: Stream) -> None:
            process = messages.Selector()
            async for text in stream.messages():
                message = parse(messages.StreamInput, text)
                if message.start:
                    process = message.start.process
                if message.data:
                    await self._feed(grant, process, message.data.input)
            await stream.write({})

        return await respond(request, produce)

    async def _feed(self, grant: Grant, process: messages.Selector, data: messages.Input) -> None:
        async with self._guests.link(grant) as link:
            link.send({"op": "stdin", **process.model_dump()}, data.stdin or data.pty)
            await link.reply(INPUT_SECONDS)

    async def update(self, request: web.Request) -> web.Response:
        grant = self._gate.grant(request)
        call = parse(messages.Update, await request.read())
        resize = {"op": "resize", **call.process.model_dump(), "size": call.pty.rows_and_columns}
        await self._guests.ask(grant, resize)
        return web.json_response({})

    async def close_stdin(self, request: web.Request) -> web.Response:
        grant = self._gate.grant(request)
        call = parse(messages.Select, await request.read())
        await self._guests.ask(grant, {"op": "close_stdin", **call.process.model_dump()})
        return web.json_response({})

    async def send_signal(self, request: web.Request) -> web.Response:
        grant = self._gate.grant(request)
        call = parse(messages.SendSignal, await request.read())
        what = {**call.process.model_dump(), "signal": call.signal}
        async with self._guests.link(grant) as link:
            await self._record(link, "command.signal", **what)
            link.send({"op": "signal", **what})
            await link.reply()
        return web.json_response({})

    async def health(self, request: web.Request) -> web.Response:
        grant = self._gate.grant(request)
        try:
            if (await self._get(grant.sandbox_id)).paused:
                raise gone(grant.sandbox_id)
        except CallError as error:
            raise gone(grant.sandbox_id) if error.code == "not_found" else error from None
        return web.Response(status=204)
