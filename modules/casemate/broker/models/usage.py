"""Reads the usage from a provider's reply as it passes: JSON, server-sent or AWS events."""

import base64
import contextlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from casemate.broker import caps
from casemate.broker.messages import Refusal

_FINAL_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
# Total length, length of the headers, and a checksum. Another checksum ends the frame.
_PRELUDE = struct.Struct(">III")
_CHECKSUM_SIZE = 4
# A string header, as the AWS event stream encodes it.
_EVENT_HEADER = b"\x0d:message-type\x07\x00\x05event"
_MAX_ITEM_IDS = 64
_MAX_ID_LENGTH = 200
# The model writes all of such an item, so the output tokens bound its size.
_GENERATED_ITEMS = ("custom_tool_call", "function_call", "message", "reasoning")
_TRAFFIC_TIERS = {
    "ON_DEMAND": "standard",
    "ON_DEMAND_PRIORITY": "priority",
    "ON_DEMAND_FLEX": "flex",
}


def parse_event(text: bytes | bytearray) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := orjson.loads(text), dict):
            return value
    return {}


def _count_text_bytes(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode())
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("type", "role", "id")]
    return sum(map(_count_text_bytes, value)) if isinstance(value, list) else 0


@dataclass(slots=True)
class UsageReport:
    """What the events of one reply have said so far."""

    usage: dict[str, Any] = field(default_factory=dict)
    price_options: dict[str, str] = field(default_factory=dict)
    response_id: str | None = None
    item_ids: list[str] = field(default_factory=list)
    output_bytes: int = 0
    has_output: bool = False
    # Whether `usage` counts the output so far.
    has_output_usage: bool = False
    has_failed: bool = False
    is_background: bool = False
    # The last event that matters has been seen. A client may disconnect now.
    is_finished: bool = False

    def add_event(self, event: dict[str, Any]) -> None:
        event_type = event.get("type")
        inner = event.get("message") or event.get("response")
        inner = inner if isinstance(inner, dict) else event
        if isinstance(response_id := inner.get("id"), str):
            self.response_id = response_id[:_MAX_ID_LENGTH]
        if output := event.get("delta") or event.get("candidates") or event.get("choices"):
            self.output_bytes += _count_text_bytes(output)
        self.has_output |= bool(output or event.get("item"))
        status = inner.get("status")
        if status in ("queued", "in_progress"):
            self.is_background |= event_type is None or inner.get("background") is True
        usage = inner.get("usage") or inner.get("usageMetadata")
        if isinstance(usage, dict) and status not in ("queued", "in_progress"):
            self._add_usage(usage, inner)
            # Anthropic's first event leaves out the output.
            self.has_output_usage = event_type != "message_start"
        if event_type == "error" or status == "failed" or (event.get("error") and not status):
            self.has_failed = True
        # Bedrock's last event has `metrics`.
        is_final = event_type in _FINAL_EVENTS or is_usage_only(event) or "metrics" in event
        self.is_finished |= self.has_failed or is_final

    def _add_usage(self, usage: dict[str, Any], reply: dict[str, Any]) -> None:
        if isinstance(items := reply.get("output"), list):
            self.item_ids = [
                str(item.get("id"))[:_MAX_ID_LENGTH]
                for item in items[:_MAX_ITEM_IDS]
                if isinstance(item, dict) and item.get("type") in _GENERATED_ITEMS
            ]
        self.usage |= {key: value for key, value in usage.items() if value is not None}
        options = {key: usage.get(key) for key in ("inference_geo", "speed")}
        options["service_tier"] = (
            usage.get("service_tier")
            or usage.get("serviceTier")
            or reply.get("service_tier")
            or _TRAFFIC_TIERS.get(str(usage.get("trafficType")))
        )
        self.price_options |= {key: value for key, value in options.items() if type(value) is str}


def is_usage_only(event: dict[str, Any]) -> bool:
    """Return whether it is the last event of a chat completion that reports usage."""
    return event.get("choices") == [] and bool(event.get("usage"))


class JsonReader:
    """Each reader's `feed` returns the bytes to forward."""

    def __init__(self, report: UsageReport) -> None:
        self._report = report
        self._buffer = bytearray()

    def feed(self, data: bytes, *, is_last: bool) -> bytes:
        if len(self._buffer) <= caps.BODY_BYTES:
            self._buffer += data
        if is_last:
            with contextlib.suppress(orjson.JSONDecodeError):
                reply = orjson.loads(self._buffer)
                # Gemini streams a JSON array unless the client asks for events.
                for event in reply if isinstance(reply, list) else [reply]:
                    if isinstance(event, dict):
                        self._report.add_event(event)
        return data


class _StreamReader:
    def __init__(self, report: UsageReport) -> None:
        self._report = report
        self._buffer = bytearray()

    def _append(self, data: bytes) -> None:
        if len(self._buffer) > caps.BODY_BYTES:
            raise Refusal(502, f"the upstream sent an event of over {caps.BODY_BYTES} bytes")
        self._buffer += data


class ServerSentEventReader(_StreamReader):
    def __init__(self, report: UsageReport, *, drop_usage_event: bool) -> None:
        super().__init__(report)
        self._drop_usage_event = drop_usage_event

    def feed(self, data: bytes, *, is_last: bool) -> bytes:
        self._append(data)
        buffer = self._buffer
        line_end = max(buffer.rfind(end, -len(data)) for end in (b"\n", b"\r")) + 1
        size = len(buffer) if is_last else line_end
        lines = bytes(buffer[:size]).splitlines(keepends=True)
        del buffer[:size]
        return b"".join(map(self._read_line, lines))

    def _read_line(self, line: bytes) -> bytes:
        if not line.startswith(b"data:"):
            return line
        payload = line.removeprefix(b"data:")
        self._report.add_event(event := parse_event(payload))
        self._report.is_finished |= payload.strip() == b"[DONE]"
        return b"" if self._drop_usage_event and is_usage_only(event) else line


class AwsEventReader(_StreamReader):
    def feed(self, data: bytes, *, is_last: bool) -> bytes:
        self._append(data)
        for headers, payload in self._take_frames():
            event = parse_event(payload) if _EVENT_HEADER in headers else {"type": "error"}
            # InvokeModel wraps each of the model's own events.
            if isinstance(encoded := event.get("bytes"), str):
                with contextlib.suppress(ValueError):
                    event = parse_event(base64.b64decode(encoded))
            self._report.add_event(event)
        return data

    def _take_frames(self) -> Iterator[tuple[bytearray, bytearray]]:
        buffer = self._buffer
        while len(buffer) >= _PRELUDE.size:
            frame_size, headers_size, _ = _PRELUDE.unpack_from(buffer)
            payload_start = _PRELUDE.size + headers_size
            if frame_size < payload_start + _CHECKSUM_SIZE:
                raise Refusal(502, "the upstream sent a malformed event stream")
            if len(buffer) < frame_size:
                return
            frame = buffer[: frame_size - _CHECKSUM_SIZE]
            del buffer[:frame_size]
            yield frame[_PRELUDE.size : payload_start], frame[payload_start:]


type Reader = JsonReader | ServerSentEventReader | AwsEventReader
