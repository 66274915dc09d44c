"""URLs that name no package are served only after a gated response has pointed to them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import parse_qsl, urljoin, urlsplit

from casemate.broker.listings import get_file_key
from casemate.broker.messages import Body, Refusal, Response
from casemate.broker.registries.cache import ExpiringCache
from casemate.broker.rulebook import Site
from casemate.policy.egress import DEFAULT_PORTS, endpoint
from casemate.policy.hosts import canonical_host
from casemate.policy.problems import Invalid

GRANT_TTL = 3600
REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})


def resolve_url(site: Site, target: str, reference: str) -> tuple[Site, str]:
    """Return the site and target of a URL that a response to `target` on `site` contains."""
    try:
        url = urlsplit(urljoin(endpoint(*site) + target, reference))
        if url.scheme not in ("https", "http"):
            raise ValueError
        port = url.port or DEFAULT_PORTS[url.scheme]
        resolved_site = Site(url.scheme, canonical_host(url.hostname or ""), port)
    except (ValueError, Invalid):
        raise Refusal(
            502, f"{site.host} pointed to a URL that is not HTTP on a host name"
        ) from None
    return resolved_site, (url.path or "/") + (f"?{url.query}" if url.query else "")


def get_grant_key(site: Site, target: str) -> bytes:
    """Clients re-encode URLs, so the key is decoded. It is hashed, since signed URLs are long."""
    query = parse_qsl(target.partition("?")[2], keep_blank_values=True, errors="surrogateescape")
    return hashlib.sha256(repr((*site, get_file_key(target), query)).encode()).digest()


@dataclass(frozen=True)
class Grant:
    """The package whose response pointed to a URL, for the audit record."""

    name: str
    version: str | None


def find_grant(cache: ExpiringCache, site: Site, target: str) -> Grant | None:
    grant: Grant | None = cache.get(get_grant_key(site, target))
    return grant


class ResponseWatcher:
    """Applies `filters` to a forwarded response, and passes its redirect to `on_redirect`."""

    needs_complete_body = False

    def __init__(
        self, on_redirect: Callable[[str], None], filters: list[Callable[[Response, Body], Body]]
    ) -> None:
        self._on_redirect = on_redirect
        self._filters = filters

    def watch(self, response: Response, body: Body) -> Body:
        for apply_filter in self._filters:
            body = apply_filter(response, body)
        if response.status in REDIRECT_STATUSES and (location := response.get(b"location")):
            self._on_redirect(location.decode("latin-1"))
        return body

    def close(self, *, sent: bool) -> None:
        pass
