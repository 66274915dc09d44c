"""The package ecosystems. Each module implements `base.Ecosystem` for one registry protocol."""

from casemate.policy.registries.base import Ecosystem
from casemate.policy.registries.cargo import Cargo
from casemate.policy.registries.go import Go
from casemate.policy.registries.huggingface import HuggingFace
from casemate.policy.registries.npm import Npm
from casemate.policy.registries.oci import Oci
from casemate.policy.registries.python import Python

ECOSYSTEMS: tuple[Ecosystem, ...] = (Python(), Npm(), Go(), Cargo(), HuggingFace(), Oci())
ECOSYSTEM_BY_PRESET: dict[str | None, Ecosystem] = {
    preset: ecosystem
    for ecosystem in ECOSYSTEMS
    for preset in (ecosystem.preset, ecosystem.files_preset, *ecosystem.service_presets)
}
