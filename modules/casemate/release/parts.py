"""Makes the parts of a release. The same inputs give the same bytes on any machine."""

import contextlib
import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import casemate
from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.home import cache_dir, private_dir
from casemate.image.tools import Progress, build_command

PACKAGE = Path(casemate.__file__).parent
LOCK = Path(__file__).with_name("host.lock")
# Debian 13's Python, and each tag that its glibc 2.41 can run: pip does not infer the older ones.
PYTHON = "3.13"
PLATFORMS = (*(f"manylinux_2_{minor}_x86_64" for minor in range(41, 4, -1)), "manylinux2014_x86_64")
KEEP_SECONDS = 30 * 86400


def archive(files: Mapping[str, bytes]) -> bytes:
    """A zip file with no dates, and no compression, whose output differs between zlibs."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as opened:
        for name in sorted(files):
            opened.writestr(zipfile.ZipInfo(name), files[name])
    return buffer.getvalue()


def software() -> bytes:
    """This installation of Casemate, the same from a checkout as from a wheel."""
    metadata = f"Metadata-Version: 2.1\nName: casemate\nVersion: {version('casemate')}\n"
    files = {f"casemate-{version('casemate')}.dist-info/METADATA": metadata.encode()}
    for path in PACKAGE.rglob("*"):
        name = path.relative_to(PACKAGE.parent)
        litter = any(s == "__pycache__" or s[0] in ".#" or s[-1] == "~" for s in name.parts)
        if path.is_file() and not litter and not name.is_relative_to("casemate/image/flake"):
            files[name.as_posix()] = path.read_bytes()
    return archive(files)


def libraries(progress: Progress) -> Path:
    """An archive of the locked wheels, which are downloaded once."""
    path = cache_dir() / "wheels" / f"{hashlib.sha256(LOCK.read_bytes()).hexdigest()[:32]}.zip"
    if not _as_locked(path):
        progress("downloading the hosts' Python libraries")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            wheels = download(LOCK, Path(directory))
            write_atomic(path, archive({wheel.name: wheel.read_bytes() for wheel in wheels}))
    return path


def _as_locked(path: Path) -> bool:
    """Others may share the cache, and what comes out of it is signed."""
    try:
        with zipfile.ZipFile(path) as wheels:
            found = [hashlib.sha256(wheels.read(each)).hexdigest() for each in wheels.infolist()]
    except (FileNotFoundError, zipfile.BadZipFile):
        return False
    return sorted(found) == sorted(re.findall(r"sha256:(\w+)", LOCK.read_text()))


def download(lock: Path, directory: Path, python_version: str = PYTHON) -> list[Path]:
    """Fetch a lock's wheels for a host, from wherever pip's own settings say."""
    options = ["--require-hashes", "--no-deps", "--only-binary=:all:", "--implementation=cp"]
    options += [f"--python-version={python_version}", *(f"--platform={tag}" for tag in PLATFORMS)]
    arguments = "-Pm", "pip", "download", "-q", *options
    done = subprocess.run(
        build_command(sys.executable, *arguments, "-r", lock, "-d", directory),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise CasemateError(f"pip could not download the hosts' libraries:\n{done.stderr.strip()}")
    return sorted(directory.glob("*.whl"))


def store(data: bytes) -> Path:
    """A file that holds `data`, named by its digest."""
    path = private_dir("parts") / hashlib.sha256(data).hexdigest()
    if path.exists() and path.read_bytes() == data:
        os.utime(path)
    else:
        write_atomic(path, data)
    return path


def forget_unused() -> None:
    for path in private_dir("parts").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                path.unlink()
