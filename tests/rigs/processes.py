"""Inspects process trees through /proc."""

import contextlib
from pathlib import Path


def read_parent_pid(pid):
    """None if the process has exited."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state, parent_pid = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[:2]
        return None if state == "Z" else int(parent_pid)
    return None


def is_running(pid):
    return read_parent_pid(pid) is not None


def list_descendants(pid):
    parents = {int(path.name): read_parent_pid(path.name) for path in Path("/proc").glob("[0-9]*")}
    descendants = [pid]
    for ancestor in descendants:
        descendants += [child for child, parent in parents.items() if parent == ancestor]
    return descendants[1:]
