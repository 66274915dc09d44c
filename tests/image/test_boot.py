"""The real kernel and python root, under QEMU, with no network behind the guest's interface."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from casemate.image.build import build

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(3600)]

WORKLOADS = Path(__file__).with_name("workloads.sh")


def boot(tmp_path, arguments):
    """Run workloads.sh as process 1 until it ends, and return what the serial port got."""
    images = build(["python"], print)
    scratch, script = tmp_path / "scratch", tmp_path / "script"
    subprocess.run(["/sbin/mkfs.ext4", "-q", scratch, "256M"], check=True)
    script.write_bytes(WORKLOADS.read_bytes().ljust(1 << 16, b"\n"))
    disks = [(images["agent"].path, "on"), (images["root-python"].path, "on")]
    disks += [(scratch, "off"), (script, "on")]
    command = shlex.split(
        "qemu-system-x86_64 -M microvm,pit=off,pic=off -accel tcg -cpu max -smp 2 -m 512 "
        "-nodefaults -no-reboot -display none -serial stdio "
        "-global virtio-mmio.force-legacy=false "
        "-device virtio-rng-device -netdev hubport,id=n,hubid=0 -device virtio-net-device,netdev=n"
    )
    for number, (path, read_only) in enumerate(disks):
        command += ["-drive", f"id=d{number},file={path},format=raw,if=none,read-only={read_only}"]
        command += ["-device", f"virtio-blk-device,drive=d{number}"]
    command += ["-kernel", images["kernel"].path, "-append"]
    command += [f"reboot=t tsc=reliable tsc_early_khz=2000000 root=/dev/vdb {arguments}"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


@pytest.mark.long
def test_real_workloads_run(tmp_path):
    console = boot(tmp_path, "console=ttyS0 quiet init=/bin/bash -- /dev/vdd")
    checks = re.findall(r"^(?:check|python) ([\w-]+) ", WORKLOADS.read_text(), re.MULTILINE)
    assert len(checks) > 20
    assert re.findall(r"^ok ([\w-]+)", console, re.MULTILINE) == checks, console


def test_the_serial_port_is_silent_unless_asked_for(tmp_path):
    assert boot(tmp_path, "init=/bin/echo -- hello") == ""
