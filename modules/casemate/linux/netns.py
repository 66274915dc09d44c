"""Network namespaces held by descriptor. With no name or mount, none can be left behind."""

import contextlib
import os
from collections.abc import Iterator
from typing import Self

_CURRENT = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    origin = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        try:
            os.setns(origin, os.CLONE_NEWNET)
        except OSError:
            # A thread stranded in a sandbox's namespace must do no further work.
            os.abort()
        os.close(origin)


class Namespace:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY)

    @classmethod
    def create(cls) -> Self:
        with _coming_back():
            os.unshare(os.CLONE_NEWNET)
            return cls(_CURRENT)

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(f"/proc/{pid}/ns/net")

    @property
    def inode(self) -> int:
        return os.fstat(self.fd).st_ino

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets and children made inside belong to the namespace. Never await in here."""
        with _coming_back():
            os.setns(self.fd, os.CLONE_NEWNET)
            yield

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
