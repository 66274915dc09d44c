"""Finds what one profile's rules allow that another's do not.

It may report a grant that is not new, where that cannot be ruled out. It never misses one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from ipaddress import collapse_addresses
from typing import NamedTuple

from casemate.evidence.wording import EVERYWHERE, access
from casemate.policy.addresses import Network
from casemate.policy.compiled import Rule, Tenant
from casemate.policy.fields import METHODS
from casemate.policy.hosts import covering
from casemate.policy.matcher import Matcher
from casemate.policy.presets import READ_ONLY

# The keys of a rule that are ranked here or by the caller. Any other must be equal in a cover.
_RANKED = {"host", "protocol", "port", "methods", "paths", "networks", "credential", "preset"}
_RANKED |= {"base_path", "packages", "passthrough", "mcp", "file", "line"}


class _Bound(NamedTuple):
    """Something on one rule that also refuses requests that other rules allow."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


class _Sites:
    """The hosts and ports of some rules."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._named = {(rule.host, rule.port): rule for rule in rules}
        self._above = {(wider, r.port): r for r in rules for wider in covering(r.host)}

    def sharing(self, rule: Rule) -> Rule | None:
        sites = [(wider, rule.port) for wider in covering(rule.host)]
        above = (self._named[site] for site in sites if site in self._named)
        return self._above.get(sites[0]) or next(above, None)


class Grants:
    def __init__(self, tenant: Tenant, profile: str) -> None:
        self._credentials = tenant.credentials
        self._matcher = Matcher(tenant, profile)
        self._read_only = tenant.profile(profile).read_only
        self._rules = {
            (rule.meaning, self._gate(rule)): rule for rule in tenant.profile(profile).egress
        }
        self._gated = _Sites([rule for (_, gate), rule in self._rules.items() if gate])

    def beyond(self, other: "Grants | None") -> Iterator[tuple[Rule, str]]:
        """Each rule that allows what `other` does not, and that access in words."""
        for rule in self._unmatched(other):
            globs_by_methods = defaultdict(list)
            for glob in rule.paths or (EVERYWHERE,):
                methods = tuple(rule.methods or METHODS)
                if other:
                    covers = other._covers(rule, glob, self._gate(rule))
                    for words in _past_gates(rule, covers):
                        yield rule, f"{words} at the MCP server {rule.host}"
                    methods = tuple(m for m in methods if not _provide(covers, rule, m))
                globs_by_methods[methods].append(glob)
            for methods, globs in globs_by_methods.items():
                if methods:
                    yield rule, access(rule, methods, globs)
        if other:
            yield from self._freed(other)
            yield from self._find_ungated_downloads(other)

    def _unmatched(self, other: "Grants | None") -> list[Rule]:
        return [rule for key, rule in self._rules.items() if not (other and key in other._rules)]

    def _gate(self, rule: Rule) -> _Bound | None:
        if not (gate := self._matcher.gate(rule)):
            return None
        name = f"{gate.index.preset} at {gate.index.base_path}"
        # Each preset of an ecosystem serves different routes.
        is_index = rule.preset == gate.index.preset
        return _Bound("package gate", name if is_index else f"{name} ({rule.preset})")

    def _bounds(self, rule: Rule) -> list[_Bound]:
        bounds = [gate] if (gate := self._gate(rule)) else []
        if rule.credential and self._credentials[rule.credential].scoped:
            bounds.append(_Bound("scope of credential", rule.credential))
        return bounds

    def _covers(self, rule: Rule, glob: str, gate: _Bound | None) -> list[Rule]:
        # A second gate on a host can take requests away from the first.
        gates = {gate} if self._gated.sharing(rule) else {None}
        return [
            cover
            for cover in self._matcher.covering(rule, glob)
            if self._gate(cover) in gates
            and (cover.passthrough or not rule.passthrough)
            and self._admits(cover, rule)
            and all(
                getattr(cover, k) == getattr(rule, k) for k in Rule.model_fields.keys() - _RANKED
            )
        ]

    def _admits(self, cover: Rule, rule: Rule) -> bool:
        """A new MCP gate narrows, but it also lets calls through that read-only mode refused."""
        if cover.mcp or not rule.mcp:
            return bool(rule.mcp or not cover.mcp)
        return not (self._read_only or rule.mcp.read_only)

    def _freed(self, other: "Grants") -> Iterator[tuple[Rule, str]]:
        """Taking a rule away widens, if it held back a rule that stays."""
        unbound: dict[_Bound, _Sites] = {}
        for gone in other._unmatched(self):
            for bound in other._bounds(gone):
                if bound not in unbound:
                    rules = self._rules.values()
                    unbound[bound] = _Sites([r for r in rules if bound not in self._bounds(r)])
                if (rule := unbound[bound].sharing(gone)) and not self._keeps(gone, bound):
                    yield rule, f"reach {gone.host} outside {bound}"

    def _find_ungated_downloads(self, other: "Grants") -> Iterator[tuple[Rule, str]]:
        """A package gate also applies to plain rules, so its removal widens them."""
        labels = {gate.label for gate in self._matcher.gates.foreign}
        plain_rules = (
            rule
            for (_, gate), rule in self._rules.items()
            if not gate
            and rule.handling in ("https", "http")
            and not set(rule.methods or METHODS).isdisjoint(READ_ONLY)
        )
        if rule := next(plain_rules, None):
            for removed in other._matcher.gates.foreign:
                if removed.label not in labels:
                    content = removed.ecosystem.description
                    yield rule, f"fetch {content} by plain rules, outside the {removed.label} gate"

    def _keeps(self, rule: Rule, bound: _Bound) -> bool:
        return all(
            any(
                bound in self._bounds(cover) and method in (cover.methods or METHODS)
                for cover in self._matcher.covering(rule, glob)
            )
            for glob in rule.paths or (EVERYWHERE,)
            for method in rule.methods or METHODS
        )


def _past_gates(rule: Rule, covers: Sequence[Rule]) -> Iterator[str]:
    # They all have the same gate.
    if rule.mcp and covers and covers[0].mcp:
        yield from rule.mcp.beyond(covers[0].mcp)


def _provide(covers: Sequence[Rule], rule: Rule, method: str) -> bool:
    covers = [cover for cover in covers if method in (cover.methods or METHODS)]
    if not covers or (rule.credential and all(c.credential != rule.credential for c in covers)):
        return False
    networks = [network for cover in covers for network in cover.networks]
    return all(_within(network, networks) for network in rule.networks)


def _within(network: Network, networks: Sequence[Network]) -> bool:
    joined = collapse_addresses(n for n in networks if n.version == network.version)  # type: ignore[type-var]
    return any(network[0] in each and network[-1] in each for each in joined)
