"""A host's copy of what is in etcd. One transaction says how the host is, and reads the news."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel

from casemate.base.files import write_atomic
from casemate.fleet import records
from casemate.fleet.etcd import MAX_STEPS, Etcd, Found, Row
from casemate.fleet.records import Home, Mark, Member, Move, Switch
from casemate.runtime.ipc import CallError
from casemate.runtime.release import InForce

# Marks. The first tells one cluster from the next. The second changes with any home.
BORN, HOMES = "born", "homes"

log = logging.getLogger(__name__)


class Table[Record: BaseModel](dict[str, Record]):
    def __init__(self, folder: str, model: type[Record]) -> None:
        self.folder, self.model = folder, model
        self.rows: dict[str, Row] = {}
        self.read_at = 0

    def key(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def revision(self, name: str) -> int:
        return self.rows[name].revision if name in self.rows else 0

    def lost_rows(self, news: Found) -> bool:
        return len(self.rows) + sum(name not in self.rows for name in news.rows) != news.total

    def take(self, found: Found) -> None:
        parsed = {name: self.model.model_validate_json(r.value) for name, r in found.rows.items()}
        if len(found.rows) == found.total:
            self.clear()
            self.rows.clear()
        self.update(parsed)
        self.rows.update(found.rows)
        self.read_at = found.revision


# A table, a name in it, and its new record or None.
Change = tuple[Table[Any], str, BaseModel | None]


class Mirror:
    def __init__(self, etcd: Etcd, host_id: str, path: Path, describe: Callable[[], Member]):
        self._etcd, self._host_id, self._path, self._describe = etcd, host_id, path, describe
        self.hosts = Table("hosts", Member)
        self.homes = Table("homes", Home)
        self.moves = Table("moves", Move)
        self.switches = Table("switches", Switch)
        self.releases = Table("releases", InForce)
        self.marks = Table("marks", Mark)
        # Homes may be many, so they are read only when their mark has changed.
        self._small: list[Table[Any]] = [self.marks, self.hosts, self.moves]
        self._small += [self.switches, self.releases]
        self._kept: list[Table[Any]] = [self.marks, self.hosts, self.moves, self.homes]
        # Why the last exchange failed, if it did.
        self.fault = ""
        # When the last one began.
        self.asked = 0.0
        self._whole = False
        self._stored: object = None
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None
        self._load()

    @property
    def current(self) -> bool:
        """What it loads from disk may be old, and is good only for routing and for refusing."""
        return self._whole and not self.fault

    async def close(self) -> None:
        await self._etcd.close()

    def _load(self) -> None:
        """A host that starts with no etcd still knows its peers, and what it was handing on."""
        with contextlib.suppress(FileNotFoundError):
            stored = orjson.loads(self._path.read_bytes())
            for table in self._kept:
                rows = {k: Row(v.encode(), 0) for k, v in stored[table.folder].items()}
                table.take(Found(rows, len(rows), 0))

    def store(self) -> None:
        state = set(self.hosts), dict(self.moves), dict(self.marks)
        if state != self._stored:
            tables = {
                t.folder: {k: r.value.decode() for k, r in t.rows.items()} for t in self._kept
            }
            write_atomic(self._path, orjson.dumps({"v": 1, **tables}), 0o600)
            self._stored = state

    async def sync(self) -> None:
        """Callers that come together share one exchange, which begins after they came."""
        if self._next is None:
            self._next = asyncio.create_task(self._take_turn())
        await asyncio.shield(self._next)
        if self.fault:
            raise CallError("unavailable", self.fault)

    async def _take_turn(self) -> None:
        async with self._turn:
            self._next, self.asked = None, time.monotonic()
            try:
                while not (self._whole and await self._exchange()):
                    await self._reload()
            except Exception as error:
                if not self.fault:
                    log.warning("%s", error, exc_info=not isinstance(error, CallError))
                self.fault = str(error) or repr(error)
                return
            self.fault = ""
            with contextlib.suppress(OSError):
                self.store()

    async def _exchange(self) -> bool:
        etcd, tables = self._etcd, self._small
        own = self.hosts.key(self._host_id)
        # A write that was held up on its way must not undo a later one.
        guards = {own: self.hosts.revision(self._host_id)}
        guards[self.marks.key(BORN)] = self.marks.revision(BORN)
        steps = [etcd.write(own, self._describe().model_dump_json().encode())]
        found = await etcd.run(guards, *steps, *(etcd.read(t.folder, t.read_at) for t in tables))
        if found is None:
            return False
        if HOMES in found[0].rows:
            tables = [*tables, self.homes]
            found += await self._read({self.homes.folder: self.homes.read_at})
        for index, table in enumerate(tables):
            if table.lost_rows(found[index]):
                (found[index],) = await self._read({table.folder: 0})
        self._take(tables, found)
        return True

    async def _read(self, folders: Mapping[str, int]) -> list[Found]:
        return await self._etcd.run({}, *(self._etcd.read(*each) for each in folders.items())) or []

    def _take(self, tables: list[Table[Any]], found: list[Found]) -> None:
        self._whole = False
        for table, news in zip(tables, found, strict=True):
            table.take(news)
        self._whole = True

    async def _reload(self) -> None:
        tables, born = [*self._small, self.homes], self.marks.rows.get(BORN)
        everything = {table.folder: 0 for table in tables}
        found = await self._read(everything)
        if (now := found[0].rows.get(BORN)) is None or (born and born.value != now.value):
            await self._seed()
            found = await self._read(everything)
        self._take(tables, found)

    async def _seed(self) -> None:
        """Tell a new cluster what the last one knew, for the sake of hosts that are down."""
        etcd, known = self._etcd, {self.marks.key(BORN): _mark().model_dump_json().encode()}
        for table in (self.hosts, self.homes):
            known |= {table.key(name): row.value for name, row in table.rows.items()}
        steps = [etcd.provided({key: 0}, etcd.write(key, value)) for key, value in known.items()]
        steps.append(etcd.write(self.marks.key(HOMES), _mark().model_dump_json().encode()))
        for start in range(0, len(steps), MAX_STEPS):
            await etcd.run({}, *steps[start : start + MAX_STEPS])

    async def change(self, *changes: Change) -> None:
        """All or none: none if any is no longer as this copy has it. Look afterwards."""
        guards = {table.key(name): table.revision(name) for table, name, _ in changes}
        if any(table is self.homes for table, *_ in changes):
            changes += ((self.marks, HOMES, _mark()),)
        steps = [
            self._etcd.write(table.key(name), record.model_dump_json().encode() if record else None)
            for table, name, record in changes
        ]
        await self._etcd.run(guards, *steps)
        await self.sync()

    def home(self, item: str) -> str | None:
        if item in self.homes:
            return self.homes[item].host
        return next((h for h in (self._host_id, *self.hosts) if item.startswith(_native(h))), None)

    def heard_from(self, seconds: float = records.SILENT_SECONDS) -> dict[str, Member]:
        """Without etcd, it is as it last was."""
        now = self.hosts[self._host_id].seen if self._host_id in self.hosts else 0
        return {host: each for host, each in self.hosts.items() if each.seen > now - seconds}


def _native(host_id: str) -> str:
    return records.machine(records.id_prefix(host_id))


def _mark() -> Mark:
    return Mark(id=secrets.token_hex(8), time=time.time())
