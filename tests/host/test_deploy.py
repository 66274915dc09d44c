"""The deploy and the checks, over SSH, on a container that has real systemd and no KVM."""

import http.client
import json
import secrets
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from casemate.crypto.x509 import Authority
from casemate.host import scaffold, units
from casemate.host.site import CURRENT, LAYOUT, PREFIX, PYTHON, SEALING_KEY, TRANSFER
from casemate.release.certify import OWN
from tests.rigs.host import TENANT
from tests.rigs.nspawn import Container
from tests.rigs.operator import Operator, having
from tests.rigs.release import edited_package, fake_firecracker

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(1200)]

POLICY = """\
version: 1
credentials:
  billing: {host: api.billing.example}
profiles:
  base:
    egress:
      - {host: api.billing.example, credential: billing, networks: [10.20.0.0/24]}
"""
# The supervisor is left out: here it ends each time that it starts.
STEADY = ("casemate-recorder", "casemate-broker", "casemate-api")
# What logging in, or a running service, changes by itself.
_BUSY = "-path /var/log -o -path /var/lib/systemd -o -path /var/lib/wtmpdb -o -path /var/tmp"
_BUSY += f" -o -path {LAYOUT.state('supervisor')}"


def files(server):
    listing = f"find /etc /opt /usr/local /var \\( {_BUSY} \\) -prune -o -printf '%p %C@\\n'"
    return set(server.run(listing).stdout.splitlines())


def runs(server):
    """Changes for a service when it restarts."""
    return server.run(f"systemctl show -P InvocationID {' '.join(STEADY)}").stdout.split()


def kill_at(operator, words):
    """Start a deploy, and kill it once it has said `words`."""
    argv = operator.argv("up", TENANT, "--yes")
    with subprocess.Popen(argv, env=operator.env, stderr=subprocess.PIPE, text=True) as deploy:
        said = []
        for line in deploy.stderr:
            said.append(line)
            if words in line:
                deploy.kill()
                return
    pytest.fail("".join(said))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server that was previewed, half deployed twice, and then deployed."""
    directory = tmp_path_factory.mktemp("deploy")
    with Container(directory) as server:
        firecracker = fake_firecracker(directory / "firecracker")
        operator = Operator(
            directory, server, POLICY, firecracker=firecracker, address=server.address
        )
        operator.cli("secret", "set", f"{TENANT}/billing", stdin=secrets.token_hex(16).encode())
        plain = files(server)
        preview = operator.report("up", "--dry")
        touched = files(server) ^ plain
        kill_at(operator, "changed user casemate-broker")
        kill_at(operator, "changed file /etc/systemd/system/casemate-recorder.service")
        last = operator.report("up")
        assert "state" in last, last
        yield SimpleNamespace(
            server=server,
            operator=operator,
            preview=preview,
            touched=touched,
            last=last,
            checks=operator.checks(),
        )


def test_the_container_cannot_change_this_machine(lab):
    settings = "/proc/sys/kernel /proc/sys/vm /proc/sys/fs /sys/kernel /sys/devices"
    for path in settings.split():
        assert lab.server.run(f"findmnt -no OPTIONS -T {path}").stdout.startswith("ro,"), path
    assert lab.server.run("ls /sys/module /dev/kvm", check=False).stdout == ""
    capabilities = lab.server.run("systemd-run -qP setpriv --dump").stdout
    assert "sys_admin" in capabilities
    assert "sys_module" not in capabilities and "sys_time" not in capabilities
    assert lab.server.run("findmnt -no FSROOT -t cgroup2,cgroup").stdout == "/\n"


def test_dry_shows_the_changes_and_makes_none(lab):
    assert lab.preview["exit"] == 0
    assert {"packages", "user casemate-api", "unit casemate-api.service"} < {
        *lab.preview["changes"]
    }
    assert any(change.startswith("release 1 ") for change in lab.preview["changes"])
    assert lab.touched == set()


def test_a_killed_deploy_is_completed_by_the_next(lab):
    assert "user casemate-broker" not in lab.last["changes"]
    assert "unit casemate-api.service" in lab.last["changes"]
    assert having("drift", lab.checks) == set()
    print(f"{len(having('ok', lab.checks))} of {len(lab.checks)} checks pass")


def test_it_says_what_it_could_not_apply_and_why_the_host_does_not_serve(lab):
    assert lab.last["exit"] == 2 and "environment" not in lab.last
    (fault,) = lab.last["faults"]
    assert "the supervisor does not start" in fault and "cannot serve" in fault
    assert fault in lab.last["stderr"]
    assert {"KVM", "serving"} <= having("fault", lab.checks)
    assert {"no swap", "module kvm", "time sync"} <= having("not applied", lab.checks)
    assert having("not applied", lab.checks) == lab.last["not_applied"].keys()


def test_a_second_deploy_changes_nothing(lab):
    before = files(lab.server), runs(lab.server)
    assert lab.operator.report("up")["changes"] == []
    assert "changed" not in lab.server.run(f"{PYTHON} -m casemate.host.apply").stdout
    assert files(lab.server) ^ before[0] == set() and runs(lab.server) == before[1]


def test_units_are_confined(lab):
    scores = {n: float(c["found"]) for n, c in lab.checks.items() if n.startswith("exposure")}
    print(scores)
    assert len(scores) == 5 and max(scores.values()) <= 2.0


def test_the_sealing_key_is_in_two_private_files_and_no_log(lab):
    (path,) = lab.operator.home.glob(f"keys/{TENANT}-*.key")
    key = path.read_text().strip()[-40:]
    everywhere = "/etc /var /run /tmp /home /root"
    holders = lab.server.run(f"grep -rlsFf - {everywhere} | xargs stat -c '%n %a %U'", stdin=key)
    assert sorted(holders.stdout.splitlines()) == [
        f"{SEALING_KEY} 600 root",
        f"{LAYOUT.sealing_key} 600 casemate-broker",
    ]
    # sudo logs each command that the deploy ran.
    journal = lab.server.run("journalctl --all -o cat").stdout
    assert str(SEALING_KEY) in journal and key not in journal + lab.last["stderr"]


def test_the_api_serves_tls_from_the_tenants_authority(lab):
    context = ssl.create_default_context(cafile=lab.operator.policies / f"tenants/{TENANT}.ca.pem")
    connection = http.client.HTTPSConnection(lab.server.address, 8443, timeout=60, context=context)
    connection.request("GET", "/v2/sandboxes")
    assert connection.getresponse().status == 401
    connection.close()


def test_a_deploy_adopts_the_customers_certificate(lab):
    pem = Authority.create("Theirs").issue("api.example").decode()
    lab.server.run(f"umask 077; cat > {OWN}", stdin=pem)
    done = lab.server.run(f"{PYTHON} -m casemate.host.apply", check=False)
    served = lab.server.run(f"cat {LAYOUT.api_certificate}").stdout
    lab.server.run(f"rm {OWN}; systemctl start {units.CERTIFICATE}")
    assert done.returncode == 0 and served == pem, done.stderr


DRIFT = {
    f"file {SEALING_KEY}": f"chmod 644 {SEALING_KEY}",
    "file /etc/systemd/system/casemate-api.service": (
        "sed -i /ProtectSystem/d /etc/systemd/system/casemate-api.service"
    ),
    "no unit overrides": "systemctl set-property casemate-broker.service TasksMax=9999",
    "firewall rules in force": "nft insert rule inet casemate_host output accept",
    "unit casemate-recorder.service": "systemctl disable --now casemate-recorder",
    "user casemate-broker": "usermod -aG sudo casemate-broker",
    "sysctl net.ipv4.tcp_syncookies": "sysctl net.ipv4.tcp_syncookies=0",
    f"directory {LAYOUT.log}": f"chmod 777 {LAYOUT.log}",
    f"file {LAYOUT.config}": f"echo damaged > {LAYOUT.config}",
    "packages": "dpkg --remove unattended-upgrades",
    "release files": "cd /opt/casemate/current && echo '# altered' >> firecracker/jailer"
    " && echo >> ../../parts/$(grep -oP 'policy.: .\\K\\w+' parts.json) && echo x > parts.json",
    "the api's certificate": f"rm {LAYOUT.api_certificate}",
}


def test_planted_drift_is_reported_and_then_repaired(lab):
    lab.server.run("nft add table inet theirs")
    lab.server.run(" && ".join(DRIFT.values()))
    report = lab.operator.report("doctor", "--host")
    assert report["exit"] == 1
    assert {each["name"] for each in report["checks"] if each["status"] == "drift"} == DRIFT.keys()
    planted = files(lab.server)
    preview = lab.operator.report("up", "--dry")["changes"]
    assert files(lab.server) ^ planted == set()
    assert DRIFT.keys() - {"release files"} < {*preview} and "altered release files" in preview
    repair = lab.operator.report("up")
    assert {*preview} <= {*repair["changes"]} and repair["host_id"] == lab.last["host_id"]
    assert having("drift", lab.operator.checks()) == set()
    assert "theirs" in lab.server.run("nft list tables").stdout


def test_plain_pyinfra_applies_new_policy_and_restarts_nothing(lab):
    hosts = lab.operator.policies.with_name("hosts")
    hosts.mkdir()
    for name, text in scaffold.FILES.items():
        (hosts / name).write_text(text)
    lab.operator.write_policy(POLICY.replace("10.20.0.0", "10.30.0.0"))
    before = runs(lab.server)
    argv = [sys.executable, "-m", "pyinfra", "-y", "inventory.py", "deploy.py", "--limit", TENANT]
    done = subprocess.run(argv, cwd=hosts, env=lab.operator.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rules = lab.server.run("nft list set inet casemate_host declared4").stdout
    assert "10.30.0.0/24" in rules and "10.20.0.0/24" not in rules
    assert "10.30.0.0/24" in lab.server.run(f"cat {LAYOUT.release}").stdout
    assert runs(lab.server) == before


def test_a_restart_that_a_killed_deploy_owed_is_made_by_the_next(lab):
    before = runs(lab.server)
    lab.server.run("echo older > /etc/casemate/software.id")
    kill_at(lab.operator, "changed file /etc/casemate/software.id")
    assert runs(lab.server) == before
    lab.operator.report("up")
    assert not {*runs(lab.server)} & {*before}


def test_the_rules_come_back_when_debians_firewall_flushes_them(lab):
    for verb in ("start", "reload", "stop"):
        lab.server.run(f"nft add table inet witness; systemctl {verb} nftables")
        tables = lab.server.run("nft list tables").stdout
        assert "casemate_host" in tables and "witness" not in tables, verb


def test_the_log_is_fetched_verified_and_held_to_the_last_copy(lab):
    def record():
        call = "asyncio.run(Journal(LAYOUT).record('host.stop', actor='test'))"
        imports = "from casemate.runtime.journal import Journal; from casemate.host.site import *"
        lab.server.run(f'{PYTHON} -c "import asyncio; {imports}; {call}"')

    record()
    record()
    lab.server.run(f"mkdir {TRANSFER}/release")
    good = lab.operator.report("audit", "fetch")
    assert lab.server.run(f"ls {TRANSFER}").stdout == "release\n"
    assert good["exit"] == 0 and good["records"] >= 2 and good["trusted_key"]
    (copy,) = Path(good["log"]).glob("audit-*")
    kept = copy.read_bytes()
    lab.server.run(f"cp -a {LAYOUT.log} /root/log; sed -i '$d' {LAYOUT.log}/audit-*")
    cut = lab.operator.report("audit", "fetch")
    lab.server.run(f"cp -a /root/log/. {LAYOUT.log}")
    assert cut["exit"] == 1 and [problem["kind"] for problem in cut["problems"]] == ["cut"]
    assert copy.read_bytes() == kept


def test_an_incident_and_a_change_of_key_reach_the_server(lab):
    text = 'It\'s $(reboot) `id`; "so" \\ é'
    name = lab.operator.cli("incident", "open", TENANT, text).stdout.decode().strip()
    lab.operator.cli("audit", "rotate-key", TENANT)
    report = lab.operator.report("audit", "fetch")
    opened, changed = lab.operator.records("--log", report["log"])[-2:]
    assert (report["exit"], opened["incident"], opened["text"]) == (0, name, text)
    assert (changed["event"], changed["actor"]) == ("log.key", opened["actor"])


PIPES = """
import io, pathlib, secrets, sys, pytest
from casemate.backup.hosts import MODULE, Host
from casemate.base.errors import CasemateError
from casemate.cli.rollout import deployed_fleet
from casemate.crypto import streams
from casemate.response import reach
policies, tenant, data = pathlib.Path(sys.argv[1]), sys.argv[2], secrets.token_bytes(5 << 20)
(server,) = deployed_fleet(policies, tenant).hosts()
assert b"".join(server.pipe("f=$(mktemp); cat > $f; cat $f; rm $f")([data])) == data
with pytest.raises(CasemateError, match="no room"):
    list(server.pipe("echo no room >&2; exit 1")([data] * 4))
(pipe,) = reach.pipes(policies, tenant, MODULE, deployed_fleet).values()
log = io.BytesIO(Host(pipe, tenant, "test").ask("pack_log", key=data[:32].hex()))
assert b'"log.open"' in b"".join(streams.read(log, data[:32]))
"""


def test_a_backups_bytes_pass_both_ways(lab):
    """No supervisor serves here, so the log is all that there is to back up."""
    argv = [sys.executable, "-c", PIPES, lab.operator.policies, TENANT]
    subprocess.run(argv, env=lab.operator.env, check=True)


@pytest.mark.parametrize("known", ["no key", "another key"])
def test_a_server_is_refused_with(lab, known):
    server = {**lab.operator.server, "host_key": Path(f"{lab.server.key}.pub").read_text().strip()}
    if known == "no key":
        del server["host_key"]
    policy = lab.operator.policy_file.read_text()
    lab.operator.write_policy(POLICY, server)
    report = lab.operator.report("up", "--dry")
    lab.operator.policy_file.write_text(policy)
    assert report["exit"] == 2 and "host key" in report["error"] and "changes" not in report


def test_another_tenants_server_is_refused(lab):
    other = lab.operator.policy_file.with_stem("other")
    other.write_text(lab.operator.policy_file.read_text())
    done = lab.operator.cli("up", "other", "--dry", check=False)
    other.unlink()
    assert done.returncode == 2 and f"it serves {TENANT}" in done.stderr.decode()


def test_a_server_that_is_down_does_not_hide_the_others(lab):
    policy = lab.operator.policy_file.read_text()
    down = {**lab.operator.server, "port": 1, "peer_address": "down.example"}
    lab.operator.write_policy(POLICY, down, lab.operator.server)
    done = lab.operator.cli("up", TENANT, "--dry", "--json", check=False)
    lab.operator.policy_file.write_text(policy)
    dead, live = json.loads(done.stdout)
    assert done.returncode == 2 and "Could not connect" in dead["error"] and "changes" in live


@pytest.mark.parametrize("name", ["current/manifest.json", "trust.json"])
def test_a_damaged_file_is_the_error_of_its_own_server(lab, name):
    path = f"/opt/casemate/{name}"
    lab.server.run(f"cp {path} /root/whole; echo damaged > {path}")
    try:
        report = lab.operator.report("up", "--dry")
    finally:
        lab.server.run(f"cp /root/whole {path}")
    assert report["exit"] and "is damaged" in report["error"]


def test_a_changed_audit_key_stops_the_deploy_before_any_change(lab):
    key = LAYOUT.log / "audit.pub"
    other = "openssl genpkey -algorithm ed25519 | openssl pkey -pubout"
    lab.server.run(f"cp {key} /root/whole; {other} > {key}")
    try:
        report = lab.operator.report("up")
    finally:
        lab.server.run(f"cp /root/whole {key}")
    assert report["exit"] == 1 and "audit key" in report["error"] and "changes" not in report


def test_sudo_that_needs_a_password_is_refused(lab):
    rule = f"/etc/sudoers.d/{lab.server.user}"
    lab.server.run(f"sed -i s/NOPASSWD/PASSWD/ {rule}")
    try:
        report = lab.operator.report("up", "--dry")
    finally:
        lab.server.run(f"sed -i s/PASSWD/NOPASSWD/ {rule}")
    assert report["exit"] == 2 and "needs no password" in report["error"]


def release_of(lab):
    return json.loads(lab.server.run(f"cat {CURRENT}/manifest.json").stdout)["manifest"]


def test_a_rollout_of_broken_software_goes_back(lab, tmp_path):
    """No supervisor serves here, before or after. The api shows which software runs."""
    broken = edited_package(tmp_path, "api/__main__.py", "raise SystemExit('a planted bug')")
    before = release_of(lab)
    argv = lab.operator.argv("rollout", TENANT, "--yes", "--json")
    environment = lab.operator.env | broken
    done = subprocess.run(argv, env=environment, capture_output=True, text=True)
    failure, _, afterwards = done.stderr.partition("does not serve after going back")
    assert done.returncode == 2 and "a planted bug" in failure, done.stderr
    assert "the supervisor" in afterwards and "the api" not in afterwards, done.stderr
    after = release_of(lab)
    assert (after["target"], after["hosts"]) == (before["target"], {})
    assert after["serial"] == before["serial"] + 2
    test_the_api_serves_tls_from_the_tenants_authority(lab)


MOVE = """
import pathlib, sys
from casemate.cli.rollout import deployed_fleet
fleet = deployed_fleet(pathlib.Path(sys.argv[1]), sys.argv[2])
(host,) = fleet.hosts()
assert fleet.prepare().new and not host.newer_kernel()
fleet.move(host.name)
fleet.finish()
assert not fleet.prepare().new and host.software()[1] == "1.19.0"
"""


def test_a_finished_rollout_leaves_one_target_for_all(lab):
    lab.operator.write_policy(POLICY.replace("10.20.0.0", "10.40.0.0"))
    lab.server.run("mkdir -p /boot; touch /boot/config-$(uname -r)")
    argv = [sys.executable, "-c", MOVE, lab.operator.policies, TENANT]
    subprocess.run(argv, env=lab.operator.env, check=True)
    assert release_of(lab)["hosts"] == {}
    assert (
        "10.40.0.0/24" in lab.server.run(f"[ ! -e {PREFIX}/held ] && cat {LAYOUT.release}").stdout
    )


def test_down_asks_first_and_keeps_the_log(lab):
    assert "add --yes" in lab.operator.cli("down", TENANT, check=False).stderr.decode()
    lab.operator.cli("down", TENANT, "--yes")
    assert lab.operator.report("status")["state"] == "stopped"
    states = f"systemctl is-enabled {units.unit_of('api')} {units.FIREWALL}"
    assert lab.server.run(states, check=False).stdout.split() == ["disabled", "enabled"]
    assert lab.server.run(f"ls {LAYOUT.log}/audit.pub").stdout
