"""A tenant on several servers: containers with real systemd and real etcd, and no KVM."""

import contextlib
import json
import ssl
import subprocess
import sys
import urllib.request
from functools import partial

import pytest

from casemate.api.peers import MISSING
from casemate.host import scaffold, units
from casemate.host.site import ETCD_DATA, ETCD_KEYS, LAYOUT, PYTHON, SITE
from tests.rigs.etcd_client import etcd_cluster
from tests.rigs.host import TENANT, eventually
from tests.rigs.nspawn import Container
from tests.rigs.operator import Operator, having
from tests.rigs.release import edited_package, fake_firecracker

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(3000)]

POLICY = "version: 1\n"
# The real supervisor, without the KVM and cgroup controllers that guests need. With no profile it
# boots none, and must still say that it has room.
SUPERVISOR = """
import asyncio, types
from casemate.runtime.service import run
from casemate.supervisor import monitors, service, templates

monitor = types.SimpleNamespace(name="none", isolation="none", fit="none")
monitors.choose = lambda *_: asyncio.sleep(0, monitor)
templates.Templates.any_ready = lambda _: True
run(service.serve)
"""


class Lab:
    def __init__(self, directory, stack, shared=None):
        self._shared = shared
        self._directory, self._stack, self.servers = directory, stack, []
        first = self.add()
        firecracker = fake_firecracker(directory / "firecracker")
        self.operator = Operator(
            directory, first, POLICY, firecracker=firecracker, address=first.address
        )
        self.operator.env |= edited_package(directory, "supervisor/__main__.py", SUPERVISOR)

    def add(self):
        number = len(self.servers)
        (place := self._directory / f"server{number}").mkdir()
        server = Container(place, number, self._directory / "key", self._shared)
        self.servers.append(self._stack.enter_context(server))
        return server

    def declare(self, *servers, policy=POLICY):
        listed = ({**self.operator.server, "address": each.address} for each in servers)
        self.operator.write_policy(policy, *listed)

    def command(self, *words):
        """The reports, by each server's address."""
        done = self.operator.cli(*words, TENANT, "--json", check=False)
        assert done.stdout, done.stderr.decode()
        return {each["server"].partition(":")[0]: each for each in json.loads(done.stdout)}

    def up(self, *options):
        return self.command("up", "--yes", *options)

    def hosts(self, column):
        rows = json.loads(self.operator.cli("hosts", TENANT, "--json").stdout)
        return {row["name"].partition(":")[0]: row.get(column) for row in rows}

    def key(self):
        return self.operator.cli("key", "create", f"{TENANT}/me").stdout.decode().strip()

    def lists_all(self, reports, key, server):
        """Whether a list through its TLS port has every host's part. None with no answer."""
        report = reports[server.address]
        trust = ssl.create_default_context(cafile=report["environment"]["SSL_CERT_FILE"])
        call = urllib.request.Request(f"{report['url']}/v2/sandboxes", headers={"X-API-Key": key})
        direct = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        with contextlib.suppress(OSError), direct.open(call, timeout=60) as answer:
            return MISSING not in answer.headers
        return None

    def by_names(self):
        """Each server's entry in the policy, with a name that the others can look up."""
        names = {f"{name}.test": s for name, s in zip("abc", self.servers, strict=True)}
        for server in self.servers:
            lines = "".join(f"{s.address} {name}\n" for name, s in names.items())
            server.run("cat >> /etc/hosts", stdin=lines)
        base = self.operator.server
        return [{**base, "address": s.address, "peer_address": name} for name, s in names.items()]

    def cluster(self, node, service="supervisor"):
        """The id of the cluster in which `node` takes a write from that service, or None."""
        credential = node.run(f"cat {LAYOUT.fleet_credential(service)}").stdout
        return etcd_cluster(node.address, credential, credential.encode(), self._directory)

    def checks(self, server):
        report = self.command("doctor", "--host")[server.address]
        return {check["name"]: check for check in report["checks"]}


@pytest.fixture
def lab(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Lab(tmp_path, stack)


@pytest.fixture
def sharing_lab(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with contextlib.ExitStack() as stack:
        yield Lab(tmp_path, stack, shared)


def config(server):
    return json.loads(server.run(f"cat {LAYOUT.config}").stdout)


def active(server, unit):
    return not server.run(f"systemctl is-active {unit}", check=False).returncode


def assert_agreed(reports, *nodes):
    for report in reports.values():
        assert "etcd" in report, report["error"]
        assert report["etcd"].keys() == {node.address for node in nodes}
        assert report["faults"] == []


def give_workspace(server, name):
    """As a sandbox's first mount would."""
    folder = f"Folder(Path('{LAYOUT.workspaces}/{name}'))"
    imports = "from casemate.supervisor.workspace_folder import Folder, Path"
    server.run(f'{PYTHON} -c "{imports}; {folder}.create(16 << 20)"')


@pytest.mark.long
def test_a_server_gets_company_and_loses_it_only_once_that_is_empty(lab):
    a, b = lab.servers[0], lab.add()
    lab.declare(a, b, policy=f"{POLICY}shared_directory: /mnt\n")
    reports = lab.up()
    assert reports[b.address]["faults"].pop() == f"its /mnt is not the one that {a.address}:22 has"
    assert_agreed(reports, a)
    assert config(b)["fleet"]["etcd"] == [f"{a.address}:2379"]
    assert len({each.run(f"sha256sum {LAYOUT.token_key}").stdout for each in (a, b)}) == 1
    assert lab.cluster(a) and not lab.cluster(a, "api")
    assert "gRPC-gateway proxy" not in a.run(f"journalctl -u {units.ETCD}").stdout

    lab.declare(a)
    give_workspace(b, "notes")
    refusal = lab.up()[b.address]["error"]
    assert "workspaces: 1" in refusal and f"casemate drain {TENANT} {b.address}:22" in refusal
    assert lab.cluster(a) and active(b, "casemate-api")

    b.run(f"rm -r {LAYOUT.workspaces}/notes")
    report = lab.up()[b.address]
    assert report["state"] == "retired" and "error" not in report
    assert not (active(b, "casemate-api") or active(a, units.ETCD) or config(a)["fleet"])
    a.run(f"[ ! -e {ETCD_DATA} ] && [ ! -e {LAYOUT.fleet_credential('api')} ]")
    for server in (a, b):
        server.run(f"[ ! -e {LAYOUT.fleet_copy} ] && [ ! -e {LAYOUT.draining} ]")


@pytest.mark.vm
def test_deployed_hosts_answer_as_one_and_hand_their_data_on(sharing_lab):
    lab = sharing_lab
    a, b = lab.servers[0], lab.add()
    cli, policy = lab.operator.cli, f"{POLICY}shared_directory: /mnt\n"
    lab.declare(a, b, policy=policy)
    key, reports = lab.key(), lab.up()
    assert_agreed(reports, a)

    lists_all = partial(lab.lists_all, reports, key)
    assert lab.hosts("state") == {a.address: "serving", b.address: "serving"}
    assert lists_all(a) and lists_all(b)
    b.run("systemctl stop casemate-api")
    assert lists_all(a) is False
    # As at a boot, after its certificates have lapsed.
    lapsed = " ".join(str(LAYOUT.fleet_credential(each)) for each in ("api", "supervisor"))
    b.run(f"systemctl stop casemate-supervisor; truncate -s 0 {lapsed}")
    b.run("systemctl daemon-reload; systemctl start multi-user.target")
    eventually(lambda: lists_all(a) and lists_all(b), 120)

    for options, frozen in (((), True), (("--lift",), False)):
        answers = json.loads(cli("freeze", TENANT, "--json", *options).stdout)
        assert [each["frozen"] for each in answers] == [frozen, frozen]

    # With nowhere to write, the drain lasts.
    give_workspace(b, "notes")
    b.run("mount -o remount,bind,ro /mnt")
    vacate = json.dumps({"tenant": TENANT, "actor": "test", "on": True, "now": False})
    reply = b.run(f"{PYTHON} -m casemate.response.onhost {LAYOUT.root} vacate '{vacate}'")
    assert "error" not in json.loads(reply.stdout), reply.stdout
    cluster = lab.cluster(a)
    listed = [{**lab.operator.server, "address": s.address, "etcd": s is b} for s in (a, b)]
    lab.operator.write_policy(policy, *listed)
    assert "is draining" in lab.up()[b.address]["error"] and lab.cluster(a) == cluster
    b.run("mount -o remount,bind,rw /mnt")
    cli("drain", TENANT, f"{b.address}:22")
    assert lab.hosts("workspaces") == {a.address: 1, b.address: 0}

    lab.declare(a, policy=policy)
    reports = lab.up()
    assert reports[b.address]["state"] == "retired" and "error" not in reports[b.address]
    assert lab.hosts("workspaces") == {a.address: 1} and lists_all(a)


@pytest.mark.vm
def test_a_lost_server_is_given_up_and_an_empty_one_needs_no_shared_directory(lab):
    a, b, c = lab.servers[0], lab.add(), lab.add()
    listed = lab.by_names()
    lab.operator.write_policy(POLICY, *listed)
    key, reports = lab.key(), lab.up()
    assert all(lab.lists_all(reports, key, server) for server in (a, b, c))

    c.run("systemctl stop casemate-supervisor ssh.socket ssh.service", check=False)
    # As after a deploy that gave `a` a new name, and was cut short before `b`.
    site = json.loads(b.run(f"cat {SITE}").stdout)
    site["fleet"]["servers"].append({**listed[0], "port": None, "peer_address": "old.test"})
    b.run(f"cat > {SITE}", stdin=json.dumps(site))
    lab.operator.write_policy(POLICY, *listed[:2])
    assert "c.test" in lab.hosts("state")
    done = lab.operator.cli("up", TENANT, "--yes", "--forget", f"{c.address}:22")
    assert b"stopped" not in done.stderr
    assert lab.hosts("state") == {a.address: "serving", b.address: "serving"}

    lab.operator.write_policy(POLICY, listed[0])
    assert lab.up()[b.address].get("state") == "retired"


@pytest.mark.vm
def test_etcd_is_formed_from_one_server_and_anew_when_a_node_is_lost(lab):
    a, b, c = lab.servers[0], lab.add(), lab.add()
    lab.up()
    lab.declare(a, b, c)
    assert_agreed(lab.up(), a, b, c)

    def agreed(*nodes):
        (only,) = {eventually(lambda node=node: lab.cluster(node), 120) for node in nodes}
        return only

    first = agreed(a, b, c)
    checks = lab.checks(b)
    assert having("drift", checks) == set()
    assert {f"etcd at {c.address}", f"peer at {c.address}", f"exposure of {units.ETCD}"} <= having(
        "ok", checks
    )
    assert [report["changes"] for report in lab.up().values()] == [[], [], []]

    # A certificate is renewed under a running node.
    run = b.run(f"systemctl show -P InvocationID {units.ETCD}").stdout
    b.run(f"echo damaged > {ETCD_KEYS}/node.pem")
    checks = lab.checks(a)
    assert f"etcd at {b.address}" in having("fault", checks)
    b.run(f"systemctl start {units.ETCD_CERTIFICATE}")
    assert agreed(a, b) == first
    assert b.run(f"systemctl show -P InvocationID {units.ETCD}").stdout == run

    c.run(f"systemctl stop {units.ETCD}; rm -r {ETCD_DATA}; systemctl start {units.ETCD}")
    assert_agreed(lab.up(), a, b, c)
    second = agreed(a, b, c)
    assert second != first

    # A node that is silent is not left with a cluster of its own unless the operator says so.
    c.run("systemctl stop ssh.socket ssh.service", check=False)
    lab.declare(a, b)
    assert f"--forget {c.address}:22" in lab.up()[c.address]["error"]
    assert agreed(a, b, c) == second
    assert_agreed(lab.up("--forget", f"{c.address}:22"), a)
    assert agreed(a) != second and not active(b, units.ETCD) and not lab.cluster(c)

    lab.operator.cli("down", TENANT, "--yes")
    assert not active(a, units.ETCD)


@pytest.mark.vm
def test_three_servers_from_nothing(lab):
    nodes = lab.servers[0], lab.add(), lab.add()
    lab.declare(*nodes)
    assert_agreed(lab.up(), *nodes)
    assert len({eventually(lambda node=node: lab.cluster(node), 120) for node in nodes}) == 1


@pytest.mark.vm
def test_plain_pyinfra_sets_up_servers_that_go_by_names_and_drops_none(lab):
    nodes = lab.servers[0], lab.add(), lab.add()
    listed = lab.by_names()
    (hosts := lab.operator.policies.with_name("hosts")).mkdir()
    for name, text in scaffold.FILES.items():
        (hosts / name).write_text(text)

    def deploy(*servers):
        lab.operator.write_policy(POLICY, *servers)
        argv = [sys.executable, "-m", "pyinfra", "-y", "inventory.py", "deploy.py"]
        return subprocess.run(argv, cwd=hosts, env=lab.operator.env, capture_output=True, text=True)

    assert (done := deploy(*listed)).returncode == 0, done.stderr
    assert len({eventually(lambda s=s: lab.cluster(s), 120) for s in nodes}) == 1
    done = deploy(*listed[:2])
    assert done.returncode and f"run `casemate up {TENANT}`" in done.stderr
