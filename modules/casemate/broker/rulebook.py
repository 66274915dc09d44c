"""One release's answer to "may this go out, and with which credential?"."""

import base64
import functools
import itertools
import os
import ssl
from dataclasses import dataclass
from typing import NamedTuple

from casemate.base.errors import CasemateError
from casemate.base.layout import DRILL
from casemate.base.trust import find_system_roots
from casemate.broker.messages import Fields, Refusal
from casemate.broker.placeholder_token import PlaceholderToken, is_token_request
from casemate.broker.public_addresses import PublicAddresses
from casemate.broker.scrub import Scrubber
from casemate.broker.vault import Vault
from casemate.policy.addresses import Network
from casemate.policy.compiled import Credential, Limits
from casemate.policy.hosts import covering
from casemate.policy.matcher import Decision, Matcher
from casemate.policy.providers import find_websocket_refusal
from casemate.policy.tenant import CLEARTEXT_CAUSE, CLEARTEXT_REMEDY
from casemate.runtime.release import Release

_PERMITS = 4096
_serials = itertools.count()


class Site(NamedTuple):
    """Where a connection is bound. `host` is canonical, unless the guest dialled an address."""

    scheme: str
    host: str
    port: int


class Ask(NamedTuple):
    """All that policy looks at, so that an open stream can be judged again."""

    site: Site
    method: str = "GET"
    target: str = "/"
    # Other methods that the server might take the request for.
    overrides: tuple[str, ...] = ()
    # A whole connection, whose requests the broker will not see.
    relayed: bool = False
    # It may turn into a WebSocket.
    upgrade: bool = False


@dataclass(frozen=True, slots=True, repr=False)
class Route:
    """Where the broker may dial."""

    rulebook: "Rulebook"
    site: Site
    networks: tuple[Network, ...]
    # Equal for routes that may share a connection.
    key: str


@dataclass(frozen=True, slots=True, repr=False)
class Permit(Route):
    decision: Decision
    # The field that carries the credential, if it is the same for every request.
    field: tuple[bytes, bytes] | None
    # Set for every host that holds one of the tenant's secrets, which any reply might repeat.
    scrubber: Scrubber | None
    # For the audit record.
    grounds: dict[str, str | None]


class Detour(NamedTuple):
    """The corporate proxy."""

    route: Route
    resolves: bool
    fields: Fields
    tls: bool


class Rulebook:
    def __init__(
        self, release: Release, vault: Vault, tls_port: int | None = None, frozen: bool = False
    ) -> None:
        self.release = release
        self.frozen = frozen
        self.vault = vault
        # Where this host's API serves TLS. No rule opens it.
        self.tls_port = tls_port
        self.tenant = release.tenant
        self.public_addresses = PublicAddresses(release.tenant)
        self._serial = next(_serials)
        self._permits: dict[tuple[Site, int], Permit] = {}
        self._matchers: dict[str, Matcher] = {}
        self._secrets: dict[str, bytes] = {}
        vault.adopt(release)

    def upstream_tls(self, multiplex: bool | None) -> ssl.SSLContext:
        """With None, it is not for HTTP."""
        return _client_context(self.tenant.upstream.ca, multiplex)

    def route(self, site: Site, networks: tuple[Network, ...]) -> Route:
        return Route(self, site, networks, f"{self._serial} {site} {networks}")

    def detour(self, host: str) -> Detour | None:
        proxy = self.tenant.upstream.proxy
        if proxy is None or not set(proxy.bypass).isdisjoint(covering(host)):
            return None
        route = self.route(Site("tcp", proxy.host, proxy.port), proxy.networks)
        fields = []
        if proxy.exposes_password:
            # A policy that an earlier release published has not been through the validator.
            raise Refusal(403, f"{CLEARTEXT_CAUSE}; an operator must {CLEARTEXT_REMEDY}")
        if name := proxy.credential:
            _, value = field_of(self.tenant.credentials[name], self.secret(name))
            fields.append((b"Proxy-Authorization", value))
        return Detour(route, proxy.resolves, fields, proxy.tls)

    def limits(self, profile: str) -> Limits:
        profiles = self.tenant.profiles
        return profiles[profile].limits if profile in profiles else Limits()

    def handling(self, profile: str, host: str, port: int) -> str | None:
        matcher = self._matcher(profile)
        return matcher.handling(host, port) if matcher else None

    def relays(self, profile: str, host: str) -> bool:
        matcher = self._matcher(profile)
        return bool(matcher and matcher.relays(host))

    def judge(self, profile: str, ask: Ask) -> Permit:
        """Raises `Refusal` unless all of `ask` may go ahead."""
        matcher = self._matcher(profile)
        if matcher is None:
            raise Refusal(403, f"the profile {self.tenant.name}/{profile} has left the policy")
        if ask.upgrade:
            rules, frozen = matcher.rules(ask.site.host, ask.site.port), self.frozen
            if reason := find_websocket_refusal(self.tenant, profile, rules, frozen=frozen):
                # On this status alone, Codex CLI falls back to HTTP at once.
                raise Refusal(426, reason)
        decision = matcher.decide(*ask.site, ask.method, ask.target)
        if not decision.allowed:
            if is_token_request(self.tenant, profile, ask.site.host, ask.target):
                raise PlaceholderToken
            raise Refusal(400 if decision.malformed else 403, decision.reason)
        if decision.relayed != ask.relayed:
            raise Refusal(403, "the rule's `passthrough` has changed; open a new connection")
        if ask.overrides and decision.guarded:
            checks = f"{decision.read_only}, and its" if decision.read_only else "this rule's"
            raise Refusal(403, f"{checks} checks leave no room for a method override")
        if ask.upgrade and decision.no_websocket:
            raise Refusal(403, decision.no_websocket)
        for method in ask.overrides:
            # Under a rule for any method, only TRACE and another rule's networks can differ.
            if method == "TRACE" or decision.networks or (decision.rule and decision.rule.methods):
                other = matcher.decide(*ask.site, method, ask.target)
                if not other.allowed:
                    raise Refusal(403, f"the request overrides its method, and {other.reason}")
                if other.credential != decision.credential:
                    raise Refusal(403, "a method override may not change the request's credential")
                if not set(decision.networks) <= set(other.networks):
                    raise Refusal(403, f"the overriding method {method} has fewer `networks`")
        # The matcher gives one object for all the requests that the same rules allow.
        return self._permits.get((ask.site, id(decision))) or self._permit(ask.site, decision)

    def _permit(self, site: Site, decision: Decision) -> Permit:
        field = None
        if name := decision.credential:
            if site.scheme not in ("https", "postgres"):
                raise Refusal(403, f"the credential {name} is never sent in clear text")
            credential, secret = self.tenant.credentials[name], self.secret(name)
            if credential.kind in ("header", "basic_user") and credential.preset != "github":
                field = field_of(credential, secret)
        grounds = {
            "policy": self.tenant.digest,
            "rule": decision.rule.origin if decision.rule else None,
            "credential": decision.credential,
            "verdict": "allow",
        }
        route = self.route(site, decision.networks)
        scrubber = self.vault.scrubber(site.host)
        permit = Permit(self, site, route.networks, route.key, decision, field, scrubber, grounds)
        if len(self._permits) >= _PERMITS:
            self._permits.clear()
        self._permits[site, id(decision)] = permit
        return permit

    def _matcher(self, profile: str) -> Matcher | None:
        if profile not in self._matchers and profile in self.tenant.profiles:
            # A drill reaches only its canary, and must go on through a freeze.
            frozen = self.frozen and profile != DRILL
            self._matchers[profile] = Matcher(self.tenant, profile, frozen=frozen)
        return self._matchers.get(profile)

    def secret(self, name: str) -> bytes:
        if name not in self._secrets:
            self._secrets[name] = self._open(name)
        return self._secrets[name]

    def _open(self, name: str) -> bytes:
        remedy = f"an operator must run `casemate secret set {self.tenant.name}/{name}`"
        if name not in self.release.secrets:
            raise Refusal(403, f"the credential {name} has no secret; {remedy}")
        try:
            return self.vault.open(name, self.release.secrets[name])
        except CasemateError as error:
            raise Refusal(
                403, f"the credential {name} cannot be opened ({error}); {remedy}"
            ) from None


def basic(user: str, password: bytes) -> bytes:
    return b"Basic " + base64.b64encode(user.encode() + b":" + password)


def field_of(credential: Credential, secret: bytes) -> tuple[bytes, bytes]:
    if credential.basic_user is not None:
        return credential.header.encode(), basic(credential.basic_user, secret)
    return credential.header.encode(), credential.format.encode().replace(b"{secret}", secret)


@functools.lru_cache(maxsize=3)
def _client_context(extra_roots: str | None, multiplex: bool | None) -> ssl.SSLContext:
    # With no cafile, OpenSSL reads the variable itself.
    cafile = None if "SSL_CERT_FILE" in os.environ else find_system_roots()
    context = ssl.create_default_context(cafile=cafile)
    context.hostname_checks_common_name = False
    context.options |= ssl.OP_NO_RENEGOTIATION
    if multiplex is not None:
        context.set_alpn_protocols(["h2", "http/1.1"] if multiplex else ["http/1.1"])
    if extra_roots:
        context.load_verify_locations(cadata=extra_roots)
    return context
