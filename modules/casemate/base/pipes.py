"""Bytes of any size to and from a command, here or on a host."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial

from casemate.base.errors import CasemateError
from casemate.base.text import printable

PIECE = 1 << 20
# For how long the other end may do nothing, as while it copies or checks a large disk.
SILENT_SECONDS = 3600

# Runs its command once: gives it all the input, and then yields its output. It raises at the end
# if the command failed.
Pipe = Callable[[Iterable[bytes]], Generator[bytes]]


def through(command: Sequence[str], feed: Iterable[bytes]) -> Generator[bytes]:
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdin and process.stdout
            try:
                pour(feed, process.stdin.write)
            finally:
                with contextlib.suppress(OSError):
                    process.stdin.close()
            yield from iter(partial(process.stdout.read, PIECE), b"")
        errors.seek(0)
        judge(process.returncode, errors.read(PIECE))


def pour(feed: Iterable[bytes], write: Callable[[bytes], object]) -> None:
    """A command that stops reading has failed, and says why itself."""
    for piece in feed:
        try:
            write(piece)
        except OSError:
            return


def judge(status: int, errors: bytes) -> None:
    if status:
        lines = errors.decode(errors="replace").strip().splitlines()
        raise CasemateError("\n".join(map(printable, lines[-3:])) or "a command failed")
