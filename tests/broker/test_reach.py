"""One answer for every protocol, and the right one while addresses and policy change."""

import contextlib
import itertools
import threading
from http.client import HTTPException
from ipaddress import ip_address

import pytest

from casemate.broker.network import Network
from tests.rigs import http2
from tests.rigs.broker import PUBLIC, ask, eventually
from tests.rigs.upstream import TcpServer, Upstream, reply

UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
NAMES = {
    "api.test": True,
    "API.Test.": True,
    "x.wild.test": True,
    "other.test": False,
    "wild.test": False,
    "xwild.test": False,
    "y.x.wild.test": False,
    "x.wild.test.other.test": False,
}


def relayed(guest, name):
    with contextlib.suppress(ConnectionResetError):
        return guest.connect(name, 22).recv(2) == b"hi"
    return False


CLIENTS = {
    "http": lambda guest, name: guest.fetch(name=name, port=80).status == 200,
    "https": lambda guest, name: guest.fetch(name=name).status == 200,
    "h2": lambda guest, name: http2.Client(guest, name).fetch().status == 200,
    "websocket": lambda guest, name: guest.fetch(name=name, headers=UPGRADE).status == 101,
    "tcp": relayed,
}


@pytest.mark.parametrize("protocol", CLIENTS)
def test_every_protocol_gets_the_same_verdicts(host, guest, api, plain, monkeypatch, protocol):
    monkeypatch.setattr("casemate.broker.caps.SNIFF_TIME", 0.01)
    # Python would compare the certificate with the name's final dot too.
    guest.trust.check_hostname = False
    kinds = [{}, {"protocol": "http"}, {"protocol": "tcp", "port": 22}]
    host.publish(*({"host": name} | kind for name in ("api.test", "*.wild.test") for kind in kinds))
    if protocol == "websocket":
        switch = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        api.routes["/"] = lambda _, peer: peer.sendall(switch)
    with TcpServer(lambda peer: peer.sendall(b"hi")) as server:
        host.network.ports[22] = server.port
        assert {name: CLIENTS[protocol](guest, name) for name in NAMES} == NAMES
    assert set(host.network.resolved) == {"api.test", "x.wild.test"}


@pytest.mark.slow
def test_a_new_address_at_every_lookup_fails_no_request(host, guest, plain):
    plain.routes["/"] = lambda _, peer: peer.sendall(reply(headers=["Connection: close"]))
    client, answers = guest.http(port=80), [str(ip_address(PUBLIC) + n) for n in range(1000)]
    for answer in answers:
        host.network.answers["api.test"] = [answer]
        assert ask(client).status == 200
    assert host.network.dialled == [([answer], 80) for answer in answers]


@pytest.mark.parametrize(
    ("live", "answers"),
    [("127.0.0.1", ["127.0.0.1"]), ("::1", ["::1"]), ("127.0.0.1", ["::1", "127.0.0.1"])],
    ids=["A", "AAAA", "both, with IPv6 dead"],
)
def test_either_family_will_do(host, guest, live, answers):
    host.network.connect, host.network.answers["api.test"] = Network().connect, answers
    with Upstream(address=live) as upstream:
        rule = {"host": "api.test", "protocol": "http", "port": upstream.port}
        host.publish(rule | {"networks": ["127.0.0.1", "::1"]})
        assert guest.fetch(port=upstream.port).data == b"ok"


@pytest.mark.slow
def test_a_swap_under_traffic_admits_nothing_that_both_policies_deny(host, guest, api):
    """Each host has a path under one policy, so a mixture of the two would show."""
    policies = [{"host": "api.test", "paths": ["/a"]}, {"host": "other.test", "paths": ["/b"]}]
    host.publish(policies[0])
    done = threading.Event()

    def keep_asking(name, path):
        client = guest.http(name)
        while not done.is_set():
            try:
                ask(client, path)
            except (OSError, HTTPException):
                client = guest.http(name)

    wishes = itertools.product(("api.test", "other.test"), ("/a", "/b"))
    threads = [threading.Thread(target=keep_asking, args=wish) for wish in wishes]
    try:
        for thread in threads:
            thread.start()
        for rule in policies * 5:
            host.publish(rule)
            since = len(api.requests)
            eventually(
                lambda r=rule, at=since: r["paths"][0] in {s.target for s in api.requests[at:]}
            )
    finally:
        done.set()
        for thread in threads:
            thread.join()
    seen = {(request.header("host"), request.target) for request in api.requests}
    assert seen == {("api.test", "/a"), ("other.test", "/b")}


def test_a_front_end_of_the_tenants_servers_counts_as_its_own_address(host, guest, api):
    servers = [{"address": "93.184.216.1", "names": ["front.test"]}]
    host.network.answers["front.test"] = [PUBLIC]
    host.publish({"host": "api.test"}, servers=servers)
    for address in (PUBLIC, "93.184.216.1"):
        host.network.answers["api.test"] = [address]
        assert b"is this host's" in guest.fetch().data
    rules = [{"host": "other.test", "port": port, "networks": PUBLIC} for port in (443, 8443)]
    host.publish(*rules, servers=servers)
    assert b"own API" in ask(guest.http("other.test", 8443, tls=True)).data
    assert host.network.dialled == []
    assert guest.fetch(name="other.test").data == b"ok"
