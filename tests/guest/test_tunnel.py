"""The tunnel finds a listener on any local address."""

import socket

import pytest

from casemate.guest.tunnel import _iterate_addresses


@pytest.mark.parametrize("address", ["127.0.1.1", "127.9.8.7", "::1", "::"])
def test_listener_is_found(address):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, 0), family=family)
    except OSError:
        pytest.skip(f"NOT RUN: this kernel cannot listen on {address}")
    with listener:
        expected = "::1" if address == "::" else address
        assert expected in _iterate_addresses(listener.getsockname()[1])
