"""The Go module proxy protocol, and the checksum database."""

import re
from itertools import accumulate
from typing import ClassVar

from casemate.policy.registries.base import (
    Ecosystem,
    GuestConfig,
    Route,
    RouteKind,
    strip_base_path,
)

# The protocol writes an upper-case letter as "!" and its lower-case form.
_MODULE = r"(?P<name>[\w.~!+-]{1,255}(?:/[\w.~!+-]{1,255}){0,31})"
_VERSION = r"(?P<version>[\w.~!+-]{1,255})"
_FILE = re.compile(rf"/{_MODULE}/@v/{_VERSION}\.(?:mod|zip)", re.ASCII)
_ROUTES = (
    (RouteKind.LISTING, re.compile(rf"/{_MODULE}/@v/list", re.ASCII)),
    (RouteKind.RELEASE, re.compile(rf"/{_MODULE}/(?:@latest|@v/{_VERSION}\.info)", re.ASCII)),
    (RouteKind.FILE, _FILE),
)
_CHECKSUM_ROUTE = re.compile(
    rf"/(?:supported|latest|lookup/{_MODULE}@{_VERSION}"
    r"|tile/\d{1,2}/\d{1,2}(?:/x\d{3}){0,6}/\d{3}(?:\.p/\d{1,4})?)",
    re.ASCII,
)
_CHECKSUM_PREFIX = re.compile(r"/sumdb/[a-z0-9.-]{1,253}(?=/)")


def escape_case(text: str) -> str:
    return re.sub(r"[A-Z]", lambda match: f"!{match[0].lower()}", text)


def _unescape_case(text: str) -> str:
    return re.sub(r"!([a-z])", lambda match: match[1].upper(), text)


def _match_route(kind: RouteKind, pattern: re.Pattern[str], path: str) -> Route | None:
    if not (match := pattern.fullmatch(path)):
        return None
    version = match.groupdict().get("version")
    return Route(kind, _unescape_case(match["name"] or ""), version and _unescape_case(version))


class Go(Ecosystem):
    name = "go"
    description = "Go modules"
    preset = "go-proxy"
    files_preset = "go-files"
    service_presets: ClassVar = {"go-sumdb": "Go modules' checksums"}
    metadata_pattern = re.compile(r"/@v/|/@latest$|^/lookup/[^@]{1,1024}@v\d")

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        path = strip_base_path(path, base_path)
        if prefix := _CHECKSUM_PREFIX.match(path):
            return self.parse_service_path(path[prefix.end() :])
        return next(filter(None, (_match_route(*route, path) for route in _ROUTES)), None)

    def parse_service_path(self, path: str) -> Route | None:
        return _match_route(RouteKind.METADATA, _CHECKSUM_ROUTE, path)

    def parse_foreign_path(self, path: str) -> Route | None:
        if "/@v/" not in path:
            return None
        # A module path's first element has a dot. Elements before it are the proxy's base path.
        base_path_length = path.rfind("/", 0, path.find("."))
        return _match_route(RouteKind.FILE, _FILE, path[base_path_length:])

    def list_match_names(self, name: str) -> list[str]:
        # `go get` requests each prefix of an import path as a module, and stops at a 403.
        return list(accumulate(name.split("/"), lambda prefix, part: f"{prefix}/{part}"))

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        # Without ",direct", the go command does not fall back to version control.
        return {"GOPROXY": urls[0].rstrip("/")}, {}
