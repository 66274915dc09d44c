"""Answers Google's client libraries, which exchange their placeholder for an access token."""

import orjson

from casemate.broker.messages import Fields, Refusal
from casemate.policy.compiled import Tenant
from casemate.policy.placeholders import PLACEHOLDER

_TOKEN_HOST = "oauth2.googleapis.com"
_TOKEN_LIFETIME_SECONDS = 86_400


class PlaceholderToken(Refusal):
    """The request is not sent. The guest gets a token that the broker replaces on each use."""

    def __init__(self) -> None:
        super().__init__(200, "the broker answered this token request with a placeholder")

    def page(self) -> tuple[int, Fields, bytes]:
        token = {
            "access_token": PLACEHOLDER,
            "token_type": "Bearer",
            "expires_in": _TOKEN_LIFETIME_SECONDS,
        }
        return 200, [(b"Content-Type", b"application/json")], orjson.dumps(token)


def is_token_request(tenant: Tenant, profile_name: str, host: str, target: str) -> bool:
    return (host, target) == (_TOKEN_HOST, "/token") and any(
        tenant.credentials[rule.credential].gcp
        for rule in tenant.profile(profile_name).egress
        if rule.credential
    )
