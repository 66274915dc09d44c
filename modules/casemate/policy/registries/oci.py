"""The pull routes of the OCI distribution specification."""

import json
import re
from typing import ClassVar
from urllib.parse import urlsplit

from casemate.policy.registries.base import (
    Ecosystem,
    GuestConfig,
    Route,
    RouteKind,
    strip_base_path,
)

AUTH_PRESET = "oci-auth"
_NAME = r"(?P<name>[a-z0-9][a-z0-9._-]{0,254}(?:/[a-z0-9][a-z0-9._-]{0,254}){0,15})"
_DIGEST = r"[a-z0-9]{1,32}(?::|%3[Aa])[0-9a-f]{32,128}"
_PULL = re.compile(
    rf"/{_NAME}/(?:manifests/(?P<reference>{_DIGEST}|\w[\w.-]{{0,127}})"
    rf"|(?:blobs|referrers)/(?P<digest>{_DIGEST})|tags/list)",
    re.ASCII,
)


class Oci(Ecosystem):
    name = "oci"
    description = "container images"
    preset = "oci-registry"
    files_preset = "oci-files"
    service_presets: ClassVar = {AUTH_PRESET: "pull tokens, which the broker keeps,"}
    base_path = "/v2"
    has_dates = False
    rewrites_requests = True
    allows_multiple_registries = True
    metadata_pattern = re.compile(r"^/v2/(?:$|.+/manifests/)")

    def read_path(self, target: str) -> str:
        # Not decoded: the name goes into a token's scope, and must have one spelling.
        return target.partition("?")[0]

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        if path in (base_path, f"{base_path}/"):
            return Route(RouteKind.CONFIG)
        if not (match := _PULL.fullmatch(strip_base_path(path, base_path))):
            return None
        version = match["reference"] or match["digest"]
        return Route(RouteKind.FILE if version else RouteKind.TAGS, match["name"], version)

    def parse_foreign_path(self, path: str) -> Route | None:
        route = self.parse_registry_path(path, "/v2") if path.startswith("/v2/") else None
        # Other APIs have /v2/NAME/manifests/ID too. An image's layers are always fetched by digest.
        return route if route and ":" in (route.version or "") else None

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        hosts = [urlsplit(url).netloc for url in urls]
        text = f"unqualified-search-registries = {json.dumps(hosts)}\n"
        for url, host in zip(urls, hosts, strict=True):
            if url.startswith("http:"):
                text += f'\n[[registry]]\nlocation = "{host}"\ninsecure = true\n'
        return {}, {"/etc/containers/registries.conf.d/casemate.conf": text}
