"""The npm registry API."""

import re
from urllib.parse import urlsplit

from casemate.policy.registries.base import (
    MAX_FILE_PATH_LENGTH,
    Ecosystem,
    GuestConfig,
    Route,
    RouteKind,
    strip_base_path,
)

_WORD = r"[A-Za-z0-9_~][A-Za-z0-9._~-]{0,213}"
_NAME = rf"(?P<name>(?:@{_WORD}/)?(?P<unscoped>{_WORD}))"
_VERSION = r"(?P<version>v?[0-9][A-Za-z0-9.!+_-]{0,100})"
_TARBALL = rf"/{_NAME}/-/(?:(?P=name)|(?P=unscoped))-{_VERSION}\.tgz"
_ROUTES = (
    (RouteKind.LISTING, re.compile(rf"/{_NAME}/?")),
    (RouteKind.RELEASE, re.compile(rf"/{_NAME}/(?P<version>[A-Za-z0-9][\w.!+-]{{0,100}})")),
    (RouteKind.TAGS, re.compile(rf"/-/package/{_NAME}/dist-tags")),
    (RouteKind.METADATA, re.compile(rf"/-/npm/v1/attestations/{_NAME}@{_VERSION}")),
    (RouteKind.METADATA, re.compile(r"/-/(?:ping|npm/v1/keys)")),
)
_FILES = (
    re.compile(rf"{_TARBALL}$"),
    # The layout of GitHub Packages.
    re.compile(rf"/download/(?=@){_NAME}/{_VERSION}/[0-9a-f]{{32,128}}$"),
)


class Npm(Ecosystem):
    name = "npm"
    description = "npm packages"
    preset = "npm-registry"
    files_preset = "npm-files"
    metadata_pattern = re.compile(rf"^/@{_WORD}/{_WORD}$|/-/(?:npm|package)/")

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        relative_path = strip_base_path(path, base_path)
        for kind, pattern in _ROUTES:
            if match := pattern.fullmatch(relative_path):
                groups = match.groupdict()
                return Route(kind, groups.get("name", ""), groups.get("version"))
        return self.parse_file_path(path)

    def parse_file_path(self, path: str) -> Route | None:
        if path.endswith(".tgz") or "/download/@" in path:
            for pattern in _FILES:
                if match := pattern.search(path[-MAX_FILE_PATH_LENGTH:]):
                    return Route(RouteKind.FILE, match["name"], match["version"])
        return None

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        url = urls[0]
        env = dict.fromkeys(("npm_config_registry", "pnpm_config_registry"), url)
        env |= dict.fromkeys(("YARN_NPM_REGISTRY_SERVER", "COREPACK_NPM_REGISTRY"), url.rstrip("/"))
        # An audit is a POST, which the preset refuses.
        env["npm_config_audit"] = "false"
        if url.startswith("http:"):
            env["YARN_UNSAFE_HTTP_WHITELIST"] = urlsplit(url).hostname or ""
        return env, {}
