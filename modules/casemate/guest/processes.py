"""Commands that the host started, with their input and output."""

import asyncio
import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import termios
from pathlib import Path
from typing import IO, Any

from casemate.guest import descendants, users, wire
from casemate.guest.output import Subscriber
from casemate.guest.wire import Refusal

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The most that a pipe or terminal holds. A process that is still writing cannot delay the end.
MAX_DRAIN_BYTES = 1 << 20
_SPAWN_CODES = {
    errno.ENOENT: "not_found",
    errno.EACCES: "permission_denied",
    errno.ENOEXEC: "permission_denied",
    errno.E2BIG: "invalid_argument",
}


def spawn_options(name: str, env: dict[str, str] | None = None, cwd: str = "") -> dict[str, Any]:
    """`subprocess` options for a process of the named user."""
    user = users.account(name)
    home, directory = user.pw_dir, users.resolve(user, cwd)
    if not Path(directory).is_dir():
        if cwd:
            raise Refusal("invalid_argument", f"cwd {cwd!r} does not exist")
        directory = "/"
    defaults = {"HOME": home, "USER": name, "LOGNAME": name, "SHELL": user.pw_shell}
    return {
        "user": user.pw_uid,
        "group": user.pw_gid,
        "extra_groups": os.getgrouplist(name, user.pw_gid),
        "cwd": directory,
        "env": {**defaults, "PATH": f"{home}/.local/bin:{PATH}", "LANG": "C.UTF-8", **(env or {})},
    }


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _ours(fd: int, mode: str) -> IO[bytes]:
    os.set_blocking(fd, False)
    return os.fdopen(fd, mode, buffering=0)


class Process:
    """It ends once it has exited and its output is closed, as a shell's `$(...)` does.

    A terminal, or a command that was killed, ends as soon as it has exited.
    """

    def __init__(self, request: dict[str, Any], base_env: dict[str, str]) -> None:
        argv, self._terminal = request["argv"], request["size"] is not None
        options = spawn_options(request["user"], {**base_env, **request["env"]}, request["cwd"])
        self._input: IO[bytes] | None = None
        with contextlib.ExitStack() as theirs:
            outputs, streams = self._streams(request)
            for fd in set(streams.values()) - {subprocess.DEVNULL}:
                theirs.callback(os.close, fd)
                # Or the command could not open /dev/stdout.
                os.fchown(fd, options["user"], -1)
            try:
                self._spawn(argv, options | streams)
            except OSError as error:
                code = _SPAWN_CODES.get(error.errno or 0, "resource_exhausted")
                raise Refusal(code, f"cannot run {argv[0]!r}: {error.strerror}") from None
        self.pid = self._child.pid
        self.command_id: str = request.get("command_id", "")
        self.summary = {"pid": self.pid, **{k: request[k] for k in ("argv", "env", "cwd", "tag")}}
        self.subscribers: set[Subscriber] = set()
        self._exited = asyncio.Event()
        self._writing = asyncio.Lock()
        self._killed = self._draining = self.timed_out = False
        self._io_events: set[asyncio.Event] = set()
        self._pumps = asyncio.gather(*(self._pump(file, kind) for kind, file in outputs.items()))
        self.finished = asyncio.create_task(self._finish(request.get("timeout")))

    def _spawn(self, argv: list[str], options: dict[str, Any]) -> None:
        with descendants.mark_children() as marker:
            if self._terminal:
                options |= {"start_new_session": True, "preexec_fn": _take_terminal}
                self._child = subprocess.Popen(argv, **options)
                group_id = self._child.pid
            else:
                # In a group leader, setsid(1) forks and exits 0. In a shared group, `kill 0`
                # would reach other commands.
                with descendants.create_process_group() as group_id:
                    self._child = subprocess.Popen(argv, process_group=group_id, **options)
        self._descendants = descendants.Descendants(self._child.pid, group_id, marker)

    def _streams(self, request: dict[str, Any]) -> tuple[dict[int, IO[bytes]], dict[str, int]]:
        """Our ends of the output by kind of frame, and the command's three descriptors."""
        if self._terminal:
            master, slave = os.openpty()
            self._input = _ours(os.dup(master), "wb")
            self.resize(request["size"])
            theirs = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
            return {wire.PTY: _ours(master, "rb")}, theirs
        outputs, theirs = {}, {"stdin": subprocess.DEVNULL}
        if request["stdin"]:
            theirs["stdin"], fd = os.pipe()
            self._input = _ours(fd, "wb")
        for kind, name in ((wire.STDOUT, "stdout"), (wire.STDERR, "stderr")):
            fd, theirs[name] = os.pipe()
            outputs[kind] = _ours(fd, "rb")
        return outputs, theirs

    def reaped(self, status: int) -> None:
        self._child.returncode = os.waitstatus_to_exitcode(status)
        self._exited.set()
        self._check_draining()

    def signal(self, number: int) -> None:
        self._descendants.send_signal(number)
        self._killed |= number == signal.SIGKILL
        self._check_draining()

    def expire(self) -> None:
        """Kill the command because its timeout has passed."""
        if not self._draining:
            self.timed_out = True
            self.signal(signal.SIGKILL)

    def _check_draining(self) -> None:
        if self._exited.is_set() and (self._terminal or self._killed):
            self._start_draining()

    def _start_draining(self) -> None:
        """Stop waiting for input to be read or for more output."""
        self._draining = True
        for event in self._io_events:
            event.set()

    async def _wait_for_io(self, file: IO[bytes], *, writing: bool) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if writing else loop.add_reader)(file, event.set)
        self._io_events.add(event)
        try:
            await event.wait()
        finally:
            self._io_events.remove(event)
            (loop.remove_writer if writing else loop.remove_reader)(file)

    def resize(self, size: list[int]) -> None:
        if not (self._terminal and self._input):
            raise Refusal("failed_precondition", "the command has no terminal")
        termios.tcsetwinsize(self._input, (size[0], size[1]))

    async def write(self, data: bytes) -> None:
        async with self._writing:
            if self._input is None:
                raise Refusal("failed_precondition", "the command's standard input is not open")
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[os.write(self._input.fileno(), rest) :]
                except BlockingIOError:
                    if self._draining:
                        raise Refusal("failed_precondition", "the command has exited") from None
                    await self._wait_for_io(self._input, writing=True)
                except OSError:
                    raise Refusal("failed_precondition", "the command closed its input") from None

    async def close_stdin(self) -> None:
        if self._terminal:
            raise Refusal("failed_precondition", "a terminal has no end of input; send Ctrl-D")
        await self._close_input()

    async def _close_input(self) -> None:
        async with self._writing:
            if self._input:
                self._input.close()
                self._input = None

    async def _pump(self, file: IO[bytes], kind: int) -> None:
        drained_bytes = 0
        # A terminal ends with EIO.
        with file, contextlib.suppress(OSError):
            while drained_bytes < MAX_DRAIN_BYTES:
                if not self._draining:
                    await self._wait_for_io(file, writing=False)
                data = file.read(wire.OUTPUT_PIECE)
                if data is None and not self._draining:
                    continue
                if not data:
                    return
                drained_bytes += len(data) if self._draining else 0
                # With no subscriber the output is dropped.
                for subscriber in list(self.subscribers):
                    await subscriber.send_frame(wire.frame(kind, data))

    async def _finish(self, timeout: float | None) -> int:
        # The loop's clock is monotonic, so it excludes the time for which the sandbox is paused.
        timer = timeout and asyncio.get_running_loop().call_later(timeout, self.expire)
        await self._exited.wait()
        await self._pumps
        if timer:
            timer.cancel()
        self._start_draining()
        await self._close_input()
        return self._child.returncode
