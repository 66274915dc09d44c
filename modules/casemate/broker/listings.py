"""A registry's listing of a package's releases, in the form that all ecosystems share."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, Protocol
from urllib.parse import unquote


class Release(NamedTuple):
    version: str
    # Seconds since the epoch, or None if the registry gives no date.
    time: float | None


ReleaseFilter = Callable[[Release], bool]


class Listing(Protocol):
    @property
    def releases(self) -> Mapping[str, Release]:
        """The releases by version, by `get_file_key` of their URL, or by both."""

    def serialize(self, is_admitted: ReleaseFilter, accept: bytes) -> tuple[bytes, bytes]:
        """Return the content type and the body, with only the admitted releases."""


def parse_timestamp(text: object) -> float | None:
    if not isinstance(text, str):
        return None
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        return None
    # Go writes an unknown time as year 1, which would count as old.
    if timestamp.year <= 1970:
        return None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def get_file_key(url: str) -> str:
    """Return the decoded path of a URL or target. The host is omitted: a mirror may change it."""
    path = url.partition("#")[0].partition("?")[0]
    return unquote(path if path.startswith("/") else "/" + path.split("/", 3)[-1])
