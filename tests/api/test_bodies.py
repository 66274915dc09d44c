"""Request bodies are decoded within limits, and stalled requests time out."""

import asyncio
import gzip
import zlib

import httpx
import pytest
from aiohttp import web

from casemate.api import http_server
from casemate.guest import wire
from tests.rigs.http_server import serve_handler

# Expands to several output chunks.
CONTENT = b"0123456789" * 300_000


async def echo_body(request):
    return web.Response(body=await request.read())


async def post_body(encoding, body):
    async with serve_handler(echo_body) as port, httpx.AsyncClient(trust_env=False) as client:
        headers = {"Content-Encoding": encoding}
        return await client.post(
            f"http://127.0.0.1:{port}", content=body, headers=headers, timeout=60
        )


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("identity", bytes),
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:5]) + gzip.compress(data[5:])),
        ("deflate", zlib.compress),
    ],
)
async def test_body_is_decoded(encoding, encode):
    assert (await post_body(encoding, encode(CONTENT))).content == CONTENT


@pytest.mark.parametrize(
    ("encoding", "body", "message"),
    [
        ("gzip", b"plain", "error decompressing"),
        ("gzip", gzip.compress(b"text")[:-1], "truncated"),
        ("gzip", gzip.compress(b"text") + b"garbage", "error decompressing"),
        ("gzip", gzip.compress(bytes(wire.MAX_FRAME + 1)), "maximum size"),
        ("br", b"text", "unsupported Content-Encoding"),
    ],
    ids=["plain", "truncated", "trailing", "oversize", "unsupported"],
)
async def test_invalid_body_is_refused(encoding, body, message):
    response = await post_body(encoding, body)
    assert response.status_code == 400
    assert message in response.json()["message"]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"POST / HTTP/1.1\r\nHost", b""),
        (b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nx", b"HTTP/1.1 408"),
    ],
    ids=["head", "body"],
)
async def test_stalled_request_times_out(monkeypatch, caplog, sent, expected):
    monkeypatch.setattr(http_server, "IDLE_TIMEOUT_SECONDS", 0.4)
    async with serve_handler(echo_body) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(sent)
        assert (await asyncio.wait_for(reader.read(), 20))[:12] == expected
        writer.close()
    assert not [record for record in caplog.records if record.exc_info]


async def test_backpressure_is_not_a_stall(monkeypatch):
    monkeypatch.setattr(http_server, "IDLE_TIMEOUT_SECONDS", 0.4)

    async def read_slowly(request):
        await asyncio.sleep(0.8)
        return await echo_body(request)

    async with serve_handler(read_slowly) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 3000000\r\n\r\n" + CONTENT)
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()
