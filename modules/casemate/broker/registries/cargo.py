"""The gate of a Cargo sparse registry. A release's date is the `pubtime` of its index entry."""

import re

import orjson

from casemate.broker.listings import Release, ReleaseFilter, get_file_key, parse_timestamp
from casemate.broker.registries.context import (
    JSON_TYPE,
    LISTING_TTL,
    Document,
    GateContext,
    ListingSource,
    Reply,
    Withheld,
    build_reply,
)
from casemate.policy.registries.base import RouteKind
from casemate.policy.registries.cargo import get_index_prefix

_MARKER = re.compile(r"(\{(?:crate|version|prefix|lowerprefix|sha256-checksum)\})")


class CargoListing:
    def __init__(self, document: Document) -> None:
        self._lines: list[tuple[bytes, Release]] = []
        for line in filter(bytes.strip, document.body.split(b"\n")):
            entry = orjson.loads(line)
            if not isinstance(entry["vers"], str):
                raise TypeError("`vers` is not a string")
            self._lines.append(
                (line, Release(entry["vers"], parse_timestamp(entry.get("pubtime"))))
            )
        self.releases = {release.version: release for _, release in self._lines}

    def serialize(self, is_admitted: ReleaseFilter, accept: bytes) -> tuple[bytes, bytes]:
        lines = (line + b"\n" for line, release in self._lines if is_admitted(release))
        return b"text/plain", b"".join(lines)


def matches_download_template(template: str, name: str, version: str, path: str) -> bool:
    """Return whether `path` is what Cargo derives from the `dl` of config.json."""
    template = get_file_key(template if template.count("/") > 2 else f"{template}/")
    if not _MARKER.search(template):
        template = template.rstrip("/") + "/{crate}/{version}/download"
    values = {"{crate}": name, "{version}": version, "{prefix}": get_index_prefix(name)}
    values["{lowerprefix}"] = values["{prefix}"].lower()
    parts = (
        "[0-9a-f]{64}" if part == "{sha256-checksum}" else re.escape(values.get(part, part))
        for part in _MARKER.split(template)
    )
    return re.fullmatch("".join(parts), path) is not None


async def _fetch_config(context: GateContext) -> Reply:
    document = await context.fetch_document(f"{context.base_path}/config.json")

    def rewrite_config() -> bytes:
        config = orjson.loads(document.body)
        if not isinstance(config["dl"], str):
            raise TypeError("`dl` is not a string")
        context.cache.put(("cargo-dl", context.registry_site), config["dl"], LISTING_TTL)
        if context.package.gate.index.credential:
            # The broker authenticates. With this key, Cargo would require a token of its own.
            config.pop("auth-required", None)
        return orjson.dumps(config)

    return build_reply(JSON_TYPE, await context.run_parser(rewrite_config))


async def _check_download_url(context: GateContext) -> None:
    name, key = context.package.name, ("cargo-dl", context.registry_site)
    if context.cache.get(key) is None:
        await _fetch_config(context)
    path, version = get_file_key(context.out.target), str(context.package.version)
    if not matches_download_template(context.cache.get(key) or "", name, version, path):
        raise Withheld(f"this is not the URL that the registry's config.json gives for {name}")


async def handle_request(context: GateContext) -> Reply | None:
    package, name = context.package, context.package.name.lower()
    if package.kind is RouteKind.CONFIG:
        return await _fetch_config(context)
    target = f"{context.base_path}/{get_index_prefix(name)}/{name}"
    source = ListingSource(target, b"text/plain", CargoListing)
    if package.kind is RouteKind.LISTING:
        return await context.serve_listing(source)
    await context.check_file(source, str(package.version))
    if context.checks_file_url:
        await _check_download_url(context)
    return None
