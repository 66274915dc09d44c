"""Each sandbox's own copy of a database: made at its first connection, and dropped at its end."""

import asyncio
import contextlib
import hashlib
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator

from casemate.broker import caps, postgres
from casemate.broker.messages import Refusal
from casemate.broker.pace import Turns
from casemate.broker.rulebook import Permit, Route, Site
from casemate.broker.sandbox import Sandbox, Shared
from casemate.broker.store import Fork
from casemate.broker.upstreams import Upstreams
from casemate.policy.compiled import Rule
from casemate.runtime.ipc import CallError

SESSIONS = 20
COPY_TIME = 600
_DROP_TIME = 60
_RETRY_TIME = 30
_MAINTENANCE = "postgres"

# Only an owner can drop or alter a table. REASSIGN OWNED would hand over the template too.
# What belongs to an extension or to another object, or runs unconfined, keeps its owner.
_HAND_OVER = """
DO $$ DECLARE thing record; BEGIN
FOR thing IN
    SELECT kind, (pg_identify_object(class, id, 0)).identity FROM (
        SELECT 1, 'SCHEMA', tableoid, oid FROM pg_namespace
        WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
        UNION ALL SELECT 2, 'TABLE', tableoid, oid FROM pg_class
        WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f')
        UNION ALL SELECT 3, 'SEQUENCE', tableoid, oid FROM pg_class
        WHERE oid >= 16384 AND relkind = 'S'
        UNION ALL SELECT 4, 'TYPE', tableoid, oid FROM pg_type WHERE oid >= 16384
        UNION ALL SELECT 5, 'ROUTINE', tableoid, oid FROM pg_proc
        WHERE oid >= 16384 AND prolang IN (SELECT oid FROM pg_language WHERE lanpltrusted)
    ) AS things (rank, kind, class, id)
    WHERE NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, objsubid) = (class, id, 0)
        AND (deptype IN ('e', 'i') OR (deptype = 'a' AND kind = 'SEQUENCE'))
    ) ORDER BY rank
LOOP EXECUTE format('ALTER %s %s OWNER TO {name}', thing.kind, thing.identity); END LOOP;
END $$
"""

log = logging.getLogger(__name__)


def name_of(sandbox: str, rule: Rule) -> str:
    """Of the database and of its role. Other sandboxes can list it, so it hides the id."""
    digest = hashlib.sha256(f"{sandbox} {rule.endpoint} {rule.template}".encode())
    return f"casemate_{digest.hexdigest()[:24]}"


@contextlib.asynccontextmanager
async def _admin(
    upstreams: Upstreams, route: Route, rule: Rule, database: str
) -> AsyncIterator[postgres.Server]:
    name, rulebook = rule.credential or "", route.rulebook
    credential = rulebook.tenant.credentials.get(name)
    if not (credential and credential.basic_user and credential.bound_to(rule.host)):
        raise Refusal(403, f"the policy no longer has the credential {name} for {rule.host}")
    password = rulebook.secret(name).decode()
    settings = {"user": credential.basic_user, "database": database, "search_path": "pg_catalog"}
    async with postgres.dial(upstreams, route) as server:
        await server.log_in({k.encode(): v.encode() for k, v in settings.items()}, password)
        yield server
        await server.stream.write(postgres.message(b"X", b""))


def _lock(name: str) -> str:
    """A copy goes on being made after its connection is cut, and a drop must wait for it."""
    return f"SELECT pg_advisory_lock({int(name[-15:], 16)})"


def _removal(name: str) -> tuple[str, str]:
    return f"DROP DATABASE IF EXISTS {name} WITH (FORCE)", f"DROP ROLE IF EXISTS {name}"


async def prepare(sandbox: Sandbox, permit: Permit, rule: Rule, name: str) -> str:
    """The role's password. It is in memory alone, so a new broker sets another."""
    async with sandbox.forking:
        if name not in sandbox.passwords:
            password = secrets.token_urlsafe(32)
            async with (
                asyncio.timeout(COPY_TIME),
                _admin(sandbox.upstreams, permit, rule, _MAINTENANCE) as server,
            ):
                await server.execute(_lock(name))
                if not sandbox.shared.store.fork_is_ready(name):
                    await _copy(sandbox, permit, rule, name, server)
                stored = await sandbox.turns.heavy(postgres.verifier, password)
                await server.execute(f"ALTER ROLE {name} LOGIN PASSWORD '{stored}'")
            sandbox.passwords[name] = password
        return sandbox.passwords[name]


async def _copy(
    sandbox: Sandbox, permit: Permit, rule: Rule, name: str, server: postgres.Server
) -> None:
    store, ledger = sandbox.shared.store, sandbox.ledger
    facts = {"host": rule.host, "port": rule.port, "template": rule.template, "database": name}
    await ledger.allow("net.database", facts, {"action": "copy"})
    reach = rule.model_copy(update={"networks": permit.networks}).model_dump_json(exclude_none=True)
    # Noted first, so that whatever comes of it is dropped.
    store.add_fork(Fork(name, ledger.common["sandbox"], reach, json.dumps(ledger.common | facts)))
    await server.execute(
        *_removal(name),
        f"CREATE ROLE {name} CONNECTION LIMIT {SESSIONS}; GRANT {name} TO CURRENT_USER",
        f'CREATE DATABASE {name} TEMPLATE "{rule.template}"',
        f"REVOKE ALL ON DATABASE {name} FROM PUBLIC; GRANT ALL ON DATABASE {name} TO {name}",
    )
    # The credential enters the copy only now, before the guest can have laid a trap in it.
    async with _admin(sandbox.upstreams, permit, rule, name) as inside:
        await inside.execute(_HAND_OVER.format(name=name))
    store.set_fork_ready(name)


class Reaper:
    """Drops the copies of sandboxes that are gone, however they went."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._failed: dict[str, float] = {}

    async def run(self, pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            await self.reap()

    async def reap(self) -> None:
        for fork in self._shared.store.orphaned_forks():
            if time.monotonic() < self._failed.get(fork.name, 0):
                continue
            try:
                await self._drop(fork)
            # After a rollback, a rule may have a key that this release cannot read.
            except (Refusal, OSError, ValueError) as error:
                if fork.name not in self._failed:
                    reason = f"the copy is not dropped yet: {str(error) or 'no answer'}"
                    await self._record("net.error", fork, reason=reason)
                self._failed[fork.name] = time.monotonic() + _RETRY_TIME
            else:
                self._failed.pop(fork.name, None)
                await self._record("net.database", fork, action="drop")

    async def _drop(self, fork: Fork) -> None:
        shared, rule = self._shared, Rule.model_validate_json(fork.rule)
        route = shared.rulebook().route(Site(rule.protocol, rule.host, rule.port), rule.networks)
        turns = Turns(caps.QUANTUM)
        upstreams = Upstreams(shared.network, shared.api_port, turns, asyncio.create_task)
        with contextlib.closing(upstreams):
            async with (
                asyncio.timeout(_DROP_TIME),
                _admin(upstreams, route, rule, _MAINTENANCE) as server,
            ):
                await server.execute(_lock(fork.name), *_removal(fork.name))
        shared.store.remove_fork(fork.name)

    async def _record(self, event: str, fork: Fork, **fields: str) -> None:
        try:
            await self._shared.journal.submit(event, json.loads(fork.facts) | fields)
        except CallError as error:
            log.warning("lost a %s record of %s: %s", event, fork.sandbox, error)
