"""Which guest kernels are still in use after a release has replaced them, and for how long."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from casemate.base.errors import CasemateError
from casemate.base.kernels import select_kernel_images
from casemate.runtime.ipc import CallError
from casemate.runtime.release import Release
from casemate.runtime.sandbox import Sandbox
from casemate.supervisor.live import Live
from casemate.supervisor.monitor import Shape
from casemate.supervisor.sandboxes import Sandboxes
from casemate.supervisor.store import Kernel


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _fix_known(old: Kernel, release: Release) -> float | None:
    """When Debian first uploaded a later kernel that fixes a CVE."""
    uploads = release.get_uploads(old.name)
    versions = [upload.version for upload in uploads]
    if old.version not in versions:
        return None
    later = uploads[: versions.index(old.version)]
    return min((upload.time for upload in later if upload.fixes), default=None)


class Kernels:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._known = sandboxes.store.kernels()
        self._release: Release | None = None
        # The digest of each kernel in the release, by kernel name.
        self._current: dict[str, str] = {}
        self._recording = asyncio.Lock()

    def follow(self, release: Release) -> None:
        if release is self._release or not (images := select_kernel_images(release.images)):
            return
        self._current = {name: image.sha256 for name, image in images.items()}
        for shape in self._sandboxes.shapes():
            digest = shape.kernel.sha256
            self._known.setdefault(digest, Kernel(name=shape.kernel_name, version=digest[:12]))
        advanced = set()
        for name, digest in self._current.items():
            earlier, uploads = self._known.get(digest), release.get_uploads(name)
            if not (earlier and earlier.replaced and not earlier.withdrawn):
                advanced.add(name)
            version = uploads[0].version if uploads else digest[:12]
            self._known[digest] = Kernel(name=name, version=version)
        for digest, kernel in self._known.items():
            if digest not in self._current.values() and not kernel.replaced:
                kernel.replaced, kernel.fix_known = time.time(), _fix_known(kernel, release)
                kernel.withdrawn = kernel.name not in advanced
        self._release = release
        self._save()

    def _save(self) -> None:
        # A full disk must not stop the supervisor. The next change writes it all again.
        with contextlib.suppress(CasemateError):
            self._sandboxes.store.put_kernels(self._known)

    def known(self, digests: Iterable[str]) -> dict[str, Kernel]:
        return {digest: self._known[digest] for digest in digests if digest in self._known}

    def learn(self, kernels: dict[str, Kernel]) -> None:
        """Of memory that was saved elsewhere. A move must not put off the day that it is barred."""
        for digest, theirs in kernels.items():
            if digest in self._current.values():
                continue
            if digest not in self._known:
                self._known[digest] = kernel = theirs.model_copy(update={"patched": None})
                if self._release and not kernel.replaced:
                    # The other host may be the one that is ahead.
                    earlier = [upload.version for upload in self._release.get_uploads(kernel.name)]
                    kernel.withdrawn = kernel.version not in earlier
                    kernel.fix_known = _fix_known(kernel, self._release)
            times = self._known[digest].replaced, theirs.replaced, time.time()
            self._known[digest].replaced = min(filter(None, times))
        self._sandboxes.store.put_kernels(self._known)

    def barred(self, digest: str) -> Kernel | None:
        """The kernel, if memory that holds it may no longer run."""
        kernel = self._known.get(digest)
        if not (kernel and kernel.replaced and self._release):
            return None
        grace = self._release.tenant.guardrails.patch_within
        return kernel if time.time() > kernel.replaced + grace else None

    def running(self) -> list[Live]:
        """The sandboxes that callers hold on an old kernel."""
        lives = self._sandboxes.running()
        return [x for x in lives if x.held and self._is_old(x.entry.sandbox, x.entry.shape)]

    def _is_old(self, sandbox: Sandbox, shape: Shape) -> bool:
        """Whether a new sandbox of the same profile would boot another kernel."""
        name, release = shape.kernel_name, self._release
        if release and (profile := release.tenant.profiles.get(sandbox.profile)):
            name = release.select_kernel(profile)
        return shape.kernel.sha256 != self._current.get(name)

    def _holders(self) -> Iterator[tuple[str, Sandbox, str, str]]:
        """Each machine that runs an old kernel, or could: its id, sandbox, state and kernel."""
        running = {live.cell.name: live.entry for live in self.running()}
        for name, entry in running.items():
            yield name, entry.sandbox, "running", entry.shape.kernel.sha256
        for saved in self._sandboxes.shelf.saved.values():
            digest = saved.shape.kernel.sha256
            old = saved.fit and self._is_old(saved.sandbox, saved.shape) and not self.barred(digest)
            if old and saved.id not in running and saved.kind != "quarantined":
                yield saved.id, saved.sandbox, saved.kind, digest

    def report(self) -> dict[str, Any]:
        if not self._release:
            return {}
        old = [
            {"id": name, "profile": of.profile, "state": state, "kernel": self._name(digest)}
            for name, of, state, digest in self._holders()
        ]
        done = [kernel for kernel in self._known.values() if kernel.patched]
        kernels = {
            name: {"version": self._name(digest), "sha256": digest}
            for name, digest in self._current.items()
        }
        return {
            "kernel": next(iter(kernels.values())),
            "kernels": kernels,
            "substitute_kernel": self._release.get_substitute(self._sandboxes.monitor.isolation),
            "old_kernels": old,
            "patched": max(done, key=lambda kernel: kernel.replaced).patched if done else None,
        }

    def _name(self, digest: str) -> str:
        return self._known[digest].version if digest in self._known else digest[:12]

    async def record(self) -> None:
        """Put in the log each replaced kernel that nothing can run any more."""
        async with self._recording:
            await self._record()

    async def _record(self) -> None:
        known = self._known.items()
        if not (due := [d for d, k in known if k.replaced and not (k.patched or k.withdrawn)]):
            return
        held = {digest for *_, digest in self._holders()}
        # One that is starting has no caller yet.
        held |= {shape.kernel.sha256 for shape in self._sandboxes.machines()}
        for digest in (each for each in due if each not in held):
            kernel, now = self._known[digest], time.time()
            successor = self._current.get(kernel.name) or next(iter(self._current.values()))
            facts = {
                "kernel_name": kernel.name,
                "old_kernel": kernel.version,
                "kernel": self._name(successor),
                "fix_known": _iso(kernel.fix_known) if kernel.fix_known else None,
                "replaced": _iso(kernel.replaced),
                "seconds": round(now - (kernel.fix_known or kernel.replaced)),
            }
            # While the recorder is down, it stays due.
            with contextlib.suppress(CallError):
                await self._sandboxes.journal.record("host.patched", **facts)
                kernel.patched = facts
                self._save()
