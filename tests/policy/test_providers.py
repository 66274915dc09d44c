"""The routes that each model preset opens."""

import pytest

from casemate.policy.guest import guest_settings
from casemate.policy.matcher import Matcher
from casemate.policy.providers import find_spend_notes

VERTEX = "/v1/projects/own/locations/global"
OTHER_PROJECT = "/v1/projects/other/locations/global/publishers/google/models/a:generateContent"
ACCOUNT = {"service_account": "a@own.iam.gserviceaccount.com"}


def build_tenant(folders, preset, paths=None, limits=None, **keys):
    credential = {"preset": preset, "host": "a.test", **keys}
    credential |= {"gcp": ACCOUNT} if preset == "vertex" else {}
    rule = {"host": "a.test", "credential": "c"} | ({"paths": paths} if paths else {})
    profile = {"egress": [rule], "limits": limits or {}}
    return folders.tenant({"credentials": {"c": credential}, "profiles": {"p": profile}})


def is_allowed(tenant, request):
    return Matcher(tenant, "p").decide("https", "a.test", 443, *request.split()).allowed


DEFAULT_ROUTES = {
    "anthropic": [
        "POST /v1/messages?beta=true",
        "POST /v1/messages/count_tokens",
        "GET /v1/models/claude",
    ],
    "openai": [
        "POST /v1/responses",
        "POST /v1/responses/compact",
        "POST /v1/chat/completions",
        "POST /v1/embeddings",
        "GET /v1/models",
    ],
    "gemini": [
        "POST /v1beta/models/a:streamGenerateContent?alt=sse",
        "POST /v1/models/a:countTokens",
        "POST /v1beta/models/a:batchEmbedContents",
        "POST /v1beta/openai/chat/completions",
    ],
    "vertex": [
        f"POST {VERTEX}/publishers/google/models/a:generateContent",
        f"POST {VERTEX}/publishers/anthropic/models/a@1:streamRawPredict",
    ],
    "bedrock": [
        "POST /model/us.amazon.nova-pro-v1%3A0/converse-stream",
        "POST /model/us.anthropic.claude-sonnet-5-6/invoke",
    ],
}
ACCOUNT_ROUTES = {
    "anthropic": [
        "GET /v1/files",
        "GET /v1/messages/batches/a/results",
        "POST /v1/files/v1/messages",
        "POST /api/v1/messages",
    ],
    "openai": ["DELETE /v1/models/ft:a", "GET /v1/responses/a", "GET /v1/chat/completions"],
    "gemini": ["POST /upload/v1beta/files", "GET /v1beta/cachedContents"],
    "vertex": [f"POST {VERTEX}/customJobs", f"POST {OTHER_PROJECT}"],
    "bedrock": ["POST /async-invoke", "POST /model/amazon.nova-reel/invoke"],
}


@pytest.mark.parametrize("preset", DEFAULT_ROUTES)
def test_a_preset_opens_inference_and_nothing_else(folders, preset):
    for paths in (None, "/**", ["/*/**"]):
        tenant = build_tenant(folders, preset, paths, {"spend": "1 USD"} if paths else None)
        assert [each for each in DEFAULT_ROUTES[preset] if not is_allowed(tenant, each)] == []
        assert [each for each in ACCOUNT_ROUTES[preset] if is_allowed(tenant, each)] == []


@pytest.mark.parametrize(
    ("preset", "paths", "request_line", "expected"),
    [
        ("openai", "/v1/files/**", "DELETE /v1/files/a", True),
        ("openai", "/v1/**", "GET /v1/files", False),
        ("openai", "/v1/f*", "GET /v1/files", False),
        ("openai", "/**/files", "GET /v1/files", False),
        ("openai", ["/v1/files/a", "/**"], "GET /v1/files/b", False),
        ("openai", "/v1/batches", "POST /v1/batches", False),
        ("openai", "/v1/batches", "GET /v1/batches", True),
        ("openai", "/v1/realtime/**", "POST /v1/realtime/client_secrets", False),
        ("openai", "/v1/responses/**", "POST /v1/responses/", False),
        ("anthropic", "/v1/environments/**", "GET /v1/environments/a/work/poll", False),
        ("anthropic", "/gateway/**", "POST /gateway/v1/messages", True),
        ("anthropic", "/v1/**", "POST /v1/files/v1/messages", False),
        ("vertex", "/v1/projects/other/**", f"POST {OTHER_PROJECT}", True),
        ("vertex", "/v1/projects/own/**", f"POST {VERTEX}/customJobs", False),
    ],
)
def test_a_rule_opens_the_resource_that_it_names(folders, preset, paths, request_line, expected):
    assert is_allowed(build_tenant(folders, preset, paths), request_line) == expected


def test_file_batches_need_their_own_entry(folders):
    tenant = build_tenant(folders, "openai", "/v1/batches", provider_tools="batch")
    assert is_allowed(tenant, "POST /v1/batches")


def test_provider_keys_are_checked(folders):
    def find_problem(credential, **options):
        source = {"credentials": {"c": credential}, "profiles": {"p": {}}}
        return folders.problem(source, **options).cause

    assert "means nothing" in find_problem({"host": "a.test", "provider_tools": "web_search"})
    assert "URL" in find_problem({"preset": "openai", "provider_fetch_hosts": "https://a.test/"})
    assert "suffix" in find_problem({"preset": "openai", "provider_fetch_hosts": "**.com"})


def test_bedrock_takes_its_host_from_the_region(folders):
    credential = {"preset": "bedrock", "aws": {"region": "eu-west-1"}}
    tenant = folders.tenant({"credentials": {"c": credential}, "profiles": {"p": {}}})
    assert tenant.credentials["c"].hosts == ("bedrock-runtime.eu-west-1.amazonaws.com",)
    assert tenant.credentials["c"].aws.service == "bedrock"


def test_each_unmetered_model_host_gets_a_note(folders):
    tenant = folders.tenant(folders.profile({"host": "generativelanguage.googleapis.com"}))
    (note,) = find_spend_notes(tenant, *tenant.profiles)
    assert "not metered" in note


def test_guest_settings_satisfy_each_client(folders):
    codex = guest_settings(build_tenant(folders, "openai"), "p")
    assert "CODEX_API_KEY" in codex.env and "disabled" in codex.files["/etc/codex/config.toml"]
    google = guest_settings(build_tenant(folders, "vertex"), "p")
    assert google.env["GOOGLE_APPLICATION_CREDENTIALS"] in google.files
    assert google.env["GOOGLE_CLOUD_PROJECT"] == "own"
