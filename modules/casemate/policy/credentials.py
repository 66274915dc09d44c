"""The credentials that egress rules attach."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from casemate.policy.fields import (
    AnyNumber,
    HostPattern,
    Model,
    Network,
    OneOrMore,
    Section,
    Text,
    get_keyword,
    matching,
    one_of,
)
from casemate.policy.hosts import covering
from casemate.policy.issuers import (
    GCP_ISSUER,
    Aws,
    Endpoint,
    Gcp,
    GitHubApp,
    OAuth2,
    Price,
    Word,
    split_url,
)
from casemate.policy.problems import Invalid, show
from casemate.policy.provider_access import normalize_tool_name

CREDENTIAL_PRESETS: dict[str, dict[str, Any]] = {
    "anthropic": {"host": "api.anthropic.com", "header": "x-api-key", "env": "ANTHROPIC_API_KEY"},
    "openai": {"host": "api.openai.com", "header": "Authorization", "env": "OPENAI_API_KEY"},
    "gemini": {
        "host": "generativelanguage.googleapis.com",
        "header": "x-goog-api-key",
        "env": "GEMINI_API_KEY",
    },
    "vertex": {"host": "aiplatform.googleapis.com"},
    "bedrock": {},
    "github": {"host": ["api.github.com", "github.com"], "env": "GH_TOKEN"},
}
METERED_PRESETS = frozenset({"anthropic", "openai", "gemini", "vertex", "bedrock"})

# These frame, route or upgrade a request, or choose how much of the reply comes and in what form.
_RESERVED_HEADER = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|via|forwarded|range"
    r"|max-forwards|http2-settings|accept-encoding|(content|proxy|sec-websocket)-.*"
    r"|x-(forwarded-(host|proto|for|port)|http-method.*|method-override|(original|rewrite)-url)"
)
_RESERVED_ENV = re.compile(
    r"PATH|HOME|USER|SHELL|LD_.*|PYTHON(PATH|HOME)|(?i:.*_PROXY)|SSL_CERT_.*|.*_CA_(BUNDLE|CERTS)"
    r"|PIP_(INDEX_URL|TRUSTED_HOST|CERT)|UV_DEFAULT_INDEX|npm_config_registry"
)


def _free_header(name: str) -> str:
    if _RESERVED_HEADER.fullmatch(name.replace("_", "-")):
        raise Invalid(
            f"the header {show(name)} controls how a request is framed or routed",
            "name the header that carries the key, such as Authorization",
        )
    return name


def _free_env(name: str) -> str:
    if _RESERVED_ENV.fullmatch(name):
        raise Invalid(f"the guest needs {name} itself", "use the variable that holds the API key")
    return name


def _header_format(text: str) -> str:
    # The text is not repeated, since a mistake here is often a pasted secret.
    if text.count("{secret}") != 1:
        raise Invalid(
            "the format must hold {secret} exactly once",
            'write it like "Bearer {secret}", and store the value with `casemate secret set`',
        )
    if not re.fullmatch(r"[ -z|~]*", text.replace("{secret}", "")):
        raise Invalid(
            "the format holds a line break, a stray brace or a character outside ASCII",
            'write it on one line, like "Bearer {secret}"',
        )
    return text


_HEADER = matching(
    r"[A-Za-z0-9_-]{1,128}", "a header name", "use letters, digits and hyphens", str.lower
)
_ENV = matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "a variable name", "write it like API_TOKEN")
_USER = matching(r"[ -9;-~]{0,256}", "a user name", "use ASCII with no colon")
_PARAMETER = matching(r"[A-Za-z0-9_.-]{1,64}", "a parameter's name", "write it like api_key")
_REPOSITORY = matching(
    r"[A-Za-z0-9_-]+/[A-Za-z0-9_.*-]+", "a repository", "write it like corp/app", str.lower
)
_BRANCH = matching(r"[A-Za-z0-9_./*+@-]{1,200}", "a branch", "write it like 'agent/*'")
_TOOL = matching(
    r"[A-Za-z0-9_.-]{1,100}", "a tool's name", "write it like web_search", normalize_tool_name
)
_FIELD = matching(r"[A-Za-z0-9_.-]{1,80}", "a key or a type", "write it like top_k")
_SERVICE_ACCOUNT = re.compile(r".*@([a-z0-9-]+)\.iam\.gserviceaccount\.com")
# The keys that choose how a secret is used. With none, it goes in a header.
KINDS = ("basic_user", "query", "oauth2", "gcp", "github_app", "aws")
_FORMAT = Text(_header_format, schema={"type": "string", "pattern": r"\{secret\}"})


class Credential(
    Model, json_schema_extra={"anyOf": [{"required": ["host"]}, {"required": ["preset"]}]}
):
    """A secret that the broker attaches to requests. Its value is never in the policy."""

    preset: Annotated[str, one_of("credential preset", CREDENTIAL_PRESETS)] | None = Field(
        None, description="Fills in the other keys for a well-known API."
    )
    host: OneOrMore[HostPattern] = Field((), description="The only hosts that may receive it.")
    header: Annotated[str, _HEADER, AfterValidator(_free_header)] = Field(
        "authorization", description="The header that carries it. Default: Authorization."
    )
    format: Annotated[str, _FORMAT] = Field(
        "{secret}",
        description="What is sent. Default: 'Bearer {secret}' in Authorization, else '{secret}'.",
    )
    env: Annotated[str, _ENV, AfterValidator(_free_env)] | None = Field(
        None, description="A variable that holds a placeholder in the guest."
    )
    basic_user: Annotated[str, _USER] | None = Field(
        None, description="Sends it as this user's password, in Basic authentication."
    )
    query: Annotated[str, _PARAMETER] | None = Field(
        None, description="Sends it in this query parameter."
    )
    oauth2: OAuth2 | None = None
    gcp: Gcp | None = None
    github_app: GitHubApp | None = None
    aws: Aws | None = None
    repositories: AnyNumber[Annotated[str, _REPOSITORY]] = Field(
        (), description="For the github preset: OWNER/NAME, where NAME may hold *."
    )
    branches: AnyNumber[Annotated[str, _BRANCH]] = Field(
        (), description="For the github preset: those that may be pushed. Default: none."
    )
    prices: Section[dict[Word, Price]] = Field(
        {}, description="By model, in place of the built-in prices."
    )
    provider_tools: AnyNumber[Annotated[str, _TOOL]] = Field(
        (), description="For a model preset: tools that the provider may run. Default: none."
    )
    provider_fetch_hosts: AnyNumber[HostPattern] = Field(
        (), description="For a model preset: hosts of URLs that a call may give it. Default: none."
    )
    extra_fields: AnyNumber[Annotated[str, _FIELD]] = Field(
        (), description="For a model preset: unclassified keys and types that pass unchecked."
    )

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, data: Any) -> Any:
        if isinstance(data, dict):
            data = CREDENTIAL_PRESETS.get(get_keyword(data, "preset"), {}) | data
            aws = data.get("aws")
            if get_keyword(data, "preset") == "bedrock" and isinstance(aws, dict):
                data["aws"] = {"service": "bedrock"} | aws
                region = get_keyword(aws, "region")
                data.setdefault("host", f"bedrock-runtime.{region or 'us-east-1'}.amazonaws.com")
            if get_keyword(data, "header", "authorization") == "authorization":
                data.setdefault("format", "Bearer {secret}")
        return data

    @property
    def hosts(self) -> tuple[str, ...]:
        return self.host

    def bound_to(self, host: str) -> bool:
        return not set(self.host).isdisjoint(covering(host))

    @property
    def metered(self) -> bool:
        """Whether it is a model provider's, so that its calls are classified and metered."""
        return self.preset in METERED_PRESETS

    @property
    def project(self) -> str | None:
        """The Google Cloud project of its service account."""
        match = _SERVICE_ACCOUNT.fullmatch(self.gcp.service_account) if self.gcp else None
        return match[1] if match else None

    @property
    def scoped(self) -> bool:
        """Whether it refuses some requests that a rule allows."""
        return bool(self.preset or self.issuer)

    @property
    def kind(self) -> str:
        return next((key for key in KINDS if getattr(self, key) is not None), "header")

    @property
    def issuer(self) -> Endpoint | None:
        """Where its tokens are minted, if they are."""
        if self.oauth2:
            return split_url(self.oauth2.token_url)
        if self.gcp:
            account = f"projects/-/serviceAccounts/{self.gcp.service_account}"
            return Endpoint(GCP_ISSUER, 443, f"/v1/{account}:generateAccessToken")
        if self.github_app and self.host:
            api = next((host for host in self.host if host.startswith("api.")), None)
            path = f"/app/installations/{self.github_app.installation}/access_tokens"
            return Endpoint(api or self.host[0], 443, path if api else f"/api/v3{path}")
        return None

    @property
    def issuer_networks(self) -> tuple[Network, ...]:
        settings = self.oauth2 or self.gcp or self.github_app
        return settings.networks if settings else ()

    @property
    def manner(self) -> str:
        """How it goes with a request, in words."""
        if self.aws:
            return "as a signature made on the host"
        if self.query:
            return f"in the query parameter {self.query}"
        return f"{'as a short-lived token ' * bool(self.issuer)}in the {self.header} header"
