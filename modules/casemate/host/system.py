"""The kernel and the system beneath the services, after Firecracker's docs/prod-host-setup.md."""

from pathlib import Path

from casemate.host import needs
from casemate.host.needs import Need

SYSCTLS = {
    # Nothing can be learnt of the kernel's memory, or of another process's.
    "kernel.kptr_restrict": "2",
    "kernel.dmesg_restrict": "1",
    "kernel.yama.ptrace_scope": "2",
    "fs.suid_dumpable": "0",
    # These are common first steps from a hijacked monitor into the kernel.
    "kernel.unprivileged_bpf_disabled": "1",
    "kernel.io_uring_disabled": "2",
    "kernel.perf_event_paranoid": "3",
    "kernel.unprivileged_userns_clone": "0",
    "vm.unprivileged_userfaultfd": "0",
    "dev.tty.ldisc_autoload": "0",
    # Root works in directories that services own.
    "fs.protected_symlinks": "1",
    "fs.protected_hardlinks": "1",
    # As `quiet loglevel=1`: writing to a serial console stalls the start of every machine.
    "kernel.printk": "1 4 1 7",
    "net.ipv4.tcp_syncookies": "1",
}
# Its stricter value, 3, cannot be lowered until the next boot, and should not be then.
_PTRACE = "kernel.yama.ptrace_scope"
_SMT = "/sys/devices/system/cpu/smt/control"
_KSM = "/sys/kernel/mm/ksm/run"
_IN_CONTAINER = "systemd-detect-virt -qc && echo a container cannot change the kernel it shares"
KVM_MODULES = ("kvm_intel", "kvm_amd")
_UPDATES = """\
APT::Periodic::Update-Package-Lists "1";
APT::Periodic::Unattended-Upgrade "1";
"""


def _sysctl(name: str, value: str) -> Need:
    path = f"/proc/sys/{name.replace('.', '/')}"
    # A container has its own network settings.
    shared = "false" if name.startswith("net.") else _IN_CONTAINER
    obstacle = f"{shared} || [ -e {path} ] || echo this kernel has no such setting"
    probe = f"sed s/^3$/{value}/ {path}" if name == _PTRACE else f"cat {path}"
    return Need(f"sysctl {name}", probe, value, f"echo {value} > {path}", obstacle=obstacle)


def _forbid_nested_virtualization() -> Need:
    """`nested` is read-only once a module is loaded, and udev loads it before the first deploy."""
    for_each_module = f"for module in {' '.join(KVM_MODULES)}; do"
    # kvm_intel prints Y or N, and kvm_amd prints 1 or 0.
    is_nested = "grep -qsx '[Y1]' /sys/module/$module/parameters/nested"
    # Each VM holds a reference to the module, and the kernel unloads none that is referenced.
    is_in_use = "grep -qsvx 0 /sys/module/$module/refcnt"
    in_use_reason = "guests are using the KVM module, which gets nested=0 at the next reboot"
    reload_module = "modprobe -r $module; modprobe $module nested=0"
    return Need(
        "no nested virtualization",
        f"state=off; {for_each_module} {is_nested} && state=on; done; echo $state",
        "off",
        f"{for_each_module} if {is_nested}; then {reload_module}; fi; done",
        obstacle=f"{_IN_CONTAINER} || {for_each_module} {is_in_use} && echo {in_use_reason}; done",
    )


def kernel() -> list[Need]:
    """Each setting twice: in a file for the next boot, and in the running kernel."""
    lines = {name: f"-{name} = {value}" for name, value in SYSCTLS.items()}
    # Writing 2 stops KSM, and parts the pages that it has already merged.
    at_boot = f"w- {_SMT} - - - - off\nw- {_KSM} - - - - 2"
    module_options = "\n".join(f"options {module} nested=0" for module in KVM_MODULES)
    no_kvm = "grep -qwE 'vmx|svm' /proc/cpuinfo || echo the processor offers no virtualization"
    return [
        # The last file to name a setting wins.
        needs.file(Path("/etc/sysctl.d/00-casemate.conf"), lines.pop(_PTRACE)),
        needs.file(Path("/etc/sysctl.d/99-zz-casemate.conf"), "\n".join(lines.values())),
        needs.file(Path("/etc/tmpfiles.d/casemate.conf"), at_boot),
        needs.file(Path("/etc/modules-load.d/casemate.conf"), "tun"),
        needs.file(Path("/etc/modprobe.d/zz-casemate.conf"), module_options),
        *(_sysctl(name, value) for name, value in SYSCTLS.items()),
        Need(
            "no SMT",
            f"grep -qsx on {_SMT} && echo on || echo off",
            "off",
            f"echo off > {_SMT}",
            obstacle=_IN_CONTAINER,
        ),
        Need(
            "no KSM",
            f"grep -qsx 1 {_KSM} && echo on || echo off",
            "off",
            f"echo 2 > {_KSM}",
            obstacle=_IN_CONTAINER,
        ),
        Need(
            "no swap",
            "systemctl is-enabled swap.target; tail -n +2 /proc/swaps",
            "masked",
            "systemctl mask -q swap.target; swapoff -a",
            obstacle=_IN_CONTAINER,
        ),
        Need(
            "module tun",
            "ls -d /sys/class/misc/tun",
            "/sys/class/misc/tun",
            "modprobe tun",
            obstacle=_IN_CONTAINER,
        ),
        Need(
            "module kvm",
            "ls /dev/kvm",
            "/dev/kvm",
            "if grep -qw vmx /proc/cpuinfo; then modprobe kvm_intel; else modprobe kvm_amd; fi",
            obstacle=f"{_IN_CONTAINER} || {no_kvm}",
        ),
        _forbid_nested_virtualization(),
    ]


def upkeep() -> list[Need]:
    """Time sync, on which certificates and the log rely, and Debian's security updates."""
    installed = "dpkg-query -Wf '${db:Status-Status} ${Provides}\\n'"
    return [
        Need(
            "a time daemon",
            f"{installed} | grep -q '^installed .*time-daemon' && echo installed",
            "installed",
            needs.apt_install("systemd-timesyncd"),
        ),
        Need(
            "time sync",
            "timedatectl show -P NTP",
            "yes",
            # While it runs, it does not see a daemon that was installed after it started.
            "systemctl try-restart systemd-timedated && timedatectl set-ntp true",
            obstacle=_IN_CONTAINER,
        ),
        needs.file(Path("/etc/apt/apt.conf.d/99casemate"), _UPDATES),
        needs.running("apt-daily.timer", verb="start"),
        needs.running("apt-daily-upgrade.timer", verb="start"),
    ]
