"""The Python simple repository API (PEP 503 and PEP 691), and the JSON API of one release."""

import re
from urllib.parse import urlsplit

from casemate.policy.registries.base import (
    Ecosystem,
    GuestConfig,
    Route,
    RouteKind,
    strip_base_path,
)

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}"
_VERSION = r"v?[0-9][A-Za-z0-9.!+_-]{0,100}"
_LISTING = re.compile(rf"/({_NAME})/?")
_RELEASE = re.compile(rf"/pypi/({_NAME})/({_VERSION})/json/?")
_FILE_SUFFIXES = (".whl", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".zip", ".metadata")
_FILENAMES = (
    re.compile(r"([A-Za-z0-9._]{1,200})-([A-Za-z0-9.!+_]{1,100})-[A-Za-z0-9._-]{1,300}\.whl"),
    re.compile(rf"({_NAME})-({_VERSION})\.(?:tar\.(?:gz|bz2|xz)|tgz|zip)"),
)
# A source distribution is named like any archive, so only its directory identifies it.
_DISTRIBUTION = re.compile(
    r"\.whl(?:\.metadata)?$|/(?:packages|\+f)(?:/[0-9a-f]{2,64}){2,3}/[^/]+$"
)
_INDEX_DIRECTORY = re.compile(r"^/packages/|/(?:simple|pypi|\+f)/")
# A git forge's owner or repository may have the name of such a directory.
_FORGE_DOWNLOAD = re.compile(r"/[^/]+/[^/]+/(?:releases/download|archive)/")


class Python(Ecosystem):
    name = "python"
    description = "Python packages"
    preset = "python-index"
    files_preset = "python-files"
    base_path = "/simple"
    version_separator = "=="
    metadata_pattern = re.compile(rf"/simple/{_NAME}/?$|/pypi/{_NAME}/(?:{_VERSION}/)?json$")

    def parse_registry_path(self, path: str, base_path: str) -> Route | None:
        if route := self.parse_file_path(path):
            return route
        if match := _LISTING.fullmatch(strip_base_path(path, base_path)):
            return Route(RouteKind.LISTING, self.normalize_name(match[1]))
        if match := _RELEASE.fullmatch(strip_base_path(path, base_path.rpartition("/")[0])):
            return Route(RouteKind.RELEASE, self.normalize_name(match[1]), match[2])
        return None

    def parse_file_path(self, path: str) -> Route | None:
        if not path.endswith(_FILE_SUFFIXES):
            return None
        directory, _, filename = path.removesuffix(".metadata").rpartition("/")
        parent = directory.rstrip("/").rpartition("/")[2]
        # npm's and Go's archives, in "-", "@SCOPE" and "@v", are named like source distributions.
        if (parent == "-" or parent.startswith("@")) and not filename.endswith(".whl"):
            return None
        for pattern in _FILENAMES:
            if match := pattern.fullmatch(filename):
                return Route(RouteKind.FILE, self.normalize_name(match[1]), match[2])
        return None

    def parse_foreign_path(self, path: str) -> Route | None:
        route = self.parse_file_path(path)
        if route is None or _DISTRIBUTION.search(path):
            return route
        if _INDEX_DIRECTORY.search(path) and not _FORGE_DOWNLOAD.match(path):
            return route._replace(is_generic=True)
        return None

    def normalize_name(self, name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    def build_guest_config(self, urls: list[str]) -> GuestConfig:
        url = urls[0]
        # The files repeat the variables, because sudo drops the environment.
        files = {
            "/etc/pip.conf": f"[global]\nindex-url = {url}\n",
            "/etc/uv/uv.toml": f'[[index]]\nurl = "{url}"\ndefault = true\n',
        }
        if url.startswith("http:"):
            files["/etc/pip.conf"] += f"trusted-host = {urlsplit(url).hostname}\n"
        return {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url}, files
