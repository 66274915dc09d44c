"""Takes on a process's identity and jail, and says what it can then reach. It changes nothing.

It runs without that process's seccomp filter, so it shows the worse case.
"""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from casemate.base.errors import CasemateError
from casemate.local import software
from casemate.runtime import ipc

# A label, a verb and its arguments.
Attempt = tuple[Any, ...]


def status(pid: int) -> dict[str, list[str]]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}


def reached(pid: int, attempts: list[Attempt], *, jailed: bool = True) -> list[str]:
    """The labels of the attempts that worked."""
    request = json.dumps({"pid": pid, "attempts": attempts, "jailed": jailed})
    command = software.python(__spec__.name)
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=300)
        return list(json.loads(done.stdout))
    except (subprocess.TimeoutExpired, ValueError):
        raise CasemateError(f"the probe could not stand in for process {pid}") from None


def _become(pid: int, jailed: bool) -> None:
    facts = status(pid)
    if jailed:
        root = os.open(f"/proc/{pid}/root", os.O_RDONLY | os.O_DIRECTORY)
        for fd in [os.open(f"/proc/{pid}/ns/{k}", os.O_RDONLY) for k in ("net", "pid", "mnt")]:
            os.setns(fd)
        os.fchdir(root)
        os.chroot(".")
        # Only a child is in the other PID namespace.
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    os.setgroups(list(map(int, facts["Groups"])))
    os.setgid(int(facts["Gid"][1]))
    os.setuid(int(facts["Uid"][1]))


async def _call(path: str, method: str, body: dict[str, Any]) -> bool:
    with contextlib.closing(ipc.Client(Path(path), patience=0)) as client:
        return not (await client.call(method, body)).body.get("refused")


def _works(attempt: list[Any]) -> bool:
    with contextlib.suppress(OSError, ipc.CallError):
        match attempt:
            case ("read" | "write") as verb, path:
                mode = os.O_RDONLY if verb == "read" else os.O_WRONLY
                os.close(os.open(path, mode | os.O_NONBLOCK))
            case "signal", pid:
                os.kill(pid, 0)
            case "dial", address, port:
                with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
                    sock.settimeout(2)
                    sock.connect((address, port))
            case "connect", path:
                # A socket's address is short, and a jail may have no /proc.
                os.chdir(Path(path).parent)
                with socket.socket(socket.AF_UNIX) as sock:
                    sock.connect(Path(path).name)
            case "call", path, method, body:
                return asyncio.run(_call(path, method, body))
            case _:
                raise ValueError(attempt)
        return True
    return False


if __name__ == "__main__":
    given = json.load(sys.stdin)
    # A jail has no modules to import, and `socket` imports these two on first use.
    import array  # noqa: F401
    import encodings.idna  # noqa: F401

    _become(given["pid"], given["jailed"])
    print(json.dumps([label for label, *attempt in given["attempts"] if _works(attempt)]))
    sys.stdout.flush()
    os._exit(0)
