"""The API's HTTP server on loopback, with a test's handler in place of its routes."""

import contextlib

from aiohttp import web

from casemate.api import errors, http_server


@contextlib.asynccontextmanager
async def serve_handler(handler):
    """Yield the port."""
    application = web.Application(middlewares=[errors.render, http_server.enforce_body_timeout])
    application.router.add_route("*", "/{path:.*}", handler)
    runner = await http_server.create_runner(application)
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
