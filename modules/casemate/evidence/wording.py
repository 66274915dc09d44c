"""Policy in plain words."""

from collections.abc import Collection, Sequence

from casemate.policy.compiled import Rule
from casemate.policy.fields import METHODS
from casemate.policy.presets import READ_ONLY
from casemate.policy.registries import ECOSYSTEMS

EVERYWHERE = "/**"
_FETCHES = {
    preset: description
    for ecosystem in ECOSYSTEMS
    for preset, description in (
        (ecosystem.preset, ecosystem.description),
        (ecosystem.files_preset, f"{ecosystem.description}' files"),
        *ecosystem.service_presets.items(),
    )
}


def listed(words: Sequence[object]) -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} and {last}" if others else last


def access(rule: Rule, methods: Collection[str], globs: Sequence[str]) -> str:
    """This part of what a rule allows, to follow "can"."""
    place = rule.endpoint.removeprefix("https://").removeprefix("tcp://")
    if rule.handling == "tcp":
        text = f"open TCP connections to {place}"
    elif rule.template:
        text = f"use its own copy of the database {rule.template} on {place}"
    elif gate := rule.mcp:
        uses = [*(f"the tool {tool}" for tool in gate.tools), *gate.also]
        text = f"use {listed(uses or ['nothing'])} of the MCP server {place}"
    elif rule.passthrough:
        text = f"open uninspected TLS connections to {place}"
    else:
        text = f"{_action(rule, methods)} {place}"
    if EVERYWHERE not in globs:
        text += f" at {listed(globs)}"
    if rule.credential:
        text += f" with credential {rule.credential}"
    if rule.networks:
        text += f", even at an address in {listed(rule.networks)}"
    return text


def _action(rule: Rule, methods: Collection[str]) -> str:
    named = [method for method in METHODS if method in methods]
    if len(named) > len(METHODS) // 2:
        others = [method for method in METHODS if method not in methods]
        return f"send any request{f' but {listed(others)}' if others else ''} to"
    if rule.preset in _FETCHES and "GET" in named:
        return f"fetch {_FETCHES[rule.preset]} from"
    return f"{listed(named)} {'from' if set(named) <= set(READ_ONLY) else 'to'}"
