"""Decides what a profile may reach. `explain` and the broker both ask here."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from casemate.policy import github, packages, readonly, scopes
from casemate.policy.addresses import Network
from casemate.policy.compiled import Rule, Tenant
from casemate.policy.egress import endpoint, format_site_keys
from casemate.policy.fields import METHODS
from casemate.policy.hosts import DenyList, canonical_host, covering
from casemate.policy.mcp import HTTP_METHODS, Mcp
from casemate.policy.paths import PathIndex, Segments, cut_short, read_path, show_path
from casemate.policy.presets import READ_ONLY
from casemate.policy.problems import Invalid, show
from casemate.policy.registries.base import RouteKind

_STRICT, _LAX = 0, 1
_MAX_CITED = 3
_REMEMBERED = 4096
_METHODS = frozenset(METHODS)
# A rule's rank in its site, and one of its paths.
_Glob = tuple[int, str]


@dataclass(frozen=True, slots=True)
class Decision:
    allowed: bool
    reason: str
    rule: Rule | None = None
    # The name of the credential to attach.
    credential: str | None = None
    # The `paths` of the rules that attach it to this request.
    credential_paths: tuple[str, ...] = ()
    # For `address_refusal`: those of every rule that allows the request.
    networks: tuple[Network, ...] = ()
    # A preset or a gate has more to say about it than the rules do.
    guarded: bool = False
    # The package gates that may apply to it.
    gates: tuple[packages.Gate, ...] = ()
    # The request is at fault and no rule could allow it: a 400 rather than a 403.
    malformed: bool = False
    # The rules take the connection as a whole, and see no request in it.
    relayed: bool = False
    # Why the sandbox is read-only, if it is.
    read_only: str | None = None
    # All the rules for a host and port have the same one.
    mcp: Mcp | None = None

    @property
    def no_websocket(self) -> str | None:
        cause = "the rule has an MCP gate" if self.mcp else self.read_only
        return cause and f"{cause}, and a WebSocket cannot be judged"


@dataclass
class _Site:
    """The rules that share a host pattern and port. They are indexed when first needed."""

    rules: list[Rule] = field(default_factory=list)

    @cached_property
    def ranked(self) -> list[Rule]:
        """In an order that the file's does not affect, with credentials first."""
        distinct = {rule.meaning: rule for rule in reversed(self.rules)}
        return [
            distinct[m] for m in sorted(distinct, key=lambda m: (not distinct[m].credential, m))
        ]

    @cached_property
    def indexes(self) -> tuple[PathIndex[_Glob], PathIndex[_Glob]]:
        indexes = PathIndex[_Glob](), PathIndex[_Glob]()
        for rank, rule in enumerate(self.ranked):
            for glob in rule.paths or ("/**",):
                for index, reading in zip(indexes, read_path(glob), strict=True):
                    index.add(reading, (rank, glob))
        return indexes

    def on_path(self, strict: Segments, lax: Segments, short: Segments | None) -> list[Rule]:
        """One glob must match every reading, so a rule's globs mean the same together or apart."""
        globs = set(self.indexes[_STRICT].match(strict))
        if lax != strict:
            globs.intersection_update(self.indexes[_LAX].match(lax))
        if short:
            globs.intersection_update(self.indexes[_LAX].match(short))
        return self._rules(globs)

    def covering(self, strict: Segments, lax: Segments) -> list[Rule]:
        globs = self.indexes[_STRICT].covering(strict) & self.indexes[_LAX].covering(lax)
        return self._rules(globs)

    def _rules(self, globs: set[_Glob]) -> list[Rule]:
        ranked = self.ranked
        return [ranked[rank] for rank in sorted({rank for rank, _ in globs})]


class Matcher:
    """One profile's rules. They add up: a request needs one rule that allows all of it."""

    def __init__(self, tenant: Tenant, profile_name: str, *, frozen: bool = False) -> None:
        self._tenant = tenant
        profile = tenant.profile(profile_name)
        self._capped = profile.limits.spend is not None
        self.gates = packages.ProfileGates(profile.egress)
        self._name = f"{tenant.name}/{profile_name}"
        self._read_only = readonly.cause(self._name, read_only=profile.read_only, frozen=frozen)
        self._never = DenyList(tenant.guardrails.never_allow)
        self._production = DenyList(() if profile.production else tenant.production.hosts)
        self._sites: dict[str, dict[int, _Site]] = {}
        for rule in profile.egress:
            ports = self._sites.setdefault(rule.host, defaultdict(_Site))
            ports[rule.port].rules.append(rule)
        self._find = lru_cache(_REMEMBERED)(self._search)
        self._decisions: dict[tuple[object, ...], Decision] = {}

    def _search(self, host: str, port: int) -> list[_Site]:
        host = canonical_host(host)
        if self._never.overlap(host) or self._production.overlap(host):
            return []
        by_host = (self._sites.get(pattern) for pattern in covering(host))
        return [ports[port] for ports in by_host if ports and port in ports]

    def _sites_for(self, host: str, port: int) -> list[_Site]:
        try:
            return self._find(host, port)
        except Invalid:
            return []

    def rules(self, host: str, port: int) -> list[Rule]:
        """The rules for a host and port, narrowest host first. They share one protocol."""
        return [rule for site in self._sites_for(host, port) for rule in site.ranked]

    def handling(self, host: str, port: int) -> str | None:
        """For a host and port: a protocol, "passthrough", or None for no rule."""
        sites = self._sites_for(host, port)
        return sites[0].rules[0].handling if sites else None

    def gate(self, rule: Rule) -> packages.Gate | None:
        """The package gate that the rule's preset belongs to, if it has one."""
        return self.gates.get_gate(rule)

    def covering(self, rule: Rule, glob: str) -> list[Rule]:
        """The rules whose hosts and paths take in all of that rule's hosts, at this glob."""
        by_host = (self._sites.get(pattern, {}) for pattern in covering(rule.host))
        sites = [ports[rule.port] for ports in by_host if rule.port in ports]
        readings = read_path(glob)
        found = (cover for site in sites for cover in site.covering(*readings))
        return [cover for cover in found if cover.protocol == rule.protocol]

    def relays(self, host: str) -> bool:
        """Whether a `protocol: tcp` rule covers some port of this canonical name."""
        sites = (site for name in covering(host) for site in self._sites.get(name, {}).values())
        return any(site.rules[0].protocol == "tcp" for site in sites)

    def decide(
        self, scheme: str, host: str, port: int, method: str = "GET", target: str = "/"
    ) -> Decision:
        """Judge a request by its raw target, or with the scheme "tcp" a connection."""
        try:
            sites = self._find(host, port)
        except Invalid as error:
            return Decision(False, str(error))
        if not (sites := [site for site in sites if site.rules[0].protocol == scheme]):
            return Decision(False, self._no_rule(scheme, canonical_host(host), port, target))
        if scheme in ("tcp", "postgres") or sites[0].rules[0].passthrough:
            if self._read_only:
                return Decision(False, f"{self._read_only}, and this protocol cannot be judged")
            return self._allow([rule for site in sites for rule in site.ranked], method)
        if method not in _METHODS:
            return Decision(False, f"no rule can allow the method {show(method)}")
        try:
            strict, lax = read_path(target)
        except Invalid as error:
            return Decision(False, str(error), malformed=True)
        short = cut_short(target) if "%" in target else None
        if short and self.gates.has_hidden_file(lax, short):
            cause = "has an encoded ? or # after the path of a package file"
            return Decision(False, f"{show_path(target)} {cause}", malformed=True)
        on_path = [rule for site in sites for rule in site.on_path(strict, lax, short)]
        if rules := [rule for rule in on_path if rule.methods is None or method in rule.methods]:
            decision = self._apply_gates(rules, method, target, lax)
            if decision.guarded and (reason := self._objection(decision, host, method, target)):
                fallback = self._find_anonymous_read(rules, host, method, target)
                return fallback or Decision(False, reason)
            # A method override could turn this request into a download that no gate checks.
            if method not in READ_ONLY and self.gates.covers_path(on_path, lax):
                return self._forbid_overrides(decision)
            return decision
        wanted = f"{method} {show_path(target)} on {endpoint(scheme, canonical_host(host), port)}"
        nearest = on_path or [rule for site in sites for rule in site.ranked[:_MAX_CITED]]
        cited = "; ".join(_describe(rule) for rule in nearest[:_MAX_CITED])
        return Decision(False, f"no rule in {self._name} allows {wanted}: {cited}")

    def _apply_gates(self, rules: list[Rule], method: str, target: str, path: Segments) -> Decision:
        """Allow the request under the package gates that recognize it, whichever rule matched."""
        decision = self._allow(rules, method)
        if not self.gates.foreign or method not in READ_ONLY:
            return decision
        if decision.gates:
            plain = [rule for rule in rules if not self.gates.get_gate(rule)]
            package = packages.find_package(decision.gates, target) if plain else None
            if not plain or (package and package.kind is not RouteKind.REDIRECT):
                return decision
            # A gate's credential goes only to its routes. Elsewhere it could obtain a push token.
            rules, decision = plain, self._allow(plain, method)
        foreign_gates = self.gates.match_foreign(path)
        return self._allow(rules, method, foreign_gates) if foreign_gates else decision

    def _find_anonymous_read(
        self, rules: list[Rule], host: str, method: str, target: str
    ) -> Decision | None:
        """Allow a GitHub read that the credential refuses, if a plain rule allows it."""
        credentials = self._tenant.credentials
        presets = {credentials[rule.credential].preset for rule in rules if rule.credential}
        plain = [rule for rule in rules if not rule.credential]
        if not plain or presets != {"github"} or any(self.gate(r) or r.mcp for r in rules):
            return None
        if not github.is_read_request(canonical_host(host), method, target):
            return None
        decision = self._apply_gates(plain, method, target, read_path(target)[1])
        if reason := _find_package_refusal(decision, target):
            return Decision(False, reason)
        # This also has the broker check an LFS batch's body.
        return self._forbid_overrides(decision)

    def _forbid_overrides(self, decision: Decision) -> Decision:
        """The rulebook caches permits by a decision's identity, so the copy is cached too."""
        if decision.guarded:
            return decision
        # The original is in `_decisions` too, so its id is not reused while this entry exists.
        return self._decisions.setdefault(
            ("guarded", id(decision)), replace(decision, guarded=True)
        )

    def _objection(self, decision: Decision, host: str, method: str, target: str) -> str | None:
        if decision.mcp:
            if method not in HTTP_METHODS:
                return f"an MCP server takes only {', '.join(HTTP_METHODS)}"
        elif decision.read_only:
            held = self._tenant.credentials.get(decision.credential or "")
            if not readonly.reads(held, canonical_host(host), method, target):
                request = f"{method} {show_path(target)}"
                return f"{decision.read_only}, and {request} could change something"
        if name := decision.credential:
            credential, host = self._tenant.credentials[name], canonical_host(host)
            globs, capped = decision.credential_paths, self._capped
            if reason := scopes.refusal(credential, host, method, target, globs, capped=capped):
                return (
                    f"the credential {name} may not go with {method} {show_path(target)}: {reason}"
                )
        return _find_package_refusal(decision, target)

    def _allow(
        self, rules: list[Rule], method: str, foreign_gates: tuple[packages.Gate, ...] = ()
    ) -> Decision:
        key = (method, *map(id, rules), *map(id, foreign_gates))
        if key not in self._decisions:
            if len(self._decisions) >= _REMEMBERED:
                self._decisions.clear()
            self._decisions[key] = self._decision(rules, method, foreign_gates)
        return self._decisions[key]

    def _decision(
        self, rules: list[Rule], method: str, foreign_gates: tuple[packages.Gate, ...]
    ) -> Decision:
        rule = next((rule for rule in rules if rule.credential), rules[0])
        # TRACE sends the request's headers back.
        name = None if method == "TRACE" else rule.credential
        credential = self._tenant.credentials[name] if name else None
        gates = foreign_gates or tuple(filter(None, map(self.gates.get_gate, rules)))
        return Decision(
            allowed=True,
            reason=_describe(rule),
            rule=rule,
            credential=name,
            credential_paths=tuple(
                glob for r in rules if name and r.credential == name for glob in r.paths or ()
            ),
            relayed=rule.handling in ("tcp", "postgres", "passthrough"),
            networks=tuple(dict.fromkeys(network for r in rules for network in r.networks)),
            guarded=bool(
                gates or rule.mcp or self._read_only or (credential and credential.scoped)
            ),
            gates=gates,
            read_only=self._read_only,
            mcp=rule.mcp,
        )

    def _no_rule(self, scheme: str, host: str, port: int, target: str) -> str:
        if pattern := self._never.overlap(host):
            return f"{host} is forbidden by the guardrail `never_allow: {pattern}` in org.yaml"
        if self._production.overlap(host):
            return f"{host} is marked `production`, and {self._name} is a development profile"
        reason = f"no rule in {self._name} allows {endpoint(scheme, host, port)}"
        for pattern in covering(host):
            if ports := self._sites.get(pattern):
                site = ports.get(port) or ports[min(ports)]
                reason += f" ({_describe(site.ranked[0])})"
                break
        if advice := self.gates.find_advice(scheme, host, port, target):
            return f"{reason}; {advice.text}"
        return f"{reason}; its `egress` would need {{{format_site_keys(scheme, host, port)}}}"


def _find_package_refusal(decision: Decision, target: str) -> str | None:
    if not decision.gates:
        return None
    if package := packages.find_package(decision.gates, target):
        return package.find_refusal()
    return f"{show_path(target)} is not a package's list or file, as the preset needs"


def _describe(rule: Rule) -> str:
    methods = f"{', '.join(rule.methods)} on " if rule.methods else ""
    copy = f"a copy of {rule.template} on " if rule.template else ""
    paths = ""
    if rule.paths:
        more = ", ..." if len(rule.paths) > _MAX_CITED else ""
        paths = f" at {', '.join(rule.paths[:_MAX_CITED])}{more}"
    return f"{rule.origin} allows {copy}{methods}{rule.endpoint}{paths}"
