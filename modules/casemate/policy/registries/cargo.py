"""Cargo's sparse registry protocol."""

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

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}"
_VERSION = r"[0-9]{1,20}\.[0-9]{1,20}\.[0-9][A-Za-z0-9.+-]{0,150}"
_FILE = re.compile(rf"/({_NAME})(?:/({_VERSION})/download|[-/]({_VERSION})\.crate)$")
_CONFIG = """\
[source.crates-io]
replace-with = "casemate"

[source.casemate]
registry = "sparse+{url}"
"""


def get_index_prefix(name: str) -> str:
    """Return the directory of a crate's file in the index."""
    if len(name) > 3:
        return f"{name[:2]}/{name[2:4]}"
    return f"3/{name[0]}" if len(name) == 3 else str(len(name))


class Cargo(Ecosystem):
    name = "cargo"
    description = "Rust crates"
    preset = "cargo-registry"
    files_preset = "cargo-files"
    metadata_pattern = re.compile(r"/([\w-]{2})/([\w-]{2})/\1\2[\w-]{0,60}$")

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        relative_path = strip_base_path(path, base_path)
        if relative_path == "/config.json":
            return Route(RouteKind.CONFIG)
        directory, _, name = relative_path.lower().rpartition("/")
        if re.fullmatch(_NAME, name) and directory == f"/{get_index_prefix(name)}":
            return Route(RouteKind.LISTING, name)
        return self.parse_file_path(path)

    def parse_file_path(self, path: str) -> Route | None:
        if not path.endswith(("/download", ".crate")):
            return None
        match = _FILE.search(path[-MAX_FILE_PATH_LENGTH:])
        return match and Route(RouteKind.FILE, match[1], match[2] or match[3])

    def parse_foreign_path(self, path: str) -> Route | None:
        route = self.parse_file_path(path)
        return route and route._replace(is_generic=not ("/crates/" in path or ".crate" in path))

    def normalize_name(self, name: str) -> str:
        return name.lower().replace("_", "-")

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        url = urlsplit(urls[0])
        # Cargo rejects a replacement whose URL equals the default registry's. A port makes it
        # distinct.
        if url.scheme == "https" and url.port is None:
            url = url._replace(netloc=f"{url.netloc}:443")
        # Cargo reads .cargo/config.toml in every ancestor of the working directory.
        return {}, {"/.cargo/config.toml": _CONFIG.format(url=url.geturl())}
