"""The whole path on an emulated KVM host, with real Firecracker. The tests run in this order."""

import contextlib
import json
import secrets
import subprocess
import sys
from types import SimpleNamespace

import pytest

from casemate.firecracker import install
from casemate.host import units
from casemate.host.inventory import site_of
from casemate.host.site import PYTHON, SANDBOX_CGROUP, SANDBOX_UIDS
from casemate.policy.servers import Server
from tests.rigs.host import TENANT, eventually
from tests.rigs.operator import Operator, having
from tests.rigs.upstream import Upstream
from tests.rigs.vm import OUTSIDE, Vm

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(3600)]

POLICY = f"""\
version: 1
credentials:
  billing: {{host: api.billing.example}}
upstream:
  ca: upstream-ca.pem
  addresses:
    api.billing.example: [{OUTSIDE}]
profiles:
  base:
    memory: 256MiB
    disk: 256MiB
    egress:
      - {{host: api.billing.example, credential: billing, networks: [{OUTSIDE}/32]}}
"""
NESTED_PARAMETER = "/sys/module/kvm_amd/parameters/nested"

CLIENT = """
import json, sys
from e2b import Sandbox
patience = {"timeout": 3000, "request_timeout": 300}
sandbox = Sandbox.create("base", **patience)
for command in sys.stdin:
    print(json.dumps(sandbox.commands.run(command, **patience).stdout), flush=True)
if sys.argv[1:] == ["--kill"]:
    sandbox.kill()
"""


@contextlib.contextmanager
def sandbox(lab, *, kill=True):
    """Runs commands in a new sandbox, from a process that has only the settings `up` printed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    argv = [sys.executable, "-c", CLIENT, *["--kill"] * kill]
    with subprocess.Popen(argv, env=lab.environment, **pipes) as client:

        def run(command):
            print(command, file=client.stdin)
            return json.loads(client.stdout.readline())

        yield run


def assert_brokered(lab, run):
    lab.upstream.requests.clear()
    assert run("curl -sS https://api.billing.example/v1/invoices") == "ok"
    (request,) = lab.upstream.requests
    assert request.header("authorization") == f"Bearer {lab.secret}"


def wait_until_serving(lab):
    report = json.loads(lab.vm.run(f"{PYTHON} -m casemate.host.health 900").stdout)
    assert report["state"] == "ready", report


def wait_until_idle(lab):
    eventually(lambda: lab.vm.run("cat /sys/module/kvm_amd/refcnt").stdout == "0\n")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not (firecracker := install.at_hand()):
        pytest.skip("NOT RUN: there is no Firecracker at hand, with `jailer` beside it")
    directory = tmp_path_factory.mktemp("kvm")
    vm = Vm(directory)
    vm.ports[8443] = 8443
    with vm, Upstream("api.billing.example", port=443) as upstream:
        operator = Operator(directory, vm, "version: 1\n", firecracker=firecracker)
        (operator.policies / "upstream-ca.pem").write_text(upstream.authority.certificate_pem)
        operator.write_policy(POLICY)
        secret = f"canary-{secrets.token_hex(16)}"
        operator.cli("secret", "set", f"{TENANT}/billing", stdin=secret.encode())
        key = operator.cli("key", "create", f"{TENANT}/agent").stdout.decode().strip()
        report = operator.report("up")
        assert report["exit"] == 0, report["stderr"] + vm.run("journalctl -n 60").stdout
        environment = {**report["environment"], "E2B_API_KEY": key}
        yield SimpleNamespace(
            vm=vm,
            operator=operator,
            upstream=upstream,
            secret=secret,
            report=report,
            environment=environment,
        )


def test_every_check_passes(lab):
    checks = lab.operator.checks()
    print(f"{len(having('ok', checks))} of {len(checks)} checks pass")
    print({n: c["found"] for n, c in checks.items() if c["found"]})
    # The VM has no time server, and its emulated processor has no mitigations.
    assert checks.keys() - having("ok", checks) <= {"clock", "processor flaws"}
    assert lab.report["not_applied"] == {}
    assert (lab.report["monitor"], lab.report["isolation"]) == ("firecracker", "hardware")


def test_kvm_has_no_nesting_and_is_not_reloaded_under_a_guest(lab):
    name, read_parameter = "no nested virtualization", f"cat {NESTED_PARAMETER}"
    assert name in lab.report["changes"]
    assert lab.vm.run(read_parameter).stdout == "0\n"
    lab.vm.run("modprobe -r kvm_amd && modprobe kvm_amd nested=1")
    with sandbox(lab) as run:
        assert run("echo before") == "before\n"
        report = lab.operator.report("up")
        assert (report["exit"], report["changes"]) == (0, [])
        assert "guests are using" in report["not_applied"][name]
        assert run("echo after") == "after\n"
    wait_until_idle(lab)
    assert lab.operator.report("up")["changes"] == [name]
    assert lab.vm.run(read_parameter).stdout == "0\n"


def test_every_layer_holds_in_the_drill_and_the_report_says_so(lab, tmp_path):
    report = lab.operator.report("drill")
    assert [check for check in report["checks"] if check["status"] != "passed"] == []
    print({check["check"]: check["seconds"] for check in report["checks"] if check["seconds"]})
    lab.vm.run(f"{PYTHON} -m casemate.response.onhost /var/lib/casemate drift {{}}")
    lab.operator.cli("audit", "fetch", TENANT)
    pack = json.loads(lab.operator.cli("report", "--json", "--out", tmp_path / "pack").stdout)
    verified = {claim["id"] for claim in pack["claims"] if claim["status"] == "verified"}
    assert verified >= {"network", "jail", "firewall", "host", "log", "operators", "schedule"}


def test_a_sandbox_outlives_a_restart_of_each_unit(lab):
    assert lab.environment["E2B_API_URL"].startswith("https://")
    restarts = [f"restart {name}" for name in units.units(site_of(Server(address="127.0.0.1")))]
    with sandbox(lab) as run:
        cgroup = f"/sys/fs/cgroup/{SANDBOX_CGROUP}/{run('echo kept > /tmp/note; hostname').strip()}"
        assert_brokered(lab, run)
        assert int(lab.vm.run("stat -c %u /proc/$(pgrep -n firecracker)").stdout) in SANDBOX_UIDS
        monitor = f"cd {cgroup} && cat cgroup.procs cpu.max memory.max pids.max"
        before = lab.vm.run(monitor).stdout
        for action in (*restarts, "daemon-reexec"):
            lab.vm.run(f"systemctl {action}")
            wait_until_serving(lab)
            assert lab.vm.run(monitor).stdout == before, action
            assert run("cat /tmp/note") == "kept\n", action
        assert_brokered(lab, run)


def test_kernel_drift_is_reported_and_repaired_and_nothing_else_changes(lab):
    drift = {
        "sysctl kernel.kptr_restrict": "sysctl kernel.kptr_restrict=0",
        "no nested virtualization": "modprobe -r kvm_amd && modprobe kvm_amd nested=1",
        "no KSM": "echo 1 > /sys/kernel/mm/ksm/run",
        "no swap": "fallocate -l 16M /swap && mkswap /swap && swapon /swap",
        "time sync": "timedatectl set-ntp false",
    }
    wait_until_idle(lab)
    lab.vm.run("umask 077 && " + " && ".join(drift.values()))
    assert having("drift", lab.operator.checks()) == drift.keys()
    report = lab.operator.report("up")
    assert report["exit"] == 0 and {*report["changes"]} == drift.keys()


def test_after_a_reboot_the_host_serves_again_unaided(lab):
    lab.vm.run("echo '/swap none swap sw' >> /etc/fstab")
    lab.vm.reboot()
    eventually(
        lambda: lab.vm.run("systemctl is-active casemate-api", check=False).stdout == "active\n",
        300,
    )
    wait_until_serving(lab)
    assert lab.vm.run(f"cat {NESTED_PARAMETER}").stdout == "0\n"
    with sandbox(lab) as run:
        assert_brokered(lab, run)
    checks = lab.operator.checks()
    assert having("drift", checks) | having("fault", checks) == set()


def test_a_rollout_goes_back_from_a_broken_release_and_reboots_after_a_good_one(lab):
    def roll(policy):
        lab.operator.write_policy(policy)
        return lab.operator.report("rollout", "--yes", "--drain=0")

    with sandbox(lab, kill=False) as run:
        assert run("echo kept | tee note") == "kept\n"
        # No file system holds a disk of this size.
        report = roll(POLICY.replace("disk: 256MiB", "disk: 64TiB"))
        assert (report["exit"], report["result"]) == (1, "restored"), report
        assert run("cat note") == "kept\n"
    newer = "/boot/vmlinuz-$(uname -r | sed s/^6/99/)"
    lab.vm.run(f"touch {newer}")
    report = roll(POLICY.replace("disk: 256MiB", "disk: 384MiB"))
    lab.vm.run(f"rm {newer}")
    assert (report["exit"], report["result"], report["rebooted"]) == (0, "moved", True), report
    with sandbox(lab) as run:
        assert_brokered(lab, run)


def test_down_ends_the_sandboxes_and_the_log_verifies(lab):
    with sandbox(lab, kill=False) as run:
        assert run("echo 42") == "42\n"
    lab.operator.cli("down", TENANT, "--yes")
    assert lab.vm.run("pgrep firecracker", check=False).stdout == ""
    report = lab.operator.report("audit", "fetch")
    assert report["exit"] == 0, report
    events = [record["event"] for record in lab.operator.records("--log", report["log"])]
    assert {"sandbox.create", "net.request", "sandbox.kill"} < {*events}
    assert events[-1] == "host.stop"


def test_without_kvm_the_host_says_so(lab):
    lab.vm.run("modprobe -r kvm_amd kvm_intel")
    lab.vm.run("systemctl start casemate-recorder casemate-supervisor")
    report = json.loads(lab.vm.run(f"{PYTHON} -m casemate.host.health 300").stdout)
    assert report["state"] == "failed" and "no working KVM" in " ".join(report["faults"])
