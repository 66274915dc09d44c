"""E2B's REST calls that read: list, info and metrics."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

import orjson
from aiohttp import web
from pydantic import AwareDatetime, BaseModel, Field

from casemate.api import peers
from casemate.api.context import Context
from casemate.api.errors import parse
from casemate.api.guests import malformed
from casemate.crypto.apikeys import ApiKey
from casemate.policy.workspaces import FORK
from casemate.runtime.sandbox import Sandbox, Snapshot
from casemate.runtime.selection import Selection, place

# The SDK chooses its features by this.
ENVD_VERSION = "0.6.4"


class Paging(BaseModel, extra="forbid"):
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(100, ge=1, le=1000)
    next_token: str | None = Field(None, alias="nextToken")

    def selection(self, key: ApiKey, **filters: Any) -> Selection:
        # One more than a page shows that there is another.
        span = {"count": self.limit + 1, "descending": self.order == "desc"}
        return Selection(key=key, after=self.next_token, **span, **filters)


class Query(Paging):
    state: str = "running,paused"
    metadata: str = ""
    template: str | None = None
    started_after: AwareDatetime | None = Field(None, alias="startedAfter")


class Period(BaseModel, extra="forbid"):
    start: int = 0
    end: int | None = None


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


async def paged[Item: (Sandbox, Snapshot)](
    context: Context,
    request: web.Request,
    query: Paging,
    items: list[Item],
    show: Callable[[Item], dict[str, Any]],
) -> web.Response:
    """Merges this host's page with those of the others."""
    shown = {place(item): show(item) for item in items}
    if peers.hops(request):
        return web.json_response(body=orjson.dumps(shown))
    answers, missing = await context.peers.ask_all(request, request.rel_url.raw_path_qs)
    for answer in answers:
        shown |= orjson.loads(answer.body)
    page = sorted(shown, reverse=query.order == "desc")[: query.limit]
    headers = {"X-Next-Token": page[-1]} if len(shown) > len(page) else {}
    headers |= {peers.MISSING: str(missing)} if missing else {}
    return web.json_response(body=orjson.dumps([shown[at] for at in page]), headers=headers)


def describe(context: Context, sandbox: Sandbox) -> dict[str, Any]:
    mounts = [sandbox.workspace] if sandbox.workspace else []
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.profile,
        "alias": sandbox.profile,
        "clientID": context.host_id,
        "state": sandbox.state,
        "envdVersion": ENVD_VERSION,
        "startedAt": _time(sandbox.started).isoformat(),
        "endAt": _time(sandbox.deadline).isoformat(),
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory >> 20,
        "diskSizeMB": sandbox.disk >> 20,
        "metadata": sandbox.metadata,
        "volumeMounts": [{"name": m.name + FORK * m.fork, "path": m.path} for m in mounts],
        "pausedRetentionSeconds": sandbox.retention,
        "expiresAt": sandbox.expires and _time(sandbox.expires).isoformat(),
        "lifecycle": {
            "onTimeout": sandbox.on_timeout.removesuffix("_files"),
            "autoResume": sandbox.auto_resume,
        },
    }


class Listing:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(f"{v}/sandboxes", self.page) for v in ("", "/v2")),
            web.get("/sandboxes/{id}", self.info),
            web.get("/sandboxes/{id}/metrics", self.metrics),
        ]

    async def page(self, request: web.Request) -> web.Response:
        key = self._context.gate.key(request)
        query = parse(Query, orjson.dumps(dict(request.query)))
        # The SDK quotes each label before it makes them a query.
        pairs = parse_qsl(query.metadata, keep_blank_values=True)
        labels = [(unquote(name), unquote(value)) for name, value in pairs]
        profile = query.template and self._context.release.get().tenant.profile_name(query.template)
        since = query.started_after and query.started_after.timestamp()
        selection = query.selection(
            key, states=query.state.split(","), labels=labels, profile=profile, since=since
        )
        found = await self._context.select(Sandbox, selection)
        return await paged(self._context, request, query, found, partial(describe, self._context))

    async def info(self, request: web.Request) -> web.Response:
        _, sandbox = await self._context.find(request)
        return web.json_response(describe(self._context, sandbox))

    async def metrics(self, request: web.Request) -> web.Response:
        """One sample, taken now, and the guest's word. No history is kept."""
        grant, sandbox = await self._context.find(request)
        period, now = parse(Period, orjson.dumps(dict(request.query))), time.time()
        # The SDK rounds "now" down, and the call takes time.
        if (
            sandbox.paused
            or now < period.start
            or (period.end is not None and period.end < now - 5)
        ):
            return web.json_response([])
        if (usage := (await self._context.guests.ask(grant, {"op": "usage"})).usage) is None:
            raise malformed()
        sample = {
            "timestamp": _time(now).isoformat(),
            "timestampUnix": int(now),
            "cpuCount": sandbox.vcpus,
            "cpuUsedPct": usage.cpu_percent,
            "memUsed": usage.memory_used,
            "memTotal": usage.memory_total,
            "memCache": usage.memory_cache,
            "diskUsed": usage.disk_used,
            "diskTotal": usage.disk_total,
        }
        return web.json_response([sample])
