"""The relay is transparent to HTTP and WebSockets. Real clients and servers run on loopback."""

import asyncio
import contextlib
import gzip
import random

import aiohttp
import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus
from yarl import URL

from casemate.api import relay
from tests.rigs.http_server import serve_handler

UPGRADE_HEADERS = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
GET_REQUEST = b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"


@contextlib.asynccontextmanager
async def start_relay(server):
    """Yield the port of a relay to `server`."""
    origin = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def forward(request):
        url, headers = URL(origin + request.raw_path, encoded=True), relay.passable(request.headers)
        call = relay.pass_on(request, session, url, headers=headers)
        return await relay.cancel_on_disconnect(request, call)

    async with (
        relay.session(aiohttp.TCPConnector(), aiohttp.ClientTimeout()) as session,
        serve_handler(forward) as port,
    ):
        yield port


@contextlib.asynccontextmanager
async def open_raw_streams(request):
    """Send `request`, and yield the client's and the server's reader and writer."""
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda *streams: accepted.put_nowait(streams), "127.0.0.1")
    async with start_relay(server) as port, asyncio.timeout(30):
        client_reader, client_writer = await asyncio.open_connection("127.0.0.1", port)
        client_writer.write(request)
        server_reader, server_writer = await accepted.get()
        with (
            contextlib.closing(server),
            contextlib.closing(client_writer),
            contextlib.closing(server_writer),
        ):
            yield client_reader, client_writer, server_reader, server_writer


@contextlib.asynccontextmanager
async def open_websockets():
    """Yield the client's and the server's end of one relayed WebSocket."""
    accepted = asyncio.Queue()

    async def accept(connection):
        accepted.put_nowait(connection)
        await connection.wait_closed()

    def set_cookie(_connection, _request, response):
        response.headers["Set-Cookie"] = "session=1"

    options = {"subprotocols": ["chat"], "max_size": None}
    async with (
        serve(accept, "127.0.0.1", 0, process_response=set_cookie, **options) as server,
        start_relay(server) as port,
        connect(f"ws://127.0.0.1:{port}", proxy=None, **options) as client,
    ):
        yield client, await accepted.get()


@pytest.mark.parametrize("encoding", [b"gzip", b"br", b"zstd", b"aws-chunked"])
async def test_request_and_response_are_unchanged(encoding):
    body = gzip.compress(b"text")
    headers = b"Content-Encoding: %s\r\nContent-Length: %d\r\n" % (encoding, len(body))
    headers += b"Cookie: a=" + b"x" * 20_000 + b"\r\nX-Repeated: 1\r\nX-Repeated: 2\r\n"
    head = b"PUT //a/../%2f?b=%zz+ HTTP/1.1\r\nHost: a\r\n" + headers + b"\r\n"
    response = b"HTTP/1.1 299 Custom\r\nDate: now\r\nX-Latin-1: \xe9\r\n" + headers + b"\r\n" + body
    async with open_raw_streams(head + body) as (client_reader, _, server_reader, server_writer):
        assert await server_reader.readuntil(body) == head + body
        server_writer.write(response)
        assert await client_reader.readuntil(body) == response


async def test_stream_is_unbuffered_and_ends_when_the_client_disconnects():
    async with open_raw_streams(GET_REQUEST) as streams:
        client_reader, client_writer, server_reader, server_writer = streams
        await server_reader.readuntil(b"\r\n\r\n")
        server_writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        await client_reader.readuntil(b"\r\n\r\n")
        server_writer.write(b"data: 1\n\n")
        await client_reader.readuntil(b"data: 1\n\n")
        client_writer.close()
        assert await server_reader.read() == b""


async def test_unrequested_upgrade_is_refused():
    async with open_raw_streams(GET_REQUEST) as (client_reader, _, _, server_writer):
        server_writer.write(b"HTTP/1.1 101 OK\r\n" + UPGRADE_HEADERS + b"\r\n")
        assert (await client_reader.readline()).startswith(b"HTTP/1.1 503")


async def test_frames_that_arrive_with_the_handshake_are_delivered():
    request = b"GET / HTTP/1.1\r\nHost: a\r\n" + UPGRADE_HEADERS + b"\r\n"
    async with open_raw_streams(request) as (client_reader, _, server_reader, server_writer):
        await server_reader.readuntil(b"\r\n\r\n")
        server_writer.write(b"HTTP/1.1 101 OK\r\n" + UPGRADE_HEADERS + b"\r\n\x88\x02\x0f\xa0")
        server_writer.close()
        assert (await client_reader.read()).endswith(b"\r\n\r\n\x88\x02\x0f\xa0")


async def test_websocket_handshake_and_messages():
    async with open_websockets() as (client, server):
        assert (client.subprotocol, client.response.headers["Set-Cookie"]) == ("chat", "session=1")
        assert "permessage-deflate" in client.response.headers["Sec-WebSocket-Extensions"]
        for message in ("é", bytes(17 << 20), random.Random(0).randbytes(1 << 20)):
            for sender, receiver in ((client, server), (server, client)):
                assert (await asyncio.gather(sender.send(message), receiver.recv()))[1] == message


@pytest.mark.parametrize("closer_index", [0, 1], ids=["client", "server"])
@pytest.mark.parametrize(("code", "reason"), [(1000, ""), (4001, "expiré"), (1006, "")])
async def test_websocket_close(closer_index, code, reason):
    async with open_websockets() as connections:
        closer, peer = connections[closer_index], connections[1 - closer_index]
        if code == 1006:
            closer.transport.abort()
        else:
            await closer.close(code, reason)
        with pytest.raises(ConnectionClosed):
            await peer.recv()
        assert (peer.close_code, peer.close_reason) == (code, reason)


async def test_rejected_handshake_keeps_its_response():
    def reject(connection, _request):
        return connection.respond(401, "log in")

    async with (
        serve(None, "127.0.0.1", 0, process_request=reject) as server,
        start_relay(server) as port,
    ):
        with pytest.raises(InvalidStatus) as caught:
            await connect(f"ws://127.0.0.1:{port}", proxy=None)
    assert (caught.value.response.status_code, caught.value.response.body) == (401, b"log in")


@pytest.mark.parametrize(
    "head",
    [
        b"200 OK\r\nContent-Length : 5",
        b"200 O\x1bK\r\nContent-Length: 0",
        b"200 OK\r\nContent-Length: 0\r\nSet-Cookie: a=b;\x01Domain=test",
    ],
)
async def test_malformed_response_head_is_not_forwarded(head):
    async with open_raw_streams(GET_REQUEST) as (client_reader, _, _, server_writer):
        server_writer.write(b"HTTP/1.1 %b\r\n\r\n" % head)
        assert (await client_reader.readline()).startswith(b"HTTP/1.1 5")
