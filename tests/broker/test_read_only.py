import asyncio
import json
import threading

import pytest

from casemate.policy.explain import explain
from casemate.response import onhost
from casemate.response.onhost import Orders, obey
from casemate.runtime.ipc import CallError
from tests.rigs.broker import eventually
from tests.rigs.upstream import TcpServer, chunk, chunked_head

API, READ_ONLY = {"host": "api.test"}, {"read_only": True}
TCP = {"host": "db.test", "protocol": "tcp", "port": 7000}
MODEL = {
    "credentials": {"llm": {"preset": "anthropic", "host": "api.test"}},
    "secrets": {"llm": "a-model-key"},
}
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


def order(host, verb):
    return obey(host.layout, verb, {"actor": "alice", "reason": "release week"})


def test_only_reads_reach_the_upstream(host, api, guest):
    tenant = host.publish(API, keys=READ_ONLY).tenant
    for method in ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "PURGE", "MKCOL"):
        allowed = explain(tenant, "base", "https://api.test/", method).decision.allowed
        assert guest.fetch("/", method).status == (200 if allowed else 403)
    assert guest.fetch("/?_method=DELETE").status == 403
    assert guest.fetch(headers={"X-HTTP-Method-Override": "PUT"}).status == 403
    assert guest.fetch("/v1/messages", "POST", body="{}").status == 403
    assert [seen.method for seen in api.requests] == ["GET", "HEAD", "OPTIONS"]
    assert all("acme/base is read-only" in r["reason"] for r in host.records(verdict="deny"))


def test_what_cannot_be_judged_is_refused(host, api, guest):
    pinned = {"host": "other.test", "passthrough": True}
    tenant = host.publish(API, TCP, pinned, keys=READ_ONLY).tenant
    assert guest.fetch(headers=UPGRADE).status == 403
    for name, port in (("db.test", 7000), ("other.test", 443)):
        with pytest.raises(OSError):
            guest.send(b"hello", name, port)
    assert host.network.dialled == []
    for url in ("wss://api.test/", "tcp://db.test:7000", "https://other.test/"):
        assert "cannot be judged" in explain(tenant, "base", url).decision.reason


def test_a_model_may_be_asked_but_may_not_act(host, api, guest):
    host.publish(API | {"credential": "llm"}, keys=READ_ONLY, **MODEL)

    def status(body, path="/v1/messages"):
        text = body if isinstance(body, str) else json.dumps(body)
        return guest.fetch(path, "POST", body=text).status

    for acting in (
        {"mcp_servers": [{"url": "https://tools.test"}]},
        {"MCP_Servers": [{}]},
        {"tools": [{"type": "mcp"}]},
        {"tools": [{"Type": "code_execution_20250825"}]},
        {"tools": [1]},
    ):
        assert status(acting) == 403
    assert status({}, "/v1/files") == status({}, "/v1/things/v1/messages") == 403
    assert status("[]") == status("{") == 400
    assert api.requests == []
    assert status('{"tools": [{"type": "mcp"}], "tools": [{"name": "ls"}]}') == 200
    assert api.requests[0].body == b'{"tools":[{"name":"ls"}]}'


def test_git_fetches_and_does_not_push(host):
    github = {"preset": "github", "repositories": "corp/app", "branches": "*"}
    rules = ({"host": name, "credential": "hub"} for name in ("github.com", "api.github.com"))
    tenant = host.publish(*rules, credentials={"hub": github}).tenant
    for url, allowed in (
        ("github.com/corp/app.git/git-upload-pack", True),
        ("github.com/corp/app.git/git-receive-pack", False),
        ("api.github.com/repos/corp/app/issues", False),
    ):
        assert explain(tenant, "base", url, "POST").decision.allowed
        assert explain(tenant, "base", url, "POST", frozen=True).decision.allowed == allowed


def test_aws_takes_orders_by_get(host):
    credentials = {"aws": {"host": "ec2.test", "aws": {"region": "us-east-1", "service": "ec2"}}}
    tenant = host.publish({"host": "ec2.test", "credential": "aws"}, credentials=credentials).tenant
    for query, allowed in (
        ("Action=DescribeInstances", True),
        ("list-type=2&prefix=Action", True),
        ("Action=TerminateInstances", False),
        ("Action=ListQueues&%41ction=PurgeQueue", False),
        ("a=b;operation=DeleteQueue", False),
    ):
        url = f"https://ec2.test/?{query}"
        assert explain(tenant, "base", url).decision.allowed
        assert explain(tenant, "base", url, frozen=True).decision.allowed == allowed


def test_a_freeze_cuts_what_it_does_not_allow(host, api, guest):
    host.publish(API | {"credential": "llm", "paths": "/v1/messages"}, TCP, **MODEL)
    go_on = threading.Event()

    def slow(seen, peer):
        peer.sendall(chunked_head() + chunk(b"one\n"))
        go_on.wait(10)
        peer.sendall(chunk(b"two\n") + chunk(b""))

    api.routes["/v1/messages"] = slow
    replies = {}
    for method in ("GET", "PUT", "POST"):
        (client := guest.http()).request(method, "/v1/messages", body="{}")
        replies[method] = client.getresponse()
        assert replies[method].read(4) == b"one\n"
    with TcpServer(lambda peer: (peer.sendall(b"hi"), peer.recv(1))) as server:
        host.network.ports[7000] = server.port
        relay = guest.connect("db.test", 7000)
        assert relay.recv(2) == b"hi"
        assert order(host, "freeze")["result"]["frozen"]
        go_on.set()
        with pytest.raises(ConnectionResetError):
            relay.recv(1)
    assert replies.pop("GET").read() == b"two\n"
    for reply in replies.values():
        with pytest.raises(OSError):
            reply.read()
    eventually(lambda: len(host.records("net.error")) == 3)
    assert all("has frozen acme" in record["reason"] for record in host.records("net.error"))


def test_a_freeze_lasts_and_names_who_gave_it(host, api, guest):
    assert order(host, "freeze")["result"]["actor"] == "alice"
    assert guest.fetch("/", "POST").status == 403
    host.publish(API, TCP)
    host.stop("broker")
    host.start("broker")
    assert host.broker._frozen
    guest = host.guest()
    assert (guest.fetch("/", "POST").status, guest.fetch().status) == (403, 200)
    assert order(host, "thaw")["result"] == {"frozen": False}
    assert guest.fetch("/", "POST").status == 200


def test_with_no_log_a_freeze_holds_and_cannot_be_lifted(host, monkeypatch):

    def full(*_):
        raise CallError("unavailable", "the disk is full")

    monkeypatch.setattr(Orders, "record", full)
    assert "it is frozen, but" in order(host, "freeze")["error"]
    assert order(host, "thaw")["error"] and host.layout.freeze.exists()


def test_a_freeze_that_the_broker_does_not_confirm_is_an_error(host, monkeypatch):
    async def silent(*_):
        await asyncio.sleep(0.5)
        raise CallError("unavailable", "the broker did not answer in time")

    recorded = []
    monkeypatch.setattr(Orders, "record", lambda _, record: recorded.append(record[0]))
    monkeypatch.setattr(onhost, "_BROKER_TIME", 0.01)
    monkeypatch.setattr(onhost.ipc, "call_once", silent)
    assert "has not confirmed" in order(host, "freeze")["error"]
    assert host.layout.freeze.exists() and recorded == ["freeze.start"]
