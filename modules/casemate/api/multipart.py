"""A streaming parser of multipart/form-data uploads.

aiohttp's parser strips the leading slash from a file name, and rejects control characters in it.
"""

import re
from collections.abc import AsyncIterator
from email.message import Message
from typing import NamedTuple
from urllib.parse import unquote

from casemate.runtime.ipc import CallError

MAX_PART_HEADER_BYTES = 32 << 10
MAX_PARTS = 20_000
_DISPOSITION = re.compile(r"\r\ncontent-disposition:[^;\r\n]*([^\r\n]*)", re.IGNORECASE)


class _Dialect(NamedTuple):
    """How a family of clients encodes a parameter of Content-Disposition."""

    parameter: re.Pattern[str]
    escape: re.Pattern[str]


def _compile_dialect(quoted_text: str, escape: str) -> _Dialect:
    parameter = rf';[ \t]*+([\w*-]++)=(?:"({quoted_text})"|([^";]*+))[ \t]*+'
    return _Dialect(re.compile(parameter), re.compile(escape))


# Browsers, Node.js and curl follow the HTML standard, in which a backslash is literal.
_HTML_DIALECT = _compile_dialect('[^"]*+', "%(?:22|0A|0D)")
# httpx and Go write a quoted-string. httpx also percent-encodes control characters except ESC.
_MIME_DIALECT = _compile_dialect(r'(?:[^"\\]|\\.)*+', r'\\["\\]|%(?:22|0[1-9A-F]|1[0-9AC-F])')


class Part(NamedTuple):
    field_name: str | None
    file_name: str | None
    chunks: AsyncIterator[bytes]


def _create_error(reason: str) -> CallError:
    return CallError("invalid_argument", f"malformed multipart upload: {reason}")


def _decode_file_name(value: str, dialect: _Dialect) -> str:
    """No client escapes `%`, so a literal `%22` is indistinguishable from an escaped quote."""
    remainder = dialect.escape.sub("", value)
    is_url_encoded = re.search("%[0-9A-F]{2}", remainder) and re.fullmatch("[!-~]*", value)
    if is_url_encoded and remainder.count("%") != value.count("%"):
        raise CallError(
            "invalid_argument",
            f"file name {value!r} appears to be URL-encoded, which is ambiguous in a multipart "
            "upload; write that file by itself, or set use_octet_stream",
        )
    return dialect.escape.sub(
        lambda match: unquote(match[0]) if "%" in match[0] else match[0][1], value
    )


def _parse_disposition(
    headers: bytes, dialect: _Dialect, decode_name: bool
) -> tuple[str | None, str | None]:
    """Return a part's field name and file name."""
    disposition = _DISPOSITION.search(headers.decode(errors="surrogateescape"))
    text = disposition[1].rstrip("; \t") if disposition else ""
    parameters, offset = {}, 0
    while offset < len(text):
        if not (match := dialect.parameter.match(text, offset)):
            raise _create_error(f"invalid Content-Disposition parameters {text[:200]!r}")
        parameters[match[1].lower()] = match[3].strip() if match[2] is None else match[2]
        offset = match.end()
    file_name = parameters.get("filename")
    if extended := re.fullmatch("(?i)utf-8'[^']*'(.*)", parameters.get("filename*", "")):
        file_name = unquote(extended[1], errors="surrogateescape")
    elif file_name and decode_name:
        file_name = _decode_file_name(file_name, dialect)
    return parameters.get("name"), file_name


class _Scanner:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        # The first delimiter need not follow a line break.
        self._buffer = bytearray(b"\r\n")

    async def _fill_buffer(self) -> None:
        if (chunk := await anext(self._chunks, None)) is None:
            raise _create_error("the body ends before the closing boundary")
        self._buffer += chunk

    def _take_bytes(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def peek_bytes(self, size: int) -> bytes:
        while len(self._buffer) < size:
            await self._fill_buffer()
        return bytes(self._buffer[:size])

    async def iterate_until(self, delimiter: bytes) -> AsyncIterator[bytes]:
        """Yield the bytes before `delimiter`, and consume it."""
        while (index := self._buffer.find(delimiter)) < 0:
            if len(self._buffer) > len(delimiter):
                yield self._take_bytes(len(self._buffer) - len(delimiter))
            await self._fill_buffer()
        yield self._take_bytes(index)
        del self._buffer[: len(delimiter)]

    async def read_until(self, delimiter: bytes) -> bytes:
        data = bytearray()
        async for chunk in self.iterate_until(delimiter):
            data += chunk
            if len(data) > MAX_PART_HEADER_BYTES:
                raise _create_error(f"a preamble or header exceeds {MAX_PART_HEADER_BYTES} bytes")
        return bytes(data)


async def iterate_parts(
    content_type: str, chunks: AsyncIterator[bytes], *, decode_names: bool = True
) -> AsyncIterator[Part]:
    """Yield each part. Whatever the caller leaves unread of a part's `chunks` is skipped."""
    header = Message()
    header["Content-Type"] = content_type.encode("ascii", "replace").decode()
    boundary = header.get_param("boundary")
    if not (isinstance(boundary, str) and 0 < len(boundary) <= 70):
        raise _create_error("Content-Type needs a boundary of 1 to 70 characters")
    # Clients of the HTML dialect start a boundary with hyphens; the others use hexadecimal digits.
    dialect = _HTML_DIALECT if boundary.startswith("-") else _MIME_DIALECT
    scanner, delimiter = _Scanner(chunks), f"\r\n--{boundary}".encode()
    await scanner.read_until(delimiter)
    for _ in range(MAX_PARTS):
        if await scanner.peek_bytes(2) == b"--":
            # Reading to the end verifies the checksum of a compressed body.
            async for _epilogue in chunks:
                pass
            return
        headers = await scanner.read_until(b"\r\n\r\n")
        if headers.partition(b"\r\n")[0].strip(b" \t"):
            raise _create_error("a part's content contains the boundary")
        part = Part(
            *_parse_disposition(headers, dialect, decode_names), scanner.iterate_until(delimiter)
        )
        yield part
        async for _unread in part.chunks:
            pass
    raise _create_error(f"the body has {MAX_PARTS} parts or more")
