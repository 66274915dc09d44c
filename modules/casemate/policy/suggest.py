"""Turns logged denials into rules, and rules into a patch of the tenant's file."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import commonpath
from typing import Any

import yaml

from casemate.base.errors import CasemateError
from casemate.policy.compiled import Tenant
from casemate.policy.egress import DEFAULT_PORTS
from casemate.policy.matcher import Matcher
from casemate.policy.paths import path_glob
from casemate.policy.presets import READ_ONLY
from casemate.policy.problems import Invalid

# Past this many paths, a rule names their common folder.
MAX_PATHS = 8
_WEB_PORTS = (80, 443)


@dataclass
class Suggestion:
    profile: str
    rule: dict[str, Any]
    denials: int


@dataclass
class Findings:
    suggestions: list[Suggestion] = field(default_factory=list)
    # The reasons of denials that no new rule should answer, with how often each came.
    others: Counter[str] = field(default_factory=Counter)


def review(tenant: Tenant, denials: Iterable[Mapping[str, Any]]) -> Findings:
    """Each denial is judged again, so what the policy has since allowed is left out."""
    matchers = {name: Matcher(tenant, name) for name in tenant.profiles}
    findings = Findings()
    # By profile, scheme, host, port, method and preset. A rule has a method or a preset.
    groups: dict[tuple[str, str, str, int, str, str], Counter[str]] = defaultdict(Counter)
    for record in denials:
        reason = str(record.get("reason"))
        match record:
            case {
                "profile": str(name),
                "scheme": str(scheme),
                "host": str(host),
                "port": int(port),
            }:
                method, target = str(record.get("method", "")), str(record.get("target", "/"))
            case _:
                findings.others[reason] += 1
                continue
        if name not in matchers:
            continue
        decision = matchers[name].decide(scheme, host, port, method or "GET", target)
        if decision.allowed and reason.startswith("no rule"):
            continue
        rules = matchers[name].rules(host, port)
        clash = any(rule.handling != scheme or rule.preset for rule in rules)
        asked = port not in _WEB_PORTS if scheme == "tcp" else bool(method)
        glob = "" if scheme == "tcp" else _glob(target)
        missing = reason.startswith("no rule in") and decision.reason.startswith("no rule in")
        advice = matchers[name].gates.find_advice(scheme, host, port, target)
        if missing and advice and advice.preset and method in READ_ONLY and not clash:
            groups[name, scheme, host, port, "", advice.preset][""] += 1
        elif missing and asked and glob is not None and not (clash or advice):
            groups[name, scheme, host, port, method, ""][glob] += 1
        else:
            findings.others[reason] += 1
    gated_sites = {key[:4] for key in groups if key[-1]}
    for (name, scheme, host, port, method, preset), globs in sorted(groups.items()):
        if not preset and (name, scheme, host, port) in gated_sites:
            findings.others[f"{host} serves packages, so it gets no plain rule"] += globs.total()
            continue
        rule: dict[str, Any] = {"host": host}
        if scheme != "https":
            rule["protocol"] = scheme
        if port != DEFAULT_PORTS.get(scheme):
            rule["port"] = port
        if preset:
            rule["preset"] = preset
        elif scheme != "tcp":
            rule |= {"methods": [method], "paths": _fewest(sorted(globs))}
        findings.suggestions.append(Suggestion(name, rule, globs.total()))
    return findings


def _glob(target: str) -> str | None:
    """A glob for this path alone. The guest wrote it, so a wildcard in it is never taken up."""
    path = target.partition("?")[0]
    try:
        return None if "*" in path else path_glob(path)
    except Invalid:
        return None


def _fewest(globs: list[str]) -> list[str]:
    if len(globs) <= MAX_PATHS:
        return globs
    return [commonpath([glob.rpartition("/")[0] or "/" for glob in globs]).rstrip("/") + "/**"]


def flow(rule: Mapping[str, Any]) -> str:
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in rule.items()) + "}"


def patched(text: str, suggestions: Iterable[Suggestion]) -> str:
    """A tenant's file with the rules added, and all else as it was written."""
    rules = defaultdict(list)
    for suggestion in suggestions:
        rules[suggestion.profile].append(flow(suggestion.rule))
    _, profiles = _member(yaml.compose(text, yaml.SafeLoader), "profiles") or (None, None)
    edits = [_edit(text, profiles, name, lines) for name, lines in rules.items()]
    # From the end, so that the earlier places stay where they are.
    for start, stop, added in sorted(edits, reverse=True):
        text = text[:start] + added + text[stop:]
    return text


def _member(node: yaml.Node | None, name: str) -> tuple[yaml.Node, yaml.Node] | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((pair for pair in pairs if str(pair[0].value) == name), None)


def _edit(
    text: str, profiles: yaml.Node | None, profile: str, rules: list[str]
) -> tuple[int, int, str]:
    """A span of the text, and what takes its place."""
    end = "\r\n" if "\r\n" in text else "\n"
    if not (found := _member(profiles, profile)):
        raise CasemateError(f"the profile {profile} comes from an alias")
    key, node = _member(found[1], "egress") or found
    at, column, listed = node.start_mark.index, node.start_mark.column, ", ".join(rules)
    if at < key.start_mark.index or text.startswith("&", at):
        raise CasemateError(f"the rules of {profile} are shared through an anchor")
    if isinstance(node, yaml.ScalarNode):
        value = f" {{egress: [{listed}]}}" if key is found[0] else f" [{listed}]"
        return text.index(":", key.end_mark.index) + 1, node.end_mark.index, value
    assert isinstance(node, yaml.CollectionNode)
    indent = end + " " * column
    if node.flow_style:
        added = f"egress: [{listed}]" if key is found[0] else listed
        at, added = at + 1, added + ", " * bool(node.value)
    elif key is found[0]:
        added = "egress:" + "".join(f"{indent}  - {rule}" for rule in rules) + indent
    else:
        added = "".join(f"- {rule}{indent}" for rule in rules)
    return at, at, added
