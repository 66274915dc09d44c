"""Linux system calls that `os` lacks in some or all builds of CPython.

conda's and uv's builds are compiled against glibc 2.17, and omit every later call and constant.
These wrappers use the running C library, so all builds take the same code path.
"""

import ctypes
import fcntl
import os
from typing import IO

# These numbers are the same on every architecture.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 424, 434, 438
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW, _F_SEAL_WRITE = 1, 2, 4, 8
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int, filename: str | None = None) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number), filename)
    return result


def _invoke_syscall(number: int, *arguments: int) -> int:
    return _check_result(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def create_memfd(name: str) -> IO[bytes]:
    """Return an unbuffered anonymous file that can be sealed, and that closes on exec."""
    fd = _check_result(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    return os.fdopen(fd, "r+b", buffering=0)


def seal_memfd(file: IO[bytes]) -> None:
    """Make the content and size of `file` immutable, through every descriptor."""
    fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_WRITE | _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def open_pidfd(pid: int) -> int:
    return _invoke_syscall(_SYS_PIDFD_OPEN, pid, 0)


def send_signal(pidfd: int, signal_number: int) -> None:
    _invoke_syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0)


def duplicate_process_fd(pidfd: int, target_fd: int) -> int:
    """Return a duplicate of `target_fd`, a descriptor of the process `pidfd`."""
    return _invoke_syscall(_SYS_PIDFD_GETFD, pidfd, target_fd, 0)


def punch_hole(fd: int, offset: int, length: int) -> None:
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _check_result(_libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def mount(
    source: str | os.PathLike[str],
    target: os.PathLike[str],
    flags: int,
    filesystem: str = "",
    options: str = "",
) -> None:
    names = os.fsencode(source), os.fsencode(target), filesystem.encode()
    _check_result(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), os.fspath(source))
