"""A client that does not read never blocks a command, and never gets output with a gap."""

import asyncio
import random
import socket
from collections import deque

import pytest

from casemate.guest import output, wire


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(output, "SPOOL_DIRECTORY", tmp_path)
    monkeypatch.setattr(output, "MAX_SPOOL_BYTES", (1 << 20) + 3)
    monkeypatch.setattr(output, "BACKPRESSURE_SECONDS", 0.01)


@pytest.fixture
async def connection():
    """A subscriber, its writer, and a coroutine function that reads all that it sends."""
    agent_socket, host_socket = socket.socketpair()
    _, writer = await asyncio.open_connection(sock=agent_socket)
    host_socket.setblocking(False)
    subscriber = output.Subscriber(writer)

    async def read_all():
        received = bytearray()
        while data := await asyncio.get_running_loop().sock_recv(host_socket, 1 << 14):
            received += data
        return bytes(received)

    with host_socket:
        yield subscriber, writer, read_all
        subscriber.mute()
        writer.transport.abort()


def create_frames(count):
    generator = random.Random(count)
    sizes = (generator.randint(0, wire.OUTPUT_PIECE) for _ in range(count))
    return [wire.frame(wire.STDOUT, generator.randbytes(size)) for size in sizes]


def test_spool_is_a_fifo_across_wraparounds(tmp_path):
    spool, expected = output.Spool(), deque()
    for frame in create_frames(400):
        while spool.size + len(frame) > spool.capacity:
            assert spool.pop_frame() == expected.popleft()
        spool.push_frame(frame)
        expected.append(frame)
    assert [spool.pop_frame() for _ in expected] == list(expected)
    assert (spool.size, list(tmp_path.iterdir())) == (0, [])
    spool.close()


async def test_late_reader_gets_more_than_the_spool_holds(connection):
    subscriber, writer, read_all = connection
    frames = create_frames(200)
    for frame in frames[:20]:
        await subscriber.send_frame(frame)
    reading = asyncio.create_task(read_all())
    for frame in frames[20:]:
        await subscriber.send_frame(frame)
    await subscriber.flush()
    writer.close()
    assert await reading == b"".join(frames)


async def test_overflow_gives_a_prefix_and_an_error(connection, monkeypatch):
    monkeypatch.setattr(output, "OVERFLOW_SECONDS", 0.01)
    subscriber, writer, read_all = connection
    frames = create_frames(200)
    for frame in frames:
        await subscriber.send_frame(frame)
    reading = asyncio.create_task(read_all())
    with pytest.raises(wire.Refusal, match="overflowed"):
        await subscriber.flush()
    writer.close()
    received = await reading
    assert len(received) > output.MAX_SPOOL_BYTES // 2
    assert b"".join(frames).startswith(received)


async def test_disk_error_drops_the_client_and_not_the_command(connection, monkeypatch, tmp_path):
    monkeypatch.setattr(output, "SPOOL_DIRECTORY", tmp_path / "missing")
    subscriber, *_ = connection
    for frame in create_frames(50):
        await subscriber.send_frame(frame)
    with pytest.raises(wire.Refusal, match="overflowed"):
        await subscriber.flush()
