"""Hands a tenant's policy, secrets and images to its local host. It needs no root."""

import getpass
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from casemate.base import operator
from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.home import private_dir
from casemate.base.kernels import DEBIAN, MINIMAL
from casemate.crypto import apikeys
from casemate.crypto.secrets import SecretStore
from casemate.image import changelog
from casemate.local.files import LocalLayout, Settings
from casemate.local.hosts import exclusive
from casemate.local.sources import sources_digest
from casemate.policy.compiled import Tenant
from casemate.runtime.release import Artifact, Origin, Release


def publish(
    policies: Path,
    tenant: Tenant,
    images: Mapping[str, Artifact],
    *,
    substitute_kernel: bool = False,
) -> LocalLayout:
    private_dir("hosts")
    layout = LocalLayout.of(tenant.name)
    for directory, mode in (
        (layout.root, 0o755),
        (layout.config.parent, 0o755),
        (layout.operator, 0o700),
    ):
        directory.mkdir(exist_ok=True)
        directory.chmod(mode)
    last = layout.settings()
    settings = Settings(
        api_key=last.api_key if last else apikeys.generate(),
        policies=str(policies.resolve()),
        digest=tenant.digest,
        sources=sources_digest(policies, tenant.name) or "",
        lifetimes={name: profile.lifetime for name, profile in tenant.profiles.items()},
    )
    release = Release(
        tenant=tenant,
        images=dict(images),
        kernel_uploads=changelog.read_history(images, MINIMAL),
        debian_kernel_uploads=changelog.read_history(images, DEBIAN),
        substitute_kernel=substitute_kernel,
    )
    _write(layout, settings, release.model_dump(mode="json"))
    layout.save(settings)
    return layout


def republish(policies: Path, tenant: str) -> bool:
    """Give a running host its new secrets and API keys, and leave its policy as it is."""
    layout = LocalLayout.of(tenant)
    # Not `running`: the services serve on after their keeper has died.
    if not layout.run.exists():
        return False
    with exclusive():
        settings = layout.settings()
        if not settings or Path(settings.policies) != policies.resolve():
            return False
        # Not through `Release`: services that predate an upgrade would refuse its new fields.
        _write(layout, settings, json.loads(layout.release.read_bytes()))
    return True


def _write(layout: LocalLayout, settings: Settings, release: dict[str, Any]) -> None:
    policies = Path(settings.policies)
    store = SecretStore(policies, layout.tenant)
    if (key := store.private_key_path) and key.exists():
        write_atomic(layout.key_handover, key.read_bytes(), 0o600)
        deadline = time.monotonic() + 10
        while layout.running() and layout.key_handover.exists():
            if time.monotonic() > deadline:
                raise CasemateError(f"the host did not take the key; see {layout.output('keeper')}")
            time.sleep(0.02)
    own = apikeys.ApiKey(name=f"local:{getpass.getuser()}", sha256=apikeys.digest(settings.api_key))
    keys = {**apikeys.KeyStore(policies, layout.tenant).keys(), own.sha256: own}
    origin = Origin(author=operator.operator(policies), commit=operator.commit(policies))
    updates = {
        "secrets": store.sealed(),
        "secret_authors": store.authors(),
        "api_keys": keys,
        "origin": origin,
    }
    write_atomic(layout.release, to_json(release | updates))
