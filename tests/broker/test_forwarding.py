"""What is allowed arrives whole, and what is cut looks cut."""

import hashlib
import http.client
import random
import socket
import threading

import pytest

from casemate.broker import caps
from tests.rigs.broker import PATIENCE, ask, eventually, read_to_end
from tests.rigs.upstream import chunk, chunked_head, reply

BLOB = random.Random(0).randbytes((1 << 20) + 1)
CUT = (http.client.IncompleteRead, OSError)


def test_a_request_arrives_as_written_and_is_recorded(host, guest, api):
    target = "/@scope%2fname?b=%2F&a=1+2"
    response = guest.fetch(target, headers={"Host": "API.test:443", "X-Odd": "a  b"})
    assert (response.status, response.data) == (200, b"ok")
    [seen] = api.requests
    assert (seen.target, seen.header("host"), seen.header("x-odd")) == (
        target,
        "API.test:443",
        "a  b",
    )
    [record] = host.records()
    expected = {"event": "net.request", "verdict": "allow", "host": "api.test", "port": 443}
    expected |= {"sandbox": "sandbox1", "profile": "base", "actor": "key:test", "method": "GET"}
    assert expected.items() <= record.items()
    assert record["rule"].startswith("tenants/acme.yaml:") and record["policy"].startswith("sha256")


@pytest.mark.parametrize("port", [443, 80])
@pytest.mark.parametrize("chunked", [False, True])
def test_bodies_pass_both_ways_on_one_connection(guest, api, plain, port, chunked):
    upstream = api if port == 443 else plain
    upstream.routes["/"] = lambda seen, peer: peer.sendall(
        chunked_head() + (chunk(bytes(seen.body)) if seen.body else b"") + chunk(b"")
        if chunked
        else reply(bytes(seen.body))
    )
    client = guest.http(port=port)
    for body in (b"", b"x", BLOB):
        assert ask(client, method="POST", body=iter([body]) if chunked else body).data == body
    assert upstream.connections == 1


def test_upstream_connections_are_reused_within_a_sandbox_only(host, guest, api):
    for sandbox in (guest, guest, host.guest("sandbox2")):
        assert sandbox.fetch().status == 200
    assert [seen.connection for seen in api.requests] == [1, 1, 2]


@pytest.mark.slow
def test_a_crowds_upstream_connections_are_all_kept(guest, plain):
    crowd = threading.Barrier(100)
    plain.routes["/"] = lambda _, peer: (crowd.wait(30), peer.sendall(reply()))
    clients = [guest.http(port=80) for _ in range(crowd.parties)]
    for _ in range(2):
        for client in clients:
            client.request("GET", "/")
        assert {client.getresponse().read() for client in clients} == {b""}
    assert plain.connections == crowd.parties


def test_a_kept_connection_that_dies_is_replaced_for_a_read_alone(host, guest, api):
    api.routes["/"] = lambda seen, peer: (
        peer.close() if seen.connection == 1 or seen.method == "POST" else peer.sendall(reply())
    )
    assert guest.fetch("/first").status == 200
    assert guest.fetch().status == 200
    assert guest.fetch(method="POST").status == 502
    assert len(api.requests) == len(host.records(verdict="allow")) == 4


def test_bytes_after_a_reply_never_answer_the_next_request(guest, api):
    api.routes["/twice"] = lambda seen, peer: peer.sendall(reply(b"one") + reply(b"two"))
    client = guest.http()
    assert [ask(client, "/twice").data, ask(client).data] == [b"one", b"ok"]
    assert api.connections == 2


def test_replies_without_a_body_keep_the_connection_in_step(guest, api):
    api.routes["/204"] = lambda seen, peer: peer.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
    api.routes["/304"] = lambda seen, peer: peer.sendall(reply(b"abc", "304 Not Modified")[:-3])
    api.routes["/chunks"] = lambda seen, peer: peer.sendall(chunked_head())
    client = guest.http()
    assert ask(client, method="HEAD").getheader("content-length") == "2"
    assert ask(client, "/chunks", "HEAD").status == 200
    assert [ask(client, path).status for path in ("/204", "/304")] == [204, 304]
    assert (ask(client).data, api.connections) == (b"ok", 1)


def test_expect_is_answered_by_the_upstream(guest, api):
    sock = guest.connect("api.test")
    head = "PUT / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\nExpect: 100-continue\r\n"
    sock.sendall(f"{head}Content-Length: 2\r\n\r\n".encode())
    assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(b"hi")
    assert read_to_end(sock).endswith(b"\r\n\r\nok")
    assert api.requests[0].body == b"hi"


@pytest.mark.slow
def test_a_reply_before_the_end_of_the_body_reaches_a_client_that_is_still_sending(guest, api):
    def refuse(seen, peer):
        peer.sendall(reply(b"too big", "413 Content Too Large"))
        read_to_end(peer)

    api.early_routes["/"] = refuse
    response = guest.fetch(method="PUT", body=BLOB * 16)
    assert (response.status, response.data, response.will_close) == (413, b"too big", True)


def test_each_event_arrives_before_the_next_is_sent(guest, api):
    turn = threading.Semaphore(0)

    def events(seen, peer):
        peer.sendall(chunked_head("Content-Type: text/event-stream"))
        for number in range(3):
            turn.acquire(timeout=PATIENCE)
            peer.sendall(chunk(b"data: %d\n\n" % number))

    api.routes["/"] = events
    client = guest.http()
    client.request("GET", "/")
    response = client.getresponse()
    for number in range(3):
        turn.release()
        assert response.read1() == b"data: %d\n\n" % number


def test_a_redirect_is_handed_to_the_guest(host, guest, api):
    location = "https://other.test/"
    api.routes["/"] = lambda seen, peer: peer.sendall(
        reply(status="302 Found", headers=[f"Location: {location}"])
    )
    assert guest.fetch().getheader("location") == location
    assert host.network.resolved == ["api.test"]


@pytest.mark.parametrize(
    "start",
    [reply(b"0123456789")[:-3], chunked_head() + chunk(b"abc"), b"HTTP/1.1 200 OK\r\n\r\nabc"],
    ids=["length", "chunks", "no close_notify"],
)
def test_a_cut_reply_is_an_error_at_the_client_and_in_the_log(host, guest, api, start):
    api.routes["/"] = lambda seen, peer: (peer.sendall(start), peer.close())
    with pytest.raises(CUT):
        guest.fetch()
    assert len(host.records("net.error", host="api.test")) == 1


def test_a_cut_reply_resets_a_client_that_reads_until_the_close(guest, plain):
    plain.routes["/"] = lambda seen, peer: (
        peer.sendall(chunked_head() + chunk(b"a")),
        peer.close(),
    )
    with pytest.raises(ConnectionResetError):
        guest.send(b"GET / HTTP/1.0\r\n\r\n", port=80)


def test_a_cut_request_never_looks_whole_upstream(host, guest, api):
    sock = guest.connect("api.test")
    sock.sendall(
        b"PUT / HTTP/1.1\r\nHost: api.test\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
    )
    eventually(lambda: api.requests and api.requests[0].body)
    sock.close()
    eventually(lambda: host.records("net.error"))
    assert not api.requests[0].complete


def test_a_reply_that_ends_with_the_connection_is_whole(guest, api, plain):
    api.routes["/"] = lambda seen, peer: (peer.sendall(b"HTTP/1.0 200 OK\r\n\r\nab"), peer.unwrap())
    plain.routes["/"] = lambda seen, peer: (
        peer.sendall(b"HTTP/1.0 200 OK\r\n\r\nab"),
        peer.close(),
    )
    assert guest.fetch().data == guest.fetch(port=80).data == b"ab"
    assert guest.send(b"GET / HTTP/1.0\r\n\r\n").endswith(b"Connection: close\r\n\r\nab")
    assert api.requests[1].header("host") == "api.test"


@pytest.mark.parametrize("runs", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_the_tail_survives_an_immediate_close(guest, api, runs):
    wire = chunked_head("Connection: close") + chunk(BLOB) * 4 + chunk(b"")
    api.routes["/"] = lambda seen, peer: (peer.sendall(wire), peer.close())
    digests = {hashlib.sha256(guest.fetch().data).digest() for _ in range(runs)}
    assert digests == {hashlib.sha256(BLOB * 4).digest()}


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_reader_that_stalls_stops_the_writer(guest, api, direction):
    stalled, sent = threading.Event(), []

    def flood(sock):
        sock.settimeout(0.2)
        try:
            while len(sent) < 128:
                sock.sendall(BLOB)
                sent.append(1)
        finally:
            stalled.set()

    sock = guest.connect("api.test")
    if direction == "down":
        api.routes["/"] = lambda seen, peer: (peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n"), flood(peer))
        sock.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    else:
        api.early_routes["/"] = lambda seen, peer: stalled.wait(PATIENCE)
        sock.sendall(b"PUT / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 999999999\r\n\r\n")
        with pytest.raises(TimeoutError):
            flood(sock)
    assert stalled.wait(PATIENCE) and len(sent) < 64


def test_a_client_that_half_closes_gets_its_reply(guest, plain):
    sock = guest.connect("api.test", 80)
    sock.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    sock.shutdown(socket.SHUT_WR)
    assert read_to_end(sock).endswith(b"ok")


def test_a_half_closed_client_may_wait_for_a_slow_reply(host, guest, plain, monkeypatch):
    monkeypatch.setattr(caps, "ORPHAN_TIME", 0)
    plain.routes["/"] = lambda _, peer: (threading.Event().wait(0.45), peer.sendall(reply(b"late")))
    sock = guest.connect("api.test", 80)
    sock.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    sock.shutdown(socket.SHUT_WR)
    assert read_to_end(sock).endswith(b"late")


def test_a_closed_connection_gives_way_at_the_connection_limit(host, guest, plain, monkeypatch):
    monkeypatch.setattr(caps, "ORPHAN_TIME", 0)
    host.publish({"host": "api.test", "protocol": "http"}, limits={"connections": 1})
    plain.routes["/silent"] = lambda seen, peer: None
    with guest.connect("api.test", 80) as sock:
        sock.sendall(b"GET /silent HTTP/1.1\r\nHost: api.test\r\n\r\n")
        eventually(lambda: plain.requests)
    assert guest.fetch(port=80).data == b"ok"
    assert "closed the connection" in eventually(lambda: host.records("net.error"))[0]["reason"]


def test_upstream_sockets_send_keepalives(host, guest, plain):
    connect, sockets = host.network.connect, []

    async def record_socket(addresses, port):
        sock = await connect(addresses, port)
        sockets.append(host.opened.enter_context(sock.dup()))
        return sock

    host.network.connect = record_socket
    guest.fetch(port=80)
    assert sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert sockets[0].getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60


def test_a_client_that_leaves_frees_a_silent_upstream(host, guest, plain, monkeypatch):
    monkeypatch.setattr(caps, "IDLE_TIME", 0.3)
    plain.routes["/"] = lambda seen, peer: None
    with guest.connect("api.test", 80) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n")
    assert "closed the connection" in eventually(lambda: host.records("net.error"))[0]["reason"]


@pytest.mark.slow
def test_a_pause_in_a_reply_outlasts_every_time_limit(guest, api, monkeypatch):
    def slow(seen, peer):
        peer.sendall(chunked_head())
        threading.Event().wait(0.8)
        peer.sendall(chunk(b"late") + chunk(b""))

    api.routes["/slow"] = slow
    guest.fetch()
    for limit in [name for name in vars(caps) if name.endswith("_TIME")]:
        monkeypatch.setattr(caps, limit, 0.4)
    assert guest.fetch("/slow").data == b"late"


def test_a_slow_head_is_refused(guest, api, monkeypatch):
    client = guest.http()
    ask(client)
    monkeypatch.setattr(caps, "HEAD_TIME", 0.05)
    client.sock.sendall(b"GET / HTTP/1.1\r\nHo")
    assert read_to_end(client.sock).startswith(b"HTTP/1.1 408 ")


@pytest.mark.parametrize(
    "answer",
    [b"SSH-2.0-x\r\n", reply(headers=["Transfer-Encoding: chunked"]), reply(status="101 Go")],
    ids=["not HTTP", "ambiguous", "switch"],
)
def test_a_bad_reply_becomes_a_502(guest, api, answer):
    api.routes["/"] = lambda seen, peer: peer.sendall(answer)
    response = guest.fetch()
    assert response.status == 502 and b"api.test sent a bad reply" in response.data
