"""Prepares a call for metering, and under `limits.spend` reserves the most that it can cost."""

import re
from typing import Any

from casemate.broker.messages import Refusal
from casemate.broker.models.prices import ModelPrices
from casemate.broker.models.quote import Quote, estimate_input_tokens
from casemate.broker.models.schema import Classification, record_price_option
from casemate.broker.models.spend import BackgroundUsageTracker, MeteredCall, UsageTracker
from casemate.broker.outgoing import Outgoing
from casemate.broker.rulebook import Permit
from casemate.policy.providers import Route

_PRICE_OPTION_FIELDS = {
    "bedrock": {
        b"x-amzn-bedrock-performanceconfig-latency": "speed",
        b"x-amzn-bedrock-service-tier": "service_tier",
    },
    "vertex": {b"x-vertex-ai-llm-shared-request-type": "service_tier"},
}
_GUARDRAIL_FIELD = b"x-amzn-bedrock-guardrailidentifier"
_REGIONAL_OPENAI_HOST = re.compile(r"[a-z]+\.api\.openai\.com")
_LONG_CONTEXT_TOKENS = 1_000_000


async def track_call(
    out: Outgoing,
    permit: Permit,
    route: Route,
    call: dict[str, Any],
    classification: Classification,
    model_name: str,
    facts: dict[str, Any],
) -> None:
    """Set `out.watcher`. Under `limits.spend`, first wait until the call fits, or refuse it."""
    credential_name, spend = permit.decision.credential or "", out.sandbox.meter.spend
    is_regional = route.location not in (None, "global") or bool(
        _REGIONAL_OPENAI_HOST.fullmatch(permit.site.host)
    )
    credential = permit.rulebook.tenant.credentials[credential_name]
    prices = ModelPrices(credential, model_name, is_regional=is_regional)
    _read_price_fields(out, call, classification, prices)
    input_tokens = estimate_input_tokens(classification, model_name, len(out.start))
    metered = MeteredCall(
        credential_name,
        route.api or "",
        prices,
        classification.features,
        classification.price_options,
        input_tokens,
    )
    is_changed = metered.drop_usage_event = route.api == "chat" and _request_stream_usage(call)
    quote = None
    if spend.limit is not None:
        sizes = [spend.response_tokens.get(each) for each in classification.response_ids]
        stored_tokens = None if None in sizes else sum(filter(None, sizes))
        quote = Quote(route, call, classification, prices, len(out.start), stored_tokens)
        metered.input_tokens = quote.input_tokens
        metered.reserved = await spend.reserve(quote.fit_to_budget)
    out.watcher = UsageTracker(out.sandbox, metered)
    if quote and quote.write_output_limit():
        facts["output_limit"], is_changed = quote.output_limit, True
    if is_changed:
        await out.sandbox.turns.heavy(out.replace_json, call)
    _request_plain_reply(out)


def track_background_call(out: Outgoing, route: Route) -> None:
    response_id = route.response_id or ""
    if pending := out.sandbox.meter.spend.background_calls.get(response_id):
        out.watcher = BackgroundUsageTracker(out.sandbox, pending[0], response_id)
        _request_plain_reply(out)


def _request_plain_reply(out: Outgoing) -> None:
    out.drop(b"accept-encoding", b"range", b"x-goog-fieldmask")
    out.fields.append((b"Accept-Encoding", b"identity"))


def _read_price_fields(
    out: Outgoing, call: dict[str, Any], classification: Classification, prices: ModelPrices
) -> None:
    """Apply the header fields that change a price."""
    for field_name, option in _PRICE_OPTION_FIELDS.get(prices.credential.preset or "", {}).items():
        if value := out.request.get(field_name):
            path = None, field_name.decode()
            record_price_option(option)(value.decode("latin-1"), classification, path)
    if _GUARDRAIL_FIELD in out.request.names:
        classification.unpriced.append("guardrail")
    if "context-1m" in f"{out.request.get(b'anthropic-beta')!r} {call.get('anthropic_beta')}":
        prices.context_tokens = max(prices.context_tokens or 0, _LONG_CONTEXT_TOKENS)


def _request_stream_usage(call: dict[str, Any]) -> bool:
    """Make a streamed chat completion report its usage. Return whether `call` changed."""
    options = call.get("stream_options") or {}
    if type(options) is not dict:
        raise Refusal(400, "the call's `stream_options` must be an object")
    if not call.get("stream") or options.get("include_usage") is True:
        return False
    call["stream_options"] = options | {"include_usage": True}
    return True
