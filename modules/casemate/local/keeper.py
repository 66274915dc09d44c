"""Stands in for systemd on a local host: confines the services, and restarts any that ends."""

import asyncio
import contextlib
import json
import os

from casemate.base.files import write_atomic
from casemate.base.layout import SERVICES, Service
from casemate.linux import jail
from casemate.linux.cgroups import Cgroup
from casemate.local import software
from casemate.local.files import LocalLayout
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig

MAX_OUTPUT = 8 << 20


class Keeper:
    def __init__(self, layout: LocalLayout, config: HostConfig, services: Cgroup) -> None:
        self._layout = layout
        self._config = config
        self._services = services
        self._software = software.stamp()
        self._reported = False
        self._status = {
            name: {"pid": None, "uid": config.users[name], "restarts": 0} for name in SERVICES
        }

    async def run(self) -> None:
        self._take_key()
        self._report()
        await asyncio.gather(self._tend(), *map(self._keep, SERVICES))

    def _command(self, service: Service) -> list[str]:
        layout = self._layout
        argv = software.python(f"casemate.{service}", str(layout.root))
        if service == "supervisor":
            return argv
        readable = [*software.list_service_paths(), layout.config.parent, layout.run]
        writable = [layout.state(service), layout.socket(service).parent]
        if service == "recorder":
            writable.append(layout.log)
        return jail.command(
            argv,
            uid=self._config.users[service],
            readable=[(path, path) for path in readable],
            writable=[(path, path) for path in writable],
            unshare=["pid", "net"] if service == "recorder" else ["pid"],
        )

    async def _keep(self, service: Service) -> None:
        cgroup = self._services / service
        status = self._status[service]
        loop = asyncio.get_running_loop()
        pause = 0.0
        while True:
            await asyncio.to_thread(cgroup.create)
            began = loop.time()
            with self._layout.output(service).open("ab") as output:
                process = await asyncio.create_subprocess_exec(
                    *cgroup.command(self._command(service)),
                    stdout=output,
                    stderr=output,
                    env={"PATH": jail.SYSTEM_PATH},
                )
            ready = asyncio.create_task(self._mark_ready(service, cgroup, process.pid))
            code = await process.wait()
            ready.cancel()
            # The disk may be full.
            with contextlib.suppress(OSError):
                os.write(2, f"the {service} ended with status {code}\n".encode())
            status.update(pid=None, restarts=(status["restarts"] or 0) + 1)
            self._report()
            await asyncio.to_thread(cgroup.destroy)
            pause = min(2 * pause + 0.1, 3) if loop.time() - began < 5 else 0
            await asyncio.sleep(pause)

    async def _mark_ready(self, service: Service, cgroup: Cgroup, launched: int) -> None:
        with contextlib.closing(ipc.Client(self._layout.socket(service))) as client:
            while True:
                with contextlib.suppress(ipc.CallError):
                    await client.call("ping")
                    break
                await asyncio.sleep(0.1)
        # A confined service is the child of the process that was launched.
        confined = set() if service == "supervisor" else cgroup.pids() - {launched}
        self._status[service]["pid"] = min(confined, default=launched)
        self._report()

    def _report(self) -> None:
        report = {"pid": os.getpid(), "software": self._software, "services": self._status}
        # On a full disk, keeping the services alive matters more.
        self._reported = False
        with contextlib.suppress(OSError):
            write_atomic(self._layout.keeper_status, json.dumps(report).encode())
            self._reported = True

    def _take_key(self) -> None:
        handover = self._layout.key_handover
        if handover.exists():
            owner = self._config.users["broker"]
            write_atomic(self._layout.sealing_key, handover.read_bytes(), 0o600, owner=owner)
            handover.unlink()

    async def _tend(self) -> None:
        while True:
            if not self._reported:
                self._report()
            with contextlib.suppress(OSError):
                self._take_key()
                for output in map(self._layout.output, ("keeper", *SERVICES)):
                    if output.stat().st_size > MAX_OUTPUT:
                        os.truncate(output, 0)
            await asyncio.sleep(0.2)
