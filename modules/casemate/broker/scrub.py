"""Keeps a secret out of replies, even when the upstream repeats it."""

import base64
import json
import string
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from urllib.parse import quote_from_bytes

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from casemate.broker.messages import Body, Fields, Refusal, Response
from casemate.broker.pace import Turns
from casemate.broker.stream import PIECE

# With these, a guest could have a secret sent in slices or in an encoding that hides it.
# `downloads.Download` adds the range fields back, widened.
EVASIVE_FIELDS = frozenset(
    {
        *(b"accept-charset", b"accept-encoding", b"if-range", b"range", b"request-range"),
        *(b"grpc-accept-encoding", b"connect-accept-encoding", b"sec-websocket-extensions"),
    }
)
_TOKEN_BYTES = (string.ascii_letters + string.digits + "+/=_.~%\\-:").encode()
_TEXT_BYTES = b"\t" + bytes(range(0x20, 0x100))
# A shorter run of base64 would turn up in honest data by chance.
_SHORTEST_ENCODING = 8
# Given needles with few distinct bytes, the library hunts for those bytes one at a time. These
# make it use its vector search, which is 25 times faster on text, for up to 32 needles.
_DECOYS = [bytes([byte]) * 64 for byte in range(0xF8, 0xFC)]
_GROUP = 32 - len(_DECOYS)
# Bodies of messages that each start with a flag and a length.
_ENVELOPED = (b"application/grpc", b"application/connect+")
_PREFIX = 5


def _spellings(secret: bytes) -> Iterator[bytes]:
    yield secret
    yield quote_from_bytes(secret, safe="").encode()
    yield quote_from_bytes(secret).encode()
    escaped = json.dumps(secret.decode("latin-1"))[1:-1].encode()
    yield escaped
    yield escaped.replace(b"/", b"\\/")
    # Inside a longer text, as in Basic authentication, base64 has three alignments.
    for shift in range(3):
        encoded = base64.b64encode(bytes(shift) + secret)
        certain = encoded[(shift * 4 + 2) // 3 : (shift + len(secret)) * 4 // 3]
        if len(certain) >= _SHORTEST_ENCODING:
            yield certain
            yield certain.replace(b"+", b"-").replace(b"/", b"_")


class Scrubber:
    """Overwrites secrets with as many asterisks, so that lengths stay true."""

    def __init__(self, secrets: Iterable[bytes], sync: Callable[[], None] = lambda: None) -> None:
        # Called before each search. It may call `search_for`.
        self._sync = sync
        self.search_for(secrets)

    def search_for(self, secrets: Iterable[bytes], *, has_sent_secret: bool = True) -> None:
        """Replies that are already under way are searched for these too."""
        # False if the secrets only sign. The upstream then has none that it could echo.
        self.has_sent_secret = has_sent_secret
        spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
        needles = self._needles = sorted(spellings, key=lambda needle: (-len(needle), needle))
        self.max_needle_length = len(needles[0]) if needles else 1
        plain = not b"".join(spellings).strip(_TOKEN_BYTES)
        self._alphabet = _TOKEN_BYTES if plain else _TEXT_BYTES
        groups = (needles[at : at + _GROUP] + _DECOYS for at in range(0, len(needles), _GROUP))
        self._finders = [
            BytesAhoCorasick(group, MatchKind.LeftmostLongest).find_matches_as_indexes
            for group in groups
        ]

    def contains_secret(self, data: bytes) -> bool:
        return self.clean(data) is not data

    def clean(self, data: bytes) -> bytes:
        self._sync()
        for find in self._finders:
            if find(data):
                break
        else:
            return data
        for needle in self._needles:
            data = data.replace(needle, b"*" * len(needle))
        return data

    def clean_head(self, phrase: bytes, fields: Fields) -> tuple[bytes, Fields]:
        joined = b"\n".join((phrase, *chain.from_iterable(fields)))
        if self.clean(joined) is joined:
            return phrase, fields
        return self.clean(phrase), [(self.clean(name), self.clean(value)) for name, value in fields]

    def split(self, data: bytes, held: bytes = b"") -> tuple[bytes, bytes]:
        """Of `held + data`: what is safe to send, and an end that must wait for what follows.

        The last word waits, whatever it says. Holding only a true prefix of a secret would let a
        guest that can shape a reply guess the secret byte by byte. A line's end never waits.
        """
        self._sync()
        longest = self.max_needle_length
        seam = held + data[:longest]
        if len(data) <= longest or self.clean(seam) is not seam:
            held, data = b"", held + data
        data = self.clean(data)
        tail = data[-longest:]
        cut = len(data) - len(tail) + len(tail.rstrip(self._alphabet))
        # A large piece is copied once, and not twice.
        return b"".join((held, memoryview(data)[:cut])), data[cut:]


class Scrubbed:
    def __init__(self, body: Body, scrubber: Scrubber) -> None:
        self.trailers: Fields | None = None
        self._body = body
        self._scrubber = scrubber
        self._held = b""

    @property
    def ready(self) -> bool:
        return self._body.ready

    def _split(self, piece: bytes) -> tuple[bytes, bytes]:
        return self._scrubber.split(piece, self._held)

    async def read(self) -> bytes:
        body, scrubber = self._body, self._scrubber
        while True:
            piece = await body.read()
            if (trailers := body.trailers) is not None:
                self.trailers = trailers and scrubber.clean_head(b"", trailers)[1]
                return self._last(piece)
            safe, self._held = self._split(piece)
            if safe:
                return safe

    def _last(self, piece: bytes) -> bytes:
        return self._scrubber.clean(self._held + piece)


class ScrubbedMessages(Scrubbed):
    """gRPC and its kin. A whole message never waits, since its sender may await an answer."""

    _prefix = b""
    _left = 0

    def _split(self, piece: bytes) -> tuple[bytes, bytes]:
        safe, held = super()._split(piece)
        at, whole = 0, -len(held)
        while at < len(piece):
            if self._left:
                step = min(self._left, len(piece) - at)
                self._left -= step
            else:
                step = min(_PREFIX - len(self._prefix), len(piece) - at)
                self._prefix += piece[at : at + step]
                if self._prefix[0] & 1:
                    raise Refusal(502, "the upstream's compressed message could hide a credential")
                if len(self._prefix) == _PREFIX:
                    self._prefix, self._left = b"", int.from_bytes(self._prefix[1:])
            at += step
            if not (self._left or self._prefix):
                whole = at - len(piece)
        cut = max(len(held) + whole, 0)
        return safe + held[:cut], held[cut:]

    def _last(self, piece: bytes) -> bytes:
        return b"".join(self._split(piece))


class Inflated:
    """A gzip or deflate body, expanded a piece at a time."""

    ready = False

    def __init__(self, body: Body, turns: Turns) -> None:
        self._turns = turns
        self.trailers: Fields | None = None
        self._body = body
        self._inflater: zlib._Decompress | None = None
        self._pending = b""
        self._full = False

    async def read(self) -> bytes:
        while True:
            if self._pending or self._full:
                # A few bytes can expand for a long time, and others need the loop.
                await self._turns.take()
            elif self._body.trailers is not None:
                break
            elif not (data := await self._body.read()):
                continue
            else:
                self._pending = data
            # 32 accepts either header. A gzip body may have several members.
            inflater = self._inflater = self._inflater or zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = inflater.decompress(self._pending, PIECE)
            except zlib.error:
                raise Refusal(502, "the upstream's compressed reply is corrupt") from None
            self._pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            self._full = len(piece) == PIECE and not inflater.eof
            if inflater.eof:
                self._inflater = None
            if piece:
                return piece
        if self._inflater:
            raise Refusal(502, "the upstream's compressed reply ends early")
        self.trailers = self._body.trailers
        return b""


def _get_codings(response: Response) -> list[bytes]:
    return [coding for coding in response.tokens(b"content-encoding") if coding != b"identity"]


def is_encoded(response: Response) -> bool:
    return bool(_get_codings(response))


def require_inflatable(response: Response) -> None:
    if _get_codings(response) not in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        raise Refusal(
            502,
            "the upstream's Content-Encoding could hide a credential; "
            "the broker can search only gzip and deflate",
        )


def decoded(response: Response, body: Body, turns: Turns) -> Body:
    """The body in a form that can be read, or a refusal if it has none. It may change the head."""
    if not is_encoded(response):
        return body
    require_inflatable(response)
    response.length = None
    # The upstream's ranges are offsets in the encoded bytes.
    response.drop(b"content-encoding", b"accept-ranges")
    return Inflated(body, turns)


def scrubbed(response: Response, body: Body, scrubber: Scrubber, turns: Turns) -> Body:
    if response.status == 206:
        raise Refusal(502, "the upstream sent part of a reply, which could hide a credential")
    if b"content-encoding" in response.names:
        body = decoded(response, body, turns)
    return mask_body(response, body, scrubber)


def mask_body(response: Response, body: Body, scrubber: Scrubber) -> Body:
    kind = response.get(b"content-type")
    if kind.startswith(_ENVELOPED) and not kind.startswith(b"application/grpc-web-text"):
        return ScrubbedMessages(body, scrubber)
    return Scrubbed(body, scrubber)
