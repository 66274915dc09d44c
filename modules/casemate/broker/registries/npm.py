"""The gate of an npm registry. Tags and single versions are answered from the filtered listing."""

from typing import Any

import orjson

from casemate.broker.listings import Release, ReleaseFilter, get_file_key, parse_timestamp
from casemate.broker.registries.context import (
    JSON_TYPE,
    Document,
    GateContext,
    ListingSource,
    Reply,
    build_reply,
)
from casemate.policy.registries.base import RouteKind


class NpmListing:
    def __init__(self, document: Document) -> None:
        self._page = orjson.loads(document.body)
        times = self._page.get("time") or {}
        self.releases: dict[str, Release] = {}
        for version, manifest in (self._page.get("versions") or {}).items():
            release = self.releases[version] = Release(version, parse_timestamp(times.get(version)))
            if tarball_url := (manifest.get("dist") or {}).get("tarball"):
                self.releases[get_file_key(tarball_url)] = release

    def filter_page(self, is_admitted: ReleaseFilter) -> dict[str, Any]:
        page: dict[str, Any] = dict(self._page)
        hidden = {release.version for release in self.releases.values() if not is_admitted(release)}
        for member in ("versions", "time"):
            page[member] = {k: v for k, v in (page.get(member) or {}).items() if k not in hidden}
        tags = page.get("dist-tags") or {}
        page["dist-tags"] = {tag: version for tag, version in tags.items() if version not in hidden}
        if tags.get("latest") in hidden and page["versions"]:
            # The highest stable release that is not above the publisher's `latest`.
            maximum = _get_sort_key(tags["latest"])[1]
            page["dist-tags"]["latest"] = max(
                page["versions"],
                key=lambda each: (_get_sort_key(each)[1] <= maximum, _get_sort_key(each)),
            )
        return page

    def serialize(self, is_admitted: ReleaseFilter, accept: bytes) -> tuple[bytes, bytes]:
        return JSON_TYPE, orjson.dumps(self.filter_page(is_admitted))

    def find_release(self, version_or_tag: str) -> Release | None:
        tags = self._page.get("dist-tags") or {}
        return self.releases.get(tags.get(version_or_tag, version_or_tag))


def _get_sort_key(version: str) -> tuple[bool, list[int]]:
    numbers, dash, _ = version.partition("+")[0].partition("-")
    return not dash, [int(part) if part.isdecimal() else 0 for part in numbers.split(".")]


def _select_from_listing(context: GateContext, listing: NpmListing) -> Reply:
    page, reference = listing.filter_page(context.is_admitted), context.package.version
    if reference is None:
        return build_reply(JSON_TYPE, orjson.dumps(page["dist-tags"]))
    if manifest := page["versions"].get(page["dist-tags"].get(reference, reference)):
        return build_reply(JSON_TYPE, orjson.dumps(manifest))
    if release := listing.find_release(reference):
        context.require_admitted(release)
    reply = build_reply(JSON_TYPE, orjson.dumps({"error": f"version not found: {reference}"}))
    return reply._replace(status=404, phrase=b"Not Found")


async def handle_request(context: GateContext) -> Reply | None:
    package, name = context.package, context.package.name
    source = ListingSource(f"{context.base_path}/{name.replace('/', '%2f')}", JSON_TYPE, NpmListing)
    if package.kind is RouteKind.LISTING:
        return await context.serve_listing(source)
    if package.kind is not RouteKind.FILE:
        listing = await context.fetch_listing(source)
        return await context.run_parser(lambda: _select_from_listing(context, listing))
    path = get_file_key(context.out.target)
    # Clients derive this URL from a lock file, whatever `dist.tarball` says.
    is_conventional = path in (
        f"{context.base_path}/{name}/-/{stem}-{package.version}.tgz"
        for stem in (name, name.rpartition("/")[2])
    )
    by_version = is_conventional or package.gate.preset is None
    await context.check_file(source, str(package.version) if by_version else path)
    return None
