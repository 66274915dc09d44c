"""Finds rules of one profile whose joint meaning would depend on their order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from casemate.policy.egress import Rule
from casemate.policy.hosts import covering
from casemate.policy.packages import get_registry_url
from casemate.policy.paths import PathIndex, read_path
from casemate.policy.registries import ECOSYSTEM_BY_PRESET

# The positions of two rules, what they do, and the remedy.
Conflict = tuple[int, int, str, str]
Site = tuple[str, int]

# Telling rival credentials apart can take a step for each pair of wildcard globs.
MAX_STEPS = 2_000_000


class _Exhausted(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _Exhausted


def conflicts(rules: Sequence[Rule]) -> Iterator[Conflict]:
    yield from _protocols(rules)
    yield from _credentials(rules)
    yield from _indexes(rules)


def _sites(rule: Rule) -> list[Site]:
    return [(pattern, rule.port) for pattern in covering(rule.host)]


def _protocols(rules: Sequence[Rule]) -> Iterator[Conflict]:
    first: dict[Site, int] = {}
    for number, rule in enumerate(rules):
        first.setdefault((rule.host, rule.port), number)
    for number, rule in enumerate(rules):
        for site in _sites(rule):
            other = first.get(site, number)
            if rules[other].handling != rule.handling:
                both = " and ".join(sorted((rule.handling, rules[other].handling)))
                cause = f"allow both {both} to {rule.host} on port {rule.port}"
                yield number, other, cause, "keep one protocol for a host and port"
                break
            if rules[other].template != rule.template:
                yield number, other, f"give {rule.host} two templates", "keep one for a server"
                break
            if rules[other].mcp != rule.mcp:
                cause = f"reach {rule.host} through different MCP gates, or one through none"
                yield number, other, cause, "give every rule for that host and port the same `mcp`"
                break


def _credentials(rules: Sequence[Rule]) -> Iterator[Conflict]:
    bearing = {number: rule for number, rule in enumerate(rules) if rule.credential}
    names: dict[Site, set[str | None]] = defaultdict(set)
    for rule in bearing.values():
        names[rule.host, rule.port].add(rule.credential)
    rivals = {
        number: [
            site
            for site in _sites(rule)
            if site in names and (len(names[site]) > 1 or rule.credential not in names[site])
        ]
        for number, rule in bearing.items()
    }
    indexes = {site: PathIndex[int]() for sites in rivals.values() for site in sites}
    for number, rule in bearing.items():
        if index := indexes.get((rule.host, rule.port)):
            for glob in rule.paths or ("/**",):
                index.add(read_path(glob)[0], number)
    budget = _Budget()
    for number, rule in bearing.items():
        sharing = (
            other
            for site in rivals[number]
            for glob in rule.paths or ("/**",)
            for other in indexes[site].overlapping(read_path(glob)[0], budget.spend)
        )
        try:
            for other in sharing:
                budget.spend(1)
                if _clash(rule, rules[other]):
                    both = " and ".join(
                        sorted(map(str, (rule.credential, rules[other].credential)))
                    )
                    cause = f"attach different credentials ({both}) to the same requests"
                    yield number, other, cause, "keep them apart by `host`, `methods` or `paths`"
                    break
        except _Exhausted:
            other = next(
                other
                for other, rival in bearing.items()
                if (rival.host, rival.port) in rivals[number]
                and rival.credential != rule.credential
            )
            cause = f"give {rule.host} different credentials, among too many wildcards to compare"
            yield number, other, cause, "start each credential's paths with a segment of its own"
            return


def _clash(one: Rule, other: Rule) -> bool:
    """Whether two rules that share a path would give one request two credentials."""
    if one.credential == other.credential:
        return False
    return not one.methods or not other.methods or not set(one.methods).isdisjoint(other.methods)


def _indexes(rules: Sequence[Rule]) -> Iterator[Conflict]:
    first_numbers: dict[tuple[str, str], int] = {}
    for number, rule in enumerate(rules):
        ecosystem = ECOSYSTEM_BY_PRESET.get(rule.preset)
        if not ecosystem or rule.preset != ecosystem.preset:
            continue
        scope = rule.endpoint if ecosystem.allows_multiple_registries else ""
        first_number = first_numbers.setdefault((ecosystem.name, scope), number)
        first = rules[first_number]
        if (get_registry_url(first), first.packages) != (get_registry_url(rule), rule.packages):
            cause = f"each name the one index of {ecosystem.description}"
            remedy = (
                f"keep one; a host that only serves files takes `preset: {ecosystem.files_preset}`"
            )
            yield number, first_number, cause, remedy
