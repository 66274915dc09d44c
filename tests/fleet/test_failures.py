"""Three hosts and three etcd nodes, through a killed leader, a partition and a killed host."""

import contextlib
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import Sandbox, SandboxException
from e2b.exceptions import ServiceBusyException

from tests.fleet.conftest import QUOTA
from tests.rigs.host import eventually, sh

pytestmark = [pytest.mark.guest, pytest.mark.timeout(900), pytest.mark.long]
SITE = {"/workspace": "site"}
STARTS = ("sandbox.create", "sandbox.resume")
ENDS = tuple(f"sandbox.{x}" for x in ("kill", "expire", "lost", "fail", "pause", "seize"))
ENDS += ("workspace.detach",)


class Callers:
    """More of them than the quota has room for. Two take turns to write one workspace."""

    def __init__(self, fleet):
        self.doors, self.done, self.written = list(fleet.hosts), Counter(), []
        self._stop, self._numbers = threading.Event(), itertools.count()
        # A writer starts slowly, and in a crowd may never get a place.
        self.crowded = True
        self._may_leave, self._waiting = threading.Event(), set()
        self._may_leave.set()

    @contextlib.contextmanager
    def calling(self):
        with ThreadPoolExecutor(QUOTA + 2) as pool:
            callers = [pool.submit(self._call, seed) for seed in range(QUOTA + 2)]
            try:
                yield self
            finally:
                self._stop.set()
                self._may_leave.set()
            for caller in callers:
                caller.result()

    def _call(self, seed):
        chance, writes = random.Random(seed), seed < 2
        while not self._stop.wait(chance.uniform(0.2, 0.6)):
            if not (writes or self.crowded):
                continue
            try:
                sandbox = chance.choice(self.doors).create(
                    volume_mounts=SITE if writes else None, timeout=30, request_timeout=30
                )
            except Exception as error:
                self.done["quota" if "quota" in str(error) else "refused"] += 1
                continue
            number, said = next(self._numbers), None
            command = f"echo {number} >> /workspace/turns; sync; " * writes + f"echo {number}"
            with contextlib.suppress(Exception):
                again = chance.choice(self.doors).connect(sandbox, timeout=30, request_timeout=10)
                said = again.commands.run(command, timeout=20).stdout
            if said is not None:
                assert said == f"{number}\n"
                self.done["served"] += 1
                self.written += [number] * writes
                self._waiting.add(seed)
                self._may_leave.wait(20)
                self._waiting.remove(seed)
            with contextlib.suppress(Exception):
                sandbox.kill(request_timeout=20)

    def have_written(self):
        self.crowded = False
        eventually(lambda: self.written, 180)
        self.crowded = True

    def fill_the_quota(self):
        """Left to themselves on a fast machine, they are never all there at once."""
        self._may_leave.clear()
        eventually(lambda: len(self._waiting) >= QUOTA, 180)
        refusals = self.done["quota"]
        eventually(lambda: self.done["quota"] > refusals, 180)
        self._may_leave.set()

    def are_served(self):
        goal = self.done["served"] + 4
        eventually(lambda: self.done["served"] >= goal, 180)


def share_of(host, witness):
    (seen,) = (each for each in witness.holdings()["hosts"] if each["host_id"] == host.host_id)
    return QUOTA if seen["room"] else seen["running"]


def most_at_once(records, starts):
    alive, most = set(), 0
    for record in sorted(records, key=lambda record: record["time"]):
        if starts(record):
            alive.add(record["sandbox"])
        elif record["event"] in ENDS:
            alive.discard(record["sandbox"])
        most = max(most, len(alive))
    return most


def test_the_sdk_is_served_through_every_failure(fleet):
    with Callers(fleet).calling() as callers:
        callers.have_written()
        callers.are_served()
        callers.fill_the_quota()

        fleet.etcd.kill(fleet.etcd.leader())
        fleet.etcd.leader()
        callers.are_served()
        callers.fill_the_quota()
        fleet.etcd.start()

    (home,) = (h for h in fleet.hosts if (h.layout.workspaces / "site").exists())
    door, written = fleet.others(home)[0], callers.written
    eventually(lambda: not Sandbox.list(**door.sdk).next_items())
    writer = home.create(volume_mounts=SITE, timeout=900)
    with Callers(fleet).calling() as callers:
        with home.machine.cut_off():
            eventually(lambda: home.holdings()["etcd"] != "ok")
            callers.are_served()
            # Its sandbox goes on, and so its place and its workspace are not given away.
            assert sh(writer, "echo cut >> /workspace/turns; sync").exit_code == 0
            with pytest.raises(ServiceBusyException, match=r"503.*(agree|cannot be reached)"):
                home.create()
            with pytest.raises(ServiceBusyException, match=r"503.*cannot be reached"):
                door.create(volume_mounts=SITE)
            listed = httpx.get(f"{door.url}/sandboxes", headers={"X-API-Key": door.key}, timeout=30)
            assert listed.headers["Casemate-Hosts-Missing"] == "1"
            assert not callers.written
        fleet.wait_until_whole()
        assert door.connect(writer).files.read("/workspace/turns").endswith("cut\n")

        # Its sandboxes will go on counting, so it must not die with all of the quota.
        home.ask("retire", everything=True)
        eventually(lambda: share_of(home, door) <= QUOTA - 2)
        fleet.etcd.kill(home.machine)
        home.machine.plug(False)
        home.crash()
        callers.doors = fleet.others(home)
        callers.are_served()
        assert not callers.written
        home.machine.plug(True)
        fleet.etcd.start()
        home.start()
        callers.have_written()

    fleet.wait_until_whole()
    eventually(lambda: not Sandbox.list(**door.sdk).next_items())
    turns = door.create(volume_mounts=SITE).files.read("/workspace/turns").split()
    assert Counter(turns) >= Counter([*map(str, written + callers.written), "cut"])
    assert [h for h in fleet.hosts if (h.layout.workspaces / "site").exists()] == [home]

    def writes(record):
        return record["event"] == "workspace.attach" and record["workspace"] == "site"

    records = [record for host in fleet.hosts for record in host.log()]
    assert most_at_once(records, lambda record: record["event"] in STARTS) == QUOTA
    assert most_at_once(records, writes) == 1
    for host in fleet.hosts:
        host.cli("audit", "verify", "lab")


def test_without_etcd_sandboxes_go_on_and_a_new_cluster_learns_what_is_where(fleet):
    sandbox = fleet.hosts[0].create(volume_mounts={"/workspace": "notes"}, timeout=900)
    sandbox.files.write("/workspace/b", "kept")
    (home,) = (h for h in fleet.hosts if (h.layout.workspaces / "notes").exists())
    door = fleet.others(home)[0]
    door.cli("freeze", "lab", "--local")
    eventually(home.layout.agreed("freeze").exists)
    fleet.etcd.wipe()
    try:
        eventually(lambda: all(host.holdings()["etcd"] != "ok" for host in fleet.hosts))
        again = door.connect(sandbox)
        again.set_timeout(1000)
        assert sh(again, "cat /workspace/b").stdout == "kept"
        assert len(Sandbox.list(**door.sdk).next_items()) == 1
        with pytest.raises(ServiceBusyException, match=r"needs the tenant's hosts to agree.*etcd"):
            door.create()
        assert b"to agree" in door.cli("freeze", "lab", "--local", "--lift", check=False).stderr
        assert again.kill()
        with home.machine.cut_off():
            fleet.etcd.start()
            eventually(lambda: door.holdings()["etcd"] == "ok")
            with pytest.raises(ServiceBusyException, match="cannot be reached"):
                door.create(volume_mounts={"/workspace": "notes"})
            assert all(host.layout.freeze.exists() for host in fleet.hosts)
    finally:
        fleet.etcd.start()
        fleet.wait_until_whole()
        door.cli("freeze", "lab", "--local", "--lift")
    assert door.create(volume_mounts={"/workspace": "notes"}).files.read("/workspace/b") == "kept"


def test_a_host_that_is_gone_for_good_is_forgotten(fleet):
    gone, door, _ = fleet.hosts
    sandboxes = [gone.create_here(timeout=900) for _ in range(QUOTA)]
    forget = "drain", "lab", gone.host_id, "--local", "--forget", "--yes"
    assert b"still serving" in door.cli(*forget, check=False).stderr
    with gone.machine.cut_off():
        eventually(lambda: sum(each["answers"] for each in door.holdings()["hosts"]) == 2)
        with pytest.raises(SandboxException, match="quota"):
            door.create()
        for sandbox in sandboxes:
            sandbox.kill()
        door.cli(*forget)
        assert door.create().kill()
