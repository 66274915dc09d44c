"""A tenant's policy as hosts receive it: complete in itself, and stored as JSON."""

import hashlib
import json
from functools import cached_property
from typing import Annotated

from pydantic import Field

from casemate.base.errors import CasemateError
from casemate.base.kernels import MINIMAL
from casemate.policy.credentials import Credential
from casemate.policy.egress import Rule
from casemate.policy.issuers import split_url
from casemate.policy.org import TENANT_NAME, Guardrails
from casemate.policy.problems import show, suggest
from casemate.policy.tenant import Limits, Profile, TenantFile, Upstream

__all__ = ["Credential", "Guardrails", "Limits", "Profile", "Rule", "Tenant", "Upstream"]


class Tenant(TenantFile):
    name: Annotated[str, TENANT_NAME]
    guardrails: Guardrails
    # The ENV of each declared image, which is known once it is built.
    image_env: dict[str, dict[str, str]] = Field({})

    @cached_property
    def digest(self) -> str:
        """Names what the policy means. Spelling, order and line numbers do not change it."""
        content = self.model_dump(
            mode="json", exclude_defaults=True, exclude={"profiles": {"__all__": {"egress"}}}
        )
        content.pop("image_env", None)
        for name, profile in self.profiles.items():
            content["profiles"][name]["egress"] = sorted({rule.meaning for rule in profile.egress})
        return "sha256:" + hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @property
    def kernels(self) -> set[str]:
        """The names of the kernels that its profiles declare."""
        return {profile.kernel for profile in self.profiles.values()} or {MINIMAL}

    def profile_name(self, template: str) -> str:
        """The profile that has this alias. Any other name stands for itself."""
        return next((name for name, p in self.profiles.items() if template in p.aliases), template)

    def profile(self, name: str) -> Profile:
        if name not in self.profiles:
            hint = suggest(name, self.profiles)
            raise CasemateError(f"tenant {self.name} has no profile {show(name)}; {hint}")
        return self.profiles[name]

    def destinations(self) -> list[Rule]:
        """All that the broker may dial: each profile's rules, and those that it needs itself."""
        rules = [rule for profile in self.profiles.values() for rule in profile.egress]
        proxy = self.upstream.proxy
        own = [(proxy.host, proxy.port, proxy.networks)] if proxy else []
        if self.alerts:
            own.append((*split_url(self.alerts.webhook)[:2], self.alerts.networks))
        for credential in self.credentials.values():
            if issuer := credential.issuer:
                own.append((issuer.host, issuer.port, credential.issuer_networks))
        file = f"tenants/{self.name}.yaml"
        return rules + [
            Rule.model_construct(host=host, port=port, networks=networks, file=file, line=1)
            for host, port, networks in own
        ]
