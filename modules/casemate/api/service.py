"""Puts the api together, and listens."""

import asyncio
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from casemate.api import errors, http_server, interpreter, peers, routing, snapshots
from casemate.api.commands import Commands
from casemate.api.context import Context
from casemate.api.filesystem import Filesystem
from casemate.api.lifecycle import Lifecycle
from casemate.api.listing import Listing
from casemate.api.monitoring import Monitoring
from casemate.api.pool import Pool
from casemate.api.ports import Ports
from casemate.api.saving import Saving
from casemate.api.starts import Starts
from casemate.api.transfers import Transfers
from casemate.base.errors import CasemateError
from casemate.base.layout import HostLayout
from casemate.guest.contract import AGENT_PORT
from casemate.runtime import ipc, tls
from casemate.runtime.config import HostConfig


async def _ping(_: ipc.Message) -> None:
    """Answering is the proof."""


def _applications(
    context: Context, starts: Starts, pool: Pool, *, several: bool
) -> list[web.Application]:
    """One for callers, and one for the tenant's other hosts if it has any."""
    ports, monitoring = Ports(context), Monitoring(context, pool)
    saving, transfers = Saving(context, starts), Transfers(context)

    @web.middleware
    async def to_ports(request: web.Request, handler: Handler) -> web.StreamResponse:
        """The api answers for two of a sandbox's ports. On the rest, every path is the guest's."""
        target = routing.target(request)
        if target and target.port not in (AGENT_PORT, interpreter.PORT):
            return await ports.forward(request, target)
        return await handler(request)

    kinds = Listing, Commands, Filesystem, interpreter.Interpreter
    parts = Lifecycle(context, starts, pool, monitoring), saving, transfers, monitoring, ports
    routes = [route for part in (*parts, *(k(context) for k in kinds)) for route in part.routes()]

    def application(*middle: Middleware) -> web.Application:
        middlewares = errors.render, http_server.enforce_body_timeout, *middle, to_ports
        app = web.Application(middlewares=middlewares)
        app.add_routes(routes)
        return app

    if not several:
        return [application()]
    inner = application(peers.from_peer, context.peers.route)
    inner.add_routes([web.get(snapshots.NAMED, saving.named), *transfers.peer_routes()])
    return [application(context.peers.route), inner]


async def _listen(runners: list[web.AppRunner], layout: HostLayout, config: HostConfig) -> None:
    """Clear text is for loopback alone."""
    site = partial(web.TCPSite, backlog=1024)
    sites = [site(runners[0], "127.0.0.1", config.api_port)]
    if config.tls_port:
        context = tls.server_context(layout.api_certificate)
        sites.append(site(runners[0], None, config.tls_port, ssl_context=context))
    if config.fleet:
        context = tls.server_context(layout.fleet_credential("api"), mutual=True)
        sites.append(site(runners[1], None, config.fleet.port, ssl_context=context))
    for each in sites:
        try:
            await each.start()
        except OSError as error:
            raise CasemateError(f"cannot listen at {each.name}: {error}") from error


async def serve(layout: HostLayout, config: HostConfig) -> None:
    context = Context(layout, config)
    starts = Starts(context)
    context.guests.wake, context.peers.carry_on = starts.wake, starts.carry_on
    pool = Pool(context, starts)
    applications = _applications(context, starts, pool, several=bool(config.fleet))
    runners = [await http_server.create_runner(application) for application in applications]
    try:
        await _listen(runners, layout, config)
        pings = ipc.serve(layout.socket("api"), {0: {"ping": _ping, "probe": pool.probe}})
        evicted = [starts.keep_carrying_on()] if config.fleet else []
        await asyncio.gather(context.guests.watch(), pool.maintain(), pings, *evicted)
    finally:
        await asyncio.gather(*(runner.cleanup() for runner in runners), context.peers.close())
