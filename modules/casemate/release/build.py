"""Makes a tenant's release from its policy. It needs no root, and no Linux once images exist."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from casemate.base import operator
from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256, write_atomic
from casemate.base.kernels import DEBIAN, MINIMAL
from casemate.crypto.apikeys import KeyStore
from casemate.crypto.secrets import SecretStore
from casemate.image import changelog
from casemate.image.build import BuiltImage
from casemate.image.tenants import equip
from casemate.image.tools import Progress
from casemate.policy.compiled import Tenant
from casemate.policy.load import Policy
from casemate.release import installer, parts
from casemate.release.authority import sealed_authority
from casemate.release.keys import signing_key
from casemate.release.manifest import Manifest, Part, Target, newest
from casemate.runtime.release import Release


def installer_source() -> str:
    return Path(installer.__file__).read_text()


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    # By digest. Older parts, which a canary or a rollback names, are already published.
    parts: dict[str, Path]
    keys: tuple[str, ...]
    # The last manifest, when it says all that this one would.
    standing: bytes | None

    @property
    def changed(self) -> bool:
        return self.standing is None

    def signed(self) -> bytes:
        """What manifest.json holds. Only a change needs the private key."""
        return self.standing or self.manifest.sign(signing_key(self.keys))

    def write(self, directory: Path, without: Collection[str] = ()) -> None:
        """Make `directory` a release. The manifest comes last, so it never names a missing part."""
        signed = self.signed()
        (directory / "parts").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".") as scratch:
            for digest, path in self.parts.items():
                draft, final = Path(scratch, digest), directory / "parts" / digest
                if digest not in without and not (final.exists() and final.samefile(path)):
                    try:
                        os.link(path, draft)
                    except OSError:
                        shutil.copyfile(path, draft)
                    draft.replace(final)
        write_atomic(directory / "manifest.json", signed)


class Builder:
    """Makes what tenants share once. The keywords name parts that are at hand already."""

    def __init__(
        self,
        policies: Path,
        policy: Policy,
        progress: Progress,
        *,
        firecracker: Path | None = None,
        images: Mapping[str, BuiltImage] | None = None,
        libraries: Path | None = None,
        python: str = parts.PYTHON,
    ) -> None:
        self._policies, self._policy, self._progress = policies, policy, progress
        self._firecracker, self._libraries, self._python = firecracker, libraries, python
        self._images = dict(images or {})
        self._files: dict[str, Path] = {}

    def target(self, name: str) -> Target:
        """What the tenant's hosts should run, by the policy as it is now."""
        tenant = self._policy.tenant(name)
        tenant, built = equip(self._policies, tenant, self._progress, self._images)
        policy = self._part(parts.store(self._compile(tenant, built)))
        images = {installer.IMAGE + n: self._part(i.path, i.sha256) for n, i in built.items()}
        return Target(python=self._python, parts={**self._shared, "policy": policy, **images})

    def release(
        self,
        name: str,
        last: Iterable[bytes] = (),
        *,
        target: Target | None = None,
        hosts: Mapping[str, Target] | None = None,
    ) -> Bundle:
        """The release after `last`, which is every manifest found in the bucket or on the hosts.

        A rollback gives an older `target`. A canary keeps the last one, and names one of `hosts`.
        """
        if not (keys := self._policy.org.release_keys):
            raise CasemateError("org.yaml has no release_keys; run `casemate release init`")
        target, hosts = target or self.target(name), dict(sorted((hosts or {}).items()))
        named = {part.sha256 for each in (target, *hosts.values()) for part in each.parts.values()}
        files = {digest: self._files[digest] for digest in sorted(named) if digest in self._files}
        found = newest(last, name, keys)
        if not all(each.trusted for each in found):
            self._progress(f"no key in org.yaml signed the last release of {name}; replacing it")
        elif found and all(each.manifest == found[0].manifest for each in found):
            standing = found[0].manifest
            if (standing.target, standing.hosts) == (target, hosts):
                return Bundle(standing, files, keys, found[0].signed)
        serial = found[0].manifest.serial + 1 if found else 1
        author, commit = self._origin
        manifest = Manifest(
            tenant=name, serial=serial, author=author, commit=commit, target=target, hosts=hosts
        )
        return Bundle(manifest, files, keys, None)

    def _compile(self, tenant: Tenant, images: Mapping[str, BuiltImage]) -> bytes:
        store = SecretStore(self._policies, tenant.name)
        sealed = store.sealed()
        release = Release(
            tenant=tenant,
            secrets={name: sealed[name] for name in sealed if name in tenant.credentials},
            secret_authors=store.authors(),
            kernel_uploads=changelog.read_history(images, MINIMAL),
            debian_kernel_uploads=changelog.read_history(images, DEBIAN),
            api_keys=KeyStore(self._policies, tenant.name).keys(),
        )
        authority = sealed_authority(self._policies, tenant.name)
        content = {"release": release.model_dump(mode="json"), "authority": authority.model_dump()}
        return json.dumps({"v": 1, **content}).encode()

    @cached_property
    def _shared(self) -> dict[str, Part]:
        parts.forget_unused()
        directory = self._firecracker
        if directory is None:
            from casemate.firecracker.install import obtain

            directory = obtain(self._progress, self._policies)
        programs = {name: (directory / name).read_bytes() for name in ("firecracker", "jailer")}
        return {
            "libraries": self._part(self._libraries or parts.libraries(self._progress)),
            "software": self._part(parts.store(parts.software())),
            "firecracker": self._part(parts.store(parts.archive(programs))),
        }

    def _part(self, path: Path, digest: str | None = None) -> Part:
        part = Part(sha256=digest or file_sha256(path), size=path.stat().st_size)
        self._files[part.sha256] = path
        return part

    @cached_property
    def _origin(self) -> tuple[str, str | None]:
        return operator.operator(self._policies), operator.commit(self._policies)
