"""Files, for the host. As in E2B, the agent acts as root, and what it makes is the user's.

These functions block, so the agent runs them in threads.
"""

import contextlib
import functools
import grp
import os
import pwd
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from casemate.guest.wire import Refusal

Entry = dict[str, Any]
User = pwd.struct_passwd

METADATA_PREFIX = "user.e2b."
MAX_ENTRIES = 100_000


def _name(look_up: Callable[[int], Any], number: int) -> str:
    try:
        return str(look_up(number)[0])
    except KeyError:
        return str(number)


def text(name: object) -> str:
    """A file's name need not be UTF-8, and JSON must be."""
    return os.fsencode(str(name)).decode(errors="replace")


def restore_name_bytes(path: Path) -> Path:
    """Invert `text`: map a listed path with U+FFFD back to the existing file that it denotes."""
    if "\ufffd" not in str(path):
        return path
    restored = Path()
    for name in path.parts:
        matches = []
        if "\ufffd" in name and restored.is_dir() and not os.path.lexists(restored / name):
            matches = [child.name for child in restored.iterdir() if text(child.name) == name]
        if len(matches) > 1:
            message = f"path '{text(path)}' matches {len(matches)} names that are not UTF-8"
            raise Refusal("invalid_argument", message)
        restored /= matches[0] if matches else name
    return restored


def _metadata_names(file: Path | int) -> list[str]:
    with contextlib.suppress(OSError):
        return [name for name in os.listxattr(file) if name.startswith(METADATA_PREFIX)]
    return []


def describe(path: Path, name: Callable[[Any, int], str] = _name) -> Entry:
    """A link has its target's type, or the type "symlink" if that is missing."""
    status = path.lstat()
    link = stat.S_ISLNK(status.st_mode)
    mode = path.stat().st_mode if link and os.path.exists(path) else status.st_mode  # noqa: PTH110
    kinds = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
    return {
        "path": text(path),
        "type": kinds.get(stat.S_IFMT(mode), "file"),
        "size": status.st_size,
        "mode": stat.S_IMODE(mode) & 0o777,
        "permissions": stat.filemode(status.st_mode),
        "owner": name(pwd.getpwuid, status.st_uid),
        "group": name(grp.getgrgid, status.st_gid),
        "modified": status.st_mtime,
        "target": text(os.path.realpath(path)) if link else None,
        "metadata": {
            text(key.removeprefix(METADATA_PREFIX)): os.getxattr(path, key).decode(errors="replace")
            for key in _metadata_names(path)
        },
    }


def listing(path: Path, depth: int) -> list[Entry]:
    """Each directory comes before what it holds. Links below `path` are not followed."""
    name = functools.cache(_name)

    def walk(directory: Path, depth: int) -> Iterator[Entry]:
        for child in sorted(directory.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                yield (entry := describe(child, name))
                if depth > 1 and entry["type"] == "directory" and not entry["target"]:
                    yield from walk(child, depth - 1)

    if not stat.S_ISDIR(path.stat().st_mode):
        raise Refusal("invalid_argument", f"path is not a directory: {text(path)}")
    entries = []
    for entry in walk(path, depth):
        entries.append(entry)
        if len(entries) > MAX_ENTRIES:
            raise Refusal("invalid_argument", f"over {MAX_ENTRIES} entries; list less at a time")
    return entries


def _make_directories(path: Path, user: User) -> None:
    for directory in (*reversed(path.parents), path):
        if not directory.exists():
            with contextlib.suppress(FileExistsError):
                directory.mkdir()
                os.chown(directory, user.pw_uid, user.pw_gid)
        elif not directory.is_dir():
            raise Refusal("invalid_argument", f"path is a file: {text(directory)}")


def make_directory(path: Path, user: User) -> Entry:
    if path.is_dir():
        raise Refusal("already_exists", f"directory already exists: {text(path)}")
    if os.path.lexists(path):
        message = f"path already exists but it is not a directory: {text(path)}"
        raise Refusal("invalid_argument", message)
    _make_directories(path, user)
    return describe(path)


def move(source: Path, destination: Path, user: User) -> Entry:
    source.lstat()
    _make_directories(destination.parent, user)
    source.rename(destination)
    return describe(destination)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _without_waiting(path: str, flags: int) -> int:
    """A pipe or a device would hold its thread for ever."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise Refusal("invalid_argument", f"path is not a regular file: {text(path)}")
    return fd


def open_to_read(path: Path) -> IO[bytes]:
    if path.is_dir():
        raise Refusal("invalid_argument", f"path '{text(path)}' is a directory")
    try:
        return open(path, "rb", buffering=0, opener=_without_waiting)
    except FileNotFoundError:
        raise Refusal("not_found", f"path '{text(path)}' does not exist") from None


def open_to_write(path: Path, user: User, metadata: dict[str, str]) -> IO[bytes]:
    if path.is_dir():
        raise Refusal("invalid_argument", f"path is a directory: {text(path)}")
    _make_directories(path.parent, user)
    with contextlib.ExitStack() as undo:
        file = undo.enter_context(open(path, "wb", opener=_without_waiting))
        os.fchown(file.fileno(), user.pw_uid, user.pw_gid)
        for name in _metadata_names(file.fileno()):
            os.removexattr(file.fileno(), name)
        for name, value in metadata.items():
            os.setxattr(file.fileno(), METADATA_PREFIX + name, value.encode())
        undo.pop_all()
    return file
