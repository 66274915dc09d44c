"""What a Debian package's changelog says of security fixes."""

import gzip
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

from debian.changelog import Changelog, ChangelogParseError

from casemate.base.errors import CasemateError
from casemate.base.kernels import KERNELS
from casemate.image.cache import BuiltImage
from casemate.runtime.release import Artifact, KernelUpload

NAME = "changelog.Debian.gz"
MAX_TEXT = 64 << 20
_CVE = r"CVE-[0-9]{4}-[0-9]{4,19}"
_ITEM = re.compile(r"\n *(?=[-*+] )")
# How the kernel team marks a fix. A CVE that a sentence merely mentions is not one.
_FIX = re.compile(rf"[-*+] (?:\[[^]]*\] )?(.*?) ?\(((?:{_CVE}[, ]*)+)\)(?: \(Closes:[^)]*\))?\.?")
_REVERT = re.compile(r'Revert "(?:\[[^]]*\] )?(.*)"')


@dataclass(frozen=True)
class Upload:
    version: str
    date: datetime
    text: str

    def named(self) -> set[str]:
        return set(re.findall(_CVE, self.text))


@dataclass(frozen=True)
class Fix:
    version: str
    # Whether the patch is Debian's own, and not a line in its list of upstream's.
    own: bool


def read(path: Path, *, branch: str = "") -> list[Upload]:
    """The newest first. With `branch`, such as "6.12", as far back as that goes."""
    try:
        with gzip.open(path) as file:
            text = file.read(MAX_TEXT).decode(errors="replace")
        # The kernel's goes back twenty years, and is slow to parse whole.
        if branch and (older := re.search(rf"\n\w\S* \((?!{re.escape(branch)}[.-])", text)):
            text = text[: older.start()]
        return [
            Upload(str(block.version), _date(block.date or ""), "\n".join(block.changes()))
            for block in Changelog(text)
            if block.date
        ]
    except (ChangelogParseError, ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise CasemateError(f"{path} is not a Debian changelog: {error}") from None


def _date(text: str) -> datetime:
    time = parsedate_to_datetime(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def of_kernel(image: Path) -> list[Upload]:
    """The uploads of a built kernel's branch. The first is the one that it was built from."""
    header = re.search(r"# Linux/\S+ (\d+\.\d+)", image.with_name("config").read_text())
    return read(image.with_name(NAME), branch=header[1] if header else "")


def read_history(
    images: Mapping[str, BuiltImage | Artifact], kernel_name: str
) -> list[KernelUpload]:
    """What a host needs to tell how long it took to replace a kernel by the one in `images`."""
    image = images.get(KERNELS[kernel_name].kernel)
    if not (image and image.path.with_name(NAME).exists()):
        return []
    return [
        KernelUpload(
            version=each.version, time=int(each.date.timestamp()), fixes=bool(each.named())
        )
        for each in of_kernel(image.path)
    ]


def fixes(uploads: list[Upload]) -> dict[str, Fix]:
    """For each CVE, the last upload that fixed it, unless that patch was reverted since."""
    fixed: dict[str, Fix] = {}
    by_subject: dict[str, list[str]] = {}
    for upload in reversed(uploads):
        for item in _ITEM.split(f"\n{upload.text}"):
            if "CVE-" not in item and "Revert" not in item:
                continue
            # A maintainer's name heads the items that follow.
            item = " ".join(item.partition("\n\n")[0].split())
            undone = []
            if revert := _REVERT.search(item):
                undone = [*by_subject.pop(revert[1], ()), *re.findall(_CVE, revert[1])]
                for name in undone:
                    fixed.pop(name, None)
            # A revert can be the fix of another CVE, but not of the one whose fix it undoes.
            if fix := _FIX.fullmatch(item):
                by_subject[fix[1]] = [n for n in re.findall(_CVE, fix[2]) if n not in undone]
                fixed |= dict.fromkeys(by_subject[fix[1]], Fix(upload.version, item[0] == "*"))
    return fixed
