"""Checks Git LFS batch requests, and keeps the token of a `verify` action on the host.

See docs/api/batch.md and docs/api/basic-transfers.md in git-lfs/git-lfs.
"""

import base64
import re
import secrets
from typing import Any

import orjson
from nacl.exceptions import CryptoError
from nacl.secret import Aead

from casemate.broker.collector import Collector, Fetch
from casemate.broker.json_text import parse_json
from casemate.broker.messages import Body, Fields, Refusal, Request, Response
from casemate.broker.outgoing import Outgoing
from casemate.broker.rulebook import Site
from casemate.broker.sandbox import Flow
from casemate.broker.scrub import decoded
from casemate.policy.egress import endpoint
from casemate.policy.github import LFS_BATCH_ROUTE, LFS_VERIFY_ROUTE, push_refusal
from casemate.policy.issuers import split_url
from casemate.policy.problems import show

# git-lfs sends 100 objects in a batch, which take 10 KiB in a request and 150 KiB in a response.
MAX_BATCH_BYTES = 4 << 20
_MEDIA_TYPE = b"application/vnd.git-lfs+json"
_BATCH_KEYS = frozenset({"operation", "transfers", "ref", "objects", "hash_algo"})
_HEADER_LINE = re.compile(r"[A-Za-z0-9-]+: [ -~]*")
_TICKET_SCHEME = "Casemate "
# A ticket is a `verify` action, encrypted for one sandbox. It ends with this process.
_TICKET_CIPHER = Aead(secrets.token_bytes(Aead.KEY_SIZE))


class LfsRefusal(Refusal):
    """A refusal in the format whose message git-lfs prints."""

    def page(self) -> tuple[int, Fields, bytes]:
        body = orjson.dumps({"message": f"casemate: {self}"})
        return self.status, [(b"Content-Type", _MEDIA_TYPE)], body


async def _read_body(out: Outgoing) -> None:
    if len(await out.read(MAX_BATCH_BYTES + 1)) > MAX_BATCH_BYTES:
        raise LfsRefusal(413, f"the LFS request exceeds {MAX_BATCH_BYTES} bytes")


def _normalize_batch(out: Outgoing) -> tuple[str, str]:
    """Serialize the body again, and return its `operation` and `ref.name`."""
    try:
        batch = parse_json(out.start)
        out.replace_json(batch)
    except (ValueError, TypeError):
        raise LfsRefusal(400, "the LFS batch is not valid JSON") from None
    out.drop(b"content-type")
    out.fields.append((b"Content-Type", _MEDIA_TYPE))
    # Some servers match keys in any case, so an unknown key could override a checked one.
    if not isinstance(batch, dict) or not batch.keys() <= _BATCH_KEYS:
        raise LfsRefusal(400, f"an LFS batch takes only the keys {', '.join(sorted(_BATCH_KEYS))}")
    if (operation := batch.get("operation")) not in ("download", "upload"):
        raise LfsRefusal(400, "the LFS batch's `operation` must be download or upload")
    match batch.get("ref") or {"name": ""}:
        case {"name": str(ref), **other_keys} if not other_keys:
            return operation, ref
    raise LfsRefusal(400, "the LFS batch's `ref` must have only a string `name`")


async def check_batch(out: Outgoing, flow: Flow) -> None:
    """Allow a download, and an upload for a branch that the credential may push."""
    if "?" in out.target:
        raise LfsRefusal(400, "an LFS batch takes no query, which could override its `operation`")
    await _read_body(out)
    operation, ref = await out.sandbox.turns.heavy(_normalize_batch, out)
    if operation == "download":
        return
    # The policy may have changed while the body was read.
    decision = flow.permit.decision
    if decision.read_only:
        raise LfsRefusal(403, f"{decision.read_only}, and an LFS upload is a write")
    if not decision.credential:
        raise LfsRefusal(403, "an LFS upload needs the repository in a credential's `repositories`")
    credential = flow.permit.rulebook.tenant.credentials[decision.credential]
    if reason := push_refusal(credential, ref):
        raise LfsRefusal(403, f"{reason}: the LFS upload's `ref` is {show(ref)}")
    out.watcher = UploadBatchResponse(out)


def _get_sandbox_id(out: Outgoing) -> bytes:
    return str(out.sandbox.ledger.common["sandbox"]).encode()


class UploadBatchResponse:
    """Replaces each `verify` action with a ticket, as its token is valid for the whole repository.

    An `upload` action stays: its signature is valid for one object's content.
    """

    needs_complete_body = True

    _body: Body
    # The head is held until the body is valid, so that a refusal can replace it.
    ready = True

    def __init__(self, out: Outgoing) -> None:
        self.trailers: Fields | None = None
        self._out = out

    def watch(self, response: Response, body: Body) -> Body:
        if not 200 <= response.status < 300:
            return body
        self._body = decoded(response, body, self._out.sandbox.turns)
        response.length = None
        return self

    def close(self, *, sent: bool) -> None:
        pass

    async def read(self) -> bytes:
        data = bytearray()
        while True:
            self._out.hold(len(piece := await self._body.read()))
            data += piece
            if len(data) > MAX_BATCH_BYTES:
                raise LfsRefusal(502, f"the LFS batch response exceeds {MAX_BATCH_BYTES} bytes")
            if self._body.trailers is not None:
                self.trailers = []
                return await self._out.sandbox.turns.heavy(self._replace_verify_actions, data)

    def _replace_verify_actions(self, data: bytearray) -> bytes:
        try:
            batch = parse_json(data)
            for entry in batch["objects"]:
                if action := (entry.get("actions") or {}).get("verify"):
                    action |= self._build_ticket_action(entry, action)
            return orjson.dumps(batch)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise LfsRefusal(502, "the upstream's LFS batch response is malformed") from None

    def _build_ticket_action(self, entry: dict[str, Any], action: dict[str, Any]) -> dict[str, Any]:
        out, headers = self._out, action.get("header") or {}
        if not all(_HEADER_LINE.fullmatch(name + ": " + value) for name, value in headers.items()):
            raise ValueError("a header of the `verify` action is invalid")
        body = {"oid": entry["oid"], "size": entry["size"]}
        content = orjson.dumps([*split_url(action["href"]), headers, body])
        ticket = base64.b64encode(_TICKET_CIPHER.encrypt(content, _get_sandbox_id(out))).decode()
        repository_path = "/".join(out.target.split("/")[: -len(LFS_BATCH_ROUTE.split("/"))])
        return {
            "href": f"{endpoint(*out.ask.site)}{repository_path}/{LFS_VERIFY_ROUTE}",
            "header": {"Authorization": _TICKET_SCHEME + ticket},
        }


async def verify_upload(out: Outgoing, fetch: Fetch) -> None:
    """Send the `verify` request that the guest's ticket holds, and answer with its outcome."""
    await _read_body(out)
    ticket = out.request.get(b"authorization").removeprefix(_TICKET_SCHEME.encode())
    try:
        content = _TICKET_CIPHER.decrypt(base64.b64decode(ticket), _get_sandbox_id(out))
    except (ValueError, CryptoError):
        raise LfsRefusal(403, "the LFS verify ticket is invalid or expired; push again") from None
    host, port, target, headers, body = orjson.loads(content)
    site, body = Site("https", host, port), orjson.dumps(body)
    values = {
        b"user-agent": out.request.get(b"user-agent") or b"casemate",
        b"accept": _MEDIA_TYPE,
        **{name.lower().encode(): value.encode() for name, value in headers.items()},
        b"content-type": _MEDIA_TYPE,
        b"host": endpoint(*site).partition("//")[2].encode(),
    }
    request = Request(list(values.items()), list(values), len(body), "POST", target, "1.1")
    await fetch(reply := Collector(out, body), site, request)
    if not 200 <= (status := reply.response.status) < 300:
        # Only the broker's own text is passed on, since the upstream's could repeat the token.
        is_denial = reply.response.get(b"server") == b"casemate"
        detail = reply.data.decode(errors="replace").strip() if is_denial else f"status {status}"
        raise LfsRefusal(403 if status == 403 else 502, f"LFS verify on {host} failed: {detail}")
    out.client.begin(200, b"OK", [(b"Content-Type", _MEDIA_TYPE)], 2)
    await out.client.send(b"{}", [])
