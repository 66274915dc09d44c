"""Output limits that fit the budget, and charges that follow each provider's usage."""

import base64
import contextlib
import json
import random
import struct
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.broker.messages import Refusal
from casemate.broker.models.images import count_png_patches, estimate_image_tokens
from casemate.broker.models.usage import (
    AwsEventReader,
    JsonReader,
    ServerSentEventReader,
    UsageReport,
)
from tests.rigs.broker import eventually as wait_until
from tests.rigs.services import claude_events, send_events, serve, serve_models

# 100 input tokens and 50 output tokens cost 0.0501 USD.
PRICES = {"mock": {"input": "1 USD", "output": "1000 USD", "context": 900_000}}
USAGE = {"input_tokens": 100, "output_tokens": 50}


def publish_policy(host, preset, spend="1 USD", paths=None):
    host.publish(
        {"host": "api.test", "credential": "llm"} | ({"paths": paths} if paths else {}),
        credentials={"llm": {"preset": preset, "host": "api.test", "prices": PRICES}},
        secrets={"llm": "sk-canary-0123456789"},
        limits={"spend": spend} if spend else {},
    )


@pytest.fixture
def guest(host, api):
    serve_models(api)
    return host.guest()


def post_call(guest, path, **fields):
    return guest.fetch(path, "POST", body=json.dumps({"model": "mock"} | fields))


def get_spend_records(host, count=1):
    wait_until(lambda: len(host.records("net.spend")) == count)
    return host.records("net.spend")


def serve_events(api, path, events):
    api.routes[path] = lambda _, peer: send_events(peer, events)


@pytest.mark.parametrize(
    ("preset", "path", "body", "limit_path"),
    [
        ("anthropic", "/v1/messages", {"model": "mock", "max_tokens": 128_000}, ["max_tokens"]),
        ("openai", "/v1/responses", {"model": "mock"}, ["max_output_tokens"]),
        (
            "openai",
            "/v1/responses",
            {"model": "mock", "max_output_tokens": 0},
            ["max_output_tokens"],
        ),
        ("openai", "/v1/chat/completions", {"model": "mock"}, ["max_completion_tokens"]),
        ("openai", "/v1/chat/completions", {"model": "mock", "max_tokens": 9999}, ["max_tokens"]),
        ("gemini", "/v1/models/mock:generateContent", {}, ["generationConfig", "maxOutputTokens"]),
        (
            "gemini",
            "/v1/models/mock:generateContent",
            {"generation_config": {"max_output_tokens": 9999}},
            ["generation_config", "max_output_tokens"],
        ),
        ("bedrock", "/model/mock/converse", {}, ["inferenceConfig", "maxTokens"]),
    ],
)
def test_the_output_limit_is_fitted_to_the_budget(host, guest, api, preset, path, body, limit_path):
    publish_policy(host, preset)
    assert guest.fetch(path, "POST", body=json.dumps(body)).status == 200
    limit = json.loads(api.requests[0].body)
    for key in limit_path:
        limit = limit[key]
    assert 400 < limit < 500 and host.records("net.request")[0]["output_limit"] == limit
    assert Decimal(get_spend_records(host)[0]["reserved_usd"]) > Decimal(limit) / 1000


def test_each_candidate_counts_against_the_budget(host, guest, api):
    publish_policy(host, "openai")
    assert post_call(guest, "/v1/chat/completions", n=4).status == 200
    assert json.loads(api.requests[0].body)["max_completion_tokens"] == 124
    assert post_call(guest, "/v1/chat/completions", n=100).status == 403


def test_the_thinking_budget_stays_under_the_fitted_limit(host, guest, api):
    publish_policy(host, "anthropic", "4 USD")
    thinking = {"type": "enabled", "budget_tokens": 30_000}
    assert post_call(guest, "/v1/messages", max_tokens=32_000, thinking=thinking).status == 200
    sent = json.loads(api.requests[0].body)
    assert 1024 <= sent["thinking"]["budget_tokens"] < sent["max_tokens"] < 2000


def test_a_call_with_no_limit_reserves_the_models_output_and_not_its_context(host, guest, api):
    publish_policy(host, "openai", "100 USD")
    assert post_call(guest, "/v1/responses", model="gpt-4o", input="hi").status == 200
    assert json.loads(api.requests[0].body)["max_output_tokens"] == 16_384
    assert Decimal(get_spend_records(host)[0]["reserved_usd"]) < Decimal("0.2")


def test_stored_context_is_reserved(host, guest, api):
    publish_policy(host, "anthropic", "0.5 USD")
    serve(api, "/v1/messages", {"id": "msg_1", "usage": USAGE | {"input_tokens": 100_000}})
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    assert post_call(guest, "/v1/messages", max_tokens=1, thread=thread).status == 403
    assert post_call(guest, "/v1/messages", max_tokens=1).status == 200
    assert post_call(guest, "/v1/messages", max_tokens=1, thread=thread).status == 200
    reserved = Decimal(get_spend_records(host, 2)[1]["reserved_usd"])
    assert Decimal("0.11") < reserved < Decimal("0.12")


@pytest.mark.parametrize(
    "fields",
    [
        {"multi_agent": {"enabled": True}},
        {"reasoning": {"mode": "pro"}},
        {"service_tier": "priority"},
        {"context_management": [{"type": "compaction"}]},
    ],
)
def test_features_with_no_bound_are_refused_under_a_cap(host, guest, fields):
    publish_policy(host, "openai")
    assert post_call(guest, "/v1/responses", **fields).status == 403
    assert host.network.dialled == []


def test_a_header_cannot_hide_a_price_option(host, guest):
    headers = {"x-amzn-bedrock-service-tier": "default"}
    for preset, path, body in (
        ("openai", "/v1/responses", {"model": "mock", "service_tier": "priority"}),
        ("bedrock", "/model/mock/converse", {"serviceTier": {"type": "flex"}}),
    ):
        publish_policy(host, preset)
        response = guest.fetch(path, "POST", body=json.dumps(body), headers=headers)
        assert response.status == 403 and b"has no price" in response.data


def test_a_second_spelling_cannot_hide_the_output_limit(host, guest, api):
    publish_policy(host, "bedrock")
    body = {"inferenceConfig": {"maxTokens": 64_000}, "inference_config": None}
    assert guest.fetch("/model/mock/converse", "POST", body=json.dumps(body)).status == 200
    assert json.loads(api.requests[0].body)["inferenceConfig"]["maxTokens"] < 500
    publish_policy(host, "gemini")
    config = {"maxOutputTokens": 64_000}
    response = post_call(
        guest, "/v1/models/mock:generateContent", generationConfig=config, generation_config=None
    )
    assert response.status == 403


def test_a_stored_output_item_is_reserved_by_its_size(host, guest, api):
    publish_policy(host, "openai", "0.5 USD")
    item = {"type": "reasoning", "id": "rs_1", "summary": []}
    serve(api, "/v1/responses", {"id": "resp_1", "output": [item], "usage": USAGE})
    assert post_call(guest, "/v1/responses", input=[item]).status == 403
    assert post_call(guest, "/v1/responses").status == 200
    assert post_call(guest, "/v1/responses", input=[item]).status == 200


def test_a_background_stream_is_corrected_after_a_disconnect(host, guest, api):
    publish_policy(host, "openai", paths=["/v1/responses", "/v1/responses/**"])
    started = {"id": "resp_1", "status": "in_progress", "background": True}
    serve_events(api, "/v1/responses", [{"type": "response.created", "response": started}])
    post_call(guest, "/v1/responses", background=True, stream=True)
    serve(api, "/v1/responses/resp_1", {"id": "resp_1", "usage": USAGE})
    guest.fetch("/v1/responses/resp_1")
    assert sum(Decimal(each["usd"]) for each in get_spend_records(host, 2)) == Decimal("0.0501")


def test_user_data_does_not_raise_the_reservation(host, guest):
    publish_policy(host, "anthropic")
    arguments = {"type": "mcp_server", "conversation": 1, "a": {"type": "file"}}
    messages = [{"role": "assistant", "content": [{"type": "tool_use", "input": arguments}]}]
    assert post_call(guest, "/v1/messages", max_tokens=1, messages=messages).status == 200
    assert Decimal(get_spend_records(host)[0]["reserved_usd"]) < Decimal("0.003")


COMPACTION = {"input_tokens": 0, "output_tokens": 0, "iterations": [USAGE | {"type": "compaction"}]}
CACHE_12H = {"cache_write_tokens": 100, "cache_write_tokens_details": {"ttl_12h_tokens": 100}}
THINKING = {"promptTokenCount": 100, "candidatesTokenCount": 20, "thoughtsTokenCount": 30}
CHAT_THINKING = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 150}


@pytest.mark.parametrize(
    ("preset", "path", "reply", "expected_usd"),
    [
        ("anthropic", "/v1/messages", {"usage": COMPACTION}, "0.0501"),
        (
            "anthropic",
            "/v1/messages",
            {"usage": USAGE | {"iterations": [USAGE | {"type": "message"}]}},
            "0.0501",
        ),
        ("anthropic", "/v1/messages", {"usage": USAGE | {"inference_geo": "us"}}, "0.05511"),
        (
            "openai",
            "/v1/responses",
            {"usage": USAGE | {"input_tokens_details": CACHE_12H}},
            "0.0502",
        ),
        (
            "gemini",
            "/v1/models/mock:streamGenerateContent",
            [{"usageMetadata": THINKING}],
            "0.0501",
        ),
        ("gemini", "/v1beta/openai/chat/completions", {"usage": CHAT_THINKING}, "0.0501"),
    ],
)
def test_every_part_of_the_usage_is_charged(host, guest, api, preset, path, reply, expected_usd):
    publish_policy(host, preset)
    serve(api, path, reply)
    assert post_call(guest, path).status == 200
    assert get_spend_records(host)[0]["usd"] == expected_usd


def test_a_failure_inside_a_stream_costs_what_was_used(host, guest, api):
    publish_policy(host, "openai")
    failed = {"type": "response.failed", "response": {"status": "failed", "usage": None}}
    serve_events(api, "/v1/responses", [failed])
    post_call(guest, "/v1/responses", stream=True)
    publish_policy(host, "anthropic")
    overloaded = {"type": "error", "error": {"type": "overloaded_error"}}
    serve_events(api, "/v1/messages", [*claude_events()[:3], overloaded])
    post_call(guest, "/v1/messages", stream=True, max_tokens=900)
    first, second = get_spend_records(host, 2)
    # The first event's usage, and a token for each of the two bytes of output.
    assert (first["usd"], second["usd"], second["estimated"]) == ("0", "0.0033", True)


def test_usage_that_is_reported_before_a_disconnect_is_not_final(host, guest, api):
    publish_policy(host, "gemini")
    path = "/v1/models/mock:streamGenerateContent"
    events = [{"usageMetadata": THINKING}]
    api.routes[path] = lambda _, peer: (send_events(peer, events, end=False), peer.close())
    with contextlib.suppress(OSError):
        post_call(guest, path)
    (record,) = get_spend_records(host)
    assert record["usd"] == record["reserved_usd"]


def test_a_background_call_is_corrected_once_when_it_ends(host, guest, api):
    publish_policy(host, "openai", paths=["/v1/responses", "/v1/responses/**"])
    serve(api, "/v1/responses", {"id": "resp_1", "status": "queued"})
    post_call(guest, "/v1/responses", background=True)
    serve(api, "/v1/responses/resp_1", {"id": "resp_1", "status": "in_progress"})
    guest.fetch("/v1/responses/resp_1")
    serve(api, "/v1/responses/resp_1/cancel", {"id": "resp_1", "usage": USAGE})
    for _ in range(2):
        assert guest.fetch("/v1/responses/resp_1/cancel", "POST").status == 200
    assert sum(Decimal(each["usd"]) for each in get_spend_records(host, 2)) == Decimal("0.0501")
    assert b"has spent 0.0501 of" in post_call(guest, "/v1/responses", input="a" * 10**6).data


def test_spend_is_recorded_with_no_cap(host, guest, api):
    publish_policy(host, "anthropic", spend=None)
    post_call(guest, "/v1/messages", max_tokens=128_000)
    post_call(guest, "/v1/messages", model="unlisted", max_tokens=1)
    priced, unpriced = get_spend_records(host, 2)
    assert json.loads(api.requests[0].body)["max_tokens"] == 128_000
    assert (priced["usd"], unpriced["usd"], unpriced["output_tokens"]) == ("0.0501", None, 50)


def test_an_image_is_bounded_by_its_dimensions():
    header = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR" + struct.pack(">II", 1920, 1080)
    encoded = base64.b64encode(header + bytes(9)).decode()
    assert (
        count_png_patches(encoded) == count_png_patches(f"data:image/png;base64,{encoded}") == 2040
    )
    assert count_png_patches(encoded[1:]) is count_png_patches("") is None
    bounds = [estimate_image_tokens(name, 2040) for name in ("gpt-6", "claude-5", "gpt-4o-mini")]
    assert bounds == [9120, 8000, 50_000]


def test_a_stream_gives_one_report_however_it_is_split():
    stream = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in claude_events()).encode()
    for seed in range(100):
        offsets = [0, *sorted(random.Random(seed).sample(range(1, len(stream)), 9)), len(stream)]
        reader = ServerSentEventReader(report := UsageReport(), drop_usage_event=True)
        pieces = (stream[offsets[index] : offsets[index + 1]] for index in range(10))
        assert b"".join(reader.feed(piece, is_last=False) for piece in pieces) == stream
        assert report.usage == USAGE and report.is_finished


EVENT_KEYS = "type id status usage usageMetadata message response delta choices error bytes"
EVENTS = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["error", "failed", "message_stop", "\u00e9"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(EVENT_KEYS.split()), values, max_size=4)
    ),
    max_leaves=8,
).map(lambda value: json.dumps(value).encode())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(EVENTS | st.binary(max_size=40))
def test_a_malformed_reply_is_forwarded_or_refused(payload):
    header = b"\x0d:message-type\x07\x00\x05event"
    frame = struct.pack(">III", len(header + payload) + 16, len(header), 0) + header + payload
    for reader, data in (
        (JsonReader(UsageReport()), payload),
        (ServerSentEventReader(UsageReport(), drop_usage_event=False), b"data:" + payload),
        (AwsEventReader(UsageReport()), frame + bytes(4)),
        (AwsEventReader(UsageReport()), payload),
    ):
        with contextlib.suppress(Refusal):
            assert reader.feed(data, is_last=True) == data
