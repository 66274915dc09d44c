"""Records each release, key and secret that reaches the host, and who it came from."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from casemate.base.files import write_atomic
from casemate.runtime.ipc import CallError
from casemate.runtime.journal import Journal
from casemate.runtime.release import LiveRelease, Release

POLL_SECONDS = 0.25

_Summary = dict[str, Any]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _summary(release: Release, isolation: str) -> _Summary:
    substitute = release.get_substitute(isolation)
    return {
        "v": 1,
        "release": {
            "policy": release.tenant.digest,
            "serial": release.origin.serial,
            "images": {name: image.sha256 for name, image in release.images.items()},
            **({"substitute_kernel": substitute} if substitute else {}),
        },
        "key": {k.name: [_digest(k.model_dump_json()), k.by] for k in release.api_keys.values()},
        "secret": {
            name: [_digest(sealed), release.secret_authors.get(name)]
            for name, sealed in release.secrets.items()
        },
    }


def _events(old: _Summary, new: _Summary, author: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if old != new:
        yield "host.release", {"actor": author, **new["release"]}
    for kind in ("key", "secret"):
        before, after = old.get(kind, {}), new[kind]
        for name in sorted({*before, *after}):
            if before.get(name) != after.get(name):
                action = "added" if name not in before else "replaced"
                action, by = (action, after[name][1]) if name in after else ("removed", None)
                yield f"host.{kind}", {"actor": by or author, "name": name, "action": action}


async def record_releases(path: Path, state: Path, journal: Journal, isolation: str = "") -> None:
    live, file, recorded = LiveRelease(path, overlays=False), state / "release.json", None
    last = json.loads(file.read_bytes()) if file.exists() else {}
    while True:
        if (release := live.get()) is not recorded:
            summary, origin = _summary(release, isolation), release.origin
            # Until it works. A record may then be there twice, and is never missing.
            with contextlib.suppress(CallError, OSError):
                for event, fields in _events(last, summary, origin.author):
                    await journal.record(event, **fields, commit=origin.commit)
                last = summary
                write_atomic(file, json.dumps(summary).encode(), 0o600)
                recorded = release
        await asyncio.sleep(POLL_SECONDS)
