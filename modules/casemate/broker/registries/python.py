"""The gate of a Python index: PEP 503 and PEP 691 listings, and the JSON API of one release."""

import html
from collections.abc import Iterator
from functools import partial
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import orjson

from casemate.broker.listings import Release, ReleaseFilter, get_file_key, parse_timestamp
from casemate.broker.registries.context import (
    JSON_TYPE,
    Document,
    GateContext,
    ListingSource,
    Reply,
)
from casemate.policy.registries.base import RouteKind
from casemate.policy.registries.python import Python

_SIMPLE_JSON = b"application/vnd.pypi.simple.v1+json"
_METADATA = ("core-metadata", "dist-info-metadata")


class _LinkParser(HTMLParser):
    """Reads PEP 503's HTML into the files of PEP 691's JSON."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[dict[str, Any]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        values = {name.removeprefix("data-"): value or "" for name, value in attrs}
        if tag != "a" or "href" not in values:
            return
        url, digest = urldefrag(values["href"])
        name = unquote(url.partition("?")[0].rpartition("/")[2])
        file: dict[str, Any] = {"filename": name, "url": url, "hashes": _parse_hashes(digest)}
        file |= {key: values[key] for key in ("requires-python", "upload-time") if key in values}
        if "yanked" in values:
            file["yanked"] = values["yanked"] or True
        if metadata := values.get(_METADATA[0]) or values.get(_METADATA[1]):
            file[_METADATA[0]] = _parse_hashes(metadata) or metadata == "true"
        self.files.append(file)


def _parse_hashes(text: str) -> dict[str, str]:
    name, _, value = text.partition("=")
    return {name: value} if value else {}


def _format_digest(hashes: dict[str, str]) -> str:
    name = "sha256" if "sha256" in hashes else next(iter(hashes), None)
    return f"{name}={hashes[name]}" if name else ""


def _format_anchor(file: dict[str, Any]) -> str:
    url, digest = file["url"], _format_digest(file.get("hashes") or {})
    values = {"href": f"{urldefrag(url)[0]}#{digest}" if digest else url}
    for key in ("requires-python", "upload-time", "yanked", *_METADATA):
        if value := file.get(key):
            text = _format_digest(value) if isinstance(value, dict) else value
            values[f"data-{key}"] = "true" if text is True else text
    attributes = " ".join(f'{key}="{html.escape(value)}"' for key, value in values.items())
    return f"<a {attributes}>{html.escape(file['filename'])}</a><br>\n"


class PythonListing:
    def __init__(self, name: str, document: Document) -> None:
        if b"json" in document.response.get(b"content-type"):
            self._page = orjson.loads(document.body)
        else:
            parser = _LinkParser()
            parser.feed(document.body.decode())
            self._page = {"meta": {"api-version": "1.0"}, "name": name, "files": parser.files}
        self._files = list(self._read_files(name, document.url))
        self.releases = {get_file_key(file["url"]): release for file, release in self._files}
        self.releases |= {file["filename"]: release for file, release in self._files}

    def _read_files(self, name: str, url: str) -> Iterator[tuple[dict[str, Any], Release]]:
        ecosystem = Python()
        for file in self._page["files"]:
            route = ecosystem.parse_file_path(file["filename"])
            if route and route.name == name and "/" not in file["filename"]:
                if not file["url"].startswith(("https://", "http://")):
                    file["url"] = urljoin(url, file["url"])
                yield file, Release(route.version or "", parse_timestamp(file.get("upload-time")))

    def serialize(self, is_admitted: ReleaseFilter, accept: bytes) -> tuple[bytes, bytes]:
        admitted = [(file, release) for file, release in self._files if is_admitted(release)]
        if _SIMPLE_JSON not in accept:
            links = "".join(_format_anchor(file) for file, _ in admitted)
            return b"text/html", f"<!DOCTYPE html>\n<html><body>\n{links}</body></html>\n".encode()
        page = self._page | {"files": [file for file, _ in admitted]}
        if "versions" in page:
            page["versions"] = list(dict.fromkeys(release.version for _, release in admitted))
        return _SIMPLE_JSON, orjson.dumps(page)


class ReleasePage:
    """The JSON API's page for one version. Each of its files has its own upload time."""

    def __init__(self, version: str, document: Document) -> None:
        self._page = orjson.loads(document.body)
        # Older indexes list every version here.
        self._page.pop("releases", None)
        self.releases = {
            file["url"]: Release(version, parse_timestamp(file.get("upload_time_iso_8601")))
            for file in self._page["urls"]
        }

    def serialize(self, is_admitted: ReleaseFilter, accept: bytes) -> tuple[bytes, bytes]:
        files = [file for file in self._page["urls"] if is_admitted(self.releases[file["url"]])]
        return JSON_TYPE, orjson.dumps(self._page | {"urls": files})


async def handle_request(context: GateContext) -> Reply | None:
    package, name, version = context.package, context.package.name, context.package.version or ""
    if package.kind is RouteKind.RELEASE:
        target = f"{context.base_path.rpartition('/')[0]}/pypi/{name}/{version}/json"
        return await context.serve_listing(
            ListingSource(target, JSON_TYPE, partial(ReleasePage, version))
        )
    accept = _SIMPLE_JSON + b", text/html;q=0.1"
    source = ListingSource(f"{context.base_path}/{name}/", accept, partial(PythonListing, name))
    if package.kind is RouteKind.LISTING:
        return await context.serve_listing(source)
    key = get_file_key(context.out.target).removesuffix(".metadata")
    await context.check_file(source, key if package.gate.preset else key.rpartition("/")[2])
    return None
