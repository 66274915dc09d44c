"""The CVEs that a move of pins closes."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from debian.debian_support import version_compare

from casemate.base.errors import CasemateError
from casemate.image import build, changelog
from casemate.image.locks import Move
from casemate.image.mirrors import Mirrors
from casemate.image.pins import Pin
from casemate.image.resolve import KERNEL_METAPACKAGE
from casemate.image.tools import Progress, run
from casemate.triage import feeds, kernels, records, verdicts

# The key of Debian's prebuilt kernel in its lock.


@dataclass(frozen=True)
class Closed:
    id: str
    package: str
    # Whether it remained in the kernel that was built before. None where that is not known.
    applied: bool | None = None
    title: str = ""


class Closings:
    def __init__(
        self, kernel: Path | None, progress: Progress, policies: Path | None = None
    ) -> None:
        """`kernel` is the image that the old pins gave, if it is at hand.

        Debian's prebuilt kernel is judged by the source that `policies` pins.
        """
        self._kernel, self._progress, self._policies = kernel, progress, policies
        self._read: dict[Pin, list[changelog.Upload]] = {}

    def of(self, move: Move, *, kernel: bool) -> list[Closed]:
        """By each package's changelog. The kernel's toolchain and its headers close nothing."""
        closed: dict[str, Closed] = {}
        sources = set()
        for name, (old, new) in move.pins.items():
            if not (old and new) or kernel != name.startswith(
                ("linux-source-", KERNEL_METAPACKAGE)
            ):
                continue
            source = new.path.split("/")[-2]
            if source in sources or (source == "linux" and not kernel):
                continue
            # Some packages share another's changelog, so the next of this source is tried.
            if uploads := self._uploads(new, move.snapshot):
                sources.add(source)
                since = [u for u in uploads if version_compare(u.version, old.version) > 0]
                if kernel:
                    return self._in_kernel(name, new.version, since)
                for cve in sorted(set().union(*(upload.named() for upload in since))):
                    closed.setdefault(cve, Closed(cve, source))
        return list(closed.values())

    def _uploads(self, pin: Pin, snapshot: str) -> list[changelog.Upload]:
        if pin not in self._read:
            self._progress(f"reading the changelog of {pin.store_name}")
            self._read[pin] = []
            with tempfile.TemporaryDirectory() as scratch:
                tree = Path(scratch, "tree").resolve()
                try:
                    package = Mirrors().download(pin, snapshot, tree.parent)
                    run("dpkg-deb", "--extract", package, tree)
                    for name in (changelog.NAME, "changelog.gz"):
                        for path in tree.glob(f"usr/share/doc/*/{name}"):
                            if path.resolve() == path and not self._read[pin]:
                                self._read[pin] = changelog.read(path)
                except CasemateError as error:
                    self._progress(f"what it closes is not listed: {error}")
        return self._read[pin]

    def _in_kernel(self, package: str, release: str, since: list[changelog.Upload]) -> list[Closed]:
        named = changelog.fixes(since)
        if not self._kernel or not (feeds.folder() / "vulns").exists():
            self._progress("To see which of them applied, build and run `cve update` beforehand.")
            return [Closed(cve, package) for cve in sorted(named)]
        known = records.read(feeds.folder())
        exploits = feeds.exploits_for(feeds.folder(), self._progress)
        old: kernels.Kernel
        if package == KERNEL_METAPACKAGE:
            try:
                source = build.build_kernel_source(self._progress, self._policies)
            except CasemateError as error:
                # The lock has moved already, and a second `image update` would list nothing.
                self._progress(f"which of them applied is not listed: {error}")
                return [Closed(cve, package) for cve in sorted(named)]
            old = kernels.read_prebuilt(self._kernel, source.path)
        else:
            old = kernels.guest(self._kernel)
        new = replace(old, release=release, backports=old.backports | named)
        left = {each.id for each in verdicts.judge(known, new, exploits) if each.remains}
        before = verdicts.ranked(verdicts.judge(known, old, exploits))
        closed = [
            Closed(each.id, package, each.remains, each.title)
            for each in before
            if each.id not in left and (each.remains or each.id in named)
        ]
        unheard = sorted(named.keys() - {each.id for each in before})
        return closed + [Closed(cve, package) for cve in unheard]
