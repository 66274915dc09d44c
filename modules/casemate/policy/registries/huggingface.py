"""The download routes of the Hugging Face hub, and of its Xet storage."""

import re
from urllib.parse import unquote

from casemate.policy.registries.base import (
    Ecosystem,
    GuestConfig,
    Route,
    RouteKind,
    strip_base_path,
)

DEFAULT_REVISION = "main"
_WORD = r"\w[\w.-]{0,95}"
_ACTIONS = "resolve|raw|revision|tree|commits|refs|auth-check|xet-read-token|xet-write-token"
# An action is never read as a name, so that a path has one reading.
_REPOSITORY = rf"(?P<repository>{_WORD}(?:/(?!(?:{_ACTIONS})(?:/|$)){_WORD})?)"
_REVISION = r"(?P<revision>[\w.%+@-]{1,255})"
_TYPE = "(?P<type>models|datasets|spaces|kernels)"
_API = rf"/api/{_TYPE}/{_REPOSITORY}"
_DOWNLOAD = (
    r"/(?!api/)(?:(?P<type>datasets|spaces|kernels)/)?+"
    rf"{_REPOSITORY}/(?:resolve|raw)/{_REVISION}/.+"
)
_ROUTES = [
    (kind, re.compile(pattern, re.ASCII))
    for kind, pattern in (
        (RouteKind.FILE, _DOWNLOAD),
        (RouteKind.FILE, rf"/api/resolve-cache/{_TYPE}/{_REPOSITORY}/{_REVISION}/.+"),
        (RouteKind.RELEASE, rf"{_API}(?:/revision/{_REVISION})?"),
        (RouteKind.RELEASE, rf"{_API}/tree/{_REVISION}(?:/.*)?"),
        (RouteKind.XET_TOKEN, rf"{_API}/xet-read-token/{_REVISION}"),
        (RouteKind.METADATA, rf"{_API}/(?:refs|auth-check|commits/{_REVISION})"),
    )
]
# Other APIs have /resolve/ too. A hub's path has a known kind of revision, or a file extension.
_HUB_DOWNLOAD = re.compile(r"/resolve/(?:main|[0-9a-f]{40})/|\.[A-Za-z]\w{0,31}$")
_RECONSTRUCTION = re.compile(r"/v[12]/reconstructions(?:/[0-9a-f]{64})?")


def match_path(path: str) -> tuple[Route, re.Match[str]] | None:
    """Return the route of a path below the base path, and the match that locates its parts."""
    for kind, pattern in _ROUTES:
        if match := pattern.fullmatch(path):
            prefix = "" if match["type"] in (None, "models") else f"{match['type']}/"
            revision = unquote(match["revision"] or DEFAULT_REVISION)
            return Route(kind, prefix + match["repository"], revision), match
    return None


class HuggingFace(Ecosystem):
    name = "huggingface"
    description = "Hugging Face repositories"
    preset = "huggingface-hub"
    files_preset = "huggingface-files"
    rewrites_requests = True
    metadata_pattern = re.compile(rf"^/api/(?:models|datasets|spaces)/{_WORD}")

    def read_path(self, target: str) -> str:
        # A revision may contain %2F, so the path is not decoded.
        return target.partition("?")[0]

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        result = match_path(strip_base_path(path, base_path))
        return result[0] if result else None

    def parse_file_path(self, path: str) -> Route | None:
        return Route(RouteKind.XET_RECONSTRUCTION) if _RECONSTRUCTION.fullmatch(path) else None

    def parse_foreign_path(self, path: str) -> Route | None:
        # Git forges have /raw/ too, so it does not identify a hub.
        is_download = "/resolve/" in path or "/resolve-cache/" in path or "/xet-read-token/" in path
        route = self.parse_registry_path(path, "") if is_download else None
        if route is None or not (path.startswith("/api/") or _HUB_DOWNLOAD.search(path)):
            return None
        return route._replace(kind=RouteKind.FILE)

    def normalize_name(self, name: str) -> str:
        return name.lower()

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        return {"HF_ENDPOINT": urls[0].rstrip("/"), "HF_HUB_DISABLE_TELEMETRY": "1"}, {}
