"""The interface of a package ecosystem: its presets, its routes and its guest settings."""

import re
from collections.abc import Mapping
from enum import StrEnum, auto
from typing import ClassVar, NamedTuple

from casemate.policy.paths import read_path

# File names are matched in this many trailing characters, which bounds the cost of a search.
MAX_FILE_PATH_LENGTH = 1024
# Environment variables, and file contents by path.
GuestConfig = tuple[dict[str, str], dict[str, str]]


class RouteKind(StrEnum):
    LISTING = auto()
    # The metadata of one release. `version` may be a tag or a branch.
    RELEASE = auto()
    TAGS = auto()
    FILE = auto()
    CONFIG = auto()
    # Holds no release's content, and is forwarded without an age check.
    METADATA = auto()
    # A path that names no package. It is served only after a gated response pointed to it.
    REDIRECT = auto()
    XET_TOKEN = auto()
    XET_RECONSTRUCTION = auto()


class Route(NamedTuple):
    kind: RouteKind
    # Empty if the route concerns no single package.
    name: str = ""
    version: str | None = None
    # Other downloads have such paths too. It is a package only if the registry lists the version.
    is_generic: bool = False


class Ecosystem:
    # The value of `ecosystem` in audit records.
    name: ClassVar[str]
    # What the registry serves, as a plural noun.
    description: ClassVar[str]
    preset: ClassVar[str]
    files_preset: ClassVar[str]
    # Presets for further hosts of the protocol, each with the description of what it serves.
    service_presets: ClassVar[Mapping[str, str]] = {}
    base_path: ClassVar[str] = "/"
    has_dates: ClassVar[bool] = True
    allows_multiple_registries: ClassVar[bool] = False
    # Whether the broker changes requests to the registry, so that a redirect cannot skip the gate.
    rewrites_requests: ClassVar[bool] = False
    version_separator: ClassVar[str] = "@"
    # Matches paths that only this protocol's metadata has. It selects the advice in a denial.
    metadata_pattern: ClassVar[re.Pattern[str]]

    def read_path(self, target: str) -> str:
        """Return the form of the target's path that the other methods parse."""
        return "/" + "/".join(read_path(target)[1])

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        """Parse a path on the registry's host. `base_path` has no trailing slash."""
        raise NotImplementedError

    def parse_file_path(self, path: str) -> Route | None:
        """Parse a path on a host that has `files_preset`."""
        return None

    def parse_service_path(self, path: str) -> Route | None:
        """Parse a path on a host that has one of `service_presets`."""
        return None

    def parse_foreign_path(self, path: str) -> Route | None:
        """Recognize this ecosystem's content on a host that has none of its presets."""
        return self.parse_file_path(path)

    def normalize_name(self, name: str) -> str:
        """Return the spelling shared by all names that the registry treats as equal."""
        return name

    def list_match_names(self, name: str) -> list[str]:
        """Return the names that a pattern in `packages` may match to select this package."""
        return [name]

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        """`urls` has the base URL of each registry, with a trailing slash."""
        raise NotImplementedError


def strip_base_path(path: str, base_path: str) -> str:
    """Return the part of `path` below `base_path`, or "" if it is elsewhere."""
    return path[len(base_path) :] if path.startswith(f"{base_path}/") else ""
