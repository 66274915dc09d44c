"""Errors in the forms that E2B's clients read."""

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from casemate.api import routing
from casemate.api.refused_options import REFUSAL_REASONS
from casemate.runtime.ipc import CallError

_STATUS = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "request_timeout": 408,
    "already_exists": 409,
    "resource_exhausted": 429,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
    "no_space": 507,
}
CODES = frozenset(_STATUS)
# The nearest Connect code for each code that only has an HTTP status.
_CONNECT_CODES = {"no_space": "resource_exhausted", "request_timeout": "deadline_exceeded"}


def _describe_error(error: ErrorDetails) -> str:
    location = ".".join(map(str, error["loc"])) or "body"
    if error["type"] not in ("extra_forbidden", "literal_error"):
        return f"{location}: {error['msg']}"
    names = [name for name in error["loc"] if name in REFUSAL_REASONS]
    if names and error["loc"][0] in (names[0], "network"):
        return f"{location}: not supported. {REFUSAL_REASONS[str(names[0])]}"
    return f"{location}: {'not supported' if error['type'] == 'extra_forbidden' else error['msg']}"


def parse[Model: BaseModel](model: type[Model], data: bytes) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        faults = map(_describe_error, error.errors()[:10])
        raise CallError("invalid_argument", "; ".join(faults)[:2000]) from None


def status(code: str) -> int:
    return _STATUS.get(code, 500)


def connect_error(code: str, message: str) -> dict[str, str]:
    return {"code": _CONNECT_CODES.get(code, code), "message": message}


@web.middleware
async def render(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except CallError as error:
        code, message = error.code, str(error)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        code, message = "unimplemented", f"Casemate has no {request.method} {request.raw_path}"
    return response(request, CallError(code, message))


def response(request: web.Request, error: CallError, *, passing: bool = False) -> web.Response:
    """`passing` is a fault on the way to a sandbox. The SDK takes a 502 to mean it has ended."""
    code, message = error.code, str(error)
    number = status(code)
    # Connect names its codes. The rest of E2B numbers them, and has a sandbox's proxy say 502.
    if request.path.startswith(("/process.Process/", "/filesystem.Filesystem/")):
        return web.json_response(connect_error(code, message), status=number)
    if number == 503 and not passing and routing.target(request):
        number = 502
    return web.json_response({"code": number, "message": message}, status=number)
