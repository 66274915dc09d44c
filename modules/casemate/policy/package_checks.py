"""Checks of rule presets, and of plain rules that overlap a package gate."""

from collections.abc import Iterator, Sequence

from casemate.policy.document import Document, Place
from casemate.policy.egress import Rule
from casemate.policy.gate_checks import Fault
from casemate.policy.hosts import covering
from casemate.policy.paths import PathIndex, read_path
from casemate.policy.presets import FILES_PRESETS, INDEX_PRESETS, READ_ONLY
from casemate.policy.registries import ECOSYSTEM_BY_PRESET
from casemate.policy.registries.oci import AUTH_PRESET


class PresetChecks:
    """Checks the rules of one profile."""

    def __init__(self, document: Document, rules: Sequence[Rule]) -> None:
        self._document = document
        self._presets = {rule.preset for rule in rules}
        self._gated_rules = _index_gated_rules(rules)

    def find_faults(self, location: Place, rule: Rule) -> Iterator[Fault]:
        is_intact = self._document.intact(location)
        if rule.packages and rule.preset not in INDEX_PRESETS and is_intact:
            remedy = f"put it on the rule whose preset is one of {', '.join(INDEX_PRESETS)}"
            yield (*location, "packages"), "only an index lists packages", remedy
        if rule.preset:
            yield from self._find_preset_faults(location, rule)
        elif is_intact:
            if rule.base_path:
                remedy = "to limit paths, use `paths`"
                yield (*location, "base_path"), "only a preset uses this", remedy
            gated = self._gated_rules.get((rule.host, rule.port))
            if gated and _is_plain_read(rule) and "/**" in (rule.paths or ("/**",)):
                cause = f"this rule allows every download that the {gated.preset} preset refuses"
                yield location, cause, "remove it, or give it `paths` outside the registry"

    def _find_preset_faults(self, location: Place, rule: Rule) -> Iterator[Fault]:
        if rule.host.startswith("*") and rule.preset not in FILES_PRESETS:
            cause = "a preset points tools at one host"
            yield (*location, "host"), cause, "name it with no wildcard"
        if not set(rule.methods or ()) <= set(READ_ONLY):
            remedy = "give writes a rule of their own"
            yield (*location, "methods"), "the preset is read-only", remedy
        if not (ecosystem := ECOSYSTEM_BY_PRESET.get(rule.preset)):
            return
        if ecosystem.preset not in self._presets:
            cause = "this preset serves the packages of an index, and the profile has none"
            yield (*location, "preset"), cause, f"add a rule with `preset: {ecosystem.preset}`"
        if rule.preset == AUTH_PRESET and rule.credential:
            cause = "a token service gets the credential of the registry that names it"
            remedy = f"move it to the {ecosystem.preset} rule, and bind it to both hosts"
            yield (*location, "credential"), cause, remedy
        if rule.packages and not ecosystem.has_dates:
            for key in ("min_age", "exempt"):
                if key in rule.packages.model_fields_set and getattr(rule.packages, key):
                    cause = f"the {ecosystem.preset} protocol has no release dates"
                    yield (*location, "packages", key), cause, "remove it"


def _index_gated_rules(rules: Sequence[Rule]) -> dict[tuple[str, int], Rule]:
    return {(rule.host, rule.port): rule for rule in rules if rule.preset in ECOSYSTEM_BY_PRESET}


def _is_plain_read(rule: Rule) -> bool:
    allows_get = rule.methods is None or "GET" in rule.methods
    return allows_get and not rule.preset and rule.handling in ("https", "http")


def _overlaps_registry(rule: Rule, gated: Rule) -> bool:
    index = PathIndex[bool]()
    index.add(read_path(f"{(gated.base_path or '').rstrip('/')}/**")[0], True)
    globs = (read_path(glob)[0] for glob in rule.paths or ("/**",))
    return any(any(index.overlapping(glob, lambda _: None)) for glob in globs)


def find_overlap_notes(rules: Sequence[Rule]) -> Iterator[str]:
    """Describe each plain rule that allows reads among the paths of a package gate."""
    gated_rules = _index_gated_rules(rules).values()
    for rule in filter(_is_plain_read, rules):
        for gated in gated_rules:
            shares_host = rule.host in covering(gated.host) or gated.host in covering(rule.host)
            if shares_host and rule.port == gated.port and _overlaps_registry(rule, gated):
                yield (
                    f"{rule.origin}: on {gated.host} this rule allows paths that the gate at "
                    f"{gated.origin} refuses; only recognized package files are still gated"
                )
