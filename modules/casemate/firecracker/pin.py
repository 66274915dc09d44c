"""The official release that Casemate installs: the shipped pin, or a deployment's later one."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic

Version = tuple[int, ...]

RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases"
# The oldest release that its maintainers still support.
MINIMUM = (1, 17, 0)
PROGRAMS = ("firecracker", "jailer")
# Relative to the policy directory.
LOCK_FILE = "locks/firecracker.lock"
VERSION_PATTERN = r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})"
SHA256_PATTERN = "[0-9a-f]{64}"


class InvalidLockError(CasemateError):
    REMEDY = "restore it, or delete it and run `casemate image update firecracker`"

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}; {self.REMEDY}")
        self.cause = cause


@dataclass(frozen=True)
class Pin:
    version: Version
    # Of the x86_64 release archive.
    sha256: str


SHIPPED = Pin((1, 18, 0), "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd")


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def get_archive_url(version: Version) -> str:
    tag = f"v{format_version(version)}"
    return f"{RELEASES_URL}/download/{tag}/firecracker-{tag}-x86_64.tgz"


def read_effective_pin(policy_directory: Path | None) -> Pin:
    """Return the later of the two pins, so that upgrading Casemate never keeps an older one."""
    if policy_directory is None or not (policy_directory / LOCK_FILE).exists():
        return SHIPPED
    locked = _read_lock(policy_directory / LOCK_FILE)
    return locked if locked.version > SHIPPED.version else SHIPPED


def _read_lock(path: Path) -> Pin:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InvalidLockError(path, f"it cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError):
        content = None
    match content:
        case {"format": 1, "version": str(version), "sha256": str(sha256)}:
            parsed = re.fullmatch(VERSION_PATTERN, version)
            if parsed and re.fullmatch(SHA256_PATTERN, sha256):
                return Pin(tuple(map(int, parsed.groups())), sha256)
    raise InvalidLockError(path, "it is corrupt, or from a later release of Casemate")


def write_lock(policy_directory: Path, pin: Pin) -> None:
    content = {"format": 1, "version": format_version(pin.version), "sha256": pin.sha256}
    path = policy_directory / LOCK_FILE
    path.parent.mkdir(exist_ok=True)
    write_atomic(path, json.dumps(content, indent=1).encode() + b"\n")
