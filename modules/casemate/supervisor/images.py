"""The supervisor's own copies of images. What is saved must outlast the release that made it."""

import threading
import time
from collections.abc import Iterable
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256, sync_directory
from casemate.runtime.release import Artifact
from casemate.supervisor import disks
from casemate.supervisor.monitor import Shape


class Images:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)
        self._checked: set[Path] = set()
        self._checking = threading.Lock()
        # Those that a restore has brought ahead of their machines, and until when they stay.
        self.awaited: dict[str, float] = {}

    def hold(self, shape: Shape) -> Shape:
        """The same shape, on copies whose digests have been checked. It blocks."""
        return shape.map_images(self._hold)

    def _hold(self, artifact: Artifact) -> Artifact:
        path = self._directory / artifact.sha256
        if path not in self._checked:
            with self._checking:
                if not (path in self._checked or _matches(path, artifact)):
                    if artifact.path != path:
                        path.unlink(missing_ok=True)
                        disks.clone(artifact.path, path)
                        path.chmod(0o444)
                    if not _matches(path, artifact):
                        raise CasemateError(
                            f"{artifact.path} is not the image that the release names"
                        )
                    disks.flush(path)
                self._checked.add(path)
        return Artifact(path=path, sha256=artifact.sha256)

    def own(self, digest: str) -> Artifact:
        """Where its copy is, if it has one."""
        return Artifact(path=self._directory / digest, sha256=digest)

    def digests(self) -> set[str]:
        return {path.name for path in self._directory.iterdir()}

    def link(self, digest: str, path: Path) -> bool:
        """Give its copy a second name, if it has a good one. It blocks."""
        try:
            path.hardlink_to(self._hold(self.own(digest)).path)
        except (CasemateError, FileNotFoundError):
            return False
        return True

    def take_in(self, paths: Iterable[Path]) -> None:
        """Each is named by its digest. What needs them must be saved before anything is awaited."""
        for path in paths:
            path.replace(self._directory / path.name)
        sync_directory(self._directory)

    def keep_only(self, shapes: Iterable[Shape]) -> None:
        wanted = {artifact.sha256 for shape in set(shapes) for artifact in shape.artifacts}
        self.awaited = {key: end for key, end in self.awaited.items() if end > time.monotonic()}
        for path in self._directory.iterdir():
            if path.name not in wanted and path.name not in self.awaited:
                self._checked.discard(path)
                path.unlink()


def _matches(path: Path, artifact: Artifact) -> bool:
    return path.exists() and file_sha256(path) == artifact.sha256
