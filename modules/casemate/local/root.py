"""The part of `up --local` and `down` that needs root: python -m casemate.local.root VERB DIR."""

import asyncio
import contextlib
import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import write_atomic
from casemate.base.layout import SERVICES, Service
from casemate.firecracker import install
from casemate.linux import tools
from casemate.linux.cgroups import Cgroup
from casemate.local import slots, software
from casemate.local.files import LocalLayout
from casemate.local.keeper import Keeper
from casemate.local.offer import VARIABLE, Offer
from casemate.runtime import ipc
from casemate.runtime.config import HostConfig

# Why probes failed, by `monitors.probe_key`. A restart of the machine empties it.
FAILED_PROBES = Path("/run/casemate-probes")


def _give(path: Path, uid: int, gid: int) -> None:
    """Links are never followed, since a service may have planted one."""
    tools.run("chown", "-RhP", f"+{uid}:+{gid}", "--", str(path))


def _free_port(wanted: int) -> int:
    """The same port as last time where possible, so that the SDK's settings stay good."""
    try:
        listener = socket.create_server(("127.0.0.1", wanted))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


def _configure(layout: LocalLayout, slot: slots.Slot) -> HostConfig:
    host_id, port = f"local-{secrets.token_hex(4)}", 0
    if layout.config.exists():
        last = HostConfig.model_validate_json(layout.config.read_bytes())
        host_id, port = last.host_id, last.api_port
    users: dict[Service, int] = {name: slot.first_uid + n for n, name in enumerate(SERVICES)}
    return HostConfig(
        tenant=layout.tenant,
        host_id=host_id,
        users={**users, "supervisor": 0},
        first_sandbox_uid=slot.first_uid + 100,
        cgroup=(slot.cgroup / "sandboxes").name,
        api_port=_free_port(port),
    )


def _try_firecracker(layout: LocalLayout, config: HostConfig, offer: Offer) -> HostConfig:
    from casemate.supervisor import monitors

    if not offer.programs:
        raise CasemateError(offer.lack)
    programs = Path(offer.programs)
    install.version(programs)
    failed = FAILED_PROBES / monitors.probe_key(programs)
    if offer.wanted == "auto" and failed.exists():
        raise CasemateError(f"{failed.read_text()} (To probe again, set {VARIABLE}=firecracker.)")
    config = config.model_copy(update={"monitor": "firecracker", "monitor_dir": programs})
    layout.machines.mkdir(mode=0o700, exist_ok=True)
    try:
        asyncio.run(monitors.choose(layout, config))
    except monitors.ProbeError as error:
        FAILED_PROBES.mkdir(mode=0o755, exist_ok=True)
        write_atomic(failed, str(error).encode())
        raise
    failed.unlink(missing_ok=True)
    return config


def _has_qemu() -> bool:
    return bool(tools.find("qemu-system-x86_64"))


def with_monitor(layout: LocalLayout, config: HostConfig, offer: Offer) -> HostConfig:
    if offer.wanted != "qemu":
        try:
            return _try_firecracker(layout, config, offer)
        except CasemateError as error:
            if offer.wanted == "firecracker":
                raise
            print(f"Not using Firecracker: {error}", file=sys.stderr)
    if not _has_qemu():
        raise CasemateError("there is no QEMU; sudo apt-get install qemu-system-x86")
    return config


def _stop_services(services: Cgroup) -> None:
    """The recorder goes last, and with notice, so that it syncs the log."""
    (services / "keeper").destroy()
    for name in reversed(SERVICES[1:]):
        (services / name).destroy()
    recorder = services / "recorder"
    recorder.signal(signal.SIGTERM)
    deadline = time.monotonic() + 5
    while recorder.pids() and time.monotonic() < deadline:
        time.sleep(0.01)
    recorder.destroy()


def start(layout: LocalLayout, *offer: str) -> None:
    """Start or restart the services. Running sandboxes carry on."""
    slot = slots.claim(layout.root)
    services = slot.cgroup / "services"
    _stop_services(services)
    config = _configure(layout, slot)
    owned = [(layout.log, 0o755, config.users["recorder"])]
    for name, uid in config.users.items():
        owned += [(layout.state(name), 0o700, uid), (layout.socket(name).parent, 0o755, uid)]
    for directory, mode, uid in owned:
        directory.mkdir(mode, parents=True, exist_ok=True)
        if directory.stat().st_uid != uid:
            _give(directory, uid, uid)
    config = with_monitor(layout, config, Offer(*offer))
    write_atomic(layout.config, config.model_dump_json().encode())
    layout.keeper_status.unlink(missing_ok=True)
    layout.output("keeper").parent.mkdir(exist_ok=True)
    cgroup = services / "keeper"
    cgroup.create()
    with layout.keeper_lock.open("wb") as lock, layout.output("keeper").open("ab") as output:
        # The keeper inherits the lock, so the host counts as running from now on.
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(
            cgroup.command(software.python(__spec__.name, "keep", str(layout.root))),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            cwd="/",
            start_new_session=True,
        )


def keep(layout: LocalLayout) -> None:
    config = HostConfig.model_validate_json(layout.config.read_bytes())
    asyncio.run(Keeper(layout, config, slots.claim(layout.root).cgroup / "services").run())


async def _drain(layout: LocalLayout) -> None:
    supervisor = ipc.Client(layout.socket("supervisor"), patience=5 if layout.running() else 0)
    # What a dead supervisor cannot record now, it records at its next start.
    with contextlib.closing(supervisor), contextlib.suppress(ipc.CallError):
        await supervisor.call("drain", timeout=900)


def _drop_unused_images(state: Path) -> None:
    """A supervisor that has crashed cannot."""
    from casemate.supervisor.images import Images
    from casemate.supervisor.store import Store

    if (state / "state.db").exists():
        with contextlib.closing(Store(state / "state.db")) as store:
            Images(state / "images").keep_only([saved.shape for saved in store.saved()])


def stop(layout: LocalLayout) -> None:
    """End every sandbox and service, whatever has crashed. Keys and the log stay."""
    if slot := slots.held_by(layout.root):
        asyncio.run(_drain(layout))
        _stop_services(slot.cgroup / "services")
        slot.cgroup.destroy()
    for directory in (layout.machines, layout.run):
        if directory.exists():
            shutil.rmtree(directory)
    with contextlib.suppress(CasemateError):
        _drop_unused_images(layout.state("supervisor"))
    # At rest it is all the operator's, to read, move or delete without root.
    owner = layout.root.stat()
    _give(layout.root, owner.st_uid, owner.st_gid)
    if slot:
        slot.release()


if __name__ == "__main__":
    os.umask(0o022)
    try:
        verbs: dict[str, Callable[..., None]] = {"start": start, "keep": keep, "stop": stop}
        verbs[sys.argv[1]](LocalLayout(Path(sys.argv[2])), *sys.argv[3:])
    except (CasemateError, OSError) as error:
        sys.exit(f"casemate: {error}")
