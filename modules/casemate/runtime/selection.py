"""What a list call wants. The supervisor picks the page, so only that is sent and parsed."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from casemate.crypto.apikeys import ApiKey
from casemate.runtime.sandbox import Sandbox, Snapshot


def place(item: Sandbox | Snapshot) -> str:
    """Lists are in this order. As a page's token, it stays good when the item there has gone."""
    return f"{item.listed_at:020.6f}-{item.id}"


class Selection(BaseModel, extra="forbid"):
    key: ApiKey
    count: int = Field(ge=1)
    descending: bool = True
    after: str | None = None
    # Of sandboxes.
    states: tuple[str, ...] = ("running", "paused")
    labels: tuple[tuple[str, str], ...] = ()
    profile: str | None = None
    since: float | None = None
    # Of snapshots.
    source: str | None = None
    name: str | None = None

    def sandboxes(self, every: Iterable[Sandbox]) -> list[Sandbox]:
        labels = set(self.labels)
        return self._page(
            each
            for each in every
            if self.key.opens(each.profile)
            and each.state in self.states
            and each.metadata.items() >= labels
            and self.profile in (None, each.profile)
            and (self.since is None or round(each.started, 6) >= self.since)
        )

    def snapshots(self, every: Iterable[Snapshot]) -> list[Snapshot]:
        return self._page(
            each
            for each in every
            if self.key.opens(each.sandbox.profile)
            and self.source in (None, each.sandbox.id)
            and self.name in (None, each.id, each.name)
        )

    def _page[Item: (Sandbox, Snapshot)](self, found: Iterable[Item]) -> list[Item]:
        placed, after = {place(each): each for each in found}, self.after
        left = (p for p in placed if not after or (p < after if self.descending else p > after))
        return [placed[p] for p in sorted(left, reverse=self.descending)[: self.count]]
