"""The gate of a Go module proxy. A version's date is the `Time` of its .info file."""

import re
from collections import Counter

import orjson

from casemate.broker.listings import Release, parse_timestamp
from casemate.broker.registries.context import (
    JSON_TYPE,
    LISTING_TTL,
    Document,
    GateContext,
    RegistryError,
    Reply,
    build_reply,
)
from casemate.policy.registries.base import RouteKind
from casemate.policy.registries.go import escape_case

# A list has no dates, and each date costs a request. So only the highest versions are dated, until
# this many MAJOR.MINOR series have an admitted release. The others are checked on download.
DATED_SERIES_COUNT = 3
MAX_DATED_VERSIONS = 100
_SEMVER = re.compile(r"v(\d{1,20})\.(\d{1,20})\.(\d{1,20})(-[\w.-]+)?(\+incompatible)?", re.ASCII)
_TEXT_TYPE = b"text/plain; charset=utf-8"


def _get_module_path(context: GateContext) -> str:
    return f"{context.base_path}/{escape_case(context.package.name)}"


async def _fetch_info(context: GateContext, version: str | None) -> tuple[Document, Release]:
    """`version` may be a branch or a commit, or None for the latest."""
    suffix = "@latest" if version is None else f"@v/{escape_case(version)}.info"
    document = await context.fetch_document(f"{_get_module_path(context)}/{suffix}")

    def parse_info() -> Release:
        info = orjson.loads(document.body)
        if not _SEMVER.fullmatch(info["Version"]):
            raise ValueError("`Version` is not a canonical version")
        return Release(info["Version"], parse_timestamp(info.get("Time")))

    release = await context.run_parser(parse_info)
    context.cache.put(("go", context.package.name, release.version), release, LISTING_TTL)
    return document, release


async def _get_release(context: GateContext, version: str) -> Release:
    release: Release | None = context.cache.get(("go", context.package.name, version))
    return release or (await _fetch_info(context, version))[1]


def _parse_list(body: bytes) -> list[re.Match[str]]:
    """Return the valid versions, highest first. Within one number, a release precedes others."""
    words = (line.split()[0] for line in body.decode().splitlines() if line.strip())
    versions = filter(None, map(_SEMVER.fullmatch, dict.fromkeys(words)))
    return sorted(
        versions,
        key=lambda match: (*map(int, match.group(1, 2, 3)), not match[4], match[0]),
        reverse=True,
    )


async def _serve_list(context: GateContext) -> Reply:
    document = await context.fetch_document(f"{_get_module_path(context)}/@v/list", b"text/plain")
    if not context.checks_age:
        return build_reply(_TEXT_TYPE, document.body)
    versions = await context.run_parser(lambda: _parse_list(document.body))
    dated: list[Release] = []
    completed_series: set[tuple[str, ...]] = set()
    # `go get` prefers compatible versions, so +incompatible ones are counted separately.
    series_counts: Counter[str | None] = Counter()
    for match in versions:
        series, suffix = match.group(1, 2), match[5]
        if series in completed_series or series_counts[suffix] >= DATED_SERIES_COUNT:
            continue
        if len(dated) == MAX_DATED_VERSIONS:
            break
        release = Release(match[0], None)
        try:
            release = await _get_release(context, match[0])
        except RegistryError as error:
            if error.reply.status not in (404, 410):
                raise
        dated.append(release)
        if context.is_admitted(release) and not match[4]:
            completed_series.add(series)
            series_counts[suffix] += 1
    context.require_any_admitted(dated[::-1])
    hidden = {release.version for release in dated if not context.is_admitted(release)}
    lines = (f"{match[0]}\n" for match in reversed(versions) if match[0] not in hidden)
    return build_reply(_TEXT_TYPE, "".join(lines).encode())


async def handle_request(context: GateContext) -> Reply | None:
    package = context.package
    if package.kind is RouteKind.LISTING:
        return await _serve_list(context)
    if package.kind is RouteKind.RELEASE:
        document, release = await _fetch_info(context, package.version)
        context.require_admitted(release)
        return build_reply(JSON_TYPE, document.body)
    release = Release(str(package.version), None)
    if not context.is_admitted(release):
        # A branch could move between this check and the download, so it gets no date.
        if _SEMVER.fullmatch(release.version):
            release = await _get_release(context, release.version)
        context.require_admitted(release)
    return None
