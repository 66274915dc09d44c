"""The broker's two ends of HTTP/1.1: server to the guest, and client to the upstream."""

import time
from collections.abc import Callable
from http import HTTPStatus

from casemate.broker import caps, http1
from casemate.broker.messages import Body, Fields, Request, Response, Unanswered, has_body
from casemate.broker.stream import Stream

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Client1:
    """A guest's connection, which has one request at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.reader = http1.RequestReader(stream)
        self.body: Body = self.reader
        # Stands in until a request has been read.
        self.request = Request([], [], 0, "GET", "/", "1.1", keep_alive=False)
        # The last reply told the guest that the connection ends with it.
        self.closing = False
        self._head = b""
        self._chunked = False

    @property
    def buffered(self) -> bool:
        return self.reader.buffered

    def begin(self, status: int, phrase: bytes, fields: Fields, length: int | None) -> None:
        request = self.request
        self._chunked = (
            length is None and request.version == "1.1" and has_body(request.method, status)
        )
        framing = b"" if length is None else b"Content-Length: %d\r\n" % length
        if self._chunked:
            framing = http1.CHUNKED
        self.closing = not request.keep_alive or self.reader.trailers is None
        if self.closing:
            framing += b"Connection: close\r\n"
        phrase = phrase or _PHRASES.get(status, b"")
        self._head = http1.response_head(status, phrase, fields, framing)

    async def inform(self, status: int, phrase: bytes, fields: Fields) -> None:
        if self.request.version == "1.1":
            await self.stream.write(http1.response_head(status, phrase, fields))

    async def send(self, data: bytes, trailers: Fields | None) -> None:
        head, self._head = self._head, b""
        if data := head + (http1.chunks(data, trailers) if self._chunked else data):
            await self.stream.write(data)

    def abandoned(self, since: float, pacing: bool) -> bool:
        return self.stream.lost or self.is_silent_after_eof(since, pacing, caps.IDLE_TIME)

    def is_silent_after_eof(self, since: float, pacing: bool, timeout: float) -> bool:
        """TCP does not tell a half-close from a close, so the guest may still be reading."""
        stream = self.stream
        if not stream.ended or stream.blocked or pacing:
            return False
        return time.monotonic() - max(stream.last_write, since) > timeout

    @property
    def deadline(self) -> float | None:
        return self.reader.deadline


class Call1:
    """A connection to an upstream, which has one request at a time."""

    def __init__(self, stream: Stream, keep: Callable[["Call1"], None]) -> None:
        self.stream = stream
        self.body = http1.ResponseReader(stream)
        self._keep = keep
        self._method = ""
        self._head = b""
        self._chunked = self._sent = self._answered = False

    def begin(self, method: str, target: str, fields: Fields, length: int | None) -> None:
        if self._method == "HEAD":
            self.body = http1.ResponseReader(self.stream)
        self._method, self._chunked = method, length is None
        self._head = http1.request_head(method, target, fields, length)

    async def send(self, data: bytes, trailers: Fields | None) -> None:
        head, self._head = self._head, b""
        if data := head + (http1.chunks(data, trailers) if self._chunked else data):
            await self.stream.write(data)
        self._sent = trailers is not None

    async def response(self) -> Response:
        try:
            response = await self.body.response(self._method)
        except OSError:
            if not self.body.idle:
                raise
            response = None
        if response is None:
            raise Unanswered
        self._answered = response.status >= 200
        return response

    def close(self) -> None:
        reader = self.body
        whole = self._sent and self._answered and reader.trailers is not None
        self._sent = self._answered = False
        if whole and reader.keep_alive and reader.idle and self.stream.quiet:
            self._keep(self)
        else:
            self.stream.abort()
