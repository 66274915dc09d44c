"""The HTTP server's settings: limits, timeouts and unmodified request bodies."""

import asyncio
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from casemate.api import relay, routing
from casemate.api.bodies import BodyTimeoutError, DecodingRequest, IdleTimer
from casemate.guest.contract import AGENT_PORT

# For a request head, a request body and an unused connection. Above the 90 s for which common
# clients keep a pooled connection.
IDLE_TIMEOUT_SECONDS = 120
# Carries a command's stdin, which may be idle for as long as the command runs.
_STDIN_STREAM_PATH = "/process.Process/StreamInput"


@web.middleware
async def enforce_body_timeout(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.content.is_eof():
        return await handler(request)
    target = routing.target(request)
    is_guest_port = target is not None and target.port != AGENT_PORT
    if request.path == _STDIN_STREAM_PATH and not is_guest_port:
        return await handler(request)
    timer = IdleTimer(request, relay.IDLE_SECONDS if is_guest_port else IDLE_TIMEOUT_SECONDS)
    try:
        return await handler(request)
    except Exception:
        # The port proxy reports the timeout as a failure of its upstream connection.
        if isinstance(timeout := request.content.exception(), BodyTimeoutError):
            raise timeout from None
        raise
    finally:
        timer.cancel()


async def create_runner(application: web.Application) -> web.AppRunner:
    """Return a runner that is ready for sites to be added."""
    application.on_response_prepare.append(relay.remove_default_headers)
    runner = web.AppRunner(
        application,
        access_log=None,
        shutdown_timeout=0.5,
        auto_decompress=False,
        keepalive_timeout=IDLE_TIMEOUT_SECONDS,
        max_line_size=relay.MAX_HEADER_BYTES,
        max_field_size=relay.MAX_HEADER_BYTES,
    )
    await runner.setup()
    assert runner.server
    runner.server.request_factory = partial(DecodingRequest, loop=asyncio.get_running_loop())
    return runner
