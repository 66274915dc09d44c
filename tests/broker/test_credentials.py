"""Invariant 3: the upstream gets the secret, and the guest never does."""

import base64
import gzip

import pytest

from casemate.broker.messages import Refusal
from casemate.broker.rulebook import Ask, Rulebook, Site
from casemate.broker.store import Store
from casemate.broker.vault import Vault
from tests.rigs.broker import ask
from tests.rigs.upstream import chunk, chunked_head, reply

SECRET = "sk-canary-0123456789abcdef"
MASK = b"*" * len(SECRET)
KEYED = {"host": "api.test", "paths": ["/", "/v1/**"], "credential": "key"}
OPEN = {"host": "api.test", "paths": ["/open"]}
GET = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"


def publish(host, secret=SECRET, limits=None, **credential):
    return host.publish(
        *(KEYED, OPEN, {"host": "other.test"}),
        credentials={"key": {"host": "api.test", "header": "X-Api-Key", **credential}},
        secrets={"key": secret} if secret else {},
        limits=limits,
    )


@pytest.fixture
def guest(host):
    publish(host)
    return host.guest()


def test_the_secret_replaces_whatever_the_guest_sent(host, guest, api):
    guest.fetch(headers={"x-api-KEY": "placeholder", "X_Api_Key": "mine"})
    guest.fetch(
        method="PUT", headers={"Connection": "x-api-key"}, body=iter([bytes(1 << 20), b"x"])
    )
    for seen in api.requests:
        assert [field for field in seen.headers if "key" in field[0]] == [("x-api-key", SECRET)]
    assert [record["credential"] for record in host.records()] == ["key", "key"]
    assert SECRET not in str(host.records())


def test_the_secret_goes_only_where_its_rule_says(guest, api):
    guest.fetch("/open")
    guest.fetch(name="other.test")
    guest.fetch(method="TRACE")
    assert guest.fetch(method="POST", headers={"X-HTTP-Method-Override": "TRACE"}).status == 403
    assert [seen.header("x-api-key") for seen in api.requests] == [None] * 3


def test_a_release_that_skipped_the_checks_still_sends_no_secret_in_clear_text(host, tmp_path):
    release = publish(host)
    profiles = release.tenant.profiles
    rule = profiles["base"].egress[0].model_copy(update={"protocol": "http"})
    profiles["base"] = profiles["base"].model_copy(update={"egress": (rule,)})
    with pytest.raises(Refusal, match="clear text"):
        Rulebook(release, Vault(Store(tmp_path / "db"), host.layout.sealing_key, "acme")).judge(
            "base", Ask(Site("http", "api.test", 443))
        )


def test_secrets_and_the_key_can_come_later_and_change(host, guest, api):
    client, key = guest.http(), host.layout.sealing_key.read_bytes()
    publish(host, None)
    assert b"casemate secret set acme/key" in ask(client).data
    host.layout.sealing_key.unlink()
    publish(host)
    assert b"no sealing key); an operator must run `casemate secret set" in ask(client).data
    assert host.network.resolved == []
    host.layout.sealing_key.write_bytes(key)
    ask(client)
    publish(host, "rotated-secret", format="Token {secret}")
    ask(client)
    assert [seen.header("x-api-key") for seen in api.requests] == [SECRET, "Token rotated-secret"]


def test_a_secret_cannot_add_fields(host, guest, api):
    publish(host, "a\r\nHost: other.test")
    assert guest.fetch().status == 403 and api.requests == []


def test_removing_a_secret_closes_the_streams_that_used_it(host, guest, api):
    api.routes["/"] = lambda seen, peer: peer.sendall(chunked_head())
    client = guest.http()
    client.request("GET", "/")
    response = client.getresponse()
    publish(host, None)
    with pytest.raises(OSError):
        response.read()
    assert "has no secret" in host.records("net.error")[0]["reason"]


def test_an_echo_is_masked_in_every_part_of_a_reply(guest, api):
    def echo(seen, peer):
        key = seen.header("x-api-key")
        peer.sendall(f"HTTP/1.1 103 {key}\r\nLink: {key}\r\n\r\n".encode())
        peer.sendall(chunked_head(f"Echo: {key}", f"{key}: name").replace(b"OK", key.encode()))
        for byte in f"<{key}>".encode():
            peer.sendall(chunk(bytes([byte])))
        peer.sendall(chunk(base64.b64encode(f"user:{key}".encode())))
        peer.sendall(f"0\r\nLate: {key}\r\n\r\n".encode())

    api.routes["/"] = echo
    got = guest.send(GET)
    assert SECRET.encode()[:8] not in got and got.endswith(b"Late: " + MASK + b"\r\n\r\n")
    assert got.count(MASK) == 8


def test_an_echo_is_masked_on_the_hosts_other_routes(guest, api):
    api.routes["/open"] = lambda seen, peer: peer.sendall(reply(SECRET.encode()))
    assert guest.fetch("/open").data == MASK


def test_the_guest_cannot_ask_for_compression(guest, api):
    guest.fetch(headers={"Accept-Encoding": "br", "TE": "gzip"})
    assert api.requests[0].headers == [
        *[("host", "api.test"), ("accept-encoding", "identity"), ("x-api-key", SECRET)]
    ]
    guest.fetch(name="other.test", headers={"Range": "bytes=0-3", "Accept-Encoding": "br"})
    assert [api.requests[1].header(name) for name in ("range", "accept-encoding")] == [
        *("bytes=0-3", "br")
    ]


def test_a_gzipped_echo_is_expanded_and_masked(guest, api):
    packed = gzip.compress(b"key " + SECRET.encode())
    api.routes["/"] = lambda seen, peer: peer.sendall(
        reply(packed, headers=["Content-Encoding: GZIP"])
    )
    response = guest.fetch()
    assert (response.data, response.getheader("content-encoding")) == (b"key " + MASK, None)


@pytest.mark.parametrize(
    "answer",
    [
        reply(b"hidden", headers=["Content-Encoding: br"]),
        reply(b"hidden", headers=["Content-Encoding: gzip", "Content-Encoding: gzip"]),
        reply(b"hidden", "206 Partial Content"),
        chunked_head().replace(b"chunked", b"gzip, chunked") + chunk(b"hidden") + chunk(b""),
    ],
    ids=["brotli", "twice", "slice", "transfer"],
)
def test_a_reply_that_cannot_be_searched_is_withheld(guest, api, answer):
    api.routes["/"] = lambda seen, peer: peer.sendall(answer)
    got = guest.send(GET)
    assert got.startswith(b"HTTP/1.1 502") and b"hidden" not in got


def test_cookies_that_the_credential_earned_are_dropped(guest, api):
    wire = chunked_head("Set-Cookie: a=1") + b"0\r\nSet-Cookie: b=2\r\n\r\n"
    api.routes["/"] = api.routes["/open"] = lambda seen, peer: peer.sendall(wire)
    assert b"Set-Cookie" not in guest.send(GET)
    assert guest.fetch("/open").getheader("set-cookie") == "a=1"


def test_events_are_not_held_back_while_replies_are_searched(guest, api):
    event = b"data: " + SECRET[:10].encode() + b"\n\n"
    api.routes["/"] = lambda seen, peer: peer.sendall(chunked_head() + chunk(event))
    client = guest.http()
    client.request("GET", "/")
    assert client.getresponse().read1() == event
