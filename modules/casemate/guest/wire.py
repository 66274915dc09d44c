"""Frames between the api and the agent: one kind byte, a four-byte length and the payload.

Each connection carries one request. Connect's stream envelopes have the same layout.
"""

import asyncio
import json
import struct
from typing import Any

JSON, STDOUT, STDERR, DATA, PTY = 0, 3, 4, 5, 6
HEADER = struct.Struct("!BI")
MAX_FRAME = 4 << 20
# The most in one frame: of a file, of a command's output, and of a list's items.
PIECE, OUTPUT_PIECE, BATCH = 1 << 20, 1 << 16, 200
# Control bytes from the host on a command's connection: send no more output; the exit is in the
# audit log; the caller never got the pid, so kill the command.
MUTE, ACKNOWLEDGE, CANCEL = b"\0", b"\1", b"\2"
# How many exits of finished commands the agent keeps.
MAX_EXIT_COUNT = 1024


class Refusal(Exception):
    """A request that the agent cannot carry out. `code` is one of Connect's error codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def json_frame(value: Any, kind: int = JSON) -> bytes:
    return frame(kind, json.dumps(value).encode())


async def read_frame(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    kind, size = HEADER.unpack(await reader.readexactly(HEADER.size))
    if size > MAX_FRAME:
        raise ValueError(f"a frame is over {MAX_FRAME} bytes")
    return kind, await reader.readexactly(size)
