"""Moves a deployment's Firecracker pin to the latest official release."""

import http.client
import re
import urllib.request
from collections.abc import Callable
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.firecracker import install, pin
from casemate.firecracker.pin import Pin, Version, format_version

MAX_CHECKSUM_BYTES = 1024


def update_pin(policy_directory: Path, progress: Callable[[str], None]) -> tuple[Pin, Pin]:
    """Return the effective pin before and after. On any error the lock file is unchanged."""
    current = pin.read_effective_pin(policy_directory)
    progress("looking up Firecracker's latest release")
    latest = _fetch_latest_version()
    # The release marked as latest can be a patch to an older branch.
    if latest <= current.version:
        return current, current
    if latest[0] != pin.SHIPPED.version[0]:
        raise CasemateError(
            f"Firecracker {format_version(latest)} is a new major version, whose API may be "
            "incompatible; upgrade Casemate to use it"
        )
    updated = Pin(latest, _fetch_checksum(latest))
    # Verifies that the archive has this hash and holds both programs.
    install.download_pin(updated, progress)
    pin.write_lock(policy_directory, updated)
    return current, updated


def _fetch(url: str, max_bytes: int) -> tuple[str, bytes]:
    """Return the URL after redirects, and the start of the body."""
    try:
        with urllib.request.urlopen(url, timeout=install.TIMEOUT_SECONDS) as response:
            return response.url, response.read(max_bytes)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise CasemateError(f"cannot fetch {url}: {error}") from error


def _fetch_latest_version() -> Version:
    """Follow the web redirect, since GitHub's API limits anonymous calls by client address."""
    url = f"{pin.RELEASES_URL}/latest"
    final_url, _ = _fetch(url, 0)
    if not (found := re.search(rf"/tag/v{pin.VERSION_PATTERN}\Z", final_url)):
        raise CasemateError(f"{url} does not redirect to a tag of the form vX.Y.Z")
    return tuple(map(int, found.groups()))


def _fetch_checksum(version: Version) -> str:
    archive_url = pin.get_archive_url(version)
    url, archive_name = f"{archive_url}.sha256.txt", archive_url.rpartition("/")[2]
    _, body = _fetch(url, MAX_CHECKSUM_BYTES)
    # One line of output from sha256sum.
    line = rf"({pin.SHA256_PATTERN}) [ *]{re.escape(archive_name)}"
    if not (found := re.fullmatch(line, body.decode(errors="replace").strip())):
        raise CasemateError(f"{url} does not hold the SHA-256 of {archive_name}")
    return found[1]
