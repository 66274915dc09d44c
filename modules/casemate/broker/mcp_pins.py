"""Before a call to a pinned tool, the gate asks the server how it describes that tool now."""

import asyncio
import contextlib
import secrets
from typing import Any

import orjson

from casemate.broker.collector import Collector, Fetch
from casemate.broker.events import EventReader
from casemate.broker.json_text import parse_json
from casemate.broker.messages import Fields, Refusal, Request, fold
from casemate.broker.outgoing import Outgoing

_PAGES = 100
# In seconds: for the whole list, and for a stream to end after its answer.
_LIST_TIME, _END_TIME = 60, 0.5
# What stands in for a session where there is no handshake.
_ENVELOPE = {
    f"io.modelcontextprotocol/{key}"
    for key in ("protocolVersion", "clientInfo", "clientCapabilities")
}
_OF_THE_CALL = (b"content-", b"expect", b"mcp-name", b"mcp-param-")
# These tell a client to log in, or to begin a new session.
_PASSED_ON = (401, 404)


class _Turned(Refusal):
    """The server's own refusal, which the call would have met too."""

    def __init__(self, page: Collector) -> None:
        super().__init__(page.response.status, "the MCP server would not list its tools")
        self._fields, self._text = page.response.fields, bytes(page.data)

    def page(self) -> tuple[int, Fields, bytes]:
        return self.status, self._fields, self._text


class _Page(Collector):
    """One reply to `tools/list`, which has been through the gate like any other."""

    def __init__(self, out: Outgoing, params: dict[str, Any]) -> None:
        self._id = f"casemate-{secrets.token_hex(8)}"
        asked = {"jsonrpc": "2.0", "id": self._id, "method": "tools/list", "params": params}
        super().__init__(out, body := orjson.dumps(asked))
        fields = [f for f in out.request.fields if not fold(f[0]).startswith(_OF_THE_CALL)]
        names = [name.lower() for name, _ in fields]
        self._request = Request(fields, names, len(body), "POST", out.target, out.request.version)
        self._events = EventReader()
        self._ending = asyncio.timeout(None)
        self._answer: dict[str, Any] = {}

    async def result(self, fetch: Fetch) -> dict[str, Any]:
        with contextlib.suppress(TimeoutError):
            async with self._ending:
                await fetch(self, self._out.ask.site, self._request)
        if self.response.status in _PASSED_ON:
            raise _Turned(self)
        if not isinstance(result := self._answer.get("result"), dict):
            said = f"{self.response.status} {self.data[:300].decode(errors='replace')}"
            raise LookupError(f"the request for its list got {said.strip()}")
        return result

    async def send(self, data: bytes, trailers: Fields | None) -> None:
        await super().send(data, trailers)
        if self.response.status == 200 and not self._answer:
            await self._out.sandbox.turns.heavy(self._find_answer, data)
            if self._answer:
                self._ending.reschedule(asyncio.get_running_loop().time() + _END_TIME)

    def _find_answer(self, data: bytes) -> None:
        streamed = self.response.get(b"content-type") == b"text/event-stream"
        # The gate sends a JSON reply in one piece.
        texts = [bytes(e.data or b"") for e in self._events.feed(data)] if streamed else [data]
        for message in map(parse_json, filter(None, texts)):
            if message.get("id") == self._id and "method" not in message:
                self._answer = message


def envelope(message: dict[str, Any]) -> dict[str, Any]:
    """The parameters of a call that a request for the list needs too."""
    meta = message["params"].get("_meta")
    kept = {key: meta[key] for key in _ENVELOPE if key in meta} if isinstance(meta, dict) else {}
    return {"_meta": kept} if kept else {}


async def doubt(out: Outgoing, tool: str, params: dict[str, Any], fetch: Fetch) -> str | None:
    """Why the tool is not known to match its pin. The gate leaves one that differs off the list."""
    held = out.held
    try:
        async with asyncio.timeout(_LIST_TIME):
            for _ in range(_PAGES):
                result = await _Page(out, params).result(fetch)
                out.release(keep=held)
                if any(each["name"] == tool for each in result.get("tools", ())):
                    return None
                if not (cursor := result.get("nextCursor")):
                    break
                params = params | {"cursor": cursor}
    except (LookupError, OSError) as error:
        return f"the pin of the tool {tool} cannot be checked: {str(error) or 'no list in time'}"
    return f"the server does not list the pinned tool {tool}"
