"""All that the broker holds for one sandbox."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol, Self

from casemate.broker import caps
from casemate.broker.certificates import Certificates
from casemate.broker.dns import Names
from casemate.broker.http1_ends import Client1
from casemate.broker.ledger import Ledger
from casemate.broker.messages import Refusal
from casemate.broker.meter import Meter
from casemate.broker.network import Network
from casemate.broker.pace import Bucket, Turns
from casemate.broker.rulebook import Ask, Permit, Rulebook, Site
from casemate.broker.store import Store
from casemate.broker.stream import Stream
from casemate.broker.tokens import Tokens
from casemate.broker.upstreams import AddressDenied, Upstreams
from casemate.policy.addresses import Address
from casemate.policy.hosts import covering
from casemate.policy.matcher import Decision
from casemate.policy.mcp import Listed
from casemate.runtime.journal import Journal
from casemate.runtime.sandbox import Identity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shared:
    """What every sandbox of a host uses."""

    # Gives the present rulebook. Every sandbox has been reviewed under it by then.
    rulebook: Callable[[], Rulebook]
    store: Store
    journal: Journal
    certificates: Certificates
    network: Network
    api_port: int
    tokens: Tokens


class Waiter(Protocol):
    @property
    def deadline(self) -> float | None:
        """When its connection has been idle for too long, if it is idle."""


class Guest(Protocol):
    def abandoned(self, since: float, pacing: bool) -> bool: ...


class Sandbox:
    def __init__(self, identity: Identity, shared: Shared, budget: str, meter: Meter) -> None:
        self.budget = budget
        self.profile = identity.profile
        self.shared = shared
        self.ledger = Ledger(shared.journal, identity)
        self.names = Names(shared.store, identity.id, self.ledger)
        self.meter = meter
        self.turns = Turns(caps.QUANTUM)
        self.upstreams = Upstreams(shared.network, shared.api_port, self.turns, self.spawn)
        self.certificates = Bucket(caps.CERTIFICATES)
        self.flows: set[Flow] = set()
        self.listeners: list[asyncio.Task[None]] = []
        self.connections = self.streams = self.held = 0
        # The sweep keeps these deadlines, which costs a request less than a timer would.
        self.waiting: dict[Stream, Waiter] = {}
        # For its copies of databases: each role's password, and the keys of open sessions.
        self.forking = asyncio.Lock()
        self.passwords: dict[str, str] = {}
        self.cancel_keys: set[tuple[str, bytes]] = set()
        self.tools: dict[tuple[Site, str], Listed] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self.narrow(identity.only_hosts)

    def narrow(self, hosts: tuple[str, ...] | None) -> None:
        """Hold it to these patterns, or with None to its profile alone."""
        self._only = None if hosts is None else set(hosts)
        self.review(self.shared.rulebook())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until it ends or the sandbox does."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task of %s failed", self.ledger.common["sandbox"], exc_info=error)

    def judge(self, ask: Ask, rulebook: Rulebook | None = None) -> Permit:
        permit = (rulebook or self.shared.rulebook()).judge(self.profile, ask)
        if self._only is not None and self._only.isdisjoint(covering(ask.site.host)):
            raise Refusal(403, f"this sandbox's `network` options leave out {ask.site.host}")
        return permit

    def review(self, rulebook: Rulebook) -> None:
        """Put a new release into force, for what is already open too."""
        self.ledger.common["policy"] = rulebook.tenant.digest
        self.meter.set_limits(rulebook.limits(self.profile))
        self.upstreams.prune(0)
        for flow in self.flows:
            flow.review(rulebook)

    def sweep(self) -> None:
        self.upstreams.prune()
        now, pacing = time.monotonic(), self.meter.pacing
        for stream, waiter in self.waiting.items():
            if (waiter.deadline or now) < now:
                stream.time_out()
        for flow in self.flows:
            if flow.guest.abandoned(flow.began, pacing):
                flow.cut(Refusal(400, "the sandbox closed the connection"))

    def evict_half_closed(self) -> bool:
        """Cut one request whose guest has probably left. Return whether there was one."""
        pacing = self.meter.pacing
        for flow in self.flows:
            guest = flow.guest
            if (
                isinstance(guest, Client1)
                and not flow.is_cut
                and guest.is_silent_after_eof(flow.began, pacing, caps.ORPHAN_TIME)
            ):
                flow.cut(Refusal(400, "the sandbox closed the connection"))
                return True
        return False

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.upstreams.close()
        self.meter.settle()
        # These lead back to it, and a full collection is rare.
        self.listeners.clear()


class Flow:
    """An allowed request or relay, from its judgement to its last byte.

    Use it as a context manager, with nothing awaited since the judgement. `cut` ends the block
    with a `Refusal`, wherever it is waiting.
    """

    # The MCP method and tool that it was allowed as.
    rpc: tuple[str, str] | None = None

    def __init__(self, sandbox: Sandbox, guest: Guest, ask: Ask, permit: Permit) -> None:
        self._sandbox = sandbox
        self.guest = guest
        self._ask = ask
        self.permit = permit
        self._address: Address | None = None
        self._refusal: Refusal | None = None
        self.began = time.monotonic()
        task = asyncio.current_task()
        assert task
        self._task = task

    def __enter__(self) -> Self:
        self._sandbox.flows.add(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._sandbox.flows.discard(self)
        if self._refusal and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._refusal from None

    @property
    def is_cut(self) -> bool:
        return self._refusal is not None

    def cut(self, refusal: Refusal) -> None:
        if self._refusal is None and self in self._sandbox.flows:
            self._refusal = refusal
            self._task.cancel()

    def use(self, address: Address | None, permit: Permit) -> None:
        """Note the connection that was made under `permit`, which may be out of date by now."""
        self._address = address
        if permit is not self.permit:
            self._check_address()

    def review(self, rulebook: Rulebook) -> None:
        try:
            permit = self._sandbox.judge(self._ask, rulebook)
            if self.permit.decision.credential not in (None, permit.decision.credential):
                raise Refusal(403, "its credential was withdrawn")
            if permit.scrubber not in (None, self.permit.scrubber) and not self._ask.relayed:
                raise Refusal(403, "replies from this host must now be searched for a secret")
            self._check_gates(self.permit.decision, permit.decision)
            self.permit = permit
            self._check_address()
        except (Refusal, OSError) as error:
            self.cut(Refusal(403, f"the policy changed: {error}"))

    def _check_gates(self, old: Decision, new: Decision) -> None:
        if old.rule and new.rule and old.rule.template != new.rule.template:
            raise Refusal(403, "its template is another")
        if (old.mcp is None) != (new.mcp is None):
            raise Refusal(403, "its rule has gained or lost an MCP gate")
        if new.mcp:
            if self.rpc and (reason := new.mcp.refusal(*self.rpc, new.read_only)):
                raise Refusal(403, reason)
        elif new.read_only and not old.read_only and self._ask.method == "POST":
            raise Refusal(403, f"{new.read_only}, and this request's body was not judged")

    def _check_address(self) -> None:
        upstreams = self._sandbox.upstreams
        if self._address and (reason := upstreams.refusal(self._address, self.permit)):
            raise AddressDenied(self._ask.site.host, reason)
