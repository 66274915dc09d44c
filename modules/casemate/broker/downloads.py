"""Ranges and stored encodings on a credential's host: the upstream's bytes, less any secret.

The upstream is asked for each range plus a margin on both sides that is longer than any needle.
The response is masked and then trimmed, so a range is a slice of the masked object.
"""

import re
import secrets
from enum import Enum, auto

from casemate.broker import caps
from casemate.broker.encodings import SearchedEncodedBody
from casemate.broker.messages import Body, Fields, Refusal, Request, Response, Whole, fold, has_body
from casemate.broker.outgoing import Outgoing
from casemate.broker.ranges import (
    MAX_OFFSET,
    ByteRange,
    Segment,
    SegmentReader,
    SlicedBody,
    format_content_range,
    format_ranges,
    is_partial,
    parse_content_range,
    parse_ranges,
    resolve_ranges,
    widen_ranges,
)
from casemate.broker.scrub import (
    Scrubbed,
    Scrubber,
    is_encoded,
    mask_body,
    require_inflatable,
    scrubbed,
)

# A response with none of these, to a request with no range, needs no `Download`.
_RESPONSE_FIELDS = frozenset(
    {b"content-encoding", b"content-range", b"x-goog-stored-content-encoding"}
)
_READ_METHODS = frozenset({"GET", "HEAD", "POST", "QUERY"})
# The margin is a multiple of this, so an echoed Range does not give a secret's length.
_MARGIN_STEP = 1024
# A digest of a widened range would not match the trimmed bytes, and would be an oracle for the
# part of a secret at its edge. The second pattern has the fields that describe the whole object.
_DIGEST_FIELD = re.compile(rb"checksum|crc|digest|hash|md5|sha-?[0-9]")
_OBJECT_DIGEST_FIELD = re.compile(
    rb"(docker-content-|repr-)digest|x-goog-hash|x-ms-blob-content-md5|x-checksum-.*|x-\w+-meta-.*"
)
_RANGE_DIGEST_REQUEST = re.compile(rb"x-ms-(range-get-content-.*|structured-body)")
# With `comp`, Azure Storage's x-ms-range selects pages to list, and not bytes of the response.
_AZURE_OPERATION = re.compile(r"[?&]comp=(page|range)list(&|$)")


class Refetch(Exception):
    """The request must be sent again, with the fields that `Download.rewrite_request` now sets."""


class _Mode(Enum):
    WIDENED = auto()
    # The ranges are unsatisfiable, and the client gets the upstream's own 416.
    UNCHANGED = auto()
    # No range is sent, and the broker cuts the ranges from the complete object.
    COMPLETE = auto()


def find_range_fields(request: Request) -> Fields:
    """Return Range, and vendors' fields like x-ms-range, where they select response bytes."""
    is_read = request.method in _READ_METHODS and not _AZURE_OPERATION.search(request.target)
    found = []
    for name, value in request.fields:
        folded = fold(name)
        is_alias = folded.endswith(b"-range") and value.lower().startswith(b"bytes=")
        if folded == b"range" and not is_read:
            raise Refusal(400, "on a credential's host, Range is supported only for downloads")
        if folded == b"range" or (is_alias and is_read and b"source" not in folded):
            found.append((name, value))
    return found


def needs_download(response: Response) -> bool:
    return response.status == 206 or not _RESPONSE_FIELDS.isdisjoint(response.names)


class Download:
    """The state of one exchange, across its attempts."""

    def __init__(self, request: Request, scrubber: Scrubber, range_fields: Fields) -> None:
        self._request = request
        self._scrubber = scrubber
        self._range_fields = range_fields
        self._mode = _Mode.WIDENED
        self._accepts_gzip = False
        self._ranges = parse_ranges(range_fields[0][1]) if range_fields else []
        self._windows: list[ByteRange] = []
        if len({value for _, value in range_fields}) > 1:
            raise Refusal(400, "the request's range fields have different values")
        if range_fields and any(map(_RANGE_DIGEST_REQUEST.fullmatch, map(fold, request.names))):
            raise Refusal(403, "a range's checksum could reveal a credential; request it without")

    def rewrite_request(self, out: Outgoing) -> None:
        if self._accepts_gzip:
            out.drop(b"accept-encoding")
            out.fields.append((b"Accept-Encoding", b"gzip"))
        names = [name for name, _ in self._range_fields]
        out.drop(b"if-range", *map(fold, names))
        if not names or self._mode is _Mode.COMPLETE:
            return
        value = self._range_fields[0][1]
        if self._mode is _Mode.WIDENED:
            margin = -(-self._scrubber.max_needle_length // _MARGIN_STEP) * _MARGIN_STEP
            self._windows = widen_ranges(self._ranges, margin)
            value = format_ranges(self._windows)
        out.fields += [(name, value) for name in names]
        out.fields += [(b"If-Range", validator) for validator in self._request.values(b"if-range")]

    @property
    def _is_replayable(self) -> bool:
        return self._request.method in ("GET", "HEAD") and self._request.length == 0

    def _refetch_as(self, mode: _Mode) -> None:
        """Raise `Refetch`, unless the request cannot be repeated or has been already."""
        if self._mode is _Mode.WIDENED and self._is_replayable:
            self._mode = mode
            raise Refetch

    async def filter_response(self, out: Outgoing, response: Response, body: Body) -> Body:
        """Return the body to forward, and change the head to match. It may raise `Refetch`."""
        self._check_transcoding(response)
        if self._ranges and is_partial(response) and response.status in (200, 206):
            return await self._filter_partial(out, response, body)
        if self._ranges and response.status == 200:
            # A faulty server may have sent the range with no Content-Range.
            if self._windows != [ByteRange(0, MAX_OFFSET)]:
                self._refetch_as(_Mode.COMPLETE)
                if not self._is_replayable:
                    raise Refusal(502, "the upstream's reply to Range is not a 206; omit Range")
            if response.length and self._should_slice(response):
                segment = Segment(0, response.length, response.length)
                return await self._slice_segment(out, response, body, segment)
        if not has_body(self._request.method, response.status):
            return body
        if self._scrubber.has_sent_secret and is_partial(response):
            content_range = response.get(b"content-range")
            if not (content_range and parse_content_range(content_range).is_complete):
                raise Refusal(
                    502,
                    "the upstream sent part of a reply, which could hide a credential; use Range",
                )
        return await self._filter_complete(out, response, body)

    def _check_transcoding(self, response: Response) -> None:
        """Cloud Storage decompresses a stored gzip object unless the request accepts gzip."""
        is_stored_gzip = response.tokens(b"x-goog-stored-content-encoding") == [b"gzip"]
        is_transcoded = is_stored_gzip and not is_encoded(response) and not self._accepts_gzip
        if (
            is_transcoded
            and self._is_replayable
            and b"gzip" in self._request.get(b"accept-encoding")
        ):
            self._accepts_gzip = True
            raise Refetch

    def _should_slice(self, response: Response) -> bool:
        """Whether to answer the client's Range from a response that has the complete object."""
        request = self._request
        if request.method != "GET" or b"range" not in request.names:
            return False
        if validator := request.get(b"if-range"):
            current = (response.get(b"etag"), response.get(b"last-modified"))
            if validator not in current or validator.startswith(b"W/"):
                return False
        return response.tokens(b"accept-ranges") != [b"none"]

    async def _filter_complete(self, out: Outgoing, response: Response, body: Body) -> Body:
        scrubber = self._scrubber
        if not self._must_decode(response):
            return mask_body(response, body, scrubber)
        require_inflatable(response)
        # With no length, validator or digest it is a stream, whose events must not be delayed.
        has_digest = any(map(_DIGEST_FIELD.search, response.names))
        if response.length is not None or b"etag" in response.names or has_digest:
            searched = SearchedEncodedBody(body, scrubber, out)
            if (replayed := await searched.prefetch()) is None:
                return Scrubbed(searched, scrubber)
            body = replayed
        return scrubbed(response, body, scrubber, out.sandbox.turns)

    async def _filter_partial(self, out: Outgoing, response: Response, body: Body) -> Body:
        content_range = response.get(b"content-range")
        segment = parse_content_range(content_range) if content_range else None
        if segment and response.length not in (None, segment.stop - segment.start):
            raise Refusal(502, "the upstream's Content-Length and Content-Range disagree")
        if self._request.method == "HEAD" and not segment:
            self._refetch_as(_Mode.COMPLETE)
        if segment and not resolve_ranges(self._ranges, segment.object_size):
            self._refetch_as(_Mode.UNCHANGED)
        if self._must_decode(response) and not (segment and segment.is_complete):
            require_inflatable(response)
            # A compressed stream can be decoded only from its start.
            self._refetch_as(_Mode.COMPLETE)
            raise Refusal(502, "part of a compressed reply could hide a credential")
        if segment:
            return await self._slice_segment(out, response, body, segment)
        if not response.get(b"content-type").lower().startswith(b"multipart/byteranges"):
            raise Refusal(502, "the upstream's 206 response has no Content-Range")
        reader = SegmentReader(Scrubbed(body, self._scrubber))
        await reader.begin_part()
        _set_field(response, b"Content-Type", reader.content_type or b"application/octet-stream")
        return self._slice(out, response, reader, is_multipart=True)

    def _must_decode(self, response: Response) -> bool:
        with_body = self._request.method != "HEAD"
        return with_body and is_encoded(response) and self._scrubber.has_sent_secret

    async def _slice_segment(
        self, out: Outgoing, response: Response, body: Body, segment: Segment
    ) -> Body:
        ranges = resolve_ranges(self._ranges, segment.object_size)
        selected_size = sum(stop - start for start, stop in ranges)
        if ranges and ranges[-1].stop - segment.start - selected_size > caps.RANGE_SKIP_BYTES:
            raise Refusal(
                502,
                f"the range needs over {caps.RANGE_SKIP_BYTES} other bytes to be read, since the "
                "upstream ignores Range or the object has a Content-Encoding; download all of it",
            )
        if self._must_decode(response):
            require_inflatable(response)
            body = SearchedEncodedBody(body, self._scrubber, out)
            if await body.prefetch():
                raise Refusal(502, "the upstream's compressed reply holds a credential")
        reader = SegmentReader(Scrubbed(body, self._scrubber))
        reader.begin_segment(segment)
        return self._slice(out, response, reader, is_multipart=False)

    def _slice(
        self, out: Outgoing, response: Response, reader: SegmentReader, *, is_multipart: bool
    ) -> Body:
        segment, margin = reader.segment, self._scrubber.max_needle_length
        ranges = resolve_ranges(self._ranges, segment.object_size)
        if not (is_multipart or all(segment.covers(each, margin) for each in ranges)):
            raise Refusal(502, "the upstream sent a shorter range than the broker must search")
        if not (segment.is_complete and ranges == [segment[:2]]):
            response.drop(*filter(_is_content_digest, response.names))
        response.drop(b"content-range")
        response.status, response.phrase = (206 if ranges else 416), b""
        if not ranges:
            response.length = 0
            response.drop(b"content-encoding")
            _set_field(response, b"Content-Range", b"bytes */%d" % segment.object_size)
            return Whole(b"")
        boundary, content_type = b"", response.get(b"content-type")
        if len(ranges) == 1:
            response.length = ranges[0].stop - ranges[0].start
            content_range = format_content_range(ranges[0], segment.object_size)
            _set_field(response, b"Content-Range", content_range)
        else:
            response.length, boundary = None, secrets.token_hex(16).encode()
            _set_field(response, b"Content-Type", b"multipart/byteranges; boundary=" + boundary)
        if self._request.method == "HEAD":
            return Whole(b"")
        content_type = self._scrubber.clean(content_type)
        return SlicedBody(out.sandbox.meter, reader, ranges, margin, boundary, content_type)


def _is_content_digest(name: bytes) -> bool:
    return bool(_DIGEST_FIELD.search(name)) and not _OBJECT_DIGEST_FIELD.fullmatch(name)


def _set_field(response: Response, name: bytes, value: bytes) -> None:
    response.drop(name.lower())
    response.fields.append((name, value))
    response.names.append(name.lower())
