"""What the broker remembers of each sandbox across restarts. Forks share one budget."""

import secrets
import sqlite3
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from casemate.base.errors import CasemateError
from casemate.broker.messages import Refusal
from casemate.runtime.ipc import CallError

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE budgets (id TEXT PRIMARY KEY, uploaded INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;
CREATE TABLE sandboxes (id TEXT PRIMARY KEY, budget TEXT NOT NULL REFERENCES budgets) WITHOUT ROWID;
CREATE INDEX sharers ON sandboxes (budget);
CREATE TRIGGER last_sharer AFTER DELETE ON sandboxes
WHEN NOT EXISTS (SELECT 1 FROM sandboxes WHERE budget = old.budget)
BEGIN DELETE FROM budgets WHERE id = old.budget; END;
CREATE TABLE names (
    sandbox TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    address TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (sandbox, address)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
# Made wherever they are missing. An earlier release ignores them, so a host can be rolled back.
_ADDITIONS = """
CREATE TRIGGER IF NOT EXISTS first_sharer BEFORE INSERT ON sandboxes
BEGIN INSERT OR IGNORE INTO budgets (id) VALUES (new.budget); END;
CREATE TABLE IF NOT EXISTS counts (
    budget TEXT NOT NULL REFERENCES budgets ON DELETE CASCADE,
    name TEXT NOT NULL,
    used INTEGER NOT NULL,
    PRIMARY KEY (budget, name)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sent (
    name TEXT NOT NULL,
    sealed TEXT NOT NULL,
    hosts TEXT NOT NULL,
    until REAL NOT NULL,
    UNIQUE (name, sealed, hosts)
);
CREATE TABLE IF NOT EXISTS grants (
    name TEXT NOT NULL,
    origin TEXT NOT NULL,
    hosts TEXT NOT NULL,
    refresh_token TEXT NOT NULL,
    access_token TEXT NOT NULL,
    settings TEXT NOT NULL,
    expires_at REAL NOT NULL,
    renew_at REAL NOT NULL,
    PRIMARY KEY (name, origin)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS forks (
    name TEXT PRIMARY KEY,
    sandbox TEXT NOT NULL,
    rule TEXT NOT NULL,
    facts TEXT NOT NULL,
    ready INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
"""


class Unsaved(Refusal, CallError):
    """An answer for a guest, and for the supervisor too."""

    def __init__(self, reason: str) -> None:
        Exception.__init__(self, reason)
        self.status, self.code = 503, "unavailable"


class Fork(NamedTuple):
    """A copy of a database, which outlives its sandbox until the server has dropped it."""

    name: str
    sandbox: str
    # As JSON: how to reach the server, and what the audit records say.
    rule: str
    facts: str


class Sent(NamedTuple):
    """A secret or a token that may have gone to these host patterns, which spaces join."""

    name: str
    # Empty for a key that only signs.
    sealed: str
    hosts: str


class Grant(NamedTuple):
    """The current tokens of a refresh token grant, both sealed."""

    name: str
    # The SHA-256 of the refresh token that the operator set, from which these descend.
    origin: str
    hosts: str
    refresh_token: str
    access_token: str = ""
    # The `oauth2` settings, as JSON, that the access token was requested with.
    settings: str = ""
    expires_at: float = 0
    renew_at: float = 0


class Account(BaseModel):
    """All that is kept of one sandbox, as it moves to another host or into a backup."""

    budget: str
    # By limit.
    used: dict[str, int]
    # By address.
    names: dict[str, str]
    # Each with whether it is ready.
    forks: list[tuple[Fork, bool]]


class Store:
    def __init__(self, path: Path) -> None:
        try:
            self._db = sqlite3.connect(path, isolation_level=None)
            # Each write outlives the process at once. A power cut ends running sandboxes too.
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
            )
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(_SCHEMA)
            if version <= VERSION:
                self._db.executescript(_ADDITIONS)
        except sqlite3.Error as error:
            raise CasemateError(f"cannot open {path}: {error}") from None
        if version > VERSION:
            raise CasemateError(f"{path} was written by a later release; upgrade this host")

    def close(self) -> None:
        self._db.close()

    def _write(self, statement: str, values: tuple[object, ...]) -> None:
        """A full disk must refuse the guest or the call, and stop nothing else."""
        try:
            self._db.execute(statement, values)
        except sqlite3.DatabaseError as error:
            raise Unsaved(f"the broker cannot save its state: {error}") from None

    def flush(self) -> None:
        """For what is paused, which a power cut does not end."""
        self._write("PRAGMA wal_checkpoint", ())

    def _budget(self, sandbox: str) -> str | None:
        row = self._db.execute("SELECT budget FROM sandboxes WHERE id = ?", (sandbox,)).fetchone()
        return row and str(row[0])

    def add(self, sandbox: str, budget: str | None = None) -> str:
        """The sandbox's budget. A new sandbox gets `budget`, or else one of its own."""
        if known := self._budget(sandbox):
            return known
        budget = budget or secrets.token_hex(8)
        self._write("INSERT INTO sandboxes VALUES (?, ?)", (sandbox, budget))
        return budget

    def copy(self, source: str, target: str, *, share_budget: bool) -> None:
        """A copy of a guest's memory holds the addresses that the original was given."""
        self.add(target, self.add(source) if share_budget else None)
        self._write(
            "INSERT OR IGNORE INTO names SELECT ?, address, name FROM names WHERE sandbox = ?",
            (target, source),
        )
        self.flush()

    def budgets(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT id, budget FROM sandboxes"))

    def account(self, sandbox: str) -> Account:
        budget = self.add(sandbox)
        used = dict(self._db.execute("SELECT name, used FROM counts WHERE budget = ?", (budget,)))
        forks = self._db.execute("SELECT * FROM forks WHERE sandbox = ?", (sandbox,))
        return Account(
            budget=budget,
            used=used | {"upload": self.used(budget, "upload")},
            names=self.names(sandbox),
            forks=[(Fork(*row[:4]), row[4]) for row in forks],
        )

    def adopt(self, sandbox: str, account: Account, *, databases: bool) -> None:
        """No count falls, so an old account gives nothing back."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            budget = self.add(sandbox, account.budget)
            for limit, used in account.used.items():
                self.set_used(budget, limit, max(used, self.used(budget, limit)))
            self._db.execute("DELETE FROM names WHERE sandbox = ?", (sandbox,))
            for address, name in account.names.items():
                self.add_name(sandbox, address, name)
            for fork, ready in account.forks if databases else ():
                self._write("REPLACE INTO forks VALUES (?, ?, ?, ?, ?)", (*fork, ready))
        self.flush()

    def disown(self, sandbox: str) -> None:
        self._write("DELETE FROM forks WHERE sandbox = ?", (sandbox,))
        self.flush()

    def remove(self, sandbox: str) -> None:
        self._write("DELETE FROM sandboxes WHERE id = ?", (sandbox,))

    def keep_only(self, sandboxes: Collection[str]) -> None:
        for (sandbox,) in self._db.execute("SELECT id FROM sandboxes").fetchall():
            if sandbox not in sandboxes:
                self.remove(sandbox)

    def names(self, sandbox: str) -> dict[str, str]:
        """By address."""
        query = "SELECT address, name FROM names WHERE sandbox = ?"
        return dict(self._db.execute(query, (sandbox,)))

    def add_name(self, sandbox: str, address: str, name: str) -> None:
        self._write("INSERT INTO names VALUES (?, ?, ?)", (sandbox, address, name))

    def sent(self) -> dict[Sent, float]:
        rows = self._db.execute("SELECT name, sealed, hosts, until FROM sent")
        return {Sent(*row[:3]): row[3] for row in rows}

    def note_sent(self, sent: Sent, until: float) -> None:
        self._write("DELETE FROM sent WHERE until < ?", (time.time(),))
        self._write("REPLACE INTO sent VALUES (?, ?, ?, ?)", (*sent, until))

    def list_grants(self) -> list[Grant]:
        return [Grant(*row) for row in self._db.execute("SELECT * FROM grants")]

    def save_grant(self, grant: Grant) -> None:
        self._write("REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?, ?, ?)", grant)
        self.flush()

    def add_fork(self, fork: Fork) -> None:
        self._write("REPLACE INTO forks VALUES (?, ?, ?, ?, 0)", fork)
        self.flush()

    def set_fork_ready(self, name: str) -> None:
        self._write("UPDATE forks SET ready = 1 WHERE name = ?", (name,))

    def fork_is_ready(self, name: str) -> bool:
        query = "SELECT 1 FROM forks WHERE name = ? AND ready"
        return bool(self._db.execute(query, (name,)).fetchone())

    def orphaned_forks(self) -> list[Fork]:
        query = "SELECT * FROM forks WHERE sandbox NOT IN (SELECT id FROM sandboxes)"
        return [Fork(*row[:4]) for row in self._db.execute(query)]

    def remove_fork(self, name: str) -> None:
        self._write("DELETE FROM forks WHERE name = ?", (name,))

    def used(self, budget: str, limit: str) -> int:
        query = "SELECT used FROM counts WHERE budget = ?1 AND name = ?2"
        if limit == "upload":
            query = "SELECT uploaded FROM budgets WHERE id = ?1 AND ?2 NOTNULL"
        row = self._db.execute(query, (budget, limit)).fetchone()
        return int(row[0]) if row else 0

    def set_used(self, budget: str, limit: str, used: int) -> None:
        if limit == "upload":
            self._write("UPDATE budgets SET uploaded = ? WHERE id = ?", (used, budget))
        else:
            self._write("REPLACE INTO counts VALUES (?, ?, ?)", (budget, limit, used))
