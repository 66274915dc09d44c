"""What holds for real Firecracker alone. `python -m tests.rigs.nested` runs these."""

import json
import os
import time
from pathlib import Path

import pytest

from casemate.drill import intruder
from casemate.supervisor import firecracker_api as api
from tests.rigs.host import proc_status, sh

pytestmark = [
    pytest.mark.guest,
    pytest.mark.skipif(
        os.environ.get("CASEMATE_MONITOR") == "qemu", reason="NOT RUN: needs real Firecracker"
    ),
]


def test_up_picks_firecracker(host):
    status = host.status()
    assert (status["monitor"], status["isolation"]) == ("firecracker", "hardware")


def test_every_thread_is_filtered_and_charged_to_the_sandbox(host, create):
    sandboxes = create("large"), create()
    for sandbox in sandboxes:
        names = sorted(proc_status(pid)["Name"] for pid in host.cgroup(sandbox).pids())
        assert names == ["firecracker", "kvm-pit/1"]
    tasks = Path(f"/proc/{host.monitor_pid(sandboxes[0])}/task").iterdir()
    seccomp = {s["Name"]: s["Seccomp"] for s in (proc_status(task.name) for task in tasks)}
    for name in ("firecracker", "fc_api", "fc_vcpu 0", "fc_vcpu 1"):
        assert seccomp[name] == "2"
    # The thread ends with its own VM, so each sandbox was charged for the right one.
    timers = [host.cgroup(sandbox).pids() - {host.monitor_pid(sandbox)} for sandbox in sandboxes]
    sandboxes[0].kill()
    assert [Path(f"/proc/{pid}").exists() for (pid,) in timers] == [False, True]


def test_guest_has_no_other_device_and_no_serial_port(sandbox):
    show = "cat /sys/bus/virtio/devices/*/device; ls /sys/bus/pci/devices; ls /dev | grep ttyS"
    assert sh(sandbox, show).stdout.split() == ["0x0002"] * 3 + ["0x0001"]


def test_clone_keeps_its_disk_limits(host, sandbox):
    with api.connect(host.monitor_pid(sandbox)) as sock:
        sock.sendall(b"GET /vm/config HTTP/1.1\r\n\r\n")
        answer = sock.recv(65536).decode().replace(" ", "")
    for bucket in api.DRIVE_LIMIT.values():
        assert answer.count(f'"size":{bucket["size"]},') == 3


def test_clock_is_right_after_a_restore_and_timers_fire(create):
    sandbox = create()
    before = time.time()
    show = "cat /sys/devices/system/clocksource/*/current_clocksource; sleep 1; date +%s.%N"
    source, now = sh(sandbox, show).stdout.split()
    assert source == "kvm-clock"
    assert before < float(now) < time.time() + 1


def test_guest_is_not_offered_nesting_on_a_host_that_allows_it(sandbox):
    parameters = [path.read_text() for path in Path("/sys/module").glob("kvm_*/parameters/nested")]
    if not {"1\n", "Y\n"} & set(parameters):
        pytest.skip("NOT RUN: this host's KVM has nested=0, which hides both flags by itself")
    sandbox.files.write("intruder.py", Path(intruder.__file__).read_text())
    plan = json.dumps({"leaves": [0x1, 0x8000_0001]})
    for _ in ("clone", "resumed"):
        output = sh(sandbox, f"python3 intruder.py '{plan}' read_cpuid_ecx").stdout
        ((basic_ecx, extended_ecx),) = json.loads(output)
        is_guest, has_vmx, has_svm = basic_ecx >> 31, basic_ecx >> 5 & 1, extended_ecx >> 2 & 1
        assert (is_guest, has_vmx, has_svm) == (1, 0, 0)
        sandbox.pause(request_timeout=300)
        sandbox.connect(request_timeout=300)
