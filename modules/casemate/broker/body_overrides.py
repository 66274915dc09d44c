"""Finds a `_method` parameter in a POST body, which web frameworks take as the request's method.

The body streams. The piece that would complete a forbidden override is never sent.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

import orjson
import re2

from casemate.broker import caps
from casemate.broker.messages import Refusal, fold
from casemate.broker.outgoing import Outgoing
from casemate.policy.matcher import Decision

# A value must end this soon after its name. The overlap between pieces holds both.
_VALUE_BYTES = 512
_OVERLAP_BYTES = 2 * _VALUE_BYTES
_MAX_MATCH_COUNT = 16


def _compile_search(pattern: str) -> Any:
    """RE2 scans in linear time, several times faster than `re` on these patterns."""
    options = re2.Options()
    options.encoding, options.case_sensitive = re2.Options.Encoding.LATIN1, False
    return re2.compile(pattern.encode(), options).search


def _spell_name(escape: str) -> str:
    """Match `_method` with any character escaped. PHP reads a dot in a name as an underscore."""
    characters = ["_.", *(letter + letter.upper() for letter in "method")]
    return "".join(
        rf"(?:\\?[{each}]|{escape}(?:{ord(each[0]):x}|{ord(each[1]):x}))" for each in characters
    )


class _Format(NamedTuple):
    search_name: Any
    # Matches from the last byte of the name's match, and captures the value.
    value: re.Pattern[bytes]


# Frameworks strip these from a name. A long run matches alone, since it may exceed the overlap.
_PADDING = r"(?:[+\s\[\]]|%20|%5b|%5d)"
_FORM = _Format(
    _compile_search(rf"(?:[&;]{_PADDING}*|{_PADDING}{{64}}){_spell_name('%')}[=\[\]%]"),
    re.compile(rb"[^=&]*=?([^&;]*)[&;]"),
)
_MULTIPART = _Format(
    _compile_search(
        r"""(?:;\s*name\*?\s*=|disposition:\s*name=|content-id:|\s{64}(?:name\*?)?\s*=?)"""
        rf"""[\s"'\[]*(?:utf-8'')?{_spell_name("%")}[\s"';\[\]]"""
    ),
    re.compile(rb"(?s).*?\n\r?\n(.*?)\r?\n--"),
)
_search_json_key = _compile_search(rf'"{_spell_name(r"\\u00")}"')


class BodyOverrideScanner:
    def __init__(self, out: Outgoing, formats: list[_Format], *, is_json: bool) -> None:
        self._out = out
        self._formats = formats
        self._is_json = is_json
        self._tail = b"&"
        self._size = 0
        # Only a top-level key counts in JSON, so the body is parsed if the name occurs at all.
        self._json_pieces: list[bytes] = []
        self._has_json_key = False

    async def check_piece(self, piece: bytes, *, is_last: bool) -> None:
        """Raise `Refusal` unless policy allows every method that the body has named so far."""
        out = self._out
        self._size += len(piece)
        is_last = is_last or self._size == out.length
        text = self._tail + piece
        self._tail = text[-_OVERLAP_BYTES:]
        values = [
            value for each in self._formats for value in _find_values(each, text, is_last=is_last)
        ]
        if self._is_json:
            values += await self._scan_json(piece, text, is_last=is_last)
        if methods := {value.strip().upper() for value in values} - {"", "POST"}:
            out.sandbox.judge(out.ask._replace(overrides=tuple(sorted(methods))))

    async def _scan_json(self, piece: bytes, text: bytes, *, is_last: bool) -> list[str]:
        self._has_json_key = self._has_json_key or _has_json_key(text)
        if self._size > caps.BODY_BYTES:
            if self._has_json_key:
                raise Refusal(413, f"a JSON body over {caps.BODY_BYTES} bytes has a `_method` key")
            return []
        if not is_last:
            self._out.hold(len(piece))
        self._json_pieces.append(piece)
        if not (is_last and self._has_json_key):
            return []
        return await self._out.sandbox.turns.heavy(_read_json_value, b"".join(self._json_pieces))


def _has_json_key(text: bytes) -> bool:
    """Two substring tests clear most bodies, for less than one call of RE2 costs."""
    return (b'_method"' in text or b"\\u00" in text) and bool(_search_json_key(text))


def _read_json_value(body: bytes) -> list[str]:
    try:
        document = orjson.loads(body)
    except ValueError:
        raise Refusal(400, "the body has a `_method` key, and is not valid JSON") from None
    value = document.get("_method") if isinstance(document, dict) else None
    return [] if value is None else [str(value)[:_VALUE_BYTES]]


def _find_values(body_format: _Format, text: bytes, *, is_last: bool) -> list[str]:
    values: list[str] = []
    index = 0
    while name := body_format.search_name(text, index):
        index = name.end() - 1
        following = text[index : index + _VALUE_BYTES]
        reaches_end = len(following) < _VALUE_BYTES
        value = body_format.value.match(following + b"&\n--" * (is_last and reaches_end))
        if not value and reaches_end and not is_last:
            break
        if not value or len(values) == _MAX_MATCH_COUNT:
            raise Refusal(400, "the body's `_method` parameter is too long, or repeated too often")
        values.append(unquote_plus(value[1].decode("latin-1")))
    return values


def create_scanner(out: Outgoing, decision: Decision) -> BodyOverrideScanner | None:
    """Return None if no method in this request's body could be forbidden."""
    if out.ask.method != "POST" or out.length == 0:
        return None
    if not (decision.guarded or decision.networks or (decision.rule and decision.rule.methods)):
        return None
    content_types = [value for name, value in out.fields if fold(name) == b"content-type"]
    content_type = b",".join(content_types).lower()
    if content_type == b"application/json" and out.whole and not _has_json_key(out.start):
        return None
    formats = [_MULTIPART] * (b"multipart/" in content_type)
    formats += [_FORM] * (b"x-www-form-urlencoded" in content_type)
    if formats and out.request.tokens(b"content-encoding") not in ([], [b"identity"]):
        raise Refusal(415, "a form with a Content-Encoding could hide a `_method` parameter")
    # Rack parses a POST with no Content-Type as a form.
    formats = formats or [_FORM] * (not content_type)
    is_json = b"/json" in content_type or b"+json" in content_type
    return BodyOverrideScanner(out, formats, is_json=is_json) if formats or is_json else None
