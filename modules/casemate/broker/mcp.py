"""The MCP gate, on the way out: each message is read whole, judged and written afresh."""

from typing import Any

import orjson

from casemate.broker import mcp_pins
from casemate.broker.collector import Fetch
from casemate.broker.json_text import parse_json
from casemate.broker.mcp_replies import KEYS, Replies, error
from casemate.broker.messages import Fields, Refusal, fold
from casemate.broker.outgoing import Outgoing
from casemate.broker.sandbox import Flow
from casemate.broker.scrub import EVASIVE_FIELDS
from casemate.policy.mcp import CALL, UNPINNED, URI_METHODS

# By method, the parameter that policy checks.
_SUBJECT_KEYS = {CALL: "name"} | dict.fromkeys(URI_METHODS, "uri")


class Forbidden(Refusal):
    """As a JSON-RPC error, which a client shows to its model and outlives."""

    def __init__(self, id_: object, reason: str) -> None:
        super().__init__(403, reason)
        self._id = id_

    def page(self) -> tuple[int, Fields, bytes]:
        status = self.status if self._id is None else 200
        body = orjson.dumps(error(self._id, str(self)))
        return status, [(b"Content-Type", b"application/json")], body


def _read(out: Outgoing) -> tuple[dict[str, Any], str | None, str]:
    """Return the message, its method unless it is a response, and the tool or URI that it names."""
    try:
        message = parse_json(out.start)
        out.replace_json(message)
    except (ValueError, TypeError):
        message = None
    if isinstance(message, dict) and message.keys() <= KEYS:
        match message:
            case {"method": str(method)} if method not in _SUBJECT_KEYS:
                return message, method, ""
            case {"method": str(method), "params": dict(params)}:
                key = _SUBJECT_KEYS[method]
                # Some servers read keys in any case, so `Name` could stand for `name`.
                is_unique = sum(each.casefold() == key for each in params) == 1
                if is_unique and isinstance(subject := params.get(key), str):
                    return message, method, subject
            case _ if message.keys().isdisjoint(("method", "params")):
                return message, None, ""
    raise Refusal(400, "an MCP server takes one plain JSON-RPC message at a time")


async def check(out: Outgoing, flow: Flow, facts: dict[str, Any], fetch: Fetch) -> None:
    if await out.read_all("judged") and out.ask.method != "POST":
        raise Refusal(400, "only a POST takes a message to an MCP server")
    if out.ask.method == "POST":
        message, method, subject = await out.sandbox.turns.heavy(_read, out)
        tool = subject if method == CALL else ""
        if method is not None:
            facts |= {"rpc": method[:200]} | ({"tool": tool[:200]} if tool else {})
            # Parsed, the arguments take many times their size, so they do not wait.
            id_, params = message.get("id"), mcp_pins.envelope(message) if tool else {}
            del message
            if reason := await _refusal(out, flow, (method, subject), params, fetch):
                raise Forbidden(id_, reason)
        _label(out, b"mcp-method", method)
        if tool:
            _label(out, b"mcp-name", tool)
    out.drop(*EVASIVE_FIELDS)
    out.fields.append((b"Accept-Encoding", b"identity"))
    out.watcher = Replies(out, flow, facts.get("tool"))


async def _refusal(
    out: Outgoing, flow: Flow, rpc: tuple[str, str], params: dict[str, Any], fetch: Fetch
) -> str | None:
    # The flow has the policy as it is now, after the wait for the body.
    decision, flow.rpc, (method, tool) = flow.permit.decision, rpc, rpc
    gate = decision.mcp
    assert gate
    if (reason := gate.refusal(method, tool, decision.read_only)) or method != CALL:
        return reason
    if gate.tools[tool] != UNPINNED:
        reason = await mcp_pins.doubt(out, tool, params, fetch)
        if not reason:
            return None
    seen = out.sandbox.tools.get((out.ask.site, tool))
    return (seen and seen.objection(gate, tool)) or reason


def _label(out: Outgoing, name: bytes, value: str | None) -> None:
    """A gateway may route on these fields, so they say what was judged."""
    if any(fold(key) == name for key, _ in out.fields):
        out.drop(name)
        if value:
            out.fields.append((name, value.encode()))
