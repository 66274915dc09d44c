"""The host's requests about files."""

import asyncio
import errno
import functools
import os
from pathlib import Path

from casemate.guest import files, transfer, users
from casemate.guest.call import Call, Handler, Reply
from casemate.guest.watch import Watcher
from casemate.guest.wire import Refusal

MAX_WATCHERS = 64
# Any other errno means that the operation does not apply to the caller's path.
_ERROR_CODES = {
    errno.ENOENT: "not_found",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "no_space"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE, errno.ENOMEM), "resource_exhausted"),
    errno.EIO: "internal",
}


async def _translate_errors(handler: Handler, call: Call) -> Reply | None:
    """Clients match on envd's errno text, which is Go's: strerror in lower case."""
    try:
        return await handler(call)
    except OSError as error:
        if error.errno is None:
            raise
        paths = [error.filename or call.request.get("path"), error.filename2]
        message = f"{' -> '.join(str(path) for path in paths if path)}: "
        message += os.strerror(error.errno).lower()
        raise Refusal(_ERROR_CODES.get(error.errno, "invalid_argument"), message) from None


def _path(call: Call, name: str = "path") -> Path:
    return files.restore_name_bytes(Path(users.resolve(users.account(call["user"]), call[name])))


def _watcher(call: Call) -> Watcher:
    return Watcher(_path(call), recursive=call["recursive"], with_entries=call["include_entry"])


class FileCalls:
    def __init__(self) -> None:
        self._watchers: dict[str, Watcher] = {}

    def handlers(self) -> dict[str, Handler]:
        names = "stat make_dir move list_dir remove read write watch new_watcher events end_watcher"
        return {
            name: functools.partial(_translate_errors, getattr(self, name))
            for name in names.split()
        }

    async def stat(self, call: Call) -> Reply:
        return {"entry": files.describe(_path(call))}

    async def make_dir(self, call: Call) -> Reply:
        return {"entry": files.make_directory(_path(call), users.account(call["user"]))}

    async def move(self, call: Call) -> Reply:
        paths = _path(call), _path(call, "destination")
        return {"entry": await asyncio.to_thread(files.move, *paths, users.account(call["user"]))}

    async def list_dir(self, call: Call) -> None:
        entries = await asyncio.to_thread(files.listing, _path(call), call["depth"])
        await call.send_list("entries", entries)

    async def remove(self, call: Call) -> None:
        await asyncio.to_thread(files.remove, _path(call))

    async def read(self, call: Call) -> None:
        with files.open_to_read(_path(call)) as file:
            await transfer.run(transfer.send, call, file)

    async def write(self, call: Call) -> Reply:
        path = _path(call)
        with files.open_to_write(path, users.account(call["user"]), call["metadata"]) as file:
            await transfer.run(transfer.receive, call, file)
        return {"entry": files.describe(path)}

    async def watch(self, call: Call) -> None:
        watcher = _watcher(call)

        async def report() -> None:
            await call.send({})
            while True:
                await watcher.changed.wait()
                await call.send_list("events", watcher.take())

        reporting = asyncio.create_task(report())
        try:
            await call.until_hang_up(reporting)
            if reporting.done():
                reporting.result()
        finally:
            reporting.cancel()
            watcher.close()

    async def new_watcher(self, call: Call) -> Reply:
        if len(self._watchers) >= MAX_WATCHERS:
            raise Refusal("resource_exhausted", f"there are {MAX_WATCHERS} watchers; stop some")
        name = os.urandom(8).hex()
        self._watchers[name] = _watcher(call)
        return {"watcher": name}

    async def events(self, call: Call) -> None:
        await call.send_list("events", self._find(call).take())

    async def end_watcher(self, call: Call) -> None:
        self._find(call).close()
        del self._watchers[call["watcher"]]

    def _find(self, call: Call) -> Watcher:
        if call["watcher"] not in self._watchers:
            raise Refusal("not_found", "there is no such watcher")
        return self._watchers[call["watcher"]]
