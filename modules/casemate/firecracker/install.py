"""Finds or installs Firecracker. Each result is a directory with `firecracker` and `jailer`."""

import hashlib
import http.client
import io
import os
import re
import shutil
import subprocess
import tarfile
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.home import cache_dir
from casemate.base.text import printable
from casemate.firecracker import pin
from casemate.firecracker.pin import Pin, Version, format_version

VARIABLE = "CASEMATE_FIRECRACKER"
# Of an archive, and of each program. The official ones are under 10 MiB.
MAX_BYTES = 128 << 20
TIMEOUT_SECONDS = 15
_MEMBER = re.compile(r"(?:.*/)?(firecracker|jailer)-v(\d+)\.(\d+)\.(\d+)-x86_64")


def obtain(progress: Callable[[str], None], policy_directory: Path | None) -> Path:
    """What a release carries: the site's own choice, or else the pinned release."""
    return _named() or download(progress, policy_directory)


def at_hand(policy_directory: Path | None = None) -> Path | None:
    """One that needs no download: the site's own choice, the pinned release, or PATH's."""
    if named := _named():
        return named
    if pinned := _find_cached(pin.read_effective_pin(policy_directory)):
        return pinned
    found = shutil.which("firecracker")
    return Path(found).parent if found else None


def from_local(path: Path) -> Path:
    """`path` is an official release's archive, or a directory that holds the two programs."""
    if path.is_dir():
        if missing := [name for name in pin.PROGRAMS if not (path / name).is_file()]:
            raise CasemateError(
                f"{path} has no file named {' or '.join(missing)}; name the release's .tgz, "
                "or a directory that holds `firecracker` and `jailer`"
            )
        return path.resolve()
    try:
        with path.open("rb") as file:
            archive = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CasemateError(f"cannot read {path}: {error.strerror}") from error
    return _unpack(archive, str(path))


def download(progress: Callable[[str], None], policy_directory: Path | None) -> Path:
    return download_pin(pin.read_effective_pin(policy_directory), progress)


def download_pin(release: Pin, progress: Callable[[str], None]) -> Path:
    if cached := _find_cached(release):
        return cached
    progress(f"downloading Firecracker {format_version(release.version)}")
    url = pin.get_archive_url(release.version)
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            archive = response.read(MAX_BYTES + 1)
    except (OSError, http.client.HTTPException) as error:
        raise CasemateError(
            f"cannot download {url}: {error}. Get it elsewhere, and name it in {VARIABLE}"
        ) from error
    if hashlib.sha256(archive).hexdigest() != release.sha256:
        raise CasemateError(f"{url} is not the pinned file: its SHA-256 is not {release.sha256}")
    directory = _unpack(archive, url)
    write_atomic(directory.with_suffix(".tgz"), archive)
    return directory


def _find_cached(release: Pin) -> Path | None:
    """The cache is not trusted: a release would sign whatever came from it."""
    path = _place(release.sha256).with_suffix(".tgz")
    archive = path.read_bytes() if path.exists() else b""
    is_intact = hashlib.sha256(archive).hexdigest() == release.sha256
    return _unpack(archive, str(path)) if is_intact else None


def version(directory: Path) -> Version:
    """Runs both programs, and refuses a pair that is too old or does not match."""
    firecracker, jailer = (_reported(directory / name) for name in pin.PROGRAMS)
    if firecracker != jailer:
        raise CasemateError(
            f"{directory} has Firecracker {format_version(firecracker)} but jailer "
            f"{format_version(jailer)}; take both from one release"
        )
    _require_recent(firecracker, str(directory))
    return firecracker


def _named() -> Path | None:
    return from_local(Path(os.environ[VARIABLE])) if os.environ.get(VARIABLE) else None


def _place(sha256: str) -> Path:
    return cache_dir() / "firecracker" / sha256


def _reported(program: Path) -> Version:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CasemateError(f"cannot run {program}: {error}") from error
    if found := re.match(rb"(?:Firecracker|Jailer) v(\d+)\.(\d+)\.(\d+)", done.stdout):
        return tuple(map(int, found.groups()))
    said = printable((done.stdout + done.stderr)[:200].decode(errors="replace").strip())
    raise CasemateError(f"{program} does not give its version; it said: {said}")


def _require_recent(version: Version, origin: str) -> None:
    if version < pin.MINIMUM:
        raise CasemateError(
            f"{origin} has Firecracker {format_version(version)}; "
            f"Casemate needs {format_version(pin.MINIMUM)} or later"
        )


def _programs(archive: bytes, origin: str) -> dict[str, bytes]:
    """Only the two files' contents are taken, so the archive chooses no path, link or mode."""
    programs = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            found = _MEMBER.fullmatch(member.name)
            if found and member.isfile() and member.size <= MAX_BYTES:
                _require_recent(tuple(map(int, found.groups()[1:])), origin)
                file = tar.extractfile(member)
                assert file
                programs[found[1]] = file.read()
        # gzip compares its checksum only at the very end.
        while tar.fileobj and tar.fileobj.read(1 << 20):
            pass
    if missing := [name for name in pin.PROGRAMS if name not in programs]:
        raise CasemateError(f"{origin} holds no {' or '.join(missing)} for x86_64")
    return programs


def _unpack(archive: bytes, origin: str) -> Path:
    if len(archive) > MAX_BYTES:
        raise CasemateError(f"{origin} is over {MAX_BYTES >> 20} MiB: no Firecracker release is")
    place = _place(hashlib.sha256(archive).hexdigest())
    try:
        programs = _programs(archive, origin)
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise CasemateError(f"{origin} is damaged, or is no release archive") from error
    place.mkdir(parents=True, exist_ok=True)
    for name, data in programs.items():
        if not (place / name).exists() or (place / name).read_bytes() != data:
            write_atomic(place / name, data, 0o755)
    return place
