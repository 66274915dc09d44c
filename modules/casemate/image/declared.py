"""An image that a tenant declares, as a flake that builds it alone."""

import io
import json
import tarfile
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from casemate.firecracker import pin
from casemate.image.recipe import DECLARED, PACKAGE, PACKAGE_IN_FLAKE, Recipe, flake_dir, read_files
from casemate.policy.compiled import Tenant
from casemate.policy.images import Image
from casemate.policy.problems import Invalid, PolicyError, Problem

if TYPE_CHECKING:
    from casemate.image.locks import ImageLock


@dataclass(frozen=True)
class Declared:
    folder: Path
    tenant: str
    name: str
    image: Image

    @property
    def title(self) -> str:
        return f"{self.tenant}/{self.name}"

    @property
    def output(self) -> str:
        """Its name in Nix and in the cache. No tenant's or shipped image's name has a `_`."""
        return f"root-{self.tenant}_{self.name}"

    @property
    def lock(self) -> "ImageLock | None":
        if not self.image.packages:
            return None
        from casemate.image.locks import declared_lock

        return declared_lock(self.folder, self.tenant, self.name, self.image)

    def pins(self) -> bytes | None:
        """Raises `PolicyError` if they are missing or stale."""
        return lock.pins() if (lock := self.lock) else None

    def recipe(self) -> Recipe:
        """All that decides the image. Of an OCI image that is the digest, so nothing is fetched."""
        shipped = Recipe.read(self.folder).files
        files = {p: d for p, d in shipped.items() if not p.startswith(PACKAGE_IN_FLAKE)}
        files |= read_files(flake_dir(), f"{DECLARED}**/*")
        files["flake.nix"] = files.pop(f"{DECLARED}flake.nix")
        files["nix/locks/assembly.json"] = files.pop(f"{DECLARED}locks/assembly.json")
        for path, data in read_files(PACKAGE, "image/assembly/*.py").items():
            files[f"declared/program/casemate/{path}"] = data
        if pins := self.pins():
            files[f"nix/locks/root-{self.image.extends}.json"] = pins
        files["declared/files.tar"] = self._files()
        files["declared/digest"] = (self.image.oci or "").rpartition("@")[2].encode()
        return self._specified(Recipe(files), [], {})

    def fetch(self, recipe: Recipe, scratch: Path) -> tuple[Recipe, list[Path]]:
        """The recipe made ready to build, and the layers that the store has to hold for it."""
        if not self.image.oci:
            return recipe, []
        from casemate.image import oci

        where, _, digest = self.image.oci.rpartition("@")
        if self.image.local:
            fetched = oci.read_local(self.folder / where, digest, scratch)
        else:
            fetched = oci.pull(where, digest, scratch)
        return self._specified(recipe, fetched.layers, fetched.env), fetched.layers

    def _specified(self, recipe: Recipe, layers: list[Path], env: dict[str, str]) -> Recipe:
        common = tomllib.loads(recipe.files["nix/root-files.toml"].decode())
        spec = {
            "name": self.output,
            "extends": self.image.extends,
            "layers": [layer.name.removeprefix("layer-") for layer in layers],
            "env": env,
            "sudoers": common["/etc/sudoers.d/user"],
        }
        made = {"declared/spec.json": spec, "declared/env.json": env}
        return Recipe(recipe.files | {path: json.dumps(v).encode() for path, v in made.items()})

    def _files(self) -> bytes:
        """Like git, this keeps a file's content and whether it is executable, and no more."""
        try:
            sources = self.image.sources(self.folder)
        except Invalid as error:
            file = f"tenants/{self.tenant}.yaml"
            raise PolicyError([Problem(file, 1, error.cause, error.remedy)]) from None
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for destination, path in sources.items():
                data = path.read_bytes()
                info = tarfile.TarInfo(destination.lstrip("/"))
                info.size, info.mode = len(data), 0o755 if path.stat().st_mode & 0o100 else 0o644
                archive.addfile(info, io.BytesIO(data))
        return buffer.getvalue()


def declared_by(folder: Path, tenant: Tenant) -> Iterator[Declared]:
    return (Declared(folder, tenant.name, name, image) for name, image in tenant.images.items())


def check_locks(folder: Path, tenants: list[Tenant]) -> None:
    """Raises `PolicyError` with every lock that is missing or stale."""
    problems = []
    reads: list[Callable[[], object]] = [partial(Recipe.read, folder)]
    for read in reads + [each.pins for tenant in tenants for each in declared_by(folder, tenant)]:
        try:
            read()
        except PolicyError as error:
            problems += error.problems
    try:
        pin.read_effective_pin(folder)
    except pin.InvalidLockError as error:
        problems.append(Problem(pin.LOCK_FILE, 1, error.cause, error.REMEDY))
    if problems:
        raise PolicyError(problems)
