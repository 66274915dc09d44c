"""Fetches an OCI image's layers and checks them against its digest. It opens none of them."""

import hashlib
import json
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated

from pydantic import BaseModel, Field, ValidationError

from casemate.base.errors import CasemateError
from casemate.image.tools import run_raw

MAX_DOCUMENT = 4 * 2**20
MAX_LAYERS = 256
MAX_BYTES = 16 * 2**30
MAX_ENV = 64 * 2**10
# An index of indexes is what `docker save` writes.
MAX_DEPTH = 3
# These describe the container's own user, or would hide the broker's CA from programs.
OURS = {"HOME", "USER", "LOGNAME", "HOSTNAME"}
OURS |= {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT"}
SKOPEO = ("skopeo", "--command-timeout=2h")


class Platform(BaseModel):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(BaseModel):
    digest: Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
    size: Annotated[int, Field(ge=0)]
    platform: Platform | None = None
    urls: list[str] = []


class Manifest(BaseModel):
    """Or an index, which has `manifests` alone."""

    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], Field(max_length=MAX_LAYERS)] = []


class Settings(BaseModel):
    Env: list[str] | None = None


class Config(Platform):
    config: Settings | None = None


@dataclass(frozen=True)
class Fetched:
    # Lowest first. Each file is named `layer-SHA256`.
    layers: list[Path]
    env: dict[str, str]


def pull(repository: str, digest: str, scratch: Path) -> Fetched:
    """From a registry, with the logins, mirrors and trust policy that skopeo has here."""

    def read(digest: str) -> bytes:
        return run_raw(*SKOPEO, "inspect", "--raw", f"docker://{repository}@{digest}")

    digest, manifest = _choose(digest, read)
    copy = scratch / "copy"
    options = ("--quiet", "--preserve-digests", "--retry-times=3")
    run_raw(*SKOPEO, "copy", *options, f"docker://{repository}@{digest}", f"dir:{copy}")
    return _collect(manifest, lambda d: (copy / d.removeprefix("sha256:")).open("rb"), scratch)


def read_local(path: Path, digest: str, scratch: Path) -> Fetched:
    """From an OCI layout: a directory, or a tar archive of one."""
    try:
        with _layout(path) as open_file:

            def blob(wanted: str) -> IO[bytes]:
                try:
                    return open_file(f"blobs/{wanted.replace(':', '/')}")
                except FileNotFoundError:
                    with open_file("index.json") as file:
                        index = _parse(Manifest, file.read(MAX_DOCUMENT))
                    known = ", ".join(each.digest for each in index.manifests[:10])
                    raise CasemateError(f"{path} lacks {wanted}; it lists {known}") from None

            def read(digest: str) -> bytes:
                with blob(digest) as file:
                    return file.read(MAX_DOCUMENT)

            return _collect(_choose(digest, read)[1], blob, scratch)
    except (FileNotFoundError, tarfile.TarError, EOFError) as error:
        cause = "does not exist" if not path.exists() else "is not a whole OCI layout or archive"
        raise CasemateError(f"{path} {cause}; `skopeo copy FROM oci:DIR` writes one") from error


@contextmanager
def _layout(path: Path) -> Iterator[Callable[[str], IO[bytes]]]:
    def in_directory(name: str) -> IO[bytes]:
        if not (path / name).is_file():
            raise FileNotFoundError(name)
        return (path / name).open("rb")

    def in_archive(name: str) -> IO[bytes]:
        if name not in members or not (file := archive.extractfile(members[name])):
            raise FileNotFoundError(name)
        return file

    if path.is_dir():
        yield in_directory
        return
    with tarfile.open(path) as archive:
        members = {member.name.removeprefix("./"): member for member in archive if member.isreg()}
        yield in_archive


def _choose(digest: str, read: Callable[[str], bytes]) -> tuple[str, Manifest]:
    """The manifest for a guest's platform, at or under `digest`."""
    for _ in range(MAX_DEPTH):
        data = read(digest)
        _require_digest(digest, hashlib.sha256(data).hexdigest())
        manifest = _parse(Manifest, data)
        if manifest.config:
            blobs = [manifest.config, *manifest.layers]
            if any(blob.urls for blob in blobs):
                raise CasemateError("it has foreign layers, which come from URLs of its choosing")
            if manifest.config.size > MAX_DOCUMENT or sum(b.size for b in blobs) > MAX_BYTES:
                raise CasemateError(f"it is over {MAX_BYTES >> 30} GiB, or its config is too large")
            return digest, manifest
        if not manifest.manifests:
            raise CasemateError(f"{digest} is no manifest or index; an image's ID will not do")
        offered = {str(m.platform or "linux/amd64"): m.digest for m in reversed(manifest.manifests)}
        if "linux/amd64" not in offered:
            raise CasemateError(f"it is for {', '.join(sorted(offered))}, and not linux/amd64")
        digest = offered["linux/amd64"]
    raise CasemateError(f"its indexes nest over {MAX_DEPTH} deep")


def _collect(manifest: Manifest, open_blob: Callable[[str], IO[bytes]], scratch: Path) -> Fetched:
    def copy(blob: Descriptor) -> Path:
        target = scratch / blob.digest.replace("sha256:", "layer-")
        found, left = hashlib.sha256(), blob.size
        with open_blob(blob.digest) as source, target.open("wb") as file:
            while chunk := source.read(min(left, 2**20)):
                found.update(chunk)
                left -= file.write(chunk)
        _require_digest(blob.digest, found.hexdigest())
        return target

    assert manifest.config is not None
    config = _parse(Config, copy(manifest.config).read_bytes())
    if str(config) != "linux/amd64":
        raise CasemateError(f"it is for {config}, and not linux/amd64")
    lines = (config.config and config.config.Env) or []
    if len(json.dumps(lines)) > MAX_ENV or not all(
        re.fullmatch("[^=\0]+=[^\0]*", v) for v in lines
    ):
        raise CasemateError(f"its ENV is over {MAX_ENV >> 10} KiB, or is not all NAME=VALUE")
    env = {name: value for name, _, value in (v.partition("=") for v in lines) if name not in OURS}
    return Fetched([copy(layer) for layer in manifest.layers], env)


def _require_digest(wanted: str, found: str) -> None:
    if wanted != f"sha256:{found}":
        raise CasemateError(f"what was given for {wanted} has another digest, sha256:{found}")


def _parse[M: BaseModel](model: type[M], data: bytes) -> M:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CasemateError(
            f"its {model.__name__.lower()} is invalid: {place} {first['msg']}"
        ) from None
