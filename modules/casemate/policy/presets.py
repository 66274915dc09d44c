"""What each rule preset stands for. A preset is a protocol; the operator names the host."""

from typing import Any

from casemate.policy.registries import ECOSYSTEM_BY_PRESET, ECOSYSTEMS

READ_ONLY = ("GET", "HEAD")
# The presets of registries, which take `packages`.
INDEX_PRESETS = tuple(ecosystem.preset for ecosystem in ECOSYSTEMS)
FILES_PRESETS = tuple(ecosystem.files_preset for ecosystem in ECOSYSTEMS)
_BASE_PATHS = {each.preset: each.base_path for each in ECOSYSTEMS} | {"apt-mirror": "/debian"}
RULE_PRESETS: dict[str, dict[str, Any]] = {
    preset: {"methods": READ_ONLY}
    | ({"base_path": _BASE_PATHS[preset]} if preset in _BASE_PATHS else {})
    for preset in (*filter(None, ECOSYSTEM_BY_PRESET), "apt-mirror")
}
