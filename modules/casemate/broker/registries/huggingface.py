"""The gate of a Hugging Face hub. Each revision is pinned to a commit whose date is checked."""

import re
from functools import partial
from urllib.parse import quote

import orjson

from casemate.broker.listings import Release, parse_timestamp
from casemate.broker.messages import Body, Response
from casemate.broker.registries import redirects, xet
from casemate.broker.registries.context import (
    LISTING_TTL,
    Document,
    GateContext,
    RegistryError,
    Reply,
    Withheld,
)
from casemate.policy.registries.base import RouteKind
from casemate.policy.registries.huggingface import DEFAULT_REVISION, match_path

MAX_COMMIT_PAGES = 20
_COMMIT_ID = re.compile(r"[0-9a-f]{40}")
_NEXT_LINK = re.compile(r'<([^<>]{1,2048})>; ?rel="next"')


def _parse_commits(document: Document) -> list[Release]:
    entries = orjson.loads(document.body)
    commits = [Release(entry["id"], parse_timestamp(entry.get("date"))) for entry in entries]
    if not commits or not all(_COMMIT_ID.fullmatch(commit.version) for commit in commits):
        raise ValueError("the page has no commits, or an `id` that is not a commit hash")
    return commits


async def _find_commit(context: GateContext, api_path: str, revision: str) -> Release:
    """Return the revision's commit. Only the default branch falls back to an older one."""
    target = f"{api_path}/commits/{quote(revision, safe='')}"
    skipped: list[Release] = []
    for _ in range(MAX_COMMIT_PAGES):
        try:
            document = await context.fetch_document(target)
        except RegistryError as error:
            # A hub's 404 has X-Error-Code. Without it, the host is a mirror that has no dates.
            header_names = {name.lower() for name, _ in error.reply.fields}
            if error.reply.status != 404 or b"x-error-code" in header_names:
                raise
            return Release(revision, None)
        for commit in await context.run_parser(partial(_parse_commits, document)):
            if revision != DEFAULT_REVISION or context.is_admitted(commit):
                context.record_hidden(reversed(skipped))
                return commit
            skipped.append(commit)
        if not (link := _NEXT_LINK.search(document.response.get(b"link").decode("latin-1"))):
            break
        # A mirror's links may name the origin's host, so only the target is used.
        target = redirects.resolve_url(context.registry_site, target, link[1])[1]
    return skipped[0]


async def pin_revision(context: GateContext, target: str) -> str:
    """Return `target` with its revision replaced by an admitted commit."""
    if not context.checks_age:
        return target
    base_path = context.base_path if context.package.gate.preset else ""
    path, separator, query = target.removeprefix(base_path).partition("?")
    if not (result := match_path(path)) or result[0].name != context.package.name:
        raise Withheld("the path of a hub's file must not have extra slashes or escapes")
    route, match = result
    api_path = f"{context.base_path}/api/{match['type'] or 'models'}/{match['repository']}"
    revision = str(route.version)
    commit: Release | None = context.cache.get((api_path, revision))
    if commit is None:
        commit = await _find_commit(context, api_path, revision)
        for key in (revision, commit.version):
            context.cache.put((api_path, key), commit, LISTING_TTL)
    context.require_admitted(commit)
    if not _COMMIT_ID.fullmatch(commit.version):
        return target
    context.facts["version"] = commit.version
    if match["revision"]:
        path = path[: match.start("revision")] + commit.version + path[match.end("revision") :]
    else:
        path += f"/revision/{commit.version}"
    return base_path + path + separator + query


def _drop_xet_token(response: Response, body: Body) -> Body:
    response.drop(xet.TOKEN_HEADER)
    return body


async def handle_request(context: GateContext) -> Reply | None:
    out, kind = context.out, context.package.kind
    if kind is RouteKind.XET_RECONSTRUCTION:
        hub_context, token_target = xet.read_placeholder(context)
        token = await xet.get_token(hub_context, await pin_revision(hub_context, token_target))
        return await xet.serve_reconstruction(context, token)
    out.target = context.facts["target"] = await pin_revision(context, out.target)
    if kind is RouteKind.XET_TOKEN:
        return xet.build_placeholder_reply(await xet.get_token(context, out.target), out.target)
    if context.package.gate.preset:
        context.response_filters.append(_drop_xet_token)
    return None
