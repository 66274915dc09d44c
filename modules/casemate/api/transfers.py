"""Files' contents, in and out, in flat memory. A signed URL stands in for the token."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import re
import time
from collections.abc import AsyncIterator, Iterator
from itertools import chain, product
from typing import Any
from urllib.parse import parse_qsl

from aiohttp import web

from casemate.api import bodies, multipart, peers, relay, routing
from casemate.api.auth import Grant
from casemate.api.context import Context
from casemate.api.filesystem import entry_info
from casemate.api.replies import Reply
from casemate.guest import wire
from casemate.guest.contract import DEFAULT_USER
from casemate.runtime.ipc import CallError

MAX_FILES = 10_000
MAX_SEARCHES = 256
# envd's limits. A key is the name of an extended attribute, less its prefix.
MAX_METADATA_KEY_BYTES, MAX_METADATA_BYTES = 246, 4096
_SIGNED = "/peer/signed"
_METADATA = "x-metadata-"
# A guest's file must never act as a page of the api's origin.
_INERT = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


def _signature(request: web.Request, token: str) -> bytes:
    """As the SDK computes it."""
    query, operation = request.query, "write" if request.method == "POST" else "read"
    parts = [_get_path(request), operation, query.get("username", ""), token]
    signed = ":".join([*parts, *query.getall("signature_expiration", [])[:1]])
    digest = hashlib.sha256(signed.encode(errors="surrogateescape")).digest()
    return b"v1_" + base64.b64encode(digest).rstrip(b"=")


def _get_path(request: web.Request) -> str:
    """Return the `path` parameter. `request.query` would replace bytes that are not UTF-8."""
    parameters = parse_qsl(
        request.rel_url.raw_query_string, keep_blank_values=True, errors="surrogateescape"
    )
    return next((value for name, value in parameters if name == "path"), "")


def _parse_metadata(request: web.Request) -> dict[str, str]:
    metadata = {
        name.lower().removeprefix(_METADATA): value
        for name, value in request.headers.items()
        if name.lower().startswith(_METADATA) and len(name) > len(_METADATA)
    }
    text = "".join(chain(*metadata.items()))
    if not (text.isascii() and text.isprintable()):
        reason = "keys and values must be printable ASCII"
    elif any(len(key) > MAX_METADATA_KEY_BYTES for key in metadata):
        reason = f"a key exceeds {MAX_METADATA_KEY_BYTES} bytes"
    elif len(text) > MAX_METADATA_BYTES:
        reason = f"total size {len(text)} exceeds {MAX_METADATA_BYTES} bytes"
    else:
        return metadata
    raise CallError("invalid_argument", f"invalid metadata: {reason}")


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._searching = asyncio.Lock()
        self._searches = 0

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/files", self.read, allow_head=False), web.post("/files", self.write)]

    def peer_routes(self) -> list[web.RouteDef]:
        return [web.get(_SIGNED, self._is_here), web.post(_SIGNED, self._is_here)]

    async def _is_here(self, request: web.Request) -> web.Response:
        found = "signature" in request.query and await self._search(request)
        return web.json_response(bool(found))

    async def _elsewhere(self, request: web.Request) -> web.StreamResponse | None:
        """The reply of another host, if a signed URL that names no sandbox is for one there."""
        if "signature" not in request.query or routing.target(request) or peers.hops(request):
            return None
        with self._one_more_search():
            path = f"{_SIGNED}?{request.rel_url.raw_query_string}"
            answers, _ = await self._context.peers.ask_all(request, path, request.method)
        for answer in answers:
            if answer.body == b"true":
                return await self._context.peers.forward(request, answer.endpoint)
        return None

    @contextlib.contextmanager
    def _one_more_search(self) -> Iterator[None]:
        if self._searches >= MAX_SEARCHES:
            raise CallError("resource_exhausted", "too many signed URLs are being checked")
        self._searches += 1
        try:
            yield
        finally:
            self._searches -= 1

    async def _grant(self, request: web.Request) -> Grant:
        gate = self._context.gate
        if "signature" not in request.query:
            return gate.grant(request)
        named = routing.target(request)
        search = self._match(request, {named.sandbox_id: ""}) if named else self._search(request)
        grant = await search
        if grant is None:
            raise CallError("unauthenticated", "the signature opens no file")
        ends = request.query.get("signature_expiration")
        if ends and not (re.fullmatch("[0-9]{1,12}", ends) and int(ends) > time.time()):
            raise CallError("unauthenticated", "signature is already expired")
        return grant

    async def _search(self, request: web.Request) -> Grant | None:
        """The URL does not name its sandbox. Anyone can ask, so failing searches are slowed."""
        with self._one_more_search():
            async with self._searching:
                began = time.monotonic()
                actors = (await self._context.supervisor.call("reachable")).body["actors"]
                if (grant := await self._match(request, actors)) is None:
                    await asyncio.sleep(min(10 * (time.monotonic() - began), 2))
                return grant

    async def _match(self, request: web.Request, actors: dict[str, str]) -> Grant | None:
        """Any key may have got a token for any of these sandboxes, but it is mostly its maker's."""
        gate = self._context.gate
        given = request.query["signature"].encode(errors="surrogateescape")
        keys = gate.live_keys()
        makers = {key.actor: key for key in keys}
        likely = ((makers[actor], name) for name, actor in actors.items() if actor in makers)
        for tried, (key, sandbox_id) in enumerate(chain(likely, product(keys, actors)), 1):
            grant = Grant(sandbox_id, key)
            if hmac.compare_digest(given, _signature(request, gate.token(grant))):
                return grant
            if not tried % 256:
                await asyncio.sleep(0)
        return None

    async def read(self, request: web.Request) -> web.StreamResponse:
        if (answered := await self._elsewhere(request)) is not None:
            return answered
        what = {"path": _get_path(request), "user": _user(request)}
        async with self._context.guests.link(await self._grant(request)) as link:
            await self._context.record(link, "api.file.read", **what)
            link.send({"op": "read", **what})
            await link.reply()
            response = web.StreamResponse(headers=_INERT)
            await response.prepare(request)
            try:
                while not isinstance(received := await link.next(), Reply):
                    async with asyncio.timeout(relay.IDLE_SECONDS):
                        await response.write(received[1])
                    await asyncio.sleep(0)
            except (CallError, ConnectionError, TimeoutError):
                # A part of a file must not pass for the whole.
                if request.transport:
                    request.transport.abort()
        return response

    async def write(self, request: web.Request) -> web.StreamResponse:
        if (answered := await self._elsewhere(request)) is not None:
            return answered
        grant, path = await self._grant(request), _get_path(request)
        chunks = bodies.iterate_body(request)
        if request.content_type != "multipart/form-data":
            return web.json_response([await self._store(request, grant, path, chunks)])
        written: list[dict[str, Any]] = []
        max_file_count = 1 if path else MAX_FILES
        content_type = request.headers["Content-Type"]
        async for part in multipart.iterate_parts(content_type, chunks, decode_names=not path):
            if part.field_name != "file" and part.file_name is None:
                continue
            if len(written) >= max_file_count:
                message = f"the upload has too many files: the maximum is {max_file_count}"
                raise CallError("invalid_argument", message)
            written.append(await self._store(request, grant, path or part.file_name, part.chunks))
        return web.json_response(written)

    async def _store(
        self, request: web.Request, grant: Grant, path: str | None, chunks: AsyncIterator[bytes]
    ) -> dict[str, Any]:
        if not path:
            raise CallError("invalid_argument", "the upload has no path parameter or file name")
        what, metadata = {"path": path, "user": _user(request)}, _parse_metadata(request)
        # Opening the file truncates it, so an upload that fails in its first frame must not.
        frame = await _read_frame(chunks)
        async with self._context.guests.link(grant) as link:
            await self._context.record(link, "api.file.write", **what)
            link.send({"op": "write", **what, "metadata": metadata})
            await link.reply()
            while frame:
                await link.send_data(frame)
                frame = await _read_frame(chunks)
            await link.send_data(b"")
            info = entry_info((await link.reply()).entry)
        fields = ("name", "path", "metadata") if info["metadata"] else ("name", "path")
        return {name: info[name] for name in fields} | {"type": "file"}


async def _read_frame(chunks: AsyncIterator[bytes]) -> bytearray:
    """Few large frames cost a guest much less than many small ones. An empty one is the end."""
    frame = bytearray()
    while len(frame) < wire.PIECE and (chunk := await anext(chunks, None)) is not None:
        frame += chunk
    return frame


def _user(request: web.Request) -> str:
    return request.query.get("username") or DEFAULT_USER
