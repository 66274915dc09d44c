"""A sandbox gets what its profile says, and its excesses stay its own."""

import os
import subprocess
import time

import pytest

from tests.rigs.host import PATIENCE, Host, eventually, proc_status, sh

pytestmark = [
    pytest.mark.guest,
    pytest.mark.usefixtures("each_kernel"),
    # The second run takes minutes, so it is left to `./dev matrix`.
    pytest.mark.parametrize(
        "each_kernel", ["minimal", pytest.param("debian", marks=pytest.mark.matrix)], indirect=True
    ),
]

EXCESSES = {
    "fork bomb": (
        "python3 -uc 'import os\nwhile True:\n try: os.fork()\n except OSError: print(\"hit\")'",
        "",
    ),
    "memory hog": (
        "while :; do python3 -c 'b = bytearray(200 << 20); c = b[:]; d = b[:]'; echo $?; done",
        "137",
    ),
    "full disk": ("cat /dev/zero > big; while :; do cat /dev/zero >> big; done", "No space left"),
}


def test_guest_has_its_profiles_size(create):
    show = "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; cat /sys/block/vdc/size"
    cpus, kib, sectors = map(int, sh(create("large"), show).stdout.split())
    assert (cpus, sectors * 512) == (2, 1 << 30)
    assert 300 << 10 < kib <= 384 << 10


def test_monitor_is_held_by_its_cgroup(host, sandbox):
    def value(*names):
        directories = host.cgroup(sandbox).directories
        files = (directory / name for directory in directories for name in names)
        return next(file for file in files if file.exists()).read_text().split()[0]

    assert value("cpu.max", "cpu.cfs_quota_us") == "100000"
    assert 256 << 20 < int(value("memory.max", "memory.limit_in_bytes")) < 1 << 30
    assert value("pids.max").isdigit()


@pytest.mark.parametrize("excess", EXCESSES)
def test_neighbour_keeps_working(host, create, upstream, excess):
    command, sign = EXCESSES[excess]
    culprit, neighbour = (create(timeout=300 * PATIENCE) for _ in range(2))
    running = culprit.commands.run(command, background=True, timeout=0)
    if sign:
        assert any(sign in (out or err) for out, err, _ in running)
    else:
        running.disconnect()
        # The bomb has gone off once it has used most of the guest's memory.
        eventually(lambda: private_memory(host.monitor_pid(culprit)) > 200 << 20, 120)
    work = "head -c 20M /dev/zero > file && python3 -c 'bytearray(50 << 20)' && curl -sS {}"
    for sandbox in (neighbour, create()):
        assert sh(sandbox, work.format("https://api.billing.example/v1/x")).stdout == "ok"
    assert host.disk(culprit).stat().st_blocks * 512 <= 257 << 20
    assert culprit.kill()
    assert not host.cgroup(culprit).pids()


def private_memory(pid):
    with open(f"/proc/{pid}/statm") as file:  # noqa: PTH123
        _, resident, shared = map(int, file.read().split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def test_lifetime_ends_the_sandbox_and_cannot_be_extended(host, create):
    sandbox = create("brief")
    time.sleep(1)
    sandbox.set_timeout(6)
    info = sandbox.get_info()
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(6, abs=0.01)
    eventually(lambda: "sandbox.expire" in host.events(sandbox), 30)
    assert not sandbox.is_running()
    assert not host.cgroup(sandbox).pids()


def test_guest_that_shuts_down_is_cleaned_up(host, sandbox):
    reboot = "import ctypes, time; time.sleep(1); ctypes.CDLL(None).reboot(0x1234567)"
    sandbox.commands.run(f"python3 -c '{reboot}'", user="root", background=True)
    eventually(lambda: "sandbox.lost" in host.events(sandbox))
    assert not host.disk(sandbox).exists()


def test_largest_sandbox_goes_before_the_hosts_disk_fills(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3200M", "none", tmp_path], check=True)
    host = Host(tmp_path, "version: 1\nprofiles:\n  base: {image: python, memory: 256MiB}\n")
    try:
        with host.serving():
            small, large = host.create(), host.create()
            sh(large, "head -c 30M /dev/zero > file; sync")
            with (tmp_path / "ballast").open("wb") as ballast:
                free = os.statvfs(tmp_path)
                size = free.f_bavail * free.f_frsize - (1 << 30) + (10 << 20)
                os.posix_fallocate(ballast.fileno(), 0, size)
            eventually(lambda: "sandbox.kill" in host.events(large), 20)
            assert sh(small, "echo alive").stdout == "alive\n"
            with pytest.raises(Exception, match="free disk"):
                host.create(retries=0)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_an_idle_guest_lets_its_monitor_sleep(host, sandbox, each_kernel):
    def wakings_in_a_second():
        before = int(proc_status(pid)["voluntary_ctxt_switches"])
        time.sleep(1)
        return int(proc_status(pid)["voluntary_ctxt_switches"]) - before

    pid = host.monitor_pid(sandbox)
    # Debian's kernel has more background timers. Its periodic tick would add 250 a second.
    limit = {"minimal": 15, "debian": 100}[each_kernel]
    eventually(lambda: wakings_in_a_second() < limit, 20)
