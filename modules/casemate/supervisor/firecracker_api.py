"""Firecracker's API: each request that the supervisor makes, and the client that sends it."""

import http.client
import os
import socket
import stat
from typing import Any, NamedTuple

import orjson

from casemate.base.errors import CasemateError
from casemate.base.text import printable
from casemate.firecracker.cpu_template import CpuTemplate
from casemate.guest.contract import GUEST_MAC
from casemate.supervisor.monitor import KERNEL_ARGUMENTS, Shape
from casemate.supervisor.network import TAP

# At the top of the jail, so that its path has no directory that the monitor could swap.
SOCKET = "api.socket"
# Saving a large guest writes all of its memory.
PATIENCE_SECONDS = 600
# A restored guest's vCPUs can disagree about the time-stamp counter, so it uses KVM's clock.
BOOT_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=k 8250.nr_uarts=0 clocksource=kvm-clock"
# For each drive. A bucket holds a whole second, since a request that overfills one never ends.
DRIVE_LIMIT = {
    "bandwidth": {"size": 256 << 20, "refill_time": 1000},
    "ops": {"size": 10_000, "refill_time": 1000},
}


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, Any]


def describe(shape: Shape, cpu_template: CpuTemplate) -> list[Request]:
    """The whole machine: three or four drives and one link, and no other device."""
    size = {"vcpu_count": shape.vcpus, "mem_size_mib": shape.memory >> 20, "smt": False}
    boot = {"kernel_image_path": "/vm/kernel", "boot_args": BOOT_ARGUMENTS}
    if shape.initramfs:
        boot["initrd_path"] = "/vm/initramfs"
    link = {"iface_id": "net", "host_dev_name": TAP, "guest_mac": GUEST_MAC}
    drives = (
        {
            "drive_id": name,
            "path_on_host": f"/vm/{name}",
            "is_root_device": False,
            "is_read_only": name in ("agent", "root"),
            "rate_limiter": DRIVE_LIMIT,
            # By default a guest's flush does nothing. Only a workspace must survive a power cut.
            **({"cache_type": "Writeback"} if name == "workspace" else {}),
        }
        for name in ("agent", "root", "disk", *["workspace"] * shape.workspace_drive)
    )
    return [
        Request("PUT", "/machine-config", size),
        Request("PUT", "/cpu-config", cpu_template.to_request_body()),
        Request("PUT", "/boot-source", boot),
        *(Request("PUT", f"/drives/{drive['drive_id']}", drive) for drive in drives),
        Request("PUT", "/network-interfaces/net", link),
    ]


def reopen(drive: str) -> Request:
    """The guest is told the size that the drive's file has now."""
    return Request("PATCH", f"/drives/{drive}", {"drive_id": drive, "path_on_host": f"/vm/{drive}"})


START = Request("PUT", "/actions", {"action_type": "InstanceStart"})
PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})
SAVE = Request(
    "PUT",
    "/snapshot/create",
    {"snapshot_type": "Full", "snapshot_path": "/vm/new-state", "mem_file_path": "/vm/new-memory"},
)
# The guest stays paused, and its memory is a private mapping of a file that clones share.
LOAD = Request(
    "PUT",
    "/snapshot/load",
    {
        "snapshot_path": "/vm/state",
        "mem_backend": {"backend_type": "File", "backend_path": "/vm/memory"},
        "resume_vm": False,
    },
)


def connect(pid: int) -> socket.socket:
    """The monitor owns its jail, and could put a link to any of the host's sockets there."""
    fd = os.open(f"/proc/{pid}/root/{SOCKET}", os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            raise CasemateError("something has replaced Firecracker's socket")
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(PATIENCE_SECONDS)
            sock.connect(f"/proc/self/fd/{fd}")
            return sock.dup()
    finally:
        os.close(fd)


def send(pid: int, *requests: Request) -> None:
    connection = http.client.HTTPConnection("localhost")
    # It must never dial by itself.
    connection.auto_open = 0
    try:
        connection.sock = connect(pid)
        for method, path, body in requests:
            headers = {"Content-Type": "application/json"}
            connection.request(method, path, orjson.dumps(body), headers)
            response = connection.getresponse()
            said = printable(response.read(1000).decode(errors="replace"))
            if response.status != http.HTTPStatus.NO_CONTENT:
                raise CasemateError(f"Firecracker refused {method} {path}: {said}")
    except (OSError, http.client.HTTPException) as error:
        raise CasemateError(f"Firecracker does not answer: {printable(str(error))}") from error
    finally:
        connection.close()
