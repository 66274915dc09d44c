"""Valid settings that will not do what their author expects."""

from collections.abc import Iterator

from casemate.policy.compiled import Tenant
from casemate.policy.mcp import UNPINNED
from casemate.policy.package_checks import find_overlap_notes
from casemate.policy.providers import find_spend_notes


def notes(tenant: Tenant) -> Iterator[str]:
    for name, profile in tenant.profiles.items():
        yield from find_spend_notes(tenant, name)
        yield from find_overlap_notes(profile.egress)
        for rule in profile.egress:
            if rule.mcp and (loose := [t for t, pin in rule.mcp.tools.items() if pin == UNPINNED]):
                yield f"{rule.origin}: the server can change what it says of {', '.join(loose)}"
