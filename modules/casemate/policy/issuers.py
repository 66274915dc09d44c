"""The parts of a credential that say how its secret becomes a token or a signature, and prices."""

from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field

from casemate.policy.fields import (
    AnyNumber,
    Model,
    Money,
    Network,
    OneOrMore,
    Section,
    Switch,
    Text,
    matching,
    one_of,
    whole,
)
from casemate.policy.hosts import typed_host
from casemate.policy.paths import read_path
from casemate.policy.problems import Invalid

GCP_ISSUER = "iamcredentials.googleapis.com"

Word = Annotated[str, matching(r"[!-~]{1,512}", "one word of ASCII", "remove spaces")]
_Networks = Annotated[
    AnyNumber[Network], Field(description="Private ranges that the token's issuer may be in.")
]
_Label = Annotated[str, matching(r"[a-z0-9_-]{1,64}", "a plain name", "use lower-case letters")]


class Endpoint(NamedTuple):
    host: str
    port: int
    target: str


def split_url(text: str) -> Endpoint:
    try:
        parts = urlsplit(text)
        port = parts.port or 443
    except ValueError:
        parts = None
    # The text is not repeated, since it may hold a password.
    if not parts or parts.scheme != "https" or "@" in parts.netloc:
        raise Invalid("this is not a plain https URL", "write it like https://id.example/token")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    read_path(target)
    return Endpoint(typed_host(parts.hostname or ""), port, target)


def _url(text: str) -> str:
    return "https://{}:{}{}".format(*split_url(text))


Url = Annotated[str, Text(_url, takes="an https URL")]
_ResourceUri = Annotated[
    str,
    matching(
        r'[A-Za-z][A-Za-z0-9+.-]*:[!-"$-~]{1,2000}',
        "an absolute URI with no fragment",
        "write it like https://mcp.example/mcp",
    ),
]


class OAuth2(Model):
    """An OAuth 2.0 grant. The secret is the client's secret, or a refresh token."""

    token_url: Url = Field(description="The issuer's token endpoint.")
    client_id: Word = Field(description="The client's id at the issuer.")
    scopes: AnyNumber[Word] = Field((), description="Those to ask for.")
    audience: Word | None = Field(None, description="Sent to issuers that want one.")
    resource: AnyNumber[_ResourceUri] = Field(
        (), description="RFC 8707 resource indicators, such as an MCP server's URL."
    )
    grant: Annotated[str, one_of("grant", ("client_credentials", "refresh_token"))] = Field(
        "client_credentials", description="How tokens are obtained. Default: client_credentials."
    )
    reusable_refresh_token: Switch = Field(
        False, description="States that the issuer never rotates it, so several hosts may use it."
    )
    send_in: Annotated[str, one_of("place", ("header", "body"))] = Field(
        "header", description="Where the issuer wants the client's id and secret."
    )
    networks: _Networks = ()


class Gcp(Model):
    """Impersonation. The secret is the key file of an account that may create tokens for it."""

    service_account: Annotated[
        str, matching(r"[a-z0-9.-]+@[a-z0-9.-]+", "an account's address", "give its e-mail address")
    ] = Field(description="The account to act as.")
    scopes: OneOrMore[Word] = Field(
        ("https://www.googleapis.com/auth/cloud-platform",), description="Those to ask for."
    )
    networks: _Networks = ()


class GitHubApp(Model):
    """Installation tokens. The secret is the app's private key."""

    id: Word = Field(description="The app's id or client id.")
    installation: Annotated[int, whole(1, 10**15)] = Field(description="The installation's id.")
    permissions: Section[dict[_Label, Annotated[str, one_of("level", ("read", "write"))]]] = Field(
        {}, description="By scope. Default: all that the installation has."
    )
    networks: _Networks = ()


class Aws(Model):
    """Signature Version 4. The secret is ACCESS_KEY_ID:SECRET_ACCESS_KEY[:SESSION_TOKEN]."""

    region: _Label = Field(description="Such as us-east-1.")
    service: _Label = Field(description="Its signing name, such as s3.")


class Price(Model):
    """For a million tokens."""

    input: Money = Field(description="For those sent to the model.")
    output: Money = Field(description="For those that it writes.")
    cache_read: Money | None = Field(
        None, description="For those read from the cache. Default: as input."
    )
    cache_write: Money | None = Field(
        None, description="For those written to it. Default: as input."
    )
    context: Annotated[int, whole(1, 10**8)] | None = Field(
        None, description="The most tokens that the model reads."
    )
    max_output: Annotated[int, whole(1, 10**8)] | None = Field(
        None, description="The most tokens that it writes."
    )
