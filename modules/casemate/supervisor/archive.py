"""A tree of plain files and folders as messages, with no holes and little said twice.

Unlike tar it has no kind of entry that is a link, and a file may be given as its changes from an
earlier one, whose blocks it then shares again. Each message starts with a letter:

d PATH                         a folder
f SIZE MTIME MODE PATH 0 BASE  a file: blank, or a copy of BASE
w OFFSET DATA                  a write to the last file
z OFFSET LENGTH                a hole in it
"""

import contextlib
import errno
import fcntl
import itertools
import os
import stat
import struct
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from casemate.base import syscalls
from casemate.base.files import complain, sync_directory
from casemate.crypto.streams import Damaged
from casemate.supervisor import disks

_BLOCK, _CHUNK = 4096, 1 << 20
_FILE, _OFFSET, _HOLE = struct.Struct("!cqqH"), struct.Struct("!cq"), struct.Struct("!cqq")
_BLANK = bytes(_BLOCK)
# From <linux/fs.h> and <linux/falloc.h>.
_FICLONE = 0x40049409


def describe(root: Path, chains: Iterable[list[Path]] = ()) -> Iterator[bytes]:
    """Each file in a chain is much like the one before it. Nothing else may write in `root`."""
    bases: dict[Path, Path | None] = {}
    for chain in chains:
        bases |= zip(chain, [None, *chain], strict=False)
    plain = []
    for place, folders, files in os.walk(root, onerror=complain):
        yield from (b"d" + bytes(Path(place, name).relative_to(root)) for name in folders)
        plain += [path for name in files if (path := Path(place, name)) not in bases]
    for path in (*plain, *bases):
        yield from _describe_file(root, path, bases.get(path))


def _describe_file(root: Path, path: Path, base: Path | None) -> Iterator[bytes]:
    with contextlib.ExitStack() as stack:
        fds = []
        for each in filter(None, (path, base)):
            fds.append(os.open(each, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
            stack.callback(os.close, fds[-1])
        status = os.fstat(fds[0])
        head = _FILE.pack(b"f", status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode))
        names = bytes(path.relative_to(root)), bytes(base.relative_to(root)) if base else b""
        yield head + b"\0".join(names)
        offset, end = 0, status.st_size
        while (offset := min(_next_data(fd, offset, end) for fd in fds)) < end:
            size = min(_CHUNK, end - offset)
            new, *old = (os.pread(fd, size, offset).ljust(size, b"\0") for fd in fds)
            yield from _changes(offset, new, old[0] if old else bytes(size))
            offset += size


def _next_data(fd: int, offset: int, end: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return end


def _changes(offset: int, new: bytes, old: bytes) -> Iterator[bytes]:
    def kind(start: int) -> bytes:
        block = new[start : start + _BLOCK]
        return b"" if old.startswith(block, start) else b"z" if block == _BLANK else b"w"

    for letter, run in itertools.groupby(range(0, len(new), _BLOCK) if new != old else (), kind):
        starts = list(run)
        start, end = starts[0], starts[-1] + _BLOCK
        if letter == b"w":
            yield _OFFSET.pack(letter, offset + start) + new[start:end]
        elif letter:
            yield _HOLE.pack(letter, offset + start, end - start)


def extract(
    messages: Iterable[bytes],
    root: Path,
    require_disk: Callable[[int], None],
    unwanted: Container[Path] = (),
) -> None:
    """Make the tree durably in `root`, a private folder. `require_disk` raises to stop it."""
    folders, fd = [root], None
    with contextlib.ExitStack() as file:
        for message in messages:
            try:
                match message[:1]:
                    case b"d":
                        require_disk(_BLOCK)
                        folders.append(folder := _inside(root, message[1:]))
                        folder.mkdir(exist_ok=True)
                        folder.chmod(0o755)
                    case b"f":
                        file.close()
                        _, size, mtime, mode = _FILE.unpack_from(message)
                        name, _, base = message[_FILE.size :].partition(b"\0")
                        path, fd = _inside(root, name), None
                        if path not in unwanted:
                            require_disk(_BLOCK)
                            fd = file.enter_context(_new_file(path, mtime, mode))
                            if base:
                                _start_from(_inside(root, base), path, fd, require_disk)
                            os.ftruncate(fd, size)
                    case b"w" | b"z" if fd is None:
                        pass
                    case b"w" if fd is not None:
                        require_disk(len(message))
                        offset = _OFFSET.unpack_from(message)[1]
                        data = memoryview(message)[_OFFSET.size :]
                        while data:
                            written = os.pwrite(fd, data, offset)
                            data, offset = data[written:], offset + written
                    case b"z" if fd is not None:
                        syscalls.punch_hole(fd, *_HOLE.unpack(message)[1:])
                    case _:
                        raise Damaged("it has an entry that this release does not know")
            except struct.error:
                raise Damaged("it has an entry that is cut short") from None
    for folder in folders:
        sync_directory(folder)


def _inside(root: Path, name: bytes) -> Path:
    if b"\0" in name or {b"", b".", b".."} & set(name.split(b"/")):
        raise Damaged("it names a file outside itself")
    return root / os.fsdecode(name)


@contextlib.contextmanager
def _new_file(path: Path, mtime: int, mode: int) -> Iterator[int]:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        yield fd
        os.fchmod(fd, mode & 0o644 | 0o400)
        os.utime(fd, ns=(mtime, mtime))
        os.fsync(fd)
    finally:
        os.close(fd)


def _start_from(base: Path, path: Path, fd: int, require_disk: Callable[[int], None]) -> None:
    with base.open("rb") as source:
        try:
            fcntl.ioctl(fd, _FICLONE, source.fileno())
        except OSError:
            # This file system cannot share blocks.
            require_disk(disks.used(base))
            disks.clone(base, path)
