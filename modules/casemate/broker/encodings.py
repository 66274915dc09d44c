"""Forwards a gzip or deflate body unchanged, once its decoded form is known to hold no secret."""

from collections import deque

from casemate.broker import caps
from casemate.broker.messages import Body, Fields, Refusal
from casemate.broker.outgoing import Outgoing
from casemate.broker.scrub import Inflated, Scrubber

# A piece may end inside a deflate symbol, which expands to at most this many bytes.
_MAX_MATCH_BYTES = 258
_PREFETCH_DECODED_BYTES = 64 << 20


class _RecordedBody:
    """Keeps the encoded pieces that the decoder has read."""

    ready = False

    def __init__(self, body: Body, out: Outgoing) -> None:
        self.trailers: Fields | None = None
        self._body = body
        self._out = out
        self.unread_pieces: deque[bytes] = deque()
        self.byte_count = 0

    async def read(self) -> bytes:
        piece = await self._body.read()
        self.trailers = self._body.trailers
        self._out.hold(len(piece))
        self.byte_count += len(piece)
        self.unread_pieces.append(piece)
        return piece

    def pop_piece(self) -> bytes:
        piece = self.unread_pieces.popleft()
        self._out.release(self._out.held - len(piece))
        return piece


class ReplayedBody:
    """The recorded pieces, and then the rest of the body, none of it searched."""

    ready = False

    def __init__(self, recorded: _RecordedBody) -> None:
        self.trailers: Fields | None = None
        self._recorded = recorded

    async def read(self) -> bytes:
        recorded = self._recorded
        if not recorded.unread_pieces:
            await recorded.read()
        piece = recorded.pop_piece()
        if not recorded.unread_pieces:
            self.trailers = recorded.trailers
        return piece


class SearchedEncodedBody:
    """Releases an encoded piece only after the search has passed all that it decodes to."""

    ready = False

    def __init__(self, body: Body, scrubber: Scrubber, out: Outgoing) -> None:
        self.trailers: Fields | None = None
        self._scrubber = scrubber
        self._recorded = _RecordedBody(body, out)
        self._decoded = Inflated(self._recorded, out.sandbox.turns)
        self._decoded_size = 0
        self._tail = b""
        # For each fully decoded piece, an upper bound on the decoded offset of its end.
        self._piece_stops: deque[int] = deque()
        self._has_secret = False

    async def _search_next(self) -> None:
        piece = await self._decoded.read()
        # The decoder reads a piece only when it has finished those before it.
        finished_count = len(self._recorded.unread_pieces) - 1 - len(self._piece_stops)
        self._piece_stops.extend([self._decoded_size] * finished_count)
        self._decoded_size += len(piece)
        text = self._tail + piece
        self._has_secret = self._scrubber.contains_secret(text)
        self._tail = text[-self._scrubber.max_needle_length :]

    async def prefetch(self) -> ReplayedBody | None:
        """Search the start before the head is sent. If it holds a secret, return the raw body."""
        while (
            self._decoded.trailers is None
            and self._recorded.byte_count < caps.ENCODED_PREFETCH_BYTES
            and self._decoded_size < _PREFETCH_DECODED_BYTES
        ):
            await self._search_next()
            if self._has_secret:
                return ReplayedBody(self._recorded)
        return None

    async def read(self) -> bytes:
        recorded, stops = self._recorded, self._piece_stops
        while self._decoded.trailers is None:
            lookahead = self._scrubber.max_needle_length + _MAX_MATCH_BYTES
            if stops and stops[0] + lookahead <= self._decoded_size:
                stops.popleft()
                return recorded.pop_piece()
            await self._search_next()
            if self._has_secret:
                raise Refusal(502, "the upstream's compressed reply holds a credential")
        piece = recorded.pop_piece()
        if not recorded.unread_pieces:
            self.trailers = recorded.trailers
        return piece
