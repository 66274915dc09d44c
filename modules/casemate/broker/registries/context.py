"""One gated request, and the operations that every ecosystem's handler uses."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import orjson

from casemate.broker.collector import Collector, Fetch
from casemate.broker.listings import Listing, Release
from casemate.broker.messages import Body, Fields, Refusal, Request, Response, Whole
from casemate.broker.outgoing import Outgoing
from casemate.broker.registries import redirects
from casemate.broker.registries.cache import get_cache
from casemate.broker.rulebook import Site
from casemate.broker.scrub import decoded
from casemate.policy.egress import endpoint, format_site_keys
from casemate.policy.packages import PackageRequest

LISTING_TTL = 600
JSON_TYPE = b"application/json"
_MAX_REDIRECTS = 3
_MAX_RECORDED_VERSIONS = 20
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError)


class Withheld(Refusal):
    """A gate's refusal. Each client prints only one of the status line, a header or a body."""

    # Selects the body's format. The dispatcher sets it.
    ecosystem = ""

    def __init__(self, reason: str) -> None:
        super().__init__(403, reason)
        self.phrase = f"casemate: {reason}"

    def page(self) -> tuple[int, Fields, bytes]:
        if self.ecosystem in ("go", "cargo"):
            return super().page()
        body: dict[str, object] = {"error": self.phrase}
        if self.ecosystem == "oci":
            body = {"errors": [{"code": "DENIED", "message": self.phrase}]}
        message = str(self.phrase).encode("unicode_escape")
        fields = [(b"Content-Type", JSON_TYPE), (b"X-Error-Message", message)]
        return 403, fields, orjson.dumps(body)


class Reply(NamedTuple):
    """A response that the gate sends in place of forwarding the request."""

    fields: Fields
    body: bytes
    status: int = 200
    phrase: bytes = b"OK"


class RegistryError(Exception):
    """The registry answered one of the gate's own requests with a status other than 200."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.status)
        self.reply = reply


class Document(NamedTuple):
    url: str
    response: Response
    body: bytes


class ListingSource[L: Listing](NamedTuple):
    target: str
    accept: bytes
    parse: Callable[[Document], L]


def build_reply(content_type: bytes, body: bytes) -> Reply:
    # The admitted releases change with the clock and the policy.
    return Reply([(b"Content-Type", content_type), (b"Cache-Control", b"no-cache")], body)


class GateContext:
    def __init__(
        self, out: Outgoing, package: PackageRequest, facts: dict[str, Any], fetch: Fetch
    ) -> None:
        self.out = out
        self.package = package
        # The fields of the request's audit record.
        self.facts = facts
        self.cache = get_cache(out.sandbox)
        index = package.gate.index
        self.registry_site = Site(index.protocol, index.host, index.port)
        self.base_path = package.gate.base_path
        # Applied to the response, if the request is forwarded.
        self.response_filters: list[Callable[[Response, Body], Body]] = []
        self._fetch = fetch
        self._exempt_versions = package.get_exempt_versions()
        self._cutoff = time.time() - package.settings.min_age
        self.record_package(package.name, package.version)

    def derive_context(self, package: PackageRequest) -> "GateContext":
        """Return a context in which this request is checked as one for `package`."""
        return GateContext(self.out, package, self.facts, self._fetch)

    def record_package(self, name: str, version: str | None) -> None:
        facts = {"ecosystem": self.package.gate.ecosystem.name, "package": name, "version": version}
        self.facts.update((key, value) for key, value in facts.items() if value)

    @property
    def checks_age(self) -> bool:
        return self._exempt_versions is not None

    @property
    def checks_file_url(self) -> bool:
        """Whether a file's URL must be the listed one, so that its name cannot mislead."""
        package, settings = self.package, self.package.settings
        if package.gate.preset is None:
            return False
        return bool(settings.min_age or settings.allow or settings.deny or package.is_ambiguous)

    def is_admitted(self, release: Release) -> bool:
        if self._exempt_versions is None or release.version in self._exempt_versions:
            return True
        return release.time is not None and release.time <= self._cutoff

    def require_admitted(self, release: Release) -> None:
        if not self.is_admitted(release):
            has_date = release.time is not None
            raise Withheld(self.package.describe_withheld(release.version, has_date=has_date))

    def require_any_admitted(self, releases: Sequence[Release]) -> None:
        """Refuse if every release is withheld. Otherwise record those that are."""
        hidden = [release for release in releases if not self.is_admitted(release)]
        if hidden and len(hidden) == len(releases):
            self.require_admitted(max(reversed(hidden), key=lambda release: release.time or 0))
        self.record_hidden(hidden)

    def record_hidden(self, releases: Iterable[Release]) -> None:
        if versions := list(dict.fromkeys(release.version for release in releases)):
            self.out.sandbox.ledger.note(
                "net.hidden",
                ecosystem=self.package.gate.ecosystem.name,
                package=self.package.name,
                versions=versions[-_MAX_RECORDED_VERSIONS:],
            )

    def require_rule(self, site: Site) -> None:
        """Refuse now if the site has no rule: its own denial would advise a rule with no gate."""
        sandbox, preset = self.out.sandbox, self.package.gate.ecosystem.files_preset
        if sandbox.shared.rulebook().handling(sandbox.profile, site.host, site.port) is None:
            rule = f"{{{format_site_keys(*site)}, preset: {preset}}}"
            refusal = Withheld(f"this file is served by {site.host}; `egress` would need {rule}")
            refusal.ecosystem = self.package.gate.ecosystem.name
            raise refusal

    def grant_url(self, reference: str) -> None:
        """Let the sandbox fetch a URL that the response to this request contains."""
        site, target = redirects.resolve_url(self.out.ask.site, self.out.target, reference)
        self.require_rule(site)
        grant = redirects.Grant(self.facts.get("package", ""), self.facts.get("version"))
        self.cache.put(redirects.get_grant_key(site, target), grant, redirects.GRANT_TTL)

    async def fetch_document(
        self,
        target: str,
        accept: bytes = JSON_TYPE,
        site: Site | None = None,
        fields: Iterable[tuple[bytes, bytes]] = (),
    ) -> Document:
        """GET a target as the sandbox, by default from the registry. Raises `RegistryError`."""
        out, site = self.out, site or self.registry_site
        inherited = (b"user-agent", b"authorization") if site == out.ask.site else (b"user-agent",)
        headers = {
            b"host": endpoint(*site).partition("//")[2].encode(),
            b"accept": accept,
            b"accept-encoding": b"gzip",
            **{name: value for name in inherited if (value := out.request.get(name))},
            **dict(fields),
        }
        for _ in range(_MAX_REDIRECTS + 1):
            collector = Collector(out)
            request = Request([*headers.items()], [*headers], 0, "GET", target, "1.1")
            await self._fetch(collector, site, request)
            response, data = collector.response, bytes(collector.data)
            if response.status == 200:
                return Document(endpoint(*site) + target, response, await self._decode(collector))
            if response.status not in redirects.REDIRECT_STATUSES:
                break
            location = response.get(b"location").decode("latin-1")
            next_site, target = redirects.resolve_url(site, target, location)
            if next_site != site:
                break
        raise RegistryError(Reply(response.fields, data, response.status, response.phrase))

    async def _decode(self, collector: Collector) -> bytes:
        out, text = self.out, bytearray()
        body = decoded(collector.response, Whole(bytes(collector.data)), out.sandbox.turns)
        collector.data.clear()
        out.release()
        while body.trailers is None:
            out.hold(len(piece := await body.read()))
            text += piece
        return bytes(text)

    async def run_parser[T](self, parse: Callable[[], T]) -> T:
        """Run code that reads the registry's data, and turn a malformed document into a 502."""
        try:
            return await self.out.sandbox.turns.heavy(parse)
        except _PARSE_ERRORS:
            subject = self.package.name or "this request"
            raise Refusal(502, f"{self.registry_site.host} sent a bad list for {subject}") from None

    async def fetch_listing[L: Listing](self, source: ListingSource[L]) -> L:
        document = await self.fetch_document(source.target, source.accept)
        listing = await self.run_parser(lambda: source.parse(document))
        releases = listing.releases
        self.cache.put(
            (self.registry_site, source.target), releases, LISTING_TTL, len(releases) + 1
        )
        return listing

    async def serve_listing[L: Listing](self, source: ListingSource[L]) -> Reply:
        listing, accept = await self.fetch_listing(source), self.out.request.get(b"accept")
        self.require_any_admitted(list(listing.releases.values()))
        return build_reply(
            *await self.run_parser(lambda: listing.serialize(self.is_admitted, accept))
        )

    async def check_file[L: Listing](self, source: ListingSource[L], key: str) -> None:
        """Refuse the file unless the listing has an admitted release under `key`."""
        name, version = self.package.name, self.package.version or ""
        if not self.checks_file_url and self.is_admitted(Release(version, None)):
            return
        releases = self.cache.get((self.registry_site, source.target)) or {}
        if key not in releases:
            try:
                releases = (await self.fetch_listing(source)).releases
            except RegistryError as error:
                if self.checks_file_url or error.reply.status != 404:
                    status = error.reply.status
                    reason = f"the age of {name} is unknown, since its index answered {status}"
                    raise Refusal(502 if status >= 500 else 403, reason) from None
        release = releases.get(key)
        if release is None and self.package.is_generic:
            for candidate in releases.values():
                if candidate.version == version:
                    self.require_admitted(candidate)
            return
        if release is None and self.checks_file_url:
            raise Withheld(f"{self.registry_site.host} does not list this file of {name}")
        self.require_admitted(release or Release(version, None))
