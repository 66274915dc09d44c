"""The classifier of model calls, against requests generated from the pinned SDKs' own types."""

import functools
import json
import random
import re

import pytest

from casemate.broker.models.classifier import classify_call
from tests.rigs.providers import bedrock, google
from tests.rigs.sdk_effects import predict_effects
from tests.rigs.sdk_requests import LOOKALIKE_URL, RequestGenerator, list_routes
from tests.rigs.sdk_schemas import APIS, load_schemas
from tests.rigs.upstream import Upstream

pytestmark = pytest.mark.slow
RANDOM_REQUEST_COUNT = 150
BROKER_SAMPLE_SIZE = 10
# The SDKs declare these as arbitrary JSON, which the provider reads as part of the request.
UNTYPED_FIELD = re.compile(r"additionalModelRequestFields|tool_choice\b.*\btools")
# The preset, host and path of each API.
ENDPOINTS = {
    "messages": ("anthropic", "api.anthropic.com", "/v1/messages"),
    "chat": ("openai", "api.openai.com", "/v1/chat/completions"),
    "responses": ("openai", "api.openai.com", "/v1/responses"),
    "gemini": ("gemini", google.GEMINI_HOST, "/v1beta/models/mock:generateContent"),
    "converse": ("bedrock", bedrock.HOST, "/model/mock/converse"),
}


@functools.cache
def generate_cases(api):
    """Return (body, effects): one for each position of each SDK type, and random combinations."""
    generator, requests = RequestGenerator(seed=15), []
    for schema in load_schemas(api):
        routes = list(list_routes(schema))
        requests += [generator.generate_request(schema, route) for route in routes]
        requests += [
            generator.generate_request(schema, route, generator.random.choice([0.05, 0.3]))
            for route in generator.random.choices(routes, k=RANDOM_REQUEST_COUNT)
        ]
    return [(request.body, predict_effects(api, request)) for request in requests]


def has_effects(effects):
    return bool(effects.provider_tools or effects.fetch_urls)


def list_harmless_bodies(api):
    return [
        body
        for body, effects in generate_cases(api)
        if not has_effects(effects) and not effects.has_unspecified_parts
    ]


def is_refused_by_default(classification):
    return bool(
        classification.provider_tools or classification.fetch_urls or classification.unclassified
    )


def assert_no_failures(failures):
    """`failures` has (description, body). Report the shortest body for each description."""
    shortest = dict(sorted(((k, json.dumps(v)) for k, v in failures), key=lambda x: -len(x[1])))
    report = "\n".join(f"{name}: {body[:700]}" for name, body in list(shortest.items())[-20:])
    assert not shortest, report


def find_missed_effects(api, body, effects):
    """Yield the effects for which the policy's permission would not be required."""
    result = classify_call(api, body)
    if result.unclassified:
        return
    if effects.provider_tools and not result.provider_tools:
        yield f"tool {effects.provider_tools[0]}"
    # Allowing a tool must not also allow a host.
    if set(effects.fetch_urls) - set(result.fetch_urls):
        yield f"URL beside the tools {effects.provider_tools}"


@pytest.mark.parametrize("api", ENDPOINTS)
def test_every_provider_tool_and_url_is_reported(api):
    cases = [case for case in generate_cases(api) if has_effects(case[1])]
    assert any(effects.provider_tools for _, effects in cases)
    assert any(effects.fetch_urls for _, effects in cases)
    assert_no_failures(
        (description, body)
        for body, effects in cases
        for description in find_missed_effects(api, body, effects)
    )


def respell_protobuf_json(value, generator):
    """Google's parser also takes snake_case keys, and one value in place of a list of one."""
    if isinstance(value, list):
        items = [respell_protobuf_json(item, generator) for item in value]
        return items[0] if len(items) == 1 and generator.random() < 0.3 else items
    if not isinstance(value, dict):
        return value
    respelled = {}
    for key, item in value.items():
        snake_case_key = re.sub("[A-Z]", lambda match: f"_{match[0].lower()}", key)
        respelled[generator.choice([key, snake_case_key])] = respell_protobuf_json(item, generator)
    return respelled


def test_gemini_calls_are_classified_equally_in_every_spelling():
    generator = random.Random(15)
    for body, _ in generate_cases("gemini"):
        respelled = respell_protobuf_json(body, generator)
        expected, actual = classify_call("gemini", body), classify_call("gemini", respelled)
        assert actual.provider_tools == expected.provider_tools, respelled
        assert actual.fetch_urls == expected.fetch_urls, respelled
        assert bool(actual.unclassified) == bool(expected.unclassified), respelled


def test_anthropic_fields_are_reported_inside_a_converse_call():
    """Bedrock merges additionalModelRequestFields into the model's own request."""
    cases = [case for case in generate_cases("messages") if has_effects(case[1])]
    failures = []
    for body, effects in cases[::5]:
        call = {"messages": [], "additionalModelRequestFields": body}
        failures += [(missed, call) for missed in find_missed_effects("converse", call, effects)]
    assert_no_failures(failures)


@pytest.mark.parametrize("api", APIS)
def test_data_that_resembles_a_tool_or_url_is_not_reported(api):
    bodies = list_harmless_bodies(api)
    assert any(LOOKALIKE_URL in json.dumps(body) for body in bodies)
    results = [(classify_call(api, body), body) for body in bodies]
    assert_no_failures(
        (f"tools {sorted(result.provider_tools)}, {len(result.fetch_urls)} URLs", body)
        for result, body in results
        if result.provider_tools or result.fetch_urls
    )


@pytest.mark.parametrize("api", APIS)
def test_every_key_and_type_of_the_pinned_sdks_is_classified(api):
    assert_no_failures(
        (re.sub(r"\[\d+\]", "[]", path), body)
        for body, _ in generate_cases(api)
        for path in classify_call(api, body).unclassified
        if not UNTYPED_FIELD.search(path)
    )


@pytest.mark.parametrize("api", APIS)
def test_a_key_or_type_that_no_sdk_declares_is_refused(api):

    body = list_harmless_bodies(api)[0]
    assert not is_refused_by_default(classify_call(api, body))
    assert classify_call(api, body | {"future_feature": {"enabled": True}}).unclassified
    future_tools = [{"type": "future_tool_20990101", "name": "future"}]
    assert is_refused_by_default(classify_call(api, body | {"tools": future_tools}))


@pytest.mark.parametrize("api", ENDPOINTS)
def test_the_broker_forwards_only_the_harmless_requests(host, authority, api):
    preset, host_name, path = ENDPOINTS[api]
    host.publish(
        {"host": host_name, "credential": "llm"},
        credentials={"llm": {"preset": preset, "host": host_name}},
        secrets={"llm": "canary-0123456789"},
    )
    generator, guest = random.Random(15), host.guest()
    effective_bodies = [body for body, effects in generate_cases(api) if has_effects(effects)]
    harmless_bodies = generator.sample(list_harmless_bodies(api), BROKER_SAMPLE_SIZE)

    def post_body(body):
        return guest.fetch(path, "POST", name=host_name, body=json.dumps(body))

    with Upstream(host_name, authority=authority) as upstream:
        host.network.ports[443] = upstream.port
        for body in generator.sample(effective_bodies, BROKER_SAMPLE_SIZE):
            assert post_body(body).status == 403, body
        for body in harmless_bodies:
            response = post_body(body)
            assert response.status == 200, (response.data, body)
    # The broker asks a streamed chat completion for its usage.
    ignored = {"stream_options": None} if api == "chat" else {}
    forwarded_bodies = [json.loads(request.body) | ignored for request in upstream.requests]
    assert forwarded_bodies == [body | ignored for body in harmless_bodies]
