"""Finds and signals the processes that a command has started.

The minimal kernel has no cgroups or PID namespaces, and an orphan's parent is process 1. So each
command gets a unique soft RLIMIT_LOCKS as its marker. Linux does not enforce that limit, and it is
inherited across fork, exec, setsid and a change of user. This is cleanup, not confinement.
"""

import contextlib
import ctypes
import itertools
import os
import resource
import signal
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

RLIMIT_LOCKS = 10
CLONE_VM, CLONE_VFORK, WAIT_ALL = 0x100, 0x4000, 0x40000000
# Bounds the time for which a fork loop can block the agent.
MAX_SCAN_COUNT = 32

_FIRST_MARKER = 1 << 30
_markers = itertools.count(_FIRST_MARKER)
_libc = ctypes.CDLL(None, use_errno=True)
_clone, _setpgrp = _libc.clone, _libc.setpgrp
_stack = ctypes.create_string_buffer(1 << 15)
_stack_top = ctypes.c_void_p(ctypes.addressof(_stack) + len(_stack))


@contextlib.contextmanager
def create_process_group() -> Iterator[int]:
    """Yield the id of a new process group, which a child can join without being its leader.

    The leader shares the agent's memory, calls setpgrp and exits, so it costs no fork or exec.
    The group exists until that zombie is reaped, and then for as long as it has members.
    """
    if (leader_pid := _clone(_setpgrp, _stack_top, CLONE_VM | CLONE_VFORK, None)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield leader_pid
    finally:
        os.waitpid(leader_pid, WAIT_ALL)


@contextlib.contextmanager
def mark_children() -> Iterator[int]:
    """Yield a new marker, which every process spawned inside the block inherits."""
    marker, original = next(_markers), resource.getrlimit(RLIMIT_LOCKS)
    resource.setrlimit(RLIMIT_LOCKS, (marker, original[1]))
    try:
        yield marker
    finally:
        resource.setrlimit(RLIMIT_LOCKS, original)


class _ProcessInfo(NamedTuple):
    pid: int
    parent_pid: int
    group_id: int
    session_id: int
    marker: int


def _scan_processes() -> Iterator[_ProcessInfo]:
    for name in os.listdir("/proc"):  # noqa: PTH208
        if name.isdigit():
            # A process can exit during the scan.
            with contextlib.suppress(OSError, ValueError):
                fields = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split(None, 4)
                parent_pid, group_id, session_id = map(int, fields[1:4])
                marker = resource.prlimit(int(name), RLIMIT_LOCKS)[0]
                yield _ProcessInfo(int(name), parent_pid, group_id, session_id, marker)


class Descendants:
    """A command's process and all that descend from it."""

    def __init__(self, pid: int, group_id: int, marker: int) -> None:
        # The command can later lead a group or session, whose id is then its pid.
        self._ids = {pid, group_id}
        self._marker = marker

    def _is_member(self, process: _ProcessInfo) -> bool:
        if process.marker >= _FIRST_MARKER:
            return process.marker == self._marker
        # It has reset its limits.
        return not self._ids.isdisjoint((process.group_id, process.session_id))

    def _find_processes(self) -> dict[int, _ProcessInfo]:
        children, pending = defaultdict(list), []
        for process in _scan_processes():
            children[process.parent_pid].append(process)
            if self._is_member(process):
                pending.append(process)
        for process in pending:
            pending.extend(children.pop(process.pid, ()))
        return {process.pid: process for process in pending}

    def send_signal(self, number: int) -> None:
        """SIGKILL and SIGTERM go to every descendant, and others to the command's group."""
        if number == signal.SIGKILL:
            # A stopped parent cannot fork, or react to its child's death.
            stopped_pids = self._signal_until_stable(signal.SIGSTOP)
            _signal_processes(stopped_pids, number)
            self._signal_until_stable(number, stopped_pids)
        elif number == signal.SIGTERM:
            _signal_processes(list(self._find_processes()), number)
        else:
            group_ids = self._ids & {each.group_id for each in self._find_processes().values()}
            _signal_processes([-group_id for group_id in group_ids], number)

    def _signal_until_stable(self, number: int, signaled: list[int] | None = None) -> list[int]:
        """Signal new descendants until a scan finds none. Return all pids that were signaled."""
        pids = dict.fromkeys(signaled or ())
        for _ in range(MAX_SCAN_COUNT):
            if not (new_pids := [pid for pid in self._find_processes() if pid not in pids]):
                break
            _signal_processes(new_pids, number)
            pids |= dict.fromkeys(new_pids)
        return list(pids)


def _signal_processes(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
