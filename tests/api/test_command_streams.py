"""The order of a stream's messages, and the bounds on exits that an agent reports."""

import asyncio
import contextlib
import json
from unittest.mock import Mock

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from casemate.api import stream
from casemate.api.exits import ExitRecorder
from casemate.api.guests import Link
from casemate.guest import wire


async def test_no_keepalive_precedes_the_start_event(monkeypatch):
    monkeypatch.setattr(stream, "KEEPALIVE_SECONDS", 0.001)

    async def produce(reply):
        await asyncio.sleep(0.02)
        await reply.write({"start": {}})
        await asyncio.Future()

    async def handle(request):
        return await stream.respond(request, produce, {"keepalive": {}})

    app = web.Application()
    app.router.add_post("/", handle)
    async with TestClient(TestServer(app)) as client, client.post("/") as response:
        messages = [json.loads((await wire.read_frame(response.content))[1]) for _ in range(2)]
    assert messages == [{"start": {}}, {"keepalive": {}}]


def create_recorder(command_numbers):
    """Return a recorder whose agent reports an exit for each number, and its records."""

    @contextlib.asynccontextmanager
    async def open_link(grant):
        number, reader = next(command_numbers, None), asyncio.StreamReader()
        result = {} if number is None else {"command_id": f"{number:016x}", "pid": 2, "status": 0}
        reader.feed_data(wire.json_frame(result))
        yield Link(grant, None, reader, writer)

    def submit_record(link, event, **fields):
        records.append(fields)
        return asyncio.create_task(asyncio.sleep(0))

    records, writer, context = [], Mock(), Mock(submit_record=submit_record)
    context.guests.link = open_link
    return ExitRecorder(context), records


async def test_exit_that_is_reported_twice_is_recorded_once():
    recorder, records = create_recorder(iter([1, 2, 1, 2, 3]))
    await recorder.collect_exits("sandbox1")
    assert len(records) == 3


async def test_exits_from_one_agent_are_bounded():
    recorder, records = create_recorder(iter(range(4 * wire.MAX_EXIT_COUNT)))
    for _ in range(3):
        await recorder.collect_exits("sandbox1")
    assert len(records) == wire.MAX_EXIT_COUNT and all(each["unverified"] for each in records)


async def test_agent_cannot_hide_a_timeout_or_withhold_an_end():
    recorder, records = create_recorder(iter([1]))
    for number, error in enumerate(["deadline_exceeded", "unavailable", None], start=1):
        recorder.add_command("sandbox1", f"{number:016x}", error)
    await recorder.collect_exits("sandbox1")
    assert [each["error"] for each in records] == ["deadline_exceeded", "unavailable"]
    assert not any("unverified" in each for each in records)
