"""E2B's filesystem service: everything about files but their contents."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, Any

import orjson
from aiohttp import web
from pydantic import AfterValidator, BaseModel, Field
from pydantic.alias_generators import to_camel

from casemate.api import routing
from casemate.api.context import Context
from casemate.api.errors import parse
from casemate.api.guests import Link, malformed
from casemate.api.messages import Word
from casemate.api.replies import Change, Entry, Reply
from casemate.api.stream import Stream, respond

# Removing or listing a large tree is slow.
TREE_SECONDS = 600
MAX_ITEMS = 100_000
_LAST_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Request(BaseModel, extra="forbid", alias_generator=to_camel):
    pass


class _Path(_Request):
    path: Word = ""


class _Move(_Request):
    path: Word = Field(alias="source")
    destination: Word


class _List(_Path):
    # Zero is protobuf's unset value.
    depth: Annotated[int, Field(ge=0), AfterValidator(lambda depth: depth or 1)] = 1


class _Watch(_Path):
    recursive: bool = False
    include_entry: bool = False
    # A guest has no network mounts.
    allow_network_mounts: bool = False


class _Watcher(_Request):
    watcher: str = Field(alias="watcherId", max_length=64)


def entry_info(entry: Entry | None) -> dict[str, Any]:
    if entry is None:
        raise malformed()
    modified = datetime.fromtimestamp(min(max(entry.modified, 0), _LAST_TIME), UTC)
    return {
        **entry.model_dump(include={"path", "mode", "permissions", "owner", "group", "metadata"}),
        "name": entry.path.rpartition("/")[2],
        "type": f"FILE_TYPE_{entry.type.upper()}",
        "size": str(entry.size),
        "modifiedTime": modified.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        **({} if entry.target is None else {"symlinkTarget": entry.target}),
    }


def _event(change: Change) -> dict[str, Any]:
    entry = {"entry": entry_info(change.entry)} if change.entry else {}
    return {"name": change.name, "type": f"EVENT_TYPE_{change.type.upper()}", **entry}


async def _answer(link: Link) -> bytes:
    """Each part is encoded as it comes, since models take many times the room."""
    entries: list[bytes] = []
    events: list[bytes] = []
    async for reply in link.parts(TREE_SECONDS):
        entries += (orjson.dumps(entry_info(entry)) for entry in reply.entries)
        events += (orjson.dumps(_event(change)) for change in reply.events)
        if len(entries) + len(events) > MAX_ITEMS:
            raise malformed()
    fields = {
        "entry": reply.entry and entry_info(reply.entry),
        "entries": [orjson.Fragment(entry) for entry in entries],
        "events": [orjson.Fragment(event) for event in events],
        "watcherId": reply.watcher,
    }
    return orjson.dumps({name: value for name, value in fields.items() if value})


# Each call's request, the agent's name for it, and the audit event of one that changes files.
_CALLS: dict[str, tuple[type[_Request], str, str | None]] = {
    "Stat": (_Path, "stat", None),
    "MakeDir": (_Path, "make_dir", "api.file.mkdir"),
    "Move": (_Move, "move", "api.file.move"),
    "ListDir": (_List, "list_dir", None),
    "Remove": (_Path, "remove", "api.file.remove"),
    "CreateWatcher": (_Watch, "new_watcher", None),
    "GetWatcherEvents": (_Watcher, "events", None),
    "RemoveWatcher": (_Watcher, "end_watcher", None),
}


class Filesystem:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/filesystem.Filesystem/WatchDir", self.watch),
            web.post(f"/filesystem.Filesystem/{{call:{'|'.join(_CALLS)}}}", self.unary),
        ]

    async def unary(self, request: web.Request) -> web.Response:
        grant = self._context.gate.grant(request)
        model, op, event = _CALLS[request.match_info["call"]]
        what = {**parse(model, await request.read()).model_dump(), "user": routing.user(request)}
        async with self._context.guests.link(grant) as link:
            if event:
                await self._context.record(link, event, **what)
            link.send({"op": op, **what})
            return web.Response(body=await _answer(link), content_type="application/json")

    async def watch(self, request: web.Request) -> web.StreamResponse:
        grant = self._context.gate.grant(request)

        async def produce(stream: Stream) -> None:
            what = parse(_Watch, await stream.request()).model_dump()
            async with self._context.guests.link(grant) as link:
                stream.on_abandon = link.close
                link.send({"op": "watch", **what, "user": routing.user(request)})
                await link.reply(TREE_SECONDS)
                await stream.write({"start": {}})
                while isinstance(reply := await link.receive(), Reply):
                    for change in reply.events:
                        await stream.write({"filesystem": _event(change)})
                    await asyncio.sleep(0)
                raise malformed()

        return await respond(request, produce, keepalive={"keepalive": {}})
