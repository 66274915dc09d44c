"""Which package a request asks for, which gate applies, and whether its policy admits it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import commonpath
from typing import NamedTuple

from casemate.policy.egress import Packages, Rule, format_site_keys
from casemate.policy.paths import Segments, read_path
from casemate.policy.presets import INDEX_PRESETS
from casemate.policy.problems import Invalid
from casemate.policy.registries import ECOSYSTEM_BY_PRESET
from casemate.policy.registries.base import MAX_FILE_PATH_LENGTH, Ecosystem, Route, RouteKind
from casemate.policy.units import format_duration

# Where gates share a host, a file's name identifies its ecosystem best.
_KIND_RANKS = {RouteKind.FILE: 1, RouteKind.REDIRECT: -1}


@dataclass(frozen=True)
class Gate:
    # The registry's rule, which has the `packages` settings.
    index: Rule
    # The preset of the requested host. None for a foreign host: one that a plain rule allows.
    preset: str | None

    @property
    def ecosystem(self) -> Ecosystem:
        return ECOSYSTEM_BY_PRESET[self.index.preset]

    @property
    def base_path(self) -> str:
        return (self.index.base_path or "").rstrip("/")

    @property
    def label(self) -> str:
        """Identifies the registry within its profile."""
        has_siblings = self.ecosystem.allows_multiple_registries
        return self.ecosystem.preset + (f" {self.index.endpoint}" if has_siblings else "")

    def parse_target(self, target: str) -> Route | None:
        ecosystem = self.ecosystem
        if self.preset is None:
            return ecosystem.parse_foreign_path(_join_segments(read_path(target)[1]))
        path = ecosystem.read_path(target)
        if self.preset == ecosystem.preset:
            return ecosystem.parse_registry_path(path, self.base_path)
        if self.preset == ecosystem.files_preset:
            return ecosystem.parse_file_path(path) or Route(RouteKind.REDIRECT)
        return ecosystem.parse_service_path(path)


def _join_segments(segments: Segments) -> str:
    """Drop empty segments, as many servers do, so that extra slashes hide no file."""
    return "/" + "/".join(filter(None, segments))


def get_registry_url(rule: Rule) -> str:
    return f"{rule.endpoint}{(rule.base_path or '').rstrip('/')}/"


def get_settings(index: Rule) -> Packages:
    settings = index.packages or Packages()
    if ECOSYSTEM_BY_PRESET[index.preset].has_dates:
        return settings
    return settings.model_copy(update={"min_age": 0})


@dataclass(frozen=True)
class PackageRequest:
    gate: Gate
    kind: RouteKind
    name: str
    version: str | None
    # See `Route.is_generic`.
    is_generic: bool
    # The host has a second gate, to which the file might belong.
    is_ambiguous: bool = False

    @property
    def settings(self) -> Packages:
        return get_settings(self.gate.index)

    def _matches_any(self, patterns: Sequence[str], *, ignore_case: bool = False) -> bool:
        ecosystem = self.gate.ecosystem

        def normalize_name(name: str) -> str:
            return ecosystem.normalize_name(name.lower() if ignore_case else name)

        names = ecosystem.list_match_names(normalize_name(self.name))
        return any(fnmatchcase(name, normalize_name(each)) for each in patterns for name in names)

    def find_refusal(self) -> str | None:
        settings, origin = self.settings, self.gate.index.origin
        if not self.name:
            return None
        if self._matches_any(settings.deny, ignore_case=True):
            return f"the package {self.name} is in `packages.deny` at {origin}"
        if settings.allow is not None and not self._matches_any(settings.allow):
            return f"the package {self.name} is not in `packages.allow` at {origin}"
        return None

    def get_exempt_versions(self) -> set[str] | None:
        """Return the versions that may have any age, or None if all may."""
        settings, versions = self.settings, set()
        for entry in settings.exempt:
            pattern, version = [*re.split(r"==|(?<!^)@", entry, maxsplit=1), ""][:2]
            if self._matches_any([pattern]):
                versions.add(version)
        return None if "" in versions or not settings.min_age else versions

    def describe_withheld(self, version: str, *, has_date: bool) -> str:
        age = format_duration(self.settings.min_age)
        cause = f"is younger than {age}" if has_date else "has no release date in the index"
        scope = self.name.rpartition("/")[0] + "/*" if self.name.startswith("@") else self.name
        exemption = f"{self.name}{self.gate.ecosystem.version_separator}{version}"
        return (
            f'{self.name} {version} {cause}; to allow it, add "{exemption}" or "{scope}" to '
            f"`packages.exempt` at {self.gate.index.origin}"
        )

    def list_conditions(self) -> list[str]:
        """Describe the checks that only the broker can make, for `explain`."""
        index, conditions = self.gate.index, []
        if self.kind in (RouteKind.REDIRECT, RouteKind.XET_RECONSTRUCTION):
            return [f"it is served only if a response from {index.host} pointed the sandbox to it"]
        if self.gate.preset is None:
            conditions.append(f"the package gate at {index.origin} applies to this file too")
        if self.name and self.kind != RouteKind.METADATA and self.get_exempt_versions() is not None:
            age = format_duration(self.settings.min_age)
            conditions.append(f"releases younger than {age} are withheld")
        return conditions


def find_package(gates: Sequence[Gate], target: str) -> PackageRequest | None:
    """Return the request as the best-matching gate parses it, or None if no gate serves it."""
    if not gates:
        return None
    path = "/" + "/".join(read_path(target)[1])

    def compute_rank(request: PackageRequest) -> tuple[int, bool, int, bool, bool]:
        gate = request.gate
        is_refused = len(gates) > 1 and request.find_refusal() is not None
        shared_length = len(commonpath([path, gate.index.base_path or "/"]))
        # Other ecosystems' archives also parse as Python source distributions.
        is_specific = gate.ecosystem.name != "python"
        kind_rank = _KIND_RANKS.get(request.kind, 0)
        return kind_rank, not request.is_generic, shared_length, is_specific, is_refused

    requests = [
        PackageRequest(gate, *route, is_ambiguous=len(gates) > 1)
        for gate in gates
        if (route := gate.parse_target(target))
    ]
    return max(requests, key=compute_rank, default=None)


class Advice(NamedTuple):
    """The remedy for a denied request to a gated ecosystem, in place of a plain rule."""

    text: str
    # The preset that the host needs, or None if the tool should use the gated registry.
    preset: str | None


class ProfileGates:
    """The package gates of one profile."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        indexes = {rule.meaning: rule for rule in reversed(rules) if rule.preset in INDEX_PRESETS}
        self.foreign = tuple(Gate(indexes[meaning], None) for meaning in sorted(indexes))
        self._parsers = [(gate, gate.ecosystem.parse_foreign_path) for gate in self.foreign]

    def get_gate(self, rule: Rule) -> Gate | None:
        if rule.preset in INDEX_PRESETS:
            return Gate(rule, rule.preset)
        ecosystem = ECOSYSTEM_BY_PRESET.get(rule.preset)
        indexes = (gate.index for gate in self.foreign if gate.ecosystem is ecosystem)
        return next((Gate(index, rule.preset) for index in indexes), None)

    def match_foreign(self, segments: Segments) -> tuple[Gate, ...]:
        """Return the gates that recognize this path on a host without a preset."""
        path = _join_segments(segments)
        return tuple([gate for gate, parse_path in self._parsers if parse_path(path)])

    def covers_path(self, rules: Sequence[Rule], segments: Segments) -> bool:
        """Return whether a gate could apply to a GET of this path, which `rules` match."""
        return bool(
            self.foreign and (any(map(self.get_gate, rules)) or self.match_foreign(segments))
        )

    def has_hidden_file(self, segments: Segments, truncated_segments: Segments) -> bool:
        """Return whether the path names another package file once cut at an encoded ? or #."""
        path, truncated_path = _join_segments(segments), _join_segments(truncated_segments)
        return any(
            parse_path(truncated_path) not in (None, parse_path(path))
            for _, parse_path in self._parsers
        )

    def find_advice(self, scheme: str, host: str, port: int, target: str) -> Advice | None:
        try:
            segments = read_path(target)[1]
        except Invalid:
            return None
        path, file_gates = "/" + "/".join(segments), self.match_foreign(segments)
        for gate in file_gates or self.foreign:
            ecosystem, index = gate.ecosystem, gate.index
            if not (file_gates or ecosystem.metadata_pattern.search(path[-MAX_FILE_PATH_LENGTH:])):
                continue
            text = f"{ecosystem.description} come through the gate at {index.origin}, so "
            if file_gates and ecosystem.parse_file_path(path):
                preset = ecosystem.files_preset
            elif ecosystem.parse_service_path(path):
                preset = next(iter(ecosystem.service_presets))
            else:
                return Advice(f"{text}configure the tool to use {get_registry_url(index)}", None)
            keys = format_site_keys(scheme, host, port)
            return Advice(f"{text}`egress` would need {{{keys}, preset: {preset}}}", preset)
        return None
