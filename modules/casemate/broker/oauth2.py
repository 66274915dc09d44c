"""OAuth 2.0 token requests: the client credentials and refresh token grants of RFC 6749."""

import base64
from typing import NamedTuple
from urllib.parse import quote_plus, urlencode

import orjson

from casemate.broker.messages import Fields
from casemate.policy.issuers import OAuth2


class RefreshSecret(NamedTuple):
    refresh_token: bytes
    # Empty for a public client.
    client_secret: bytes


def parse_refresh_secret(secret: bytes) -> RefreshSecret | None:
    """Read a bare refresh token, or a JSON object with both. Return None for a malformed object."""
    if not secret.startswith(b"{"):
        return RefreshSecret(secret, b"")
    try:
        document = orjson.loads(secret)
    except ValueError:
        return None
    match document.get("refresh_token"), document.get("client_secret", ""):
        case str(refresh_token), str(client_secret) if refresh_token:
            return RefreshSecret(refresh_token.encode(), client_secret.encode())
    return None


def build_token_request(
    client: OAuth2, client_secret: bytes, refresh_token: bytes = b""
) -> tuple[Fields, bytes]:
    form: list[tuple[str, str | bytes | None]] = [
        ("grant_type", client.grant),
        ("refresh_token", refresh_token),
        ("scope", " ".join(client.scopes)),
        ("audience", client.audience),
        # RFC 8707 repeats the parameter for each resource.
        *(("resource", uri) for uri in client.resource),
    ]
    fields = [(b"Content-Type", b"application/x-www-form-urlencoded")]
    if client.send_in == "body" or not client_secret:
        form += [("client_id", client.client_id), ("client_secret", client_secret)]
    else:
        # RFC 6749 section 2.3.1 has both form-encoded first.
        pair = f"{quote_plus(client.client_id)}:{quote_plus(client_secret)}"
        fields.append((b"Authorization", b"Basic " + base64.b64encode(pair.encode())))
    return fields, urlencode([(key, value) for key, value in form if value]).encode()
