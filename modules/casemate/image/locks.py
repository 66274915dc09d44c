"""Pins of Debian packages that are kept in the policy folder."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from debian.debian_support import version_compare
from pydantic import BaseModel, Field, ValidationError

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.image import resolve
from casemate.image.mirrors import Mirrors
from casemate.image.pins import Lock, Pin
from casemate.image.recipe import MOVED, flake_dir
from casemate.image.tools import Progress, ToolError
from casemate.policy.document import read_text
from casemate.policy.images import Image
from casemate.policy.problems import Invalid, PolicyError, Problem


class _Pin(BaseModel):
    # It becomes part of a URL, a file's name and a shell word.
    path: Annotated[str, Field(pattern=r"^pool(/[a-zA-Z0-9][a-zA-Z0-9_.+~-]*)+\.deb$")]
    version: str
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _File(BaseModel):
    format: Literal[1]
    snapshot: Annotated[str, Field(pattern="^[0-9]{8}T[0-9]{6}Z$")]
    # What was asked for, the shipped image's packages included.
    wanted: list[str]
    packages: dict[str, _Pin]


@dataclass(frozen=True)
class Move:
    # By package. A side that lacks it has None.
    pins: dict[str, tuple[Pin | None, Pin | None]]
    snapshot: str


class ImageLock:
    def __init__(self, folder: Path, file: str, title: str, wanted: Iterable[str]) -> None:
        self.file, self._path, self._title = file, folder / file, title
        self._wanted = sorted(set(wanted))

    def _stored(self) -> _File:
        if not self._path.exists():
            raise self._invalid(f"the packages of the image {self._title} are not pinned")
        try:
            return _File.model_validate_json(read_text(self._path))
        except (ValidationError, UnicodeDecodeError):
            raise self._invalid("the lock file is damaged, or from a later release") from None

    def _invalid(self, cause: str) -> Invalid:
        return Invalid(
            cause, f"run `casemate image update {self._title}`, and commit the lock file"
        )

    def read(self) -> Lock:
        """Raises `Invalid` unless the file pins what the policy now asks for."""
        file = self._stored()
        if changed := sorted(set(file.wanted) ^ set(self._wanted)):
            names = ", ".join(changed[:10])
            raise self._invalid(f"the lock is stale: it and {self._title} differ in {names}")
        return Lock.parse(file.model_dump_json().encode())

    def pins(self) -> bytes:
        """As the flake has them. Raises `PolicyError` if they are missing or stale."""
        try:
            return self.read().render()
        except Invalid as error:
            raise PolicyError([Problem(self.file, 1, error.cause, error.remedy)]) from None

    def move(self, index: resolve.Index) -> Move:
        """Pin the newest versions."""
        try:
            new = index.resolve(self._wanted, alone=self._title in resolve.WITHOUT_DEPENDENCIES)
        except ToolError as error:
            raise ToolError(f"the packages of {self._title} cannot be pinned: {error}") from None
        try:
            old = self.read().packages
        except Invalid:
            old = {}
        pairs = {n: (old.get(n), new.packages.get(n)) for n in sorted({*old, *new.packages})}
        if changed := {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}:
            self._refuse_older(changed)
            pins = {name: _Pin(**vars(pin)) for name, pin in new.packages.items()}
            file = _File(format=1, snapshot=new.snapshot, wanted=self._wanted, packages=pins)
            self._path.parent.mkdir(exist_ok=True)
            write_atomic(self._path, file.model_dump_json(indent=1).encode() + b"\n")
        return Move(changed, new.snapshot)

    def _refuse_older(self, changed: dict[str, tuple[Pin | None, Pin | None]]) -> None:
        """A mirror that lags would take fixes away."""
        for name, (old, new) in changed.items():
            if old and new and version_compare(new.version, old.version) < 0:
                raise CasemateError(
                    f"the mirror has {name} {new.version}, and {self._title} already has "
                    f"{old.version}; its pins stay. Use a mirror that is up to date"
                )


class ShippedLock(ImageLock):
    """Moves a kernel, the agent's disk or a shipped root ahead of Casemate's own pins."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, nix = name, flake_dir() / "nix"
        wanted = resolve.wanted_packages(nix)[name]
        super().__init__(folder, f"{MOVED}/{name}.lock", name.removeprefix("root-"), wanted)
        self._shipped = nix / f"locks/{name}.json"

    def read(self) -> Lock:
        """The later of the two, so that upgrading Casemate never leaves an image behind."""
        shipped = Lock.parse(self._shipped.read_bytes())
        if self._path.exists() and self._stored().snapshot > shipped.snapshot:
            return super().read()
        return shipped


def declared_lock(folder: Path, tenant: str, name: str, image: Image) -> ImageLock:
    shipped = resolve.wanted_packages(flake_dir() / "nix")[f"root-{image.extends}"]
    title = f"{tenant}/{name}"
    return ImageLock(folder, f"tenants/{tenant}.{name}.lock", title, [*shipped, *image.packages])


def update(locks: Iterable[ImageLock], progress: Progress) -> Iterator[tuple[str, Move]]:
    """Move each lock to Debian's newest versions, and give its file and what changed."""
    with tempfile.TemporaryDirectory() as scratch:
        progress("reading Debian's indexes")
        index = resolve.Index(Path(scratch), Mirrors(), resolve.KEYRING)
        for lock in locks:
            yield lock.file, lock.move(index)
