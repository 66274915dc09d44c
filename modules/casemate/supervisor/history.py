"""Each workspace's git remote. Only git reads what a guest sends, in a jail of its own."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from subprocess import DEVNULL
from typing import IO

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.linux import jail, tools
from casemate.linux.cgroups import Limits
from casemate.runtime.ipc import CallError
from casemate.supervisor import history_scripts as scripts
from casemate.supervisor.cell import Cells

LIMITS = Limits(cpus=1, memory=1 << 30, tasks=32)
RUN_SECONDS = 600
# Between one sandbox's connections, each of which is a record and a jail.
REST_SECONDS = 0.1

_Stream = socket.socket | IO[bytes] | int

log = logging.getLogger(__name__)


class History:
    def __init__(self, cells: Cells, directory: Path) -> None:
        """`directory` takes git's settings and hooks, out of the reach of what git can write."""
        self._cells = cells
        self._settings = directory
        # By repository. Held while a guest may push, or the repository is copied.
        self.locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        # An earlier supervisor's git may still run, and with no hooks it would take any push.
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)
        for name, text in scripts.FILES.items():
            # The disk may be full, and a supervisor that starts can free it.
            if not (path := directory / name).exists() or path.read_text() != text:
                write_atomic(path, text.encode(), 0o755)

    async def run(
        self,
        repository: Path,
        *argv: str,
        stdin: _Stream = DEVNULL,
        stdout: _Stream = DEVNULL,
        writable: bool = False,
        largest_file: int | None = None,
    ) -> bool:
        """As a user of its own, with no network, who sees one repository. Says if it succeeded."""
        cell, shown = self._cells.take(f"git-{secrets.token_hex(6)}"), [(repository, "/history")]
        try:
            await asyncio.to_thread(cell.cgroup.create, LIMITS)
            if writable:
                owner = f"+{cell.uid}:+{cell.uid}"
                await asyncio.to_thread(tools.run, "chown", "-RhP", owner, "--", str(repository))
            size = "unlimited" if largest_file is None else largest_file
            command = jail.command(
                ["prlimit", f"--fsize={size}", "--core=0", "--", *argv],
                uid=cell.uid,
                readable=[(self._settings, "/settings"), *([] if writable else shown)],
                writable=shown if writable else [],
                unshare=["pid", "net"],
                env={"GIT_CONFIG_GLOBAL": "/settings/config", "GIT_DIR": "/history"},
            )
            process = await asyncio.create_subprocess_exec(
                *cell.cgroup.command(["choom", "-n", "1000", "--", *command]),
                stdin=stdin if isinstance(stdin, int) else stdin.fileno(),
                stdout=stdout if isinstance(stdout, int) else stdout.fileno(),
                stderr=DEVNULL,
                env={"PATH": jail.SYSTEM_PATH},
            )
            try:
                async with asyncio.timeout(RUN_SECONDS):
                    return await process.wait() == 0
            finally:
                # It is not in the cgroup yet if it has only just started.
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
        finally:
            await asyncio.shield(self._cells.destroy(cell))

    async def serve(
        self, listener: socket.socket, repository: Path, admit: Callable[[], Awaitable[int]]
    ) -> None:
        """One connection at a time. `admit` gives the size that pushes may bring it to."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                with connection:
                    most = await admit()
                    connection.setblocking(True)
                    async with self.locks[repository] if most else contextlib.nullcontext():
                        await self.run(
                            repository,
                            *("/settings/serve", str(most)),
                            stdin=connection,
                            stdout=connection,
                            writable=most > 0,
                            largest_file=most + (1 << 20),
                        )
            except (CallError, CasemateError, OSError) as error:
                log.warning("cannot serve %s: %s", repository, error)
            await asyncio.sleep(REST_SECONDS)
