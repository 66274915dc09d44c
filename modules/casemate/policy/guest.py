"""What a profile sets inside its guests. Nothing here is secret, and nothing here enforces."""

from dataclasses import dataclass

from casemate.policy.compiled import Tenant
from casemate.policy.packages import get_registry_url
from casemate.policy.placeholders import build_placeholders
from casemate.policy.registries import ECOSYSTEMS

APT_SOURCE = """\
Types: deb
URIs: {url}
Suites: trixie
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
"""


@dataclass(frozen=True)
class GuestSettings:
    env: dict[str, str]
    files: dict[str, str]


def guest_settings(tenant: Tenant, profile_name: str) -> GuestSettings:
    profile = tenant.profile(profile_name)
    rules = profile.egress
    credentials = [tenant.credentials[rule.credential] for rule in rules if rule.credential]
    env, files = build_placeholders(credentials)
    for ecosystem in ECOSYSTEMS:
        if urls := sorted({get_registry_url(r) for r in rules if r.preset == ecosystem.preset}):
            registry_env, registry_files = ecosystem.build_guest_config(urls)
            env |= registry_env
            files |= registry_files
    if databases := [rule for rule in rules if rule.template]:
        first = min(databases, key=lambda rule: rule.endpoint)
        env |= {"PGHOST": first.host, "PGPORT": str(first.port), "PGUSER": "sandbox"}
        env["PGDATABASE"] = name = first.template or ""
        env["DATABASE_URL"] = f"postgresql://sandbox@{first.host}:{first.port}/{name}"
    if mirrors := sorted({get_registry_url(rule) for rule in rules if rule.preset == "apt-mirror"}):
        stanzas = (APT_SOURCE.format(url=url) for url in mirrors)
        files["/etc/apt/sources.list.d/casemate.sources"] = "\n".join(stanzas)
    return GuestSettings(tenant.image_env.get(profile.image, {}) | env, files)
