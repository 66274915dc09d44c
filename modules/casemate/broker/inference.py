"""Checks and meters each request that a model provider's credential accompanies."""

import re
import zlib
from typing import Any
from urllib.parse import unquote_plus

import orjson

from casemate.broker import caps
from casemate.broker.json_text import parse_json
from casemate.broker.messages import Refusal, fold
from casemate.broker.models.classifier import classify_call
from casemate.broker.models.permissions import check_fetch_hosts, check_permissions
from casemate.broker.models.schema import Classification
from casemate.broker.outgoing import Outgoing
from casemate.broker.rulebook import Permit
from casemate.policy.compiled import Credential
from casemate.policy.presets import READ_ONLY
from casemate.policy.problems import show
from casemate.policy.providers import Operation, Route, find_route

# Counted as commas and opening brackets, which bounds the time to parse and classify a body.
MAX_JSON_VALUES = 500_000
# With these, a guest could choose another account, workspace or project than the credential's.
_IDENTITY_FIELDS = frozenset(
    {
        *(b"api-key", b"authorization", b"cookie", b"x-api-key", b"x-goog-api-key"),
        *(b"anthropic-organization-id", b"anthropic-user-profile-id", b"anthropic-workspace-id"),
        *(b"openai-organization", b"openai-project", b"x-goog-user-project"),
    }
)
_IDENTITY_PARAMETERS = frozenset({"access_token", "key", "oauth_token", "$key"})
# Google's other parameters can change how the body is parsed, or hide the reply's usage.
_CALL_PARAMETER = re.compile(
    r"beta=true|api-version=[\w.-]+|\$?alt=(sse|json(;enum-encoding=int)?)"
)
# These search the web with no tool in the request.
_SEARCH_MODEL = re.compile(r"(?i)(^|-)search(-|$)|deep-research")
_MAX_MODEL_NAME_LENGTH = 256


async def check_request(out: Outgoing, permit: Permit, facts: dict[str, Any]) -> None:
    """Raise `Refusal`, or add to `facts` what the provider is allowed to do."""
    name, tenant = permit.decision.credential, permit.rulebook.tenant
    if not (name and (credential := tenant.credentials[name]).metered):
        return
    # The price list takes a while to load, and most hosts never need it.
    from casemate.broker.models import metering

    route = find_route(credential, out.ask.method, out.target)
    _drop_guest_identity(out, permit, route)
    if route.operation is Operation.RESPONSE_STATUS:
        metering.track_background_call(out, route)
    if out.ask.method in READ_ONLY or (route.api is None and await _has_opaque_body(out)):
        return
    await out.read_all("classified")
    call, classification = await out.sandbox.turns.heavy(_classify_body, out, route, credential)
    model_name = _read_model_name(route, call, classification)
    check_permissions(classification, credential, permit.decision.read_only)
    profile_name = out.sandbox.ledger.common["profile"]
    if hosts := check_fetch_hosts(classification, credential, tenant, profile_name):
        facts["provider_fetch_hosts"] = hosts
    if classification.provider_tools:
        facts["provider_tools"] = sorted(classification.provider_tools)
    if route.operation is Operation.INFERENCE:
        await metering.track_call(out, permit, route, call, classification, model_name, facts)


def _drop_guest_identity(out: Outgoing, permit: Permit, route: Route) -> None:
    out.drop(*_IDENTITY_FIELDS - {permit.field and fold(permit.field[0])})
    path, _, query = out.target.partition("?")
    parameters = [
        parameter
        for parameter in query.split("&")
        if parameter and unquote_plus(parameter.partition("=")[0]) not in _IDENTITY_PARAMETERS
    ]
    for parameter in parameters if route.api else ():
        if not _CALL_PARAMETER.fullmatch(unquote_plus(parameter)):
            name = parameter.partition("=")[0]
            raise Refusal(403, f"the query parameter {show(name)} is unclassified")
    out.target = f"{path}?{'&'.join(parameters)}" if parameters else path


async def _has_opaque_body(out: Outgoing) -> bool:
    """Return whether the body is empty, or a file that is uploaded."""
    start = await out.read(2)
    is_multipart = out.request.get(b"content-type").lower().startswith(b"multipart/")
    is_upload = out.target.startswith("/upload/") and b"x-goog-upload-offset" in out.request.names
    return not start or is_upload or (is_multipart and start.lstrip(b"\r\n").startswith(b"--"))


def _decompress_body(out: Outgoing) -> None:
    encodings = [each for each in out.request.tokens(b"content-encoding") if each != b"identity"]
    if not encodings:
        return
    if encodings != [b"gzip"]:
        raise Refusal(415, "a request to a model provider may be compressed with gzip only")
    decompressor = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        body = decompressor.decompress(out.start, caps.BODY_BYTES + 1)
    except zlib.error as error:
        raise Refusal(400, f"the request's gzip body is corrupt: {error}") from None
    if len(body) > caps.BODY_BYTES:
        raise Refusal(413, f"a body over {caps.BODY_BYTES} bytes cannot be classified")
    if decompressor.unused_data or not decompressor.eof:
        raise Refusal(400, "the request's gzip body must be one complete member")
    out.hold(len(body))
    out.start = body
    # A second attempt starts from the decompressed body.
    out.request.drop(b"content-encoding")


def _classify_body(
    out: Outgoing, route: Route, credential: Credential
) -> tuple[dict[str, Any], Classification]:
    _decompress_body(out)
    if sum(map(out.start.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise Refusal(413, f"a body of over {MAX_JSON_VALUES} JSON values cannot be classified")
    try:
        call = parse_json(out.start)
        if type(call) is not dict:
            raise ValueError("its top-level value is of another type")
        classification = classify_call(route.api, call, credential.extra_fields)
        out.replace_json(call)
    except (ValueError, RecursionError, orjson.JSONEncodeError) as error:
        raise Refusal(
            400, f"a request to a model provider must be a JSON object: {error}"
        ) from None
    return call, classification


def _read_model_name(route: Route, call: dict[str, Any], classification: Classification) -> str:
    """Return the model's name, and add to `classification` the tools that the name implies."""
    model_name = route.model or call.get("model") or ""
    if not isinstance(model_name, str) or len(model_name) > _MAX_MODEL_NAME_LENGTH:
        raise Refusal(400, f"`model` must be text of at most {_MAX_MODEL_NAME_LENGTH} characters")
    if _SEARCH_MODEL.search(model_name):
        classification.provider_tools.add("web_search")
    if ":prompt/" in model_name:
        classification.provider_tools.add("stored_prompt")
    return model_name
