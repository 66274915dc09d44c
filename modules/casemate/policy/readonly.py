"""What a sandbox may still do when its profile is read-only, or its tenant is frozen."""

from urllib.parse import parse_qsl

from casemate.policy import github, providers
from casemate.policy.credentials import Credential

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


def cause(name: str, *, read_only: bool, frozen: bool) -> str | None:
    """For the profile TENANT/PROFILE: why it is read-only, if it is."""
    if frozen:
        return f"an operator has frozen {name.partition('/')[0]}"
    return f"{name} is read-only" if read_only else None


def reads(credential: Credential | None, host: str, method: str, target: str) -> bool:
    """Only a preset knows which of its POSTs change nothing."""
    if method in SAFE_METHODS:
        return not (credential and credential.aws and _orders_aws(target))
    if method != "POST" or credential is None:
        return False
    if credential.preset == "github":
        return github.is_read_request(host, method, target)
    return credential.metered and providers.is_model_query(credential, target)


def _orders_aws(target: str) -> bool:
    """EC2, IAM, RDS and others take any action by GET, and name it in the query."""
    pairs = parse_qsl(target.partition("?")[2].replace(";", "&"))
    actions = (value for name, value in pairs if name.lower() in ("action", "operation"))
    return not all(action.startswith(("Describe", "Get", "List")) for action in actions)
