"""What the package gates remember for one sandbox: release dates, redirects and tokens."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from casemate.broker.sandbox import Sandbox

# One unit of weight is about one release of a listing, or 100 bytes.
MAX_CACHE_WEIGHT = 200_000


class ExpiringCache:
    """Evicts the oldest entries once their total weight exceeds `max_weight`."""

    def __init__(self, max_weight: int = MAX_CACHE_WEIGHT) -> None:
        self._max_weight = max_weight
        self._total_weight = 0
        self._entries: OrderedDict[Hashable, tuple[Any, float, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        value, deadline, _ = self._entries.get(key, (None, 0.0, 0))
        return value if time.monotonic() < deadline else None

    def put(self, key: Hashable, value: object, ttl: float, weight: int = 1) -> None:
        self.discard(key)
        self._entries[key] = value, time.monotonic() + ttl, weight
        self._total_weight += weight
        while self._total_weight > self._max_weight:
            self.discard(next(iter(self._entries)))

    def discard(self, key: Hashable) -> None:
        self._total_weight -= self._entries.pop(key, (None, 0.0, 0))[2]


_caches: WeakKeyDictionary[Sandbox, tuple[object, ExpiringCache]] = WeakKeyDictionary()


def get_cache(sandbox: Sandbox) -> ExpiringCache:
    """Return the sandbox's cache. A change of the policy or of a secret empties it."""
    release = sandbox.shared.rulebook().release
    generation = release.tenant.digest, release.secrets
    if sandbox not in _caches or _caches[sandbox][0] != generation:
        _caches[sandbox] = generation, ExpiringCache()
    return _caches[sandbox][1]
