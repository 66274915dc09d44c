"""Request bodies: content decoding, the size limit and the idle timeout.

aiohttp's own decoding is off, because the port proxy must forward a body unchanged.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from casemate.guest import wire
from casemate.runtime.ipc import CallError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_CHECKS_PER_TIMEOUT = 4


class BodyTimeoutError(CallError, TimeoutError):
    """Also a TimeoutError, on which aiohttp closes the connection without logging a traceback."""


class IdleTimer:
    """Fails reads of a request's body once the client has sent nothing for `timeout_seconds`."""

    def __init__(self, request: web.Request, timeout_seconds: float) -> None:
        self._request = request
        self._timeout_seconds = timeout_seconds
        self._byte_count = -1
        self._idle_check_count = 0
        self._handle: asyncio.TimerHandle | None = None
        self._check_progress()

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()

    def _check_progress(self) -> None:
        content, transport = self._request.content, self._request.transport
        if content.is_eof() or transport is None:
            return
        # Backpressure from a slow handler is not the client's idleness.
        is_idle = content.total_bytes == self._byte_count and transport.is_reading()
        self._idle_check_count = self._idle_check_count + 1 if is_idle else 0
        self._byte_count = content.total_bytes
        if self._idle_check_count < _CHECKS_PER_TIMEOUT:
            delay = self._timeout_seconds / _CHECKS_PER_TIMEOUT
            self._handle = asyncio.get_running_loop().call_later(delay, self._check_progress)
        else:
            message = f"no data of the request body arrived for {self._timeout_seconds:g} s"
            content.set_exception(BodyTimeoutError("request_timeout", message))


async def _decompress(chunks: AsyncIterator[bytes], window_bits: int) -> AsyncIterator[bytes]:
    decoder = zlib.decompressobj(window_bits)
    async for chunk in chunks:
        pending = chunk
        while pending:
            if decoder.eof:
                # A gzip stream may have several members.
                decoder = zlib.decompressobj(window_bits)
            yield decoder.decompress(pending, wire.PIECE)
            pending = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
            await asyncio.sleep(0)
    yield decoder.flush()
    if not decoder.eof:
        raise zlib.error("the compressed stream is truncated")


async def iterate_body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """Yield the decoded body in chunks of at most `wire.PIECE` bytes."""
    encoding = ", ".join(request.headers.getall("Content-Encoding", [])).lower()
    chunks: AsyncIterator[bytes] = request.content.iter_chunked(wire.PIECE)
    if request.body_exists and encoding not in ("", "identity"):
        if encoding not in _WINDOW_BITS:
            message = f"unsupported Content-Encoding {encoding[:100]!r}; use gzip or deflate"
            raise CallError("invalid_argument", message)
        chunks = _decompress(chunks, _WINDOW_BITS[encoding])
    try:
        async for chunk in chunks:
            yield chunk
    except zlib.error as error:
        raise CallError("invalid_argument", f"error decompressing request body: {error}") from None
    except (HttpProcessingError, web.RequestPayloadError, ConnectionError) as error:
        raise CallError("invalid_argument", f"the request body is incomplete: {error}") from None


class DecodingRequest(web.Request):
    """`read` returns the decoded body. `content` stays as the client sent it."""

    _decoded_body: bytes | None = None

    async def read(self) -> bytes:
        if self._decoded_body is None:
            body = bytearray()
            async for chunk in iterate_body(self):
                body += chunk
                if len(body) > wire.MAX_FRAME:
                    message = f"the request body exceeds the maximum size of {wire.MAX_FRAME} bytes"
                    raise CallError("invalid_argument", message)
            self._decoded_body = bytes(body)
        return self._decoded_body
