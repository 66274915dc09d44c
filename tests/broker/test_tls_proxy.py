"""A corporate proxy that speaks TLS, and the opt-in for a password in clear text."""

import base64
import json
import random
import socket

import pytest

from casemate.base.files import write_atomic
from casemate.policy.load import PolicyError
from tests.rigs import http2
from tests.rigs.broker import PUBLIC, read_to_end
from tests.rigs.tls_proxy import TlsProxy
from tests.rigs.upstream import reply

PASSWORD = "canary-proxy-password"
CONTENT = random.Random(0).randbytes(3 << 20)


@pytest.fixture
def proxy(host, authority):
    with TlsProxy(authority.server_context("proxy.test"), host.network.ports) as server:
        host.network.ports[3129] = server.port
        yield server


def publish_proxy(host, name="proxy.test", **settings):
    return host.publish(
        {"host": "api.test"},
        *({"host": "git.test", "protocol": "tcp", "port": port} for port in (22, 23)),
        credentials={"pass": {"host": name, "basic_user": "me"}},
        secrets={"pass": PASSWORD},
        proxy={"host": name, "port": 3129, "credential": "pass", **settings},
    )


def test_https_passes_through_a_tls_proxy(host, guest, api, proxy):
    publish_proxy(host, tls=True)
    api.routes["/"] = lambda seen, peer: peer.sendall(reply(seen.body))
    assert guest.fetch(method="PUT", body=CONTENT).data == CONTENT
    assert http2.Client(guest).fetch("/other").body == b"ok"
    assert proxy.heads[0].startswith(f"CONNECT {PUBLIC}:443 ")
    assert base64.b64encode(f"me:{PASSWORD}".encode()).decode() in proxy.heads[0]


def test_a_relay_keeps_its_half_close_and_its_resets(host, guest, proxy):
    publish_proxy(host, tls=True)
    sock = guest.connect("git.test", 22)
    sock.sendall(CONTENT)
    sock.shutdown(socket.SHUT_WR)
    assert read_to_end(sock) == b"greeting" + CONTENT
    with pytest.raises(ConnectionResetError):
        read_to_end(guest.connect("git.test", 23))


def test_a_proxy_with_another_name_gets_no_password(host, guest, proxy):
    publish_proxy(host, "other.test", tls=True)
    assert b"TLS to `upstream.proxy` failed" in guest.fetch().data and proxy.heads == []


def test_a_password_in_clear_text_needs_the_opt_in(host, guest):
    with pytest.raises(PolicyError, match="cleartext_password"):
        publish_proxy(host)
    stored = json.loads(publish_proxy(host, tls=True).model_dump_json())
    for key in ("tls", "cleartext_password"):
        del stored["tenant"]["upstream"]["proxy"][key]
    write_atomic(host.layout.release, json.dumps(stored).encode())
    assert b"cleartext_password" in guest.fetch().data and host.network.dialled == []
