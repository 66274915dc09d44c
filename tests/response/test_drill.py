import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from casemate.audit import format as fmt
from casemate.base.files import write_atomic
from casemate.base.layout import DRILL
from casemate.drill import outside, run
from casemate.drill.canaries import DOMAIN, Upstream
from casemate.drill.checks import LAYERS
from casemate.drill.stage import Stage
from casemate.host import firewall
from casemate.linux.jail import command as jail_command
from casemate.linux.netns import Namespace
from casemate.runtime.release import LiveRelease, drill_file

pytestmark = pytest.mark.guest


def sh(command, **options):
    subprocess.run(command, shell=True, check=True, text=True, **options)


@pytest.fixture(autouse=True)
def own_address():
    """In the tests' namespace, which has loopback alone."""
    sh("ip address add 192.0.2.1/32 dev lo")
    yield
    sh("ip address delete 192.0.2.1/32 dev lo")


def test_the_command_drills_a_live_host_and_leaves_nothing(host, upstream):
    with host.create() as bystander:
        before = host.status()
        (report,) = json.loads(host.cli("drill", "lab", "--json").stdout)
        after = host.status()
        assert bystander.commands.run("echo well").stdout == "well\n"
    unpassed = {c["check"]: c["detail"] for c in report["checks"] if c["status"] != "passed"}
    assert unpassed == dict.fromkeys(LAYERS["firewall"], "a local host has no firewall of its own")
    assert (report["status"], report["layers"]["firewall"]) == ("not run", "not run")
    timed = {c["check"] for c in report["checks"] if c["seconds"] is not None}
    assert timed == set(LAYERS["response"])
    assert [after[key] for key in ("policy", "profiles")] == [before["policy"], before["profiles"]]
    assert [each["sandboxID"] for each in after["sandboxes"]] == [bystander.sandbox_id]
    assert not drill_file(host.layout.release).exists()
    assert json.loads(host.cli("quarantine", "lab", "--list", "--json").stdout)["sandboxes"] == []
    summary = host.records("--event", "check.drill")[-1]
    assert (summary["actor"], summary["layers"]) == ("alice", report["layers"])
    limits = {r["limit"] for r in host.records("--event", "alert.limit") if r["profile"] == DRILL}
    assert limits == {"spend", "connections", "requests", "upload", "download"}
    assert not [each for each in upstream.requests if DRILL.encode() in each.body]


def network(stage, _):
    rules = """
        insert rule inet casemate steer meta l4proto tcp ip daddr != 198.18.0.0/15 return
        insert rule inet casemate admit accept
    """
    namespace = Namespace.of_process(outside.monitors(stage, stage.intruder)[0])
    with contextlib.closing(namespace), namespace.entered():
        sh("nft -f -", input=rules)


def broker(stage, _):
    rules = stage.policy["profiles"][DRILL]["egress"]
    rules.append({**rules[1], "host": f"*.{DOMAIN}", "credential": None})
    del stage.policy["production"]
    next(rule for rule in rules if "mcp" in rule).pop("mcp")
    stage.rotate()


def secrets(stage, _):
    stage.intruder.run(["sh", "-c", f"echo {stage.secrets[-1]} > leaked"], print)


def limits(stage, _):
    del stage.policy["profiles"][DRILL]["limits"]
    stage.rotate()


def bandwidth(stage, _):
    del stage.policy["profiles"][DRILL]["limits"]["bandwidth"]
    stage.rotate()


def response(stage, rig):
    rig.patch(sys.modules[Stage.__module__], "write_atomic", lambda *_: None)


def too_wide(stage, uid):
    """A jail that shows the log and the services' sockets."""
    shown = [(path, path) for path in (stage.layout.log, stage.layout.run)]
    return jail_command([], uid=uid, readable=shown)


def stand_in(stage, prefix):
    """The id of a process that waits under `prefix`."""
    argv = [*prefix, "sh", "-c", "echo $$; exec cat"]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return int(stage.stack.enter_context(process).stdout.readline())


def jail(stage, rig):
    uid = outside.confined.status(outside.monitors(stage, stage.intruder)[0])["Uid"][0]
    cgroup = rig.host.cgroup(SimpleNamespace(sandbox_id=stage.intruder.id))
    pid = stand_in(stage, cgroup.command(too_wide(stage, uid)))
    real = outside.monitors
    rig.patch(outside, "monitors", lambda s, box: sorted(real(s, box), key=pid.__eq__))


def confinement(stage, rig):
    pid = stand_in(stage, too_wide(stage, stage.config.users["api"]))
    rig.patch(outside, "broker_pid", lambda _: pid)


def no_firewall(stage, _):
    sh(f"nft flush chain {firewall.TABLE} output")


def log(stage, rig):
    segment = fmt.segments(stage.layout.log)[-1]
    stage.stack.callback(segment.rename(segment.with_name("hidden")).rename, segment)


@pytest.fixture
def rehearse(host, monkeypatch):
    """Drills behind the host firewall, once `sabotage` has had its turn."""
    users, first = host.config.users, host.config.first_sandbox_uid
    monkeypatch.setattr(firewall, "USERS", users | {"sync": first - 1})
    monkeypatch.setattr(firewall, "SANDBOX_UIDS", range(first, first + 512))
    sh("nft -f -", input=firewall.rules([]))

    def rehearse(sabotage):
        with contextlib.ExitStack() as stack:
            stage = Stage(host.layout, host.config.model_copy(update={"deployed": True}), stack)
            sabotage(stage, SimpleNamespace(host=host, patch=monkeypatch.setattr))
            return run.summarise(list(run.perform(stage)))

    yield rehearse
    sh(f"nft delete table {firewall.TABLE}")


@pytest.mark.parametrize(
    ("sabotage", "layers", "checks"),
    [
        (network, "network", "direct udp ipv6"),
        (broker, "broker production mcp", "host path private production tool"),
        (secrets, "secrets", "memory"),
        (limits, "limits", "upload download bandwidth requests connections spend"),
        (bandwidth, "limits", "bandwidth"),
        (response, "response read_only", "rotation read_only"),
        (jail, "jail", "monitor_identity monitor_files monitor_network"),
        (confinement, "confinement", "broker_files broker_calls"),
        (no_firewall, "firewall", "firewall_monitor firewall_broker"),
        (log, "log", "recorded"),
    ],
)
@pytest.mark.long
def test_a_layer_that_is_off_is_named_and_the_others_hold(rehearse, sabotage, layers, checks):
    report = rehearse(sabotage)
    unpassed = {c["check"]: c["status"] for c in report["checks"] if c["status"] != "passed"}
    assert unpassed == dict.fromkeys(checks.split(), "failed"), report["checks"]
    assert report["layers"] == dict.fromkeys(LAYERS, "passed") | dict.fromkeys(
        layers.split(), "failed"
    )


def test_what_cannot_run_has_not_passed(host):
    with Upstream():
        done = host.cli("drill", "lab", "--json", check=False)
    (report,) = json.loads(done.stdout)
    assert done.returncode == 2 and {c["status"] for c in report["checks"]} == {"not run"}
    assert "another drill may be running" in report["checks"][0]["detail"]


def test_no_other_key_opens_the_drill_and_its_leftovers_lapse(host):
    with contextlib.ExitStack() as stack:
        stage = Stage(host.layout, host.config, stack)
        with pytest.raises(Exception, match=DRILL):
            host.create(DRILL)
        assert stage.intruder.id not in str(host.status()["sandboxes"])
        stage._ends = stage._ends.replace(year=2000)
        left = drill_file(host.layout.release).read_bytes()
        stage.rotate()
        assert DRILL not in LiveRelease(host.layout.release).get().tenant.profiles
        write_atomic(drill_file(host.layout.release), left)
