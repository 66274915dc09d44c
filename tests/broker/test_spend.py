"""Invariant 5 for money, and the limits on requests, connections and bytes received."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from tests.rigs.broker import ask, eventually
from tests.rigs.services import claude_events, send_events, serve, serve_models
from tests.rigs.upstream import chunk, chunked_head, reply

pytestmark = pytest.mark.slow
# A mock call reads 100 tokens and writes 50, so it costs 0.0501 USD at these prices.
PRICES = {"mock": {"input": "1 USD", "output": "1000 USD"}}
COST = Decimal("0.0501")
CALL = {"model": "mock", "max_tokens": 100, "messages": []}
RESPONSES_CALL = {"max_tokens": None, "max_output_tokens": 100}
API = {"host": "api.test"}


def publish(host, spend="1 USD", preset="anthropic"):
    host.publish(
        {"host": "api.test", "credential": "llm"},
        credentials={
            "llm": {
                "preset": preset,
                "host": "api.test",
                "prices": PRICES,
                "provider_tools": "web_search",
            }
        },
        secrets={"llm": "sk-canary-0123456789"},
        limits={"spend": spend},
    )


@pytest.fixture
def guest(host, api):
    publish(host)
    serve_models(api)
    return host.guest()


def call(guest, path="/v1/messages", **changes):
    return guest.fetch(path, "POST", body=json.dumps(CALL | changes))


def charges(host, count):
    eventually(lambda: len(host.records("net.spend")) == count)
    return [Decimal(record["usd"]) for record in host.records("net.spend")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions", "/v1/responses"])
def test_a_call_is_settled_from_its_usage(host, guest, path, stream):
    publish(host, preset="anthropic" if "messages" in path else "openai")
    changes = RESPONSES_CALL if "responses" in path else {}
    response = call(guest, path, stream=stream, **changes)
    assert response.status == 200 and charges(host, 1) == [COST]
    # The guest did not ask for the event that holds only the usage.
    assert b'"choices": []' not in response.data


def test_built_in_prices_count_the_cache(host, guest, api):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 10_000, "output_tokens": 100}
    serve(api, "/v1/messages", {"usage": usage})
    system = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    call(guest, model="claude-sonnet-4-5", system=system)
    assert charges(host, 1) == [Decimal("0.003") + Decimal("0.003") + Decimal("0.0015")]
    assert Decimal(host.records("net.spend")[0]["reserved_usd"]) > Decimal("0.0075")


def test_fifty_parallel_calls_by_forks_never_pass_the_cap(host, guest, api):
    host.call("copy", {"source": guest.id, "target": "sandbox2", "share_budget": True})
    guests = [guest, host.guest("sandbox2")]
    with ThreadPoolExecutor(50) as threads:
        results = list(threads.map(lambda n: call(guests[n % 2], stream=n % 3 == 0), range(50)))
    # Each waits for the others, until the remaining budget covers no useful output.
    assert sorted(response.status for response in results) == [200] * 19 + [403] * 31
    assert len(api.requests) == 19 and sum(charges(host, 19)) <= 1
    assert b"limits.spend" in max(results, key=lambda response: response.status).data


def test_what_is_cut_short_costs_all_that_was_reserved(host, guest, api):
    for end in (False, True):
        api.routes["/v1/messages"] = lambda _, peer, end=end: (
            send_events(peer, claude_events()[:3], end=end),
            end or peer.close(),
        )
        client = guest.http()
        client.request("POST", "/v1/messages", json.dumps(CALL | {"stream": True}))
        eventually(lambda end=end: len(host.records("net.spend")) == 1 + end)
    assert all(cost > Decimal("0.1") for cost in charges(host, 2))


def test_a_call_that_goes_on_in_the_background_keeps_its_reservation(host, guest, api):
    publish(host, preset="openai")
    usage = {"input_tokens": 0, "output_tokens": 0}
    serve(api, "/v1/responses", {"status": "queued", "usage": usage})
    call(guest, "/v1/responses", background=True, **RESPONSES_CALL)
    assert charges(host, 1)[0] > Decimal("0.1")


def test_what_the_model_never_ran_costs_nothing(host, guest, api):
    api.routes["/v1/messages"] = lambda _, peer: peer.sendall(
        reply(status="429 Slow", headers=["Connection: close"])
    )
    assert call(guest).status == 429
    del host.network.ports[443]
    assert call(guest).status == 502 and charges(host, 2) == [0, 0]


PDF = {"type": "base64", "data": "JVBERg=="}
UNBOUNDED = {
    "model": {"model": "unheard-of"},
    "no model": {"model": None},
    "input": {"system": "a" * 900_000},
    "fallback": {"fallbacks": "default"},
    "thread": {"thread": {"type": "continue", "previous_message_id": "msg_1"}},
    "negative": {"max_tokens": -100},
    "tool": {"tools": [{"type": "web_search_20250305"}]},
    "tier": {"speed": "fast"},
    "file": {"messages": [{"content": [{"type": "document", "source": PDF}]}]},
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_call_whose_cost_has_no_bound_within_the_cap_is_refused(host, guest, name):
    response = call(guest, **UNBOUNDED[name])
    assert response.status == 403 and b"limits.spend" in response.data
    assert host.network.resolved == []


def test_the_upstream_reads_the_call_that_was_priced(host, guest, api):
    body = b'{"model": "dear", "model": "mock", "max_tokens": 1}'
    assert guest.fetch("/v1/messages", "POST", body=body).status == 200
    assert guest.fetch("/v1/messages", "POST", body=b"[1").status == 400
    override = {"X-HTTP-Method-Override": "POST"}
    assert guest.fetch("/v1/messages", body=body, headers=override).status == 403
    assert [b"dear" in seen.body for seen in api.requests] == [False]


@pytest.mark.skipif(os.getuid() != 0, reason="needs a network namespace")
def test_killing_the_broker_resets_no_cap_in_any_process(tmp_path):
    command = ["unshare", "-n", sys.executable, "-m", "tests.broker.killed", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr


def test_requests_are_counted_across_forks_and_restarts(host, guest):
    host.publish(API, limits={"requests": 3})
    host.call("copy", {"source": guest.id, "target": "sandbox2", "share_budget": True})
    assert guest.fetch().status == host.guest("sandbox2").fetch().status == 200
    host.stop("broker")
    host.start("broker")
    guest = host.guest()
    assert guest.fetch().status == 200 and b"limits.requests" in guest.fetch().data


def test_connections_are_counted_across_forks(host, guest):
    host.publish(API, limits={"connections": 1})
    host.call("copy", {"source": guest.id, "target": "sandbox2", "share_budget": True})
    held = guest.http()
    with pytest.raises(OSError):
        host.guest("sandbox2").fetch()
    assert "limits.connections" in eventually(lambda: host.records(verdict="deny"))[0]["reason"]
    assert ask(held).status == 200


def test_a_download_stops_visibly_at_its_limit(host, guest, api):
    host.publish(API, limits={"download": "1MiB"})
    serve(api, "/known", bytes(2 << 20))
    assert b"limits.download" in guest.fetch("/known").data
    wire = chunked_head() + chunk(bytes(2 << 20)) + chunk(b"")
    api.routes["/endless"] = lambda _, peer: peer.sendall(wire)
    with pytest.raises(OSError):
        guest.fetch("/endless")
    assert "limits.download" in host.records("net.error", target="/endless")[0]["reason"]
