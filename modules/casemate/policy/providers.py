"""The routes of each model provider, and which of them a model credential may accompany."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from urllib.parse import unquote

from casemate.policy.compiled import Credential, Rule, Tenant
from casemate.policy.paths import PathIndex, read_path
from casemate.policy.presets import READ_ONLY
from casemate.policy.provider_access import select_unconfined_tools


class Operation(Enum):
    # The first three are open by default. A rule must name the path of any other.
    INFERENCE = auto()
    TOKEN_COUNT = auto()
    MODEL_LIST = auto()
    # Reads or cancels a background response, and so reports its usage.
    RESPONSE_STATUS = auto()
    # Runs requests from an uploaded file, which the broker cannot classify.
    FILE_BATCH = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Route:
    operation: Operation
    # The name of the body's schema.
    api: str | None = None
    # Whether the API takes a limit on output tokens.
    has_output_limit: bool = True
    # The remaining fields come from the path.
    model: str | None = None
    project: str | None = None
    location: str | None = None
    response_id: str | None = None
    # What precedes the provider's own path, as on a gateway.
    prefix: str | None = None


def _compile_routes(
    *entries: tuple[str, str, Route], base: str = ""
) -> list[tuple[list[str], re.Pattern[str], Route]]:
    return [
        (methods.split(), re.compile(f"(?P<prefix>.*?){base}{pattern}", re.IGNORECASE), route)
        for methods, pattern, route in entries
    ]


_INFERENCE, _COUNT = Operation.INFERENCE, Operation.TOKEN_COUNT
_MODEL_LIST = ("GET HEAD", "/models(/[^/:]+)?", Route(Operation.MODEL_LIST))
_CHAT = ("POST", "(/openai)?/chat/completions", Route(_INFERENCE, "chat"))
_MODEL = "/models/(?P<model>[^/:]+)"
_GEMINI_ENTRIES = (
    ("POST", f"{_MODEL}:(stream)?generateContent", Route(_INFERENCE, "gemini")),
    ("POST", f"{_MODEL}:countTokens", Route(_COUNT, "gemini-count")),
    ("POST", f"{_MODEL}:(batch)?embedContents?", Route(_INFERENCE, "gemini-embeddings")),
    _MODEL_LIST,
)
_VERSION = "/v1(alpha|beta)?1?"
_PROJECT = "(/projects/(?P<project>[^/]+)/locations/(?P<location>[^/]+))?"
_RESPONSE = "/responses/(?P<response_id>[^/]+)"
_ROUTES = {
    "anthropic": _compile_routes(
        ("POST", "/messages", Route(_INFERENCE, "messages")),
        ("POST", "/messages/count_tokens", Route(_COUNT, "messages")),
        ("POST", "/messages/batches", Route(Operation.OTHER, "message-batch")),
        _CHAT,
        _MODEL_LIST,
        base="/v1",
    ),
    "openai": _compile_routes(
        ("POST", "/responses", Route(_INFERENCE, "responses")),
        ("POST", "/responses/compact", Route(_INFERENCE, "responses", has_output_limit=False)),
        ("POST", "/responses/input_tokens", Route(_COUNT, "responses")),
        ("POST", "/embeddings", Route(_INFERENCE, "embeddings")),
        ("GET", _RESPONSE, Route(Operation.RESPONSE_STATUS)),
        ("POST", f"{_RESPONSE}/cancel", Route(Operation.RESPONSE_STATUS)),
        ("POST", "/conversations(/[^/]+/items)?", Route(Operation.OTHER, "conversation")),
        ("POST", "/batches", Route(Operation.FILE_BATCH)),
        ("GET HEAD", "/models/[^/]+", Route(Operation.MODEL_LIST)),
        _CHAT,
        _MODEL_LIST,
        base="/v1",
    ),
    "gemini": _compile_routes(
        *_GEMINI_ENTRIES,
        ("POST", f"{_MODEL}:(async)?batch(generate|embed)Content", Route(Operation.FILE_BATCH)),
        _CHAT,
        base=_VERSION,
    ),
    "vertex": [
        *_compile_routes(*_GEMINI_ENTRIES, base=f"{_VERSION}{_PROJECT}/publishers/google"),
        *_compile_routes(
            ("POST", "/models/count-tokens:rawPredict", Route(_COUNT, "messages")),
            ("POST", f"{_MODEL}:(stream)?rawPredict", Route(_INFERENCE, "messages")),
            base=f"{_VERSION}{_PROJECT}/publishers/anthropic",
        ),
        *_compile_routes(
            ("POST", "/endpoints/openapi/chat/completions", Route(_INFERENCE, "chat")),
            ("POST", "/batchPredictionJobs", Route(Operation.FILE_BATCH)),
            base=f"{_VERSION}{_PROJECT}",
        ),
    ],
    "bedrock": _compile_routes(
        ("POST", "/model/(?P<model>.+)/converse(-stream)?", Route(_INFERENCE, "converse")),
        ("POST", "/model/(?P<model>.+)/count-tokens", Route(_COUNT, "bedrock-count")),
        (
            "POST",
            r"/model/(?P<model>.*anthropic\..+)/invoke(-with-response-stream)?",
            Route(_INFERENCE, "messages"),
        ),
        ("POST", "/openai/v1/chat/completions", Route(_INFERENCE, "chat")),
        ("POST", "/model-invocation-job", Route(Operation.FILE_BATCH)),
        ("GET", "/(foundation-models|inference-profiles)(/.+)?", Route(Operation.MODEL_LIST)),
    ),
}
_DEFAULT_OPERATIONS = (_INFERENCE, _COUNT, Operation.MODEL_LIST)
_FREE_OPERATIONS = (_COUNT, Operation.MODEL_LIST, Operation.RESPONSE_STATUS)
_MAX_PATH_LENGTH = 1024
# In a decoded path, each of these can be read in more than one way.
_AMBIGUOUS_PATH = re.compile(r"//|/$|[^!-~]|[;\\%?#]")
# The part of a path that precedes the type of resource.
_API_ROOT = re.compile(r"(?i).*?/v[0-9]\w*(/projects/[^/]+/locations/[^/]+)?(?=/)")
_MINTING_PATH = re.compile(
    r"/(organizations?|oauth|dashboard|client_secrets|api_keys|admin_api_keys|service_accounts"
    r"|auth_tokens|work/poll|(realtime|chatkit|live)(/.*)?/(transcription_)?sessions"
    r"|(reveal|rotate)_(token|secret))/"
)


def _decode_path(target: str) -> str:
    return unquote(target.partition("?")[0])


def find_route(credential: Credential, method: str, target: str) -> Route:
    path = _decode_path(target)
    for methods, pattern, route in _ROUTES[credential.preset or ""]:
        if method in methods and (match := pattern.fullmatch(path[: _MAX_PATH_LENGTH + 1])):
            return replace(route, **match.groupdict())  # type: ignore[arg-type]
    return Route(Operation.OTHER)


def _is_segment_named(globs: Iterable[str], target: str, segment_index: int) -> bool:
    """Return whether a glob matches `target`, with no wildcard for this segment."""
    index = PathIndex[str]()
    for glob in globs:
        *parents, segment = ["", *glob.split("/")[1 : segment_index + 2]]
        if len(parents) > segment_index and "*" not in segment and "**" not in parents:
            index.add(read_path(glob)[0], glob)
    return any(index.match(read_path(target)[0]))


def find_refusal(
    credential: Credential, method: str, target: str, globs: tuple[str, ...], *, capped: bool
) -> str | None:
    """Return why the request is refused. `globs` are the `paths` of the rules that allow it."""
    path = _decode_path(target)
    if _MINTING_PATH.search(re.sub("/+", "/", f"{path[:_MAX_PATH_LENGTH]}/").lower()):
        return "this route could hand the sandbox a key or token of its own"
    if len(path) > _MAX_PATH_LENGTH or _AMBIGUOUS_PATH.search(path):
        return "a model provider's path must be written plainly, with no empty segment"
    route = find_route(credential, method, target)
    if route.operation not in _DEFAULT_OPERATIONS or route.prefix:
        root = _API_ROOT.match(path)
        # A gateway's prefix must not be a path of the provider's.
        is_gateway = route.operation in _DEFAULT_OPERATIONS and not _API_ROOT.match(
            f"{route.prefix}/"
        )
        segment_index = root[0].count("/") if root and not is_gateway else 0
        if not _is_segment_named(globs, target, segment_index):
            return (
                f"the {credential.preset} preset opens only inference, token counts and the model "
                "list, unless a rule's `paths` name the resource"
            )
    is_other_project = route.project not in (None, credential.project)
    if is_other_project and not _is_segment_named(globs, target, 2):
        return "the project is not the service account's own, and no rule's `paths` name it"
    if route.operation is Operation.FILE_BATCH and "batch" not in credential.provider_tools:
        return "a batch can run any tool and fetch any URL, and `provider_tools` lacks batch"
    is_free = method in (*READ_ONLY, "DELETE") or route.operation in _FREE_OPERATIONS
    if capped and not (is_free or route.operation is _INFERENCE):
        return "this route has no price, which `limits.spend` needs"
    return None


def is_model_query(credential: Credential, target: str) -> bool:
    """Return whether a POST to `target` is a call to a model, or a count of its tokens."""
    route = find_route(credential, "POST", target)
    return route.operation in (_INFERENCE, _COUNT) and not _API_ROOT.match(f"{route.prefix}/")


def find_websocket_refusal(
    tenant: Tenant, profile_name: str, rules: Iterable[Rule], *, frozen: bool
) -> str | None:
    """Return why a host with these `rules` takes no WebSocket, if it is a model provider's."""
    profile = tenant.profile(profile_name)
    for credential in (tenant.credentials[rule.credential] for rule in rules if rule.credential):
        if not credential.metered:
            continue
        if profile.limits.spend is not None:
            return "a WebSocket has no price, which `limits.spend` needs; use HTTP"
        if frozen or profile.read_only or "websocket" not in credential.provider_tools:
            return (
                "a WebSocket's calls cannot be classified, so it needs websocket in "
                "`provider_tools` and a sandbox that is not read-only; use HTTP"
            )
    return None


def describe_provider_access(credential: Credential) -> str:
    """Return a clause that states what the provider may do for a sandbox."""
    clauses = []
    if tools := credential.provider_tools:
        unconfined = select_unconfined_tools(tools)
        reach = f" ({', '.join(unconfined)} may reach any host)" if unconfined else ""
        clauses.append(f"run {', '.join(tools)}{reach}")
    if hosts := credential.provider_fetch_hosts:
        clauses.append(f"fetch from {', '.join(hosts)}")
    if fields := credential.extra_fields:
        clauses.append(f"receive {', '.join(fields)} unchecked")
    return f"the provider may {' and '.join(clauses) or 'run no tool and fetch no URL'}"


_MODEL_HOST = re.compile(
    r"api\.(anthropic|openai)\.com|bedrock-.*\.amazonaws\.com"
    r"|(generativelanguage|(.*-)?aiplatform(\..*)?)\.googleapis\.com"
)


def find_spend_notes(tenant: Tenant, profile_name: str) -> Iterator[str]:
    """Yield a note for each model host or tool that escapes a check."""
    profile, has_meter = tenant.profile(profile_name), False
    for rule in profile.egress:
        credential = tenant.credentials.get(rule.credential or "")
        if credential and credential.metered:
            has_meter = True
            tools = select_unconfined_tools(credential.provider_tools)
            if tools and tenant.guardrails.never_allow:
                yield f"{rule.origin}: `never_allow` does not bind the tools {', '.join(tools)}"
        elif _MODEL_HOST.fullmatch(rule.host):
            yield (
                f"{rule.origin}: calls to {rule.host} are not metered, and can have the provider "
                "fetch any URL; use a credential with the provider's `preset`"
            )
    if profile.limits.spend is not None and not has_meter:
        yield f"{tenant.name}/{profile_name}: `limits.spend` has no metered credential to count"
