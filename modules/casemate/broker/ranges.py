"""Byte ranges (RFC 9110 section 14): parsing, arithmetic, and slicing a response body."""

import re
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple

from casemate.broker import caps
from casemate.broker.messages import Body, Fields, Refusal, Response
from casemate.broker.meter import Meter

_SPEC = re.compile(rb"([0-9]{1,20})-([0-9]{0,20})|-([0-9]{1,20})")
_CONTENT_RANGE = re.compile(rb"(?i)bytes[ =]([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19})")
# Servers hold offsets in signed 64-bit integers. As a `stop`, it means the end of the object.
MAX_OFFSET = 2**63 - 1
# A remainder up to this size is read, so that the connection can be reused.
_DRAIN_BYTES = 64 << 10


class ByteRange(NamedTuple):
    """A half-open interval. A negative `start` counts from the end of the object."""

    start: int
    stop: int


class Segment(NamedTuple):
    """The part of an object of `object_size` bytes that a response holds."""

    start: int
    stop: int
    object_size: int

    @property
    def is_complete(self) -> bool:
        return self.stop - self.start == self.object_size

    def covers(self, byte_range: ByteRange, margin: int) -> bool:
        """Whether it holds `byte_range` and the object's `margin` bytes on each side."""
        start, stop = byte_range.start - margin, byte_range.stop + margin
        return self.start <= max(start, 0) and min(stop, self.object_size) <= self.stop


def parse_ranges(value: bytes) -> list[ByteRange]:
    unit, _, specs = value.partition(b"=")
    items = [item for spec in specs.split(b",") if (item := spec.strip(b" \t"))]
    if unit.lower() != b"bytes" or not 0 < len(items) <= caps.RANGE_COUNT:
        raise Refusal(
            400,
            f"on a credential's host, Range must be `bytes=` and 1 to {caps.RANGE_COUNT} ranges",
        )
    return [_parse_spec(item) for item in items]


def _parse_spec(spec: bytes) -> ByteRange:
    match = _SPEC.fullmatch(spec)
    if not match or (match[2] and int(match[2]) < int(match[1])):
        raise Refusal(400, "each range in Range must be FIRST-LAST, FIRST- or -LENGTH")
    if match[3]:
        # A suffix of length 0 is unsatisfiable, as is a range that starts at MAX_OFFSET.
        return ByteRange(-min(int(match[3]), MAX_OFFSET) or MAX_OFFSET, MAX_OFFSET)
    stop = int(match[2]) + 1 if match[2] else MAX_OFFSET
    return ByteRange(min(int(match[1]), MAX_OFFSET), min(stop, MAX_OFFSET))


def format_ranges(ranges: Iterable[ByteRange]) -> bytes:
    return b"bytes=" + b",".join(
        b"%d" % start
        if start < 0
        else b"%d-%b" % (start, b"" if stop == MAX_OFFSET else b"%d" % (stop - 1))
        for start, stop in ranges
    )


def _merge_ranges(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    merged: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if merged and start < merged[-1].stop:
            merged[-1] = ByteRange(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(ByteRange(start, stop))
    return merged


def widen_ranges(ranges: list[ByteRange], margin: int) -> list[ByteRange]:
    windows = _merge_ranges(
        ByteRange(max(start - margin, 0), min(stop + margin, MAX_OFFSET))
        for start, stop in ranges
        if start >= 0
    )
    if (suffix_start := min(ranges).start) < 0:
        windows.append(ByteRange(max(suffix_start - margin, -MAX_OFFSET), MAX_OFFSET))
    return windows


def resolve_ranges(ranges: list[ByteRange], object_size: int) -> list[ByteRange]:
    """Return the satisfiable ranges as absolute offsets, in order, with overlaps merged."""
    absolute = (
        ByteRange(max(object_size + start, 0) if start < 0 else start, min(stop, object_size))
        for start, stop in ranges
    )
    return _merge_ranges(each for each in absolute if each.start < each.stop)


def parse_content_range(value: bytes) -> Segment:
    match = _CONTENT_RANGE.fullmatch(value.strip())
    if not (match and int(match[1]) <= int(match[2]) < int(match[3])):
        raise Refusal(502, "the upstream's Content-Range is not `bytes FIRST-LAST/SIZE`")
    return Segment(int(match[1]), int(match[2]) + 1, int(match[3]))


def format_content_range(byte_range: ByteRange, object_size: int) -> bytes:
    return b"bytes %d-%d/%d" % (byte_range.start, byte_range.stop - 1, object_size)


def is_partial(response: Response) -> bool:
    """Some servers send a byte range with another status than 206."""
    content_range = response.get(b"content-range").lower()
    return response.status == 206 or (response.status != 416 and content_range.startswith(b"bytes"))


class SegmentReader:
    """Reads the segments of a response body: one, or each part of multipart/byteranges."""

    segment: Segment

    def __init__(self, body: Body) -> None:
        self._body = body
        self._buffer = b""
        # The object offset of the next byte, and the current part's Content-Type.
        self.offset = 0
        self.content_type = b""

    def begin_segment(self, segment: Segment) -> None:
        self.segment, self.offset = segment, segment.start

    async def begin_part(self) -> None:
        """Read a part's delimiter and header. Its Content-Range gives the length of its data."""
        fields: dict[bytes, bytes] = {}
        for _ in range(caps.FIELDS):
            line = (await self._read_line()).strip()
            if fields and not line:
                break
            if line and not line.startswith(b"--"):
                name, _colon, value = line.partition(b":")
                fields[name.lower()] = value.strip()
        self.content_type = fields.get(b"content-type", b"")
        self.begin_segment(parse_content_range(fields.get(b"content-range", b"")))

    async def _read_line(self) -> bytes:
        while (index := self._buffer.find(b"\n")) < 0:
            if self._body.trailers is not None or len(self._buffer) > caps.HEAD_BYTES:
                raise Refusal(502, "the upstream's multipart/byteranges body lacks a range")
            self._buffer += await self._body.read()
        line, self._buffer = self._buffer[:index], self._buffer[index + 1 :]
        return line

    async def read_before(self, stop: int) -> bytes:
        """Return the next bytes of the segment that precede the object offset `stop`."""
        if not self._buffer and self._body.trailers is None:
            self._buffer = await self._body.read()
        # A body that ends early may end inside a secret, which is then not masked.
        if self._body.trailers is not None and self.offset + len(self._buffer) < self.segment.stop:
            raise Refusal(502, "the upstream's body is shorter than its Content-Range")
        size = stop - self.offset
        piece, self._buffer = self._buffer[:size], self._buffer[size:]
        self.offset += len(piece)
        return piece


class SlicedBody:
    """The requested ranges of the masked segments. With a `boundary`, as multipart/byteranges."""

    ready = False

    def __init__(
        self,
        meter: Meter,
        reader: SegmentReader,
        ranges: list[ByteRange],
        margin: int,
        boundary: bytes,
        content_type: bytes,
    ) -> None:
        self.trailers: Fields | None = None
        self._meter = meter
        self._reader = reader
        self._boundary = boundary
        self._type_line = content_type and b"Content-Type: %b\r\n" % content_type
        self._pieces = self._generate_pieces(ranges, margin)

    async def read(self) -> bytes:
        if (piece := await anext(self._pieces, None)) is None:
            self.trailers = []
        return piece or b""

    async def _generate_pieces(self, pending: list[ByteRange], margin: int) -> AsyncIterator[bytes]:
        reader, object_size = self._reader, self._reader.segment.object_size
        delimiter = b"--" + self._boundary
        while True:
            for byte_range in [each for each in pending if reader.segment.covers(each, margin)]:
                pending.remove(byte_range)
                if self._boundary:
                    content_range = format_content_range(byte_range, object_size)
                    header = self._type_line + b"Content-Range: %b\r\n" % content_range
                    yield b"%b\r\n%b\r\n" % (delimiter, header)
                    delimiter = b"\r\n--" + self._boundary
                await self._skip_to(byte_range.start)
                while reader.offset < byte_range.stop:
                    piece = await reader.read_before(byte_range.stop)
                    # Before the last bytes, since the client may close once it has them.
                    is_last = reader.offset == byte_range.stop and not pending
                    if is_last and reader.segment.stop - reader.offset <= _DRAIN_BYTES:
                        await self._skip_to(reader.segment.stop)
                    yield piece
            if not pending:
                break
            await self._skip_to(reader.segment.stop)
            await reader.begin_part()
        if self._boundary:
            yield delimiter + b"--\r\n"

    async def _skip_to(self, offset: int) -> None:
        """Discarded bytes count towards the sandbox's limits too."""
        while self._reader.offset < offset:
            size = len(await self._reader.read_before(offset))
            self._meter.receive(size)
            if self._meter.down:
                await self._meter.down.wait(size)
