"""WebSockets, passthrough, and the corporate proxy."""

import base64
import contextlib
import socket
import ssl
import threading

import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.rigs.broker import PUBLIC, eventually, read_to_end
from tests.rigs.upstream import TcpServer

pytestmark = pytest.mark.slow
SECRET = "sk-canary-0123456789abcdef"
GET = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"
PINNED = {"host": "api.test", "passthrough": True}


def publish(host, **more):
    host.publish(
        {"host": "api.test", "paths": ["/chat"], "credential": "key"},
        {"host": "other.test"},
        credentials={"key": {"host": "api.test"}},
        secrets={"key": SECRET},
        **more,
    )


@pytest.fixture
def chat(host, guest, authority):
    """Opens WebSockets to a server that first repeats its key, in pieces, and then echoes."""

    def talk(peer):
        key = peer.request.headers.get("authorization", "none")
        with contextlib.suppress(ConnectionClosedError):
            peer.send(["é" + key[:12], key[12:20], key[20:]])
            for message in peer:
                peer.send(message)

    context = authority.server_context("api.test", "other.test")
    with serve(talk, "127.0.0.1", 0, ssl=context, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host.network.ports[443] = server.socket.getsockname()[1]
        publish(host)
        yield lambda name="api.test", path="/chat": connect(
            f"wss://{name}{path}",
            sock=guest.connect(name, tls=False),
            ssl=guest.trust,
            max_size=None,
        )


@pytest.mark.parametrize("name", ["api.test", "other.test"])
def test_a_websocket_gets_the_credential_and_never_gives_it_back(host, chat, name):
    with chat(name) as peer:
        assert peer.recv() == ("éBearer " + "*" * len(SECRET) if name == "api.test" else "énone")
        for message in ("word", "é" * 400_000, bytes(range(256)) * 4000):
            peer.send(message)
            assert peer.recv() == message
        assert peer.ping().wait(10)
    assert peer.close_code == 1000 and len(host.records(verdict="allow")) == 1


def test_a_websocket_is_judged_and_ends_with_its_rule(host, chat):
    with pytest.raises(InvalidStatus, match="403"), chat(path="/admin"):
        pass
    with chat() as peer, pytest.raises(ConnectionClosedError):
        peer.recv()
        host.publish()
        peer.recv(10)


def test_frames_count_towards_the_upload_limit(host, chat):
    publish(host, limits={"upload": "10KiB"})
    with chat() as peer, pytest.raises(ConnectionClosedError):
        peer.recv()
        peer.send(bytes(20_000))
        peer.recv(10)
    assert "limits.upload" in host.records("net.error")[0]["reason"]


def pinned(guest, authority, name="api.test"):
    trust = ssl.create_default_context(cadata=authority.certificate_pem)
    trust.check_hostname = False
    return trust.wrap_socket(
        guest.connect("api.test", tls=False), server_hostname=name, suppress_ragged_eofs=False
    )


def test_passthrough_shows_the_upstreams_own_certificate(host, guest, api, authority):
    host.publish(PINNED)
    with pinned(guest, authority) as sock:
        sock.sendall(GET)
        assert sock.recv(1000).endswith(b"ok")
        host.publish({"host": "api.test"})
        with pytest.raises(OSError):
            sock.recv(1)
    assert [record["event"] for record in host.records()] == ["net.connect", "net.error"]


@pytest.mark.parametrize("name", ["other.test", None])
def test_passthrough_needs_the_dialled_name_in_the_hello(host, guest, api, authority, name):
    host.publish(PINNED, {"host": "other.test"})
    with pytest.raises(OSError), pinned(guest, authority, name):
        pass
    with pytest.raises(ConnectionResetError), guest.connect("api.test", tls=False) as sock:
        sock.sendall(GET)
        sock.recv(1)
    assert host.network.resolved == [] and len(host.records(verdict="deny")) == 2


def test_a_cut_relay_leaves_no_bytes_for_the_next(host, guest):
    database = {"host": "db.test", "protocol": "tcp", "port": 5432}
    with TcpServer(lambda peer: peer.sendall(read_to_end(peer))) as server:
        host.network.ports[5432] = server.port
        host.publish(database, limits={"upload": "1KiB"})
        with pytest.raises(ConnectionError):
            guest.send(b"private" * 1000, "db.test", 5432)
        with host.guest("sandbox2").connect("db.test", 5432) as sock:
            sock.sendall(b"mine")
            sock.shutdown(socket.SHUT_WR)
            assert read_to_end(sock) == b"mine"


@pytest.fixture
def proxy(host, api):
    """Tunnels port 443 to the mock upstream, greets on port 22, and refuses the rest."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def handle(peer):
        server.heads.append(head := peer.recv(1 << 16).decode())
        if ":22 " in head:
            return peer.sendall(b"HTTP/1.1 200 OK\r\n\r\nSSH-2.0")
        if ":443 " not in head:
            return peer.sendall(b"HTTP/1.1 407 " + head.split()[-1].encode() + b"\r\n\r\n")
        with socket.create_connection(("127.0.0.1", api.port)) as far:
            peer.sendall(b"HTTP/1.0 200 Established\r\n\r\n")
            threading.Thread(target=copy, args=(far, peer), daemon=True).start()
            return copy(peer, far)

    def publish(**settings):
        host.publish(
            *(
                {"host": "api.test"},
                {"host": "other.test"},
                {"host": "api.test", "protocol": "http"},
            ),
            {"host": "git.test", "protocol": "tcp", "port": 22},
            credentials={"pass": {"host": "proxy.test", "basic_user": "me"}},
            secrets={"pass": SECRET},
            addresses={"proxy.test": "10.0.0.3"},
            proxy={"host": "proxy.test", "port": 3128, "networks": "10.0.0.3", **settings},
        )

    with TcpServer(handle) as server:
        server.heads, server.publish = [], publish
        host.network.ports[3128] = server.port
        yield server


def test_a_proxy_is_given_checked_addresses_and_its_password(host, guest, proxy, api):
    proxy.publish(credential="pass", cleartext_password=True, bypass="other.test")
    assert guest.fetch().data == guest.fetch(name="other.test").data == b"ok"
    password = base64.b64encode(f"me:{SECRET}".encode())
    assert (
        proxy.heads[0].startswith(f"CONNECT {PUBLIC}:443 ") and password.decode() in proxy.heads[0]
    )
    assert host.network.dialled == [(["10.0.0.3"], 3128), ([PUBLIC], 443)]
    assert api.requests[0].header("proxy-authorization") is None
    assert guest.connect("git.test", 22).recv(7) == b"SSH-2.0"
    refused = guest.fetch(port=80)
    assert refused.status == 502 and b"407" in refused.data and password not in refused.data


def test_a_proxy_is_no_way_to_a_private_address(host, guest, proxy):
    proxy.publish()
    host.network.answers["api.test"] = ["10.0.0.9"]
    assert guest.fetch().status == 403 and proxy.heads == []
    proxy.publish(resolves=True)
    assert guest.fetch().status == 200
    eventually(lambda: proxy.heads[0].startswith("CONNECT api.test:443 "))
