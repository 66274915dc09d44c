"""What a credential may be used for, whatever the rules allow."""

import re

from casemate.policy import github, providers
from casemate.policy.credentials import Credential
from casemate.policy.issuers import GCP_ISSUER
from casemate.policy.paths import read_path

_MINTS = "could hand the sandbox a key or token of its own"
_GCP_MINTING = re.compile(
    rf"({GCP_ISSUER.partition('.')[0]}|iam|sts|oauth2)\.(.*\.)?googleapis\.com"
)


def refusal(
    credential: Credential,
    host: str,
    method: str,
    target: str,
    globs: tuple[str, ...],
    *,
    capped: bool,
) -> str | None:
    """Why the credential may not go with this request. `capped` is for `limits.spend`."""
    if credential.gcp and _GCP_MINTING.fullmatch(host):
        return f"{host} {_MINTS}"
    issuer = credential.issuer if credential.oauth2 else None
    if issuer and issuer.host == host and _normalize_path(target) == _normalize_path(issuer.target):
        return f"this route {_MINTS}"
    if credential.preset == "github":
        return github.find_refusal(credential, host, method, target)
    if credential.metered:
        return providers.find_refusal(credential, method, target, globs, capped=capped)
    return None


def _normalize_path(target: str) -> str:
    return "/".join(filter(None, read_path(target)[1])).lower()
