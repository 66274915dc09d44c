"""The limits of one budget, which a sandbox shares with its forks."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING

from casemate.broker.messages import Refusal
from casemate.broker.pace import Bucket, Rate
from casemate.broker.store import Store
from casemate.policy.compiled import Limits

if TYPE_CHECKING:
    from casemate.broker.models.spend import MeteredCall

_BURST_SECONDS = 0.1
_MAX_RECENT_ENTRIES = 2048
# Past any limit, and far within what SQLite can store.
_MOST_COST = 10**16


def nano(usd: Decimal) -> int:
    return math.ceil(usd.scaleb(9))


def dollars(nanodollars: int) -> str:
    return f"{Decimal(nanodollars).scaleb(-9).normalize():f}"


class Count:
    """A stored count. Nothing is awaited between its check and its rise, so callers cannot race.

    The stored figure runs ahead of the true one by a lease, of at most 1% of the limit. A crash
    then costs the sandbox a little, and never gives it more.
    """

    def __init__(self, store: Store, budget: str, name: str, unit: str, lease: int) -> None:
        self._store = store
        self._budget = budget
        self._name = name
        self._unit = unit
        self._lease = lease
        self.used = self._stored = store.used(budget, name)
        self.limit: int | None = None

    def set_limit(self, limit: int | None) -> None:
        if limit != self.limit:
            self.limit = limit
            self.settle()

    def require(self, amount: int) -> None:
        if self.limit is not None and self.used + amount > self.limit:
            raise Refusal(
                403,
                f"this would pass limits.{self._name}: the sandbox has used {self.used} "
                f"of its {self.limit} {self._unit}",
            )

    def charge(self, amount: int) -> None:
        used = self.used + amount
        if self.limit is not None:
            self.require(amount)
        if used > self._stored:
            lease = self._lease if self.limit is None else min(self._lease, self.limit // 100)
            self._store.set_used(self._budget, self._name, used + lease)
            self._stored = used + lease
        self.used = used

    def settle(self) -> None:
        """Hand back the unused part of the lease."""
        if self._stored != self.used:
            with contextlib.suppress(Refusal):
                self._store.set_used(self._budget, self._name, self.used)
                self._stored = self.used


class RecentEntries[T](dict[str, T]):
    """Holds the newest `_MAX_RECENT_ENTRIES`, in memory only."""

    def put(self, key: str, value: T) -> None:
        self[key] = value
        if len(self) > _MAX_RECENT_ENTRIES:
            del self[next(iter(self))]


class Spend(Count):
    """In nanodollars. A reservation is stored as spent, so a crash leaves it so."""

    def __init__(self, store: Store, budget: str) -> None:
        super().__init__(store, budget, "spend", "nanodollars", 0)
        self._reserved = 0
        self._changed = asyncio.Event()
        # By id: the tokens of a response or an output item, and the charge for a background call.
        self.response_tokens = RecentEntries[int]()
        self.background_calls = RecentEntries[tuple["MeteredCall", int]]()

    def set_limit(self, limit: int | None) -> None:
        super().set_limit(limit)
        self._changed.set()

    async def reserve(self, fit_to_budget: Callable[[int], int]) -> int:
        """Reserve and return the amount that `fit_to_budget` gives for the unspent budget.

        A call that only others' reservations keep out waits for them to be settled.
        """
        amount = 0
        while self.limit is not None:
            spent = self.used - self._reserved
            amount = fit_to_budget(self.limit - spent)
            if self.used + amount <= self.limit:
                break
            if spent + amount > self.limit:
                raise Refusal(
                    403,
                    f"this could pass limits.spend: the sandbox has spent {dollars(spent)} of its "
                    f"{dollars(self.limit)} USD, and the call could cost {dollars(amount)}",
                )
            self._changed.clear()
            await self._changed.wait()
        self.charge(amount)
        self._reserved += amount
        return amount

    def settle_call(self, reserved: int, cost: int) -> None:
        self._reserved -= reserved
        self.used += min(cost, _MOST_COST) - reserved
        self.settle()
        self._changed.set()


class Meter:
    def __init__(self, store: Store, budget: str) -> None:
        self._upload = Count(store, budget, "upload", "bytes", 1 << 20)
        self._download = Count(store, budget, "download", "bytes", 16 << 20)
        self._requests = Count(store, budget, "requests", "requests", 1000)
        self.spend = Spend(store, budget)
        # Bytes are counted before they move.
        self.send = self._upload.charge
        self.receive = self._download.charge
        self.expect = self._download.require
        # The bandwidth in each direction.
        self.up: Bucket | None = None
        self.down: Bucket | None = None
        self.connections = 0
        self.most_connections: int | None = None

    def set_limits(self, limits: Limits) -> None:
        self._upload.set_limit(limits.upload)
        self._download.set_limit(limits.download)
        self._requests.set_limit(limits.requests)
        self.spend.set_limit(None if limits.spend is None else nano(limits.spend))
        self.most_connections = limits.connections
        if (bandwidth := limits.bandwidth) is None:
            self.up = self.down = None
        elif self.up is None or self.up.rate.per_second != bandwidth:
            rate = Rate(bandwidth, bandwidth * _BURST_SECONDS)
            self.up, self.down = Bucket(rate), Bucket(rate)

    def admit(self, head: int, body: int) -> None:
        """Count a request and its head, unless it is bound to pass a limit."""
        self._upload.require(head + body)
        self._download.require(1)
        self._requests.charge(1)
        self._upload.charge(head)

    @property
    def pacing(self) -> bool:
        """Whether anything is waiting for its share of the bandwidth."""
        return any(bucket and bucket.in_debt for bucket in (self.up, self.down))

    def settle(self) -> None:
        for count in (self._upload, self._download, self._requests):
            count.settle()
