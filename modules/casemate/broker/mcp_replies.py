"""The MCP gate, on the way back. Every message is sifted, whichever request it comes with."""

import contextlib
import hashlib
from typing import Any

import orjson

from casemate.broker import caps, injection
from casemate.broker.events import EventReader
from casemate.broker.json_text import parse_json
from casemate.broker.messages import Body, Fields, Refusal, Response, has_body
from casemate.broker.outgoing import Outgoing
from casemate.broker.sandbox import Flow
from casemate.broker.scrub import decoded
from casemate.policy.mcp import UNPINNED, Listed, Mcp

KEYS = frozenset({"jsonrpc", "id", "method", "params", "result", "error"})
# In the range that JSON-RPC leaves to applications.
_REFUSED = -31403


def error(id_: object, reason: str) -> dict[str, Any]:
    return {
        "jsonrpc": "2.0",
        "id": id_,
        "error": {"code": _REFUSED, "message": f"casemate: {reason}"},
    }


def pin_of(tool: dict[str, Any]) -> str:
    return "sha256:" + hashlib.sha256(orjson.dumps(tool, option=orjson.OPT_SORT_KEYS)).hexdigest()


def compute_pin(tool: dict[str, Any], expected_pin: str) -> str:
    """Return the pin of `tool`, or `expected_pin` if that is its pin with numbers rounded.

    Earlier releases rounded numbers to 64 bits before they computed a pin.
    """
    pin = pin_of(tool)
    if expected_pin not in (pin, UNPINNED):
        with contextlib.suppress(ValueError):
            if pin_of(orjson.loads(orjson.dumps(tool))) == expected_pin:
                return expected_pin
    return pin


def _parse(text: bytes | bytearray) -> dict[str, Any] | None:
    try:
        message = parse_json(text)
        # It reads deeper nesting than it writes.
        orjson.dumps(message)
        return {key: value for key, value in message.items() if key in KEYS}
    except (ValueError, TypeError, AttributeError):
        return None


class Replies:
    needs_complete_body = True
    _body: Body
    ready = False

    def __init__(self, out: Outgoing, flow: Flow, tool: str | None) -> None:
        self.trailers: Fields | None = None
        self._out = out
        self._flow = flow
        self._facts = {"host": out.ask.site.host, "port": out.ask.site.port, "tool": tool}
        self._turns = out.sandbox.turns
        self._events: EventReader | None = None
        # The request's body is in memory until the reply ends.
        self._held = out.held

    @property
    def _gate(self) -> Mcp:
        assert self._flow.permit.decision.mcp
        return self._flow.permit.decision.mcp

    def watch(self, response: Response, body: Body) -> Body:
        if not has_body(self._out.ask.method, response.status) or response.length == 0:
            return body
        self._body = decoded(response, body, self._turns)
        kind = b"application/json"
        if response.get(b"content-type").lower().startswith(b"text/event-stream"):
            self._events, kind = EventReader(), b"text/event-stream"
        response.length = None
        response.drop(b"content-type")
        response.fields.append((b"Content-Type", kind))
        response.names.append(b"content-type")
        return self

    def close(self, *, sent: bool) -> None:
        pass

    async def read(self) -> bytes:
        kept = bytearray()
        while True:
            self._out.hold(len(piece := await self._body.read()))
            ended, passed = self._body.trailers is not None, b""
            if self._events:
                passed = await self._sift_events(self._events, piece)
            else:
                kept += piece
            if (self._events.pending if self._events else len(kept)) > caps.BODY_BYTES:
                raise Refusal(502, f"the MCP server sent a message of over {caps.BODY_BYTES} bytes")
            if ended:
                passed = passed if self._events else await self._sift(kept)
                self.trailers = []
            if passed or ended:
                return passed

    async def _sift_events(self, reader: EventReader, piece: bytes) -> bytes:
        events = await self._turns.heavy(reader.feed, piece)
        for event in events:
            if event.data:
                event.data = bytearray(await self._sift(event.data)) or None
        self._out.release(keep=self._held)
        self._out.hold(reader.pending)
        return await self._turns.heavy(lambda: b"".join(event.write() for event in events))

    async def _sift(self, text: bytes | bytearray) -> bytes:
        """What is not a message is left out, since it could not be judged."""
        if not (message := await self._turns.heavy(_parse, text)):
            return b""
        result, tools = message.get("result"), None
        if isinstance(result, dict):
            # Some clients read keys in any case.
            tools = result.get("tools")
            for key in [key for key in result if key.casefold() == "tools"]:
                del result[key]
        if threat := await self._scan(message):
            blocked = self._gate.scan == "block"
            await self._record(f"the server's message is flagged: {threat}", blocked, threat=threat)
            if blocked:
                reason = f"the server's reply is withheld as possible prompt injection: {threat}"
                return (
                    b"" if "method" in message else orjson.dumps(error(message.get("id"), reason))
                )
        if isinstance(result, dict) and isinstance(tools, list):
            result["tools"] = await self._sift_tools(tools)
        return await self._turns.heavy(orjson.dumps, message)

    async def _scan(self, value: object) -> str | None:
        return None if self._gate.scan == "none" else await injection.scan(value, self._turns)

    async def _sift_tools(self, tools: list[Any]) -> list[Any]:
        known, site, passed = self._out.sandbox.tools, self._out.ask.site, []
        for tool in tools:
            await self._turns.take()
            name = tool.get("name") if isinstance(tool, dict) else None
            if not (isinstance(name, str) and name in self._gate.tools):
                continue
            pin, seen = compute_pin(tool, self._gate.tools[name]), known.get((site, name))
            if not (seen and seen.pin == pin == self._gate.tools[name]):
                seen = Listed(pin, await self._scan(tool))
            reason = seen.objection(self._gate, name)
            if known.get((site, name)) != seen:
                facts = {"tool": name, **seen._asdict(), "definition": orjson.dumps(tool).decode()}
                await self._record(reason or "the tool is listed", bool(reason), **facts)
                known[site, name] = seen
            if not reason:
                passed.append(tool)
        return passed

    async def _record(self, reason: str, withheld: bool, **facts: Any) -> None:
        ledger, facts = self._out.sandbox.ledger, {**self._facts, **facts, "reason": reason}
        if withheld:
            await ledger.deny("net.mcp", **facts)
        else:
            await ledger.allow("net.mcp", facts, {})
