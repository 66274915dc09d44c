"""Rates with a burst allowance, and fair turns on the event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple


class Rate(NamedTuple):
    per_second: float
    burst: float


class Bucket:
    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self._tokens = rate.burst
        self._filled = time.monotonic()

    def _fill(self) -> None:
        now = time.monotonic()
        earned = (now - self._filled) * self.rate.per_second
        self._tokens = min(self.rate.burst, self._tokens + earned)
        self._filled = now

    @property
    def in_debt(self) -> bool:
        self._fill()
        return self._tokens < 0

    def take(self) -> bool:
        """Take one token if there is one."""
        self._fill()
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def spend(self, amount: float) -> bool:
        """Leave any debt to the next that waits. Return whether there is one."""
        self._fill()
        self._tokens -= amount
        return self._tokens < 0

    async def wait(self, amount: float = 1) -> None:
        """Take `amount` and wait out any debt, so that concurrent callers queue in order."""
        if self.spend(amount):
            await asyncio.sleep(-self._tokens / self.rate.per_second)


class Turns:
    """One sandbox's share of the event loop.

    Its connections together get a few milliseconds of each pass, and then queue for one step a
    pass. So its neighbours wait no longer for 256 busy connections than for one.
    """

    def __init__(self, quantum: float) -> None:
        self._quantum = quantum
        self._deadline: float | None = None
        self._queue = asyncio.Lock()
        self._resting = asyncio.Lock()
        self._due: list[Callable[[], None]] = []

    def spent(self) -> bool:
        """Whether `take` would wait."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._quantum
            asyncio.get_running_loop().call_soon(self._renew)
            return False
        return time.monotonic() > self._deadline

    async def take(self) -> None:
        """Call this before each bounded piece of work."""
        if self.spent():
            async with self._queue:
                await asyncio.sleep(0)

    def soon(self, work: Callable[[], None]) -> None:
        """As `call_soon`, with one handle for all of a pass."""
        if not self._due:
            asyncio.get_running_loop().call_soon(self._do_due)
        self._due.append(work)

    def _do_due(self) -> None:
        due, self._due = self._due, []
        for work in due:
            work()

    async def heavy[T](self, work: Callable[..., T], *arguments: object) -> T:
        """Do work that cannot be split, then leave the loop to others for as long as it took."""
        async with self._resting:
            await self.take()
            began = time.thread_time()
            try:
                return work(*arguments)
            finally:
                if (took := time.thread_time() - began) > self._quantum:
                    await asyncio.sleep(took)

    def _renew(self) -> None:
        self._deadline = None


async def together(*works: Coroutine[Any, Any, None], until_first: bool = False) -> None:
    """Run until all end, or with `until_first` the first that was given, or until one fails."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        pending = set(tasks)
        while pending and not (until_first and tasks[0].done()):
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        # They may be watching sockets that the caller is about to close.
        await asyncio.gather(*tasks, return_exceptions=True)
