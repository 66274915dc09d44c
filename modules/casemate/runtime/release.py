"""What the operator has published to a host."""

import contextlib
import hashlib
import json
import logging
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from casemate.base.kernels import DEBIAN
from casemate.crypto.apikeys import ApiKey
from casemate.policy.compiled import Profile, Tenant

log = logging.getLogger(__name__)


class Artifact(BaseModel, frozen=True):
    path: Path
    sha256: str


class Origin(BaseModel, frozen=True):
    """Who published it, and from what. A local host's has no serial."""

    author: str = "unknown"
    commit: str | None = None
    serial: int | None = None


class KernelUpload(BaseModel, frozen=True):
    version: str
    time: int
    # Whether its changelog names a CVE.
    fixes: bool


class Release(BaseModel, frozen=True, extra="forbid"):
    tenant: Tenant
    # By credential name, as `casemate.crypto.sealing.seal` gives them.
    secrets: dict[str, str] = {}
    secret_authors: dict[str, str] = {}
    # "agent", and the kernels' images and "root-NAME" for each that a profile uses.
    images: dict[str, Artifact] = {}
    # For each kernel, Debian's uploads of its branch, from the one that it has backwards.
    kernel_uploads: list[KernelUpload] = []
    debian_kernel_uploads: list[KernelUpload] = []
    # The minimal kernel is not built. An emulated host boots Debian's instead, and no other may.
    substitute_kernel: bool = False
    # By the SHA-256 of the key.
    api_keys: dict[str, ApiKey] = {}
    origin: Origin = Origin()

    def select_kernel(self, profile: Profile) -> str:
        """The name of the kernel that `profile` boots."""
        return DEBIAN if self.substitute_kernel else profile.kernel

    def get_substitute(self, isolation: str) -> str | None:
        """The kernel that a host with `isolation` boots in place of the minimal one, if any."""
        return DEBIAN if self.substitute_kernel and isolation == "emulated" else None

    def get_uploads(self, kernel_name: str) -> list[KernelUpload]:
        return self.debian_kernel_uploads if kernel_name == DEBIAN else self.kernel_uploads

    def with_drill(self, drill: "Release") -> "Release":
        """It keeps its digest, since it means the same for every other sandbox."""
        ours, theirs = self.tenant.upstream, drill.tenant.upstream
        proxy = ours.proxy and ours.proxy.model_copy(
            update={"bypass": (*ours.proxy.bypass, *theirs.addresses)}
        )
        roots = (ours.ca or "") + (theirs.ca or "")
        upstream = {"addresses": ours.addresses | theirs.addresses, "ca": roots, "proxy": proxy}
        marks = self.tenant.production
        hosts = (*marks.hosts, *drill.tenant.production.hosts)
        tenant = {
            "production": marks.model_copy(update={"hosts": hosts}),
            "digest": self.tenant.digest,
            "profiles": self.tenant.profiles | drill.tenant.profiles,
            "credentials": self.tenant.credentials | drill.tenant.credentials,
            "workspaces": self.tenant.workspaces | drill.tenant.workspaces,
            "upstream": ours.model_copy(update=upstream),
        }
        parts = {
            "tenant": self.tenant.model_copy(update=tenant),
            "secrets": self.secrets | drill.secrets,
            "api_keys": self.api_keys | drill.api_keys,
        }
        return self.model_copy(update=parts)


class InForce(BaseModel, frozen=True):
    """The API keys and secrets of a tenant's newest release. An older one loses all others."""

    serial: int
    keys: frozenset[str]
    secrets: frozenset[str]
    # In a host's own copy, the serial that the host had.
    over: int = 0

    @classmethod
    def of(cls, release: Release) -> "InForce":
        keys = frozenset(map(_fingerprint, release.api_keys.values()))
        return cls(serial=release.origin.serial or 0, keys=keys, secrets=frozenset(release.secrets))

    def narrow(self, release: Release) -> Release:
        if self.serial <= (release.origin.serial or 0):
            return release
        keys = {at: key for at, key in release.api_keys.items() if _fingerprint(key) in self.keys}
        secrets = {name: sealed for name, sealed in release.secrets.items() if name in self.secrets}
        return release.model_copy(update={"api_keys": keys, "secrets": secrets})


def _fingerprint(key: ApiKey) -> str:
    grant = [key.sha256, key.profiles, key.expires and key.expires.timestamp()]
    return hashlib.sha256(json.dumps(grant).encode()).hexdigest()[:24]


def in_force_file(release: Path) -> Path:
    return release.with_name("in-force.json")


def drill_file(release: Path) -> Path:
    """What a drill adds to the release while it runs. Only root can write there."""
    return release.with_name("drill.json")


class LiveRelease:
    """The release as it is now. The file is replaced whole, so one `stat` shows a change."""

    def __init__(self, path: Path, *, overlays: bool = True) -> None:
        self._path = path
        self._drill = str(drill_file(path)) if overlays else ""
        self._in_force = str(in_force_file(path)) if overlays else ""
        self._stamp = self._read_stamp()
        self._release = self._load()

    def _read_stamp(self) -> list[tuple[int, int]]:
        found = [self._path.stat()]
        for overlay in (self._drill, self._in_force):
            if os.access(overlay, os.F_OK):
                with contextlib.suppress(FileNotFoundError):
                    found.append(Path(overlay).stat())
        return [(status.st_ino, status.st_mtime_ns) for status in found]

    def _load(self) -> Release:
        release = Release.model_validate_json(self._path.read_bytes())
        if os.access(self._in_force, os.F_OK):
            with contextlib.suppress(FileNotFoundError):
                in_force = InForce.model_validate_json(Path(self._in_force).read_bytes())
                release = in_force.narrow(release)
        # What a drill leaves behind must never hold up a release.
        with contextlib.suppress(OSError, ValidationError):
            drill = Release.model_validate_json(Path(self._drill).read_bytes())
            if not any(key.expired for key in drill.api_keys.values()):
                return release.with_drill(drill)
        return release

    def get(self) -> Release:
        """The same object until the release changes, so `is` tells a cache when to drop."""
        try:
            if (stamp := self._read_stamp()) != self._stamp:
                self._stamp = stamp
                self._release = self._load()
        except (OSError, ValidationError):
            log.exception("the new release does not load; keeping the last one")
        return self._release
