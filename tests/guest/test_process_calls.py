"""The agent's side of a start that the host cancels, over a real socket."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from casemate.guest import wire
from casemate.guest.call import Call
from casemate.guest.process_calls import ProcessCalls


async def test_start_that_the_host_has_canceled_spawns_nothing():
    agent_socket, host_socket = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=agent_socket)
    request = {"argv": ["true"], "user": "root", "env": {}, "cwd": "", "tag": ""}
    call = Call({**request, "stdin": False, "size": None}, reader, writer)
    assert not call.is_disconnected()
    with host_socket:
        host_socket.sendall(wire.CANCEL)
    calls = ProcessCalls(SimpleNamespace(env={}))
    with pytest.raises(wire.Refusal, match="canceled"):
        await calls.start(call)
    assert await calls.list(call) == {"processes": []}
    writer.close()
