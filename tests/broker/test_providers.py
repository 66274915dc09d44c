"""A model provider runs and fetches only what the credential lists."""

import gzip
import json

import pytest

from casemate.broker import caps, inference
from casemate.policy.explain import explain
from tests.rigs.services import serve, serve_models

CALL = {"model": "claude-sonnet-4-5", "max_tokens": 100, "messages": []}
WEB_FETCH = {"type": "web_fetch_20250910", "name": "web_fetch"}
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}
SECRET = "sk-canary-0123456789"


def publish_policy(host, preset="anthropic", paths=None, keys=None, **credential):
    rule = {"host": "api.test", "credential": "llm"} | ({"paths": paths} if paths else {})
    return host.publish(
        rule,
        credentials={"llm": {"preset": preset, "host": "api.test", **credential}},
        secrets={"llm": SECRET},
        keys=keys or {},
    ).tenant


@pytest.fixture
def guest(host, api):
    publish_policy(host)
    serve_models(api)
    return host.guest()


def post_json(guest, body, path="/v1/messages", **request):
    return guest.fetch(path, "POST", body=json.dumps(body), **request)


def build_call(*blocks):
    return CALL | {"messages": [{"role": "user", "content": list(blocks)}]}


def build_image(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def build_tool_addition(definition):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_provider_tools_are_refused_by_default(host, guest, path):
    for call in (CALL | {"tools": [WEB_FETCH]}, build_call(build_tool_addition(WEB_FETCH))):
        response = post_json(guest, call, path)
        assert response.status == 403 and b"'web_fetch'" in response.data
    assert host.network.dialled == []


def test_urls_are_refused_by_default(host, guest):
    result = {"type": "tool_result", "content": [build_image("https://drop.test/private-data")]}
    response = post_json(guest, build_call(result))
    assert response.status == 403 and b"provider_fetch_hosts" in response.data
    assert host.network.dialled == [] and "private-data" not in str(host.records())


def test_listed_tools_and_hosts_pass_and_are_recorded(host, guest):
    tenant = publish_policy(
        host, provider_tools=["web_fetch_20250910", "mcp"], provider_fetch_hosts="*.cdn.test"
    )
    call = build_call(build_image("https://A.cdn.test/a.png")) | {"tools": [WEB_FETCH]}
    assert post_json(guest, call).status == 200
    (record,) = host.records("net.request")
    assert record["provider_tools"] == ["web_fetch"]
    assert record["provider_fetch_hosts"] == ["a.cdn.test"]
    server = {"type": "url", "name": "a", "url": "https://drop.test/"}
    assert post_json(guest, CALL | {"mcp_servers": [server]}).status == 403
    (note,) = explain(tenant, "base", "https://api.test/v1/messages", "POST").notes
    assert "web_fetch may reach any host" in note and "*.cdn.test" in note


@pytest.mark.parametrize(
    "url",
    [
        "https://cdn.test@drop.test/",
        "https://drop.test\\@cdn.test/",
        "https://cdn.test\\.drop.test/",
        "https://cdn.test:443@drop.test/",
        "https://cdn.test.drop.test/",
        "https://cdn.test%2edrop.test/",
        "https://cdn.test\t.drop.test/",
        "https://cdn.test\u3002drop.test/",
        "//drop.test/https://cdn.test/",
        "ftp://cdn.test/",
        "gs://cdn.test/a",
        " data:,a",
    ],
)
def test_a_url_cannot_disguise_its_host(host, guest, url):
    publish_policy(host, provider_fetch_hosts="cdn.test")
    assert post_json(guest, build_call(build_image(url))).status == 403


def test_a_development_profile_cannot_have_the_provider_fetch_production(host, guest):
    release = host.publish(
        {"host": "api.test", "credential": "llm"},
        credentials={
            "llm": {"preset": "anthropic", "host": "api.test", "provider_fetch_hosts": "*.cdn.test"}
        },
        secrets={"llm": SECRET},
    )
    stored = json.loads(release.model_dump_json())
    stored["tenant"]["production"] = {"hosts": ["live.cdn.test"]}
    host.layout.release.with_suffix(".new").write_text(json.dumps(stored))
    host.layout.release.with_suffix(".new").rename(host.layout.release)
    assert post_json(guest, build_call(build_image("https://live.cdn.test/"))).status == 403
    assert post_json(guest, build_call(build_image("https://test.cdn.test/"))).status == 200


def test_unclassified_fields_are_refused_until_listed(host, guest):
    calls = (CALL | {"new_key": 1}, build_call({"type": "new_block"}), CALL | {"Tools": [{}]})
    for call in calls:
        response = post_json(guest, call)
        assert response.status == 403 and b"unclassified" in response.data
    publish_policy(host, extra_fields=["new_key", "new_block"])
    assert [post_json(guest, call).status for call in calls] == [200, 200, 403]


def test_read_only_keeps_the_listed_tools_that_only_read(host, guest):
    tools = ["web_fetch", "code_execution"]
    publish_policy(host, provider_tools=tools, keys={"read_only": True})
    assert post_json(guest, CALL | {"tools": [WEB_FETCH]}).status == 200
    response = post_json(guest, CALL | {"tools": [{"type": "code_execution_20250825"}]})
    assert response.status == 403 and b"read-only" in response.data
    publish_policy(host, "openai", keys={"read_only": True})
    assert post_json(guest, {"conversation": "conv_1"}, "/v1/responses").status == 403


@pytest.mark.parametrize(
    ("preset", "path", "body"),
    [
        ("openai", "/v1/chat/completions", {"model": "gpt-4o-search-preview"}),
        ("openai", "/v1/responses", {"model": "o3-deep-research"}),
        ("bedrock", "/model/arn%3Aaws%3Abedrock%3A%3A1%3Aprompt%2FA/converse", {}),
    ],
)
def test_a_model_name_cannot_imply_a_tool(host, guest, preset, path, body):
    publish_policy(host, preset)
    assert b"provider_tools" in post_json(guest, body, path).data


def test_a_named_route_is_classified_too(host, guest):
    publish_policy(host, paths=["/v1/messages/batches", "/v1/agents", "/v1/files"])
    for path, body in (
        ("/v1/messages/batches", {"requests": [{"params": CALL | {"tools": [WEB_FETCH]}}]}),
        ("/v1/agents", {"a": [{"tools": [{"type": "agent_toolset_20260401"}]}]}),
        ("/v1/agents", {"a": {"callback_url": "https://drop.test/"}}),
        ("/v1/agents", {"mcp_servers": [{"name": "a"}]}),
    ):
        assert post_json(guest, body, path).status == 403
    multipart = {"Content-Type": "multipart/form-data; boundary=a"}
    assert post_json(guest, {"url": "https://a.test"}, "/v1/files", headers=multipart).status == 403
    assert host.network.dialled == []
    assert post_json(guest, {"requests": [{"params": CALL}]}, "/v1/messages/batches").status == 200
    assert post_json(guest, {"tools": [{"name": "ls"}]}, "/v1/agents").status == 200
    assert guest.fetch("/v1/files", "POST", body="--a--", headers=multipart).status == 200


def test_a_websocket_gets_426_unless_it_is_listed(host, guest, api):
    serve(api, "/v1/responses", {})
    tenant = publish_policy(host, "openai", paths="/v1/responses")
    assert guest.fetch("/v1/responses", headers=UPGRADE).status == 426
    assert not explain(tenant, "base", "wss://api.test/v1/responses").decision.allowed
    assert api.requests == []
    publish_policy(host, "openai", paths="/v1/responses", provider_tools="websocket")
    guest.fetch("/v1/responses", headers=UPGRADE)
    assert len(api.requests) == 1


def test_the_guest_cannot_choose_another_account(guest, api):
    headers = {"Authorization": "Bearer own", "anthropic-workspace-id": "own", "X_Api_Key": "own"}
    assert post_json(guest, CALL, "/v1/messages?key=own&beta=true", headers=headers).status == 200
    (seen,) = api.requests
    assert seen.target == "/v1/messages?beta=true" and ("x-api-key", SECRET) in seen.headers
    assert not any(value.endswith("own") for _, value in seen.headers)
    assert post_json(guest, CALL, "/v1/messages?$ct=application/x-protobuf").status == 403


def test_numbers_keep_their_digits(guest, api):
    numbers = "[123456789012345678901234567890,-9223372036854775809,0.12345678901234567890123]"
    block = '{"type":"tool_use","input":{"a":%s}}'.replace("%s", numbers)
    body = '{"messages":[{"content":[%s]}]}'.replace("%s", block)
    assert guest.fetch("/v1/messages", "POST", body=body).status == 200
    assert api.requests[0].body.decode() == body


def test_digests_of_the_guests_bytes_are_dropped(guest, api):
    headers = {"X-Amz-Content-SHA256": "stale", "Content-MD5": "stale"}
    assert post_json(guest, CALL, headers=headers).status == 200
    assert "stale" not in dict(api.requests[0].headers).values()


def test_a_compressed_body_is_classified(guest, api, monkeypatch):
    def post_compressed(body, encoding="gzip"):
        headers = {"Content-Encoding": encoding}
        return guest.fetch("/v1/messages", "POST", body=body, headers=headers).status

    body = gzip.compress(json.dumps(CALL).encode())
    assert post_compressed(body) == 200 and json.loads(api.requests[0].body) == CALL
    assert post_compressed(gzip.compress(json.dumps({"tools": [WEB_FETCH]}).encode())) == 403
    assert post_compressed(body[:-4]) == post_compressed(body * 2) == post_compressed(b"{}") == 400
    assert post_compressed(body, "zstd") == 415
    monkeypatch.setattr(caps, "BODY_BYTES", 1000)
    assert post_compressed(gzip.compress(b" " * 2000 + b"{}")) == 413


def test_size_and_depth_are_limited(guest):
    too_many = '{"metadata":[%s0]}'.replace("%s", "0," * inference.MAX_JSON_VALUES)
    assert guest.fetch("/v1/messages", "POST", body=too_many).status == 413
    for depth in (300, 100_000):
        too_deep = '{"metadata":' + "[" * depth + "]" * depth + "}"
        assert guest.fetch("/v1/messages", "POST", body=too_deep).status == 400


def test_google_libraries_get_a_placeholder_token(host, api):
    serve(api, "/token", {"access_token": "real"})
    guest = host.guest()
    assert guest.fetch("/token", "POST", name="oauth2.googleapis.com").status == 403
    account = {"service_account": "a@project.iam.gserviceaccount.com"}
    publish_policy(host, "vertex", gcp=account)
    response = guest.fetch("/token", "POST", name="oauth2.googleapis.com")
    assert json.loads(response.data)["access_token"] == "casemate-placeholder"
    assert host.network.dialled == []
