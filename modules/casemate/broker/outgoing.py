"""An allowed request, while it is made ready for the upstream."""

from dataclasses import dataclass
from typing import Protocol

import orjson

from casemate.broker import caps
from casemate.broker.messages import Body, Client, Fields, Refusal, Request, Response, passable
from casemate.broker.rulebook import Ask
from casemate.broker.sandbox import Sandbox

# These describe the bytes that the guest sent, and are wrong for any others.
_BODY_FIELDS = (
    *(b"content-digest", b"content-encoding", b"content-md5", b"content-type", b"digest"),
    *(b"repr-digest", b"x-amz-content-sha256"),
)


class Watcher(Protocol):
    # Such a watcher gets the decoded body, and its request goes upstream with no Range.
    needs_complete_body: bool

    def watch(self, response: Response, body: Body) -> Body:
        """The body to pass on. It may change the head."""

    def close(self, *, sent: bool) -> None:
        """The exchange is over. `sent` is whether the upstream may have acted on it."""


@dataclass(slots=True)
class Outgoing:
    sandbox: Sandbox
    client: Client
    # As the guest sent it, and as policy read it.
    request: Request
    ask: Ask
    # As the upstream will get it. Host is the first field.
    target: str
    fields: Fields
    length: int | None
    # The start of the body, which has been read, and whether it is all of it.
    start: bytes
    whole: bool
    watcher: Watcher | None = None
    # Its share of `caps.HELD_BYTES`.
    held: int = 0

    def drop(self, *names: bytes) -> None:
        self.fields = passable(self.fields, frozenset(names))

    def replace_json(self, value: object) -> None:
        """Write the body afresh, so that a repeated key cannot be read two ways."""
        self.start = orjson.dumps(value)
        self.length = len(self.start)
        self.drop(*_BODY_FIELDS)
        self.fields.append((b"Content-Type", b"application/json"))

    def hold(self, size: int) -> None:
        if self.sandbox.held + size > caps.HELD_BYTES:
            raise Refusal(503, f"the broker holds {caps.HELD_BYTES} bytes for this sandbox already")
        self.held += size
        self.sandbox.held += size

    def release(self, keep: int = 0) -> None:
        self.sandbox.held -= self.held - keep
        self.held = keep

    async def read(self, size: int) -> bytes:
        """The body's first `size` bytes or more, unless it ends sooner."""
        if b"100-continue" in self.request.tokens(b"expect"):
            self.drop(b"expect")
            self.request.drop(b"expect")
            await self.client.inform(100, b"Continue", [])
        body, data = self.client.body, bytearray(self.start)
        while len(data) < size and not self.whole:
            try:
                piece = await body.read()
            except OSError:
                raise Refusal(400, "the sandbox cut its request short") from None
            self.hold(len(piece))
            data += piece
            self.whole = body.trailers is not None
        self.start = bytes(data)
        return self.start

    async def read_all(self, purpose: str) -> bytes:
        if (self.length or 0) <= caps.BODY_BYTES:
            await self.read(caps.BODY_BYTES + 1)
        if not self.whole or len(self.start) > caps.BODY_BYTES:
            raise Refusal(413, f"a body over {caps.BODY_BYTES} bytes cannot be {purpose}")
        self.length = len(self.start)
        return self.start
