"""The broker as a host service: its calls, its release and its housekeeping."""

import asyncio
import contextlib
import gc
import socket
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from casemate.base.layout import HostLayout
from casemate.broker import caps, connections, webhook
from casemate.broker.certificates import Certificates
from casemate.broker.forks import Reaper
from casemate.broker.meter import Meter
from casemate.broker.network import Network
from casemate.broker.rulebook import Rulebook
from casemate.broker.sandbox import Sandbox, Shared
from casemate.broker.store import Account, Store
from casemate.broker.tokens import Tokens
from casemate.broker.vault import Vault
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig
from casemate.runtime.journal import Journal
from casemate.runtime.release import LiveRelease
from casemate.runtime.sandbox import Identity

# The longest that an open stream outlasts the rule that allowed it.
_SWEEP_TIME = 0.2
# For dropping copies of databases as the broker stops. The rest wait for its next start.
_PARTING_TIME = 3


class Broker:
    def __init__(self, layout: HostLayout, config: HostConfig, network: Network) -> None:
        self._config = config
        self._leading = layout.socket("broker")
        self._release = LiveRelease(layout.release)
        self._looked = False
        self._sandboxes: dict[str, Sandbox] = {}
        # Attaching and detaching wait for tasks to end, and must not interleave.
        self._changing = asyncio.Lock()
        state = layout.state("broker")
        store = Store(state / "sandboxes.db")
        self._vault = Vault(store, layout.sealing_key, config.tenant)
        self._freeze = layout.freeze
        self._frozen = self._freeze.exists()
        self._some_ended = False
        self._rulebook = Rulebook(self._release.get(), self._vault, config.tls_port, self._frozen)
        self._shared = Shared(
            rulebook=self._current,
            store=store,
            journal=Journal(layout),
            certificates=Certificates(layout.interception_authority, config.tenant),
            network=network,
            api_port=config.api_port,
            tokens=Tokens(store, state),
        )

    def _current(self) -> Rulebook:
        if self._looked:
            return self._rulebook
        # One look serves all the requests of a pass of the loop, which had arrived before it.
        self._looked = True
        asyncio.get_running_loop().call_soon(setattr, self, "_looked", False)
        release = self._release.get()
        if release is not self._rulebook.release or self._frozen is not self._rulebook.frozen:
            self._rulebook = Rulebook(release, self._vault, self._config.tls_port, self._frozen)
            for sandbox in self._sandboxes.values():
                sandbox.review(self._rulebook)
        return self._rulebook

    def calls(self) -> dict[str, ipc.Handler]:
        return {
            "authority": self._authority,
            "ping": self._ping,
            "review": self._review,
            "sync": self._sync,
            "attach": self._attach,
            "narrow": self._narrow,
            "copy": self._copy,
            "budgets": self._budgets,
            "account": self._account,
            "adopt": self._adopt,
            "disown": self._disown,
            "detach": self._detach,
            "notify": partial(webhook.notify, self._shared),
        }

    def handlers(self, calls: dict[str, ipc.Handler]) -> dict[int, dict[str, ipc.Handler]]:
        """Which of these calls each user id may make."""
        users = self._config.users
        handlers = {users["api"]: {"authority": calls["authority"]}}
        handlers.setdefault(users["recorder"], {})["notify"] = calls["notify"]
        return handlers | {0: calls}

    def budget(self, sandbox: str) -> str:
        return self._shared.store.add(sandbox)

    async def run(self, path: Path, handlers: dict[int, dict[str, ipc.Handler]]) -> None:
        # One process does it for all.
        reaper = Reaper(self._shared) if path == self._leading else None
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(ipc.serve(path, handlers))
                if reaper:
                    tasks.create_task(reaper.run(_SWEEP_TIME))
                await self._sweep()
        finally:
            await _summarise(await self._close(list(self._sandboxes)))
            if reaper:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(reaper.reap(), _PARTING_TIME)
            await self._shared.tokens.wait_for_refreshes(_PARTING_TIME)
            self._shared.journal.close()
            self._shared.store.close()

    async def _sweep(self) -> None:
        summarised = time.monotonic()
        while True:
            await asyncio.sleep(_SWEEP_TIME)
            await self._review()
            self._vault.refresh()
            for sandbox in self._sandboxes.values():
                sandbox.sweep()
            if time.monotonic() - summarised > caps.SUMMARY_TIME:
                summarised = time.monotonic()
                for sandbox in self._sandboxes.values():
                    sandbox.spawn(sandbox.ledger.summarise())
                if self._some_ended:
                    # Their connections are cycles that hold TLS buffers, which no threshold counts.
                    self._some_ended = False
                    gc.collect()

    async def _review(self, _: ipc.Message | None = None) -> None:
        """Put a freeze into force, or end one. No request pays for this look."""
        self._frozen, self._looked = self._freeze.exists(), False
        self._current()

    async def _ping(self, _: ipc.Message) -> None:
        return None

    async def _authority(self, _: ipc.Message) -> ipc.Message:
        return ipc.Message({"certificate": self._shared.certificates.authority.certificate_pem})

    async def _attach(self, call: ipc.Message) -> None:
        identity = read(Identity, call)
        if [sock.type for sock in call.sockets[:2]] != [socket.SOCK_STREAM, socket.SOCK_DGRAM]:
            raise ipc.CallError("invalid_argument", "attach takes a TCP and then a UDP socket")
        tcp, udp, *more = call.sockets
        async with self._changing:
            if identity.id not in self._sandboxes:
                budget = self.budget(identity.id)
                shared = (each.meter for each in self._sandboxes.values() if each.budget == budget)
                meter = next(shared, None) or Meter(self._shared.store, budget)
                self._sandboxes[identity.id] = Sandbox(identity, self._shared, budget, meter)
            sandbox = self._sandboxes[identity.id]
            sandbox.narrow(identity.only_hosts)
            for task in sandbox.listeners:
                task.cancel()
            sandbox.listeners = [
                _owning(tcp, sandbox.spawn(connections.accept(sandbox, tcp))),
                _owning(udp, sandbox.spawn(sandbox.names.serve_udp(udp))),
            ]
            for log in more:
                task = sandbox.spawn(connections.note_refused(sandbox, log))
                sandbox.listeners.append(_owning(log, task))

    async def _narrow(self, call: ipc.Message) -> None:
        identity = read(Identity, call)
        if sandbox := self._sandboxes.get(identity.id):
            sandbox.narrow(identity.only_hosts)

    async def _copy(self, call: ipc.Message) -> None:
        self._shared.store.copy(**read(_Copy, call).model_dump())

    async def _budgets(self, _: ipc.Message) -> ipc.Message:
        return ipc.Message(self._shared.store.budgets())

    async def _account(self, call: ipc.Message) -> ipc.Message:
        return ipc.Message(self._shared.store.account(read(Named, call).id).model_dump(mode="json"))

    async def _adopt(self, call: ipc.Message) -> None:
        adopt = read(_Adopt, call)
        self._shared.store.adopt(adopt.id, adopt.account, databases=adopt.databases)

    async def _disown(self, call: ipc.Message) -> None:
        self._shared.store.disown(read(Named, call).id)

    async def _detach(self, call: ipc.Message) -> None:
        detach = read(_Detach, call)
        async with self._changing:
            closed = await self._close([detach.id])
            if detach.keep:
                self._shared.store.flush()
            else:
                self._shared.store.remove(detach.id)
        await _summarise(closed)

    async def _sync(self, call: ipc.Message) -> ipc.Message:
        sync = read(Sync, call)
        async with self._changing:
            closed = await self._close(self._sandboxes.keys() - sync.sandboxes)
            self._shared.store.keep_only(sync.sandboxes | sync.keep)
            attached = sorted(self._sandboxes)
        await _summarise(closed)
        return ipc.Message({"attached": attached})

    async def _close(self, ids: Iterable[str]) -> list[Sandbox]:
        sandboxes = [self._sandboxes.pop(id_) for id_ in ids if id_ in self._sandboxes]
        await asyncio.gather(*(sandbox.close() for sandbox in sandboxes))
        self._some_ended |= bool(sandboxes)
        return sandboxes


class Named(BaseModel):
    id: str


class _Detach(Named):
    # Whether it will be back, to the same names and budget.
    keep: bool = False


class _Adopt(Named):
    account: Account
    databases: bool


class Sync(BaseModel):
    sandboxes: set[str]
    # Those that have state here, and no sockets.
    keep: set[str] = set()


class _Copy(BaseModel):
    source: str
    target: str
    share_budget: bool


def read[Body: BaseModel](model: type[Body], call: ipc.Message) -> Body:
    try:
        return model.model_validate(call.body)
    except ValidationError as error:
        raise ipc.CallError("invalid_argument", str(error)) from None


async def _summarise(sandboxes: list[Sandbox]) -> None:
    await asyncio.gather(*(sandbox.ledger.summarise() for sandbox in sandboxes))


def _owning(sock: socket.socket, task: asyncio.Task[None]) -> asyncio.Task[None]:
    sock.setblocking(False)
    task.add_done_callback(lambda _: sock.close())
    return task
