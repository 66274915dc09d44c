"""The supervisor's record of its sandboxes and saved machines, for its next start."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from casemate.base.errors import CasemateError
from casemate.base.kernels import MINIMAL
from casemate.runtime.ipc import CallError
from casemate.runtime.sandbox import Sandbox, SavedKind
from casemate.supervisor.monitor import Shape

FORMAT = 1


class Entry(BaseModel):
    sandbox: Sandbox
    uid: int
    shape: Shape
    # That of the monitor that runs it.
    fit: str
    namespace_inode: int = 0
    # Whether it may have been left frozen.
    saving: bool = False
    # Once it is quarantined: by whom, and why.
    quarantine: dict[str, str] | None = None
    quarantine_noted: bool = False
    # Whether its cell's outputs hold its memory as it is now.
    dumped: bool = False
    # The audit event that ends it. The entry stays until the recorder has taken that.
    ending: dict[str, Any] | None = None


class Saved(BaseModel, frozen=True):
    # A paused sandbox keeps its own.
    id: str
    kind: SavedKind
    name: str | None
    # As it was when it was saved.
    sandbox: Sandbox
    shape: Shape
    # What its memory fits. None if only its files were kept.
    fit: str | None
    folder: str


class Kernel(BaseModel):
    name: str = MINIMAL
    version: str
    # When a release took its place, and when Debian had first fixed it.
    replaced: float = 0
    fix_known: float | None = None
    # Whether the host went back from it, or dropped that kind of kernel. Neither is a fix.
    withdrawn: bool = False
    # What was recorded once nothing could run it.
    patched: dict[str, Any] | None = None


def saved_from(entry: Entry, folder: Path, when: float, memory: bool, kind: SavedKind) -> Saved:
    return Saved(
        id=entry.sandbox.id,
        kind=kind,
        name=None,
        sandbox=entry.sandbox.model_copy(update={"paused": when}),
        shape=entry.shape,
        fit=entry.fit if memory else None,
        folder=folder.name,
    )


class Unsaved(CallError, CasemateError):
    """The state is as it was, most likely because the disk is full."""

    def __init__(self, cause: sqlite3.Error) -> None:
        super().__init__("unavailable", f"the supervisor cannot save its state: {cause}")


def _open(path: Path, locking: str) -> sqlite3.Connection:
    """It writes nothing to a file that is up to date, so that it works on a full disk."""
    db = sqlite3.connect(path, isolation_level=None)
    try:
        db.execute(f"PRAGMA locking_mode = {locking}")
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise CasemateError(f"{path} was written by a later release of Casemate")
        # A power cut can lose the last entries, but it ends their sandboxes too.
        db.executescript(
            """
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            CREATE TABLE IF NOT EXISTS sandboxes (id TEXT PRIMARY KEY, entry TEXT NOT NULL);
            CREATE TABLE IF NOT EXISTS saved (id TEXT PRIMARY KEY, saved TEXT NOT NULL);
            CREATE TABLE IF NOT EXISTS kernels (sha256 TEXT PRIMARY KEY, kernel TEXT NOT NULL);
            """
        )
        if found < FORMAT:
            db.execute(f"PRAGMA user_version = {FORMAT}")
    except BaseException:
        db.close()
        raise
    return db


class Store:
    def __init__(self, path: Path) -> None:
        try:
            self._db = _open(path, "NORMAL")
        except sqlite3.OperationalError:
            # There may be no room for the index that lets other programs read it meanwhile.
            self._db = _open(path, "EXCLUSIVE")

    def _write(self, statement: str, values: tuple[str, ...]) -> None:
        try:
            self._db.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise Unsaved(error) from None

    def close(self) -> None:
        self._db.close()

    def entries(self) -> list[Entry]:
        rows = self._db.execute("SELECT entry FROM sandboxes")
        return [Entry.model_validate_json(text) for (text,) in rows]

    def put(self, entry: Entry) -> None:
        row = entry.sandbox.id, entry.model_dump_json()
        self._write("INSERT OR REPLACE INTO sandboxes VALUES (?, ?)", row)

    def delete(self, sandbox_id: str) -> None:
        self._write("DELETE FROM sandboxes WHERE id = ?", (sandbox_id,))

    @contextlib.contextmanager
    def durably(self) -> Iterator[None]:
        """One transaction, which a power cut does not undo."""
        self._db.execute("PRAGMA synchronous = FULL")
        try:
            with self._db:
                self._db.execute("BEGIN")
                yield
        except sqlite3.OperationalError as error:
            raise Unsaved(error) from None
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")

    def kernels(self) -> dict[str, Kernel]:
        rows = self._db.execute("SELECT sha256, kernel FROM kernels")
        return {digest: Kernel.model_validate_json(text) for digest, text in rows}

    def put_kernels(self, kernels: dict[str, Kernel]) -> None:
        rows = [(digest, kernel.model_dump_json()) for digest, kernel in kernels.items()]
        with self.durably():
            self._db.executemany("INSERT OR REPLACE INTO kernels VALUES (?, ?)", rows)

    def saved(self) -> list[Saved]:
        rows = self._db.execute("SELECT saved FROM saved")
        return [Saved.model_validate_json(text) for (text,) in rows]

    def put_saved(self, saved: Saved) -> None:
        row = saved.id, saved.model_dump_json()
        self._db.execute("INSERT OR REPLACE INTO saved VALUES (?, ?)", row)

    def delete_saved(self, saved_id: str) -> None:
        self._db.execute("DELETE FROM saved WHERE id = ?", (saved_id,))
