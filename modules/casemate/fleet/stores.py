"""Where a tenant's hosts leave large things for each other: a directory, or a bucket."""

import contextlib
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

from casemate.base.errors import CasemateError
from casemate.base.files import sync_directory
from casemate.base.google import Bucket, Google, GoogleError, Metadata

# What a bucket is sent or asked for at a time. Google wants a multiple of 256 KiB.
PART = 16 << 20
# Before each further try, in seconds.
PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
_NAME = re.compile(r"\w[\w.:@+-]{0,199}(/\w[\w.:@+-]{0,199}){0,7}", re.ASCII)
_DRAFTS = ".drafts"
_ABANDONED_SECONDS = 86400


class Missing(CasemateError):
    """The store has nothing of that name."""


class Store(Protocol):
    """Its methods block. A name is a relative path of plain words."""

    def write(self, name: str) -> AbstractContextManager[BinaryIO]:
        """It appears, whole and durable, only if the block ends well. It replaces any other."""

    def read(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    def delete(self, name: str) -> None:
        """It need not exist."""

    def names(self, prefix: str = "") -> list[str]:
        """In order, the whole of each name that starts with this."""


def open_store(location: str, google: Callable[[], Google] | None = None) -> Store:
    """`google` signs in, where this machine is no host."""
    if found := re.fullmatch(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/(.*?)/?)?", location):
        prefix = f"{_checked(found[2])}/" if found[2] else ""
        return _InBucket(Bucket(google() if google else Google(Metadata().token), found[1]), prefix)
    if location.startswith("/"):
        return _InDirectory(Path(location))
    raise CasemateError(f"{location!r} is neither an absolute path nor gs://BUCKET[/PREFIX]")


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise CasemateError(f"{name[:200]!r} cannot name anything in a store")
    return name


class _InDirectory:
    def __init__(self, root: Path) -> None:
        self._root = root

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            # It is never made here: what should be mounted there may not be.
            if not self._root.is_dir():
                raise CasemateError(f"{self._root} is not a directory")
            yield
        except OSError as error:
            raise CasemateError(f"cannot use {self._root}: {error}") from error

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        path, drafts = self._root / _checked(name), self._root / _DRAFTS
        with self._faults():
            drafts.mkdir(mode=0o700, exist_ok=True)
            for left in drafts.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                        left.unlink()
            fd, draft = tempfile.mkstemp(dir=drafts)
            try:
                with os.fdopen(fd, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(fd)
                path.parent.mkdir(parents=True, exist_ok=True)
                Path(draft).replace(path)
            finally:
                Path(draft).unlink(missing_ok=True)
            for parent in Path(name).parents:
                sync_directory(self._root / parent)

    @contextlib.contextmanager
    def read(self, name: str) -> Iterator[BinaryIO]:
        with self._faults():
            try:
                file = (self._root / _checked(name)).open("rb")
            except FileNotFoundError:
                raise Missing(f"{self._root} has no {name}") from None
            with file:
                yield file

    def delete(self, name: str) -> None:
        with self._faults():
            (self._root / _checked(name)).unlink(missing_ok=True)

    def names(self, prefix: str = "") -> list[str]:
        def unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        folder = prefix.rpartition("/")[0]
        with self._faults():
            found = [
                str(Path(place, name).relative_to(self._root))
                for place, _, files in os.walk(
                    self._root / (folder and _checked(folder)), onerror=unless_gone
                )
                for name in files
            ]
        return sorted(name for name in found if name.startswith(prefix) and _NAME.fullmatch(name))


def _patiently[Result](call: Callable[[], Result]) -> Result:
    """For a call that may be repeated. One bad answer must not cost an hour's upload."""
    for pause in PAUSES:
        try:
            return call()
        except GoogleError as error:
            if error.status and error.status < 500 and error.status not in (408, 429):
                raise
        time.sleep(pause)
    return call()


class _Upload(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._send = partial(bucket.upload_part, _patiently(partial(bucket.begin_upload, name)))
        self._sent = 0
        self._waiting = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._waiting += data
        while len(self._waiting) > PART:
            _patiently(partial(self._advance, last=False))
        return len(data)

    def finish(self) -> None:
        while not _patiently(partial(self._advance, last=True)):
            pass

    def _advance(self, *, last: bool) -> bool:
        """Says whether the object is made."""
        held = self._send(self._sent, bytes(self._waiting[:PART]), last=last)
        if held is None and last:
            return True
        if held is None or held <= self._sent:
            raise GoogleError("the bucket takes no more of the upload")
        del self._waiting[: held - self._sent]
        self._sent = held
        return False


class _Download(io.RawIOBase):
    """Of one generation, so that a new write cannot be mixed in."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        generation, self._size = _patiently(partial(bucket.describe, name))
        self._fetch = partial(bucket.read_part, name, generation)
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size := min(len(buffer), self._size - self._offset)):
            return 0
        data = _patiently(partial(self._fetch, self._offset, self._offset + size))
        if len(data) != size:
            raise GoogleError("the bucket did not send the part that was asked for")
        buffer[:size] = data
        self._offset += size
        return size

    def readall(self) -> bytes:
        # The usual one would make a request for each few kilobytes.
        return b"".join(iter(partial(self.read, PART), b""))


class _InBucket:
    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix

    @contextlib.contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        upload = _Upload(self._bucket, self._prefix + _checked(name))
        yield cast(BinaryIO, upload)
        upload.finish()

    @contextlib.contextmanager
    def read(self, name: str) -> Iterator[BinaryIO]:
        try:
            download = _Download(self._bucket, self._prefix + _checked(name))
        except GoogleError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise Missing(f"gs://{self._bucket.name} has no {self._prefix}{name}") from None
            raise
        with io.BufferedReader(download, PART) as file:
            yield file

    def delete(self, name: str) -> None:
        try:
            _patiently(partial(self._bucket.delete, self._prefix + _checked(name)))
        except GoogleError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    def names(self, prefix: str = "") -> list[str]:
        found = _patiently(lambda: sorted(self._bucket.names(self._prefix + prefix)))
        return [name.removeprefix(self._prefix) for name in found]
