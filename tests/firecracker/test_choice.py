"""A host serves on Firecracker only where that works, and otherwise says why."""

import asyncio

import pytest

from casemate.base.errors import CasemateError
from casemate.base.layout import SERVICES
from casemate.firecracker import install
from casemate.linux import cgroups
from casemate.local import offer, root
from casemate.local.files import LocalLayout
from casemate.local.offer import Offer
from casemate.policy.load import load
from casemate.runtime.config import HostConfig
from casemate.runtime.release import Release
from casemate.supervisor import monitors
from tests.rigs import jailer
from tests.rigs.host import TENANT, Host

pytestmark = pytest.mark.guest


@pytest.fixture
def layout(tmp_path, shape):
    policies = Host(tmp_path, "version: 1\nprofiles:\n  base: {image: python}\n").policies
    images = {"kernel": shape.kernel, "agent": shape.agent, "root-python": shape.root}
    release = Release(tenant=load(policies).tenant(TENANT), images=images)
    layout = LocalLayout(tmp_path / "host")
    layout.machines.mkdir(parents=True)
    layout.release.parent.mkdir()
    layout.release.write_text(release.model_dump_json())
    return layout


@pytest.fixture
def config(tmp_path, cgroup, kvm):
    return HostConfig(
        tenant=TENANT,
        host_id="test",
        users=dict.fromkeys(SERVICES, 0),
        first_sandbox_uid=1_890_000_000,
        cgroup=cgroup.name,
        api_port=0,
        monitor="firecracker",
        monitor_dir=tmp_path / "bin",
    )


def boots(config):
    return [path for _, path, _ in jailer.requests(config.monitor_dir)].count("/actions")


async def test_no_kvm_device(layout, config, kvm):
    kvm.unlink()
    with pytest.raises(CasemateError, match=r"no working KVM .*No such file"):
        await monitors.choose(layout, config)


async def test_missing_controller(layout, config, monkeypatch, tmp_path):
    jailer.install(config.monitor_dir)
    (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    for monitor in ("firecracker", "qemu"):
        with pytest.raises(CasemateError, match="no memory cgroup controller"):
            await monitors.choose(layout, config.model_copy(update={"monitor": monitor}))


async def test_old_firecracker(layout, config):
    jailer.install(config.monitor_dir, version="1.16.2", refuse="/actions")
    with pytest.raises(CasemateError, match=r"needs 1\.17\.0"):
        await monitors.choose(layout, config)


async def test_guest_that_never_comes_up(layout, config, cgroup, monkeypatch):
    jailer.install(config.monitor_dir)
    monkeypatch.setattr(monitors, "PROBE_SECONDS", 2)
    with pytest.raises(CasemateError, match=r"cannot boot a guest.*not up after 2 s"):
        await monitors.choose(layout, config)
    assert cgroup.children() == []
    assert not (layout.machines / "probe").exists()


async def test_probe_that_passed_is_repeated_only_for_new_programs(layout, config, monkeypatch):
    jailer.install(config.monitor_dir)
    monkeypatch.setattr(monitors.agent, "listening", lambda _: asyncio.sleep(0))
    for _ in range(2):
        assert (await monitors.choose(layout, config)).isolation == "hardware"
    assert boots(config) == 1
    with (config.monitor_dir / "firecracker").open("a") as program:
        program.write("# another build\n")
    await monitors.choose(layout, config)
    assert boots(config) == 2


def test_local_host_pays_for_a_failing_probe_once(layout, config, monkeypatch, tmp_path, capsys):
    programs = str(jailer.install(config.monitor_dir, refuse="/actions"))
    monkeypatch.setattr(root, "FAILED_PROBES", tmp_path / "failed")
    monkeypatch.setattr(root, "_has_qemu", lambda: True)
    plain = config.model_copy(update={"monitor": "qemu", "monitor_dir": None})
    for _ in range(2):
        assert root.with_monitor(layout, plain, Offer("auto", programs)) == plain
        assert "Not using Firecracker: Firecracker cannot boot" in capsys.readouterr().err
    assert boots(config) == 1
    with pytest.raises(CasemateError, match="a fault"):
        root.with_monitor(layout, plain, Offer("firecracker", programs))
    assert boots(config) == 2


def test_download_is_tried_only_where_kvm_may_work_and_not_at_each_up(monkeypatch, tmp_path):
    tried = []

    def download(*_):
        tried.append(1)
        raise CasemateError("no route")

    monkeypatch.setenv("CASEMATE_HOME", str(tmp_path))
    monkeypatch.setenv(offer.VARIABLE, "auto")
    monkeypatch.setattr(install, "at_hand", lambda _: None)
    monkeypatch.setattr(install, "download", download)
    monkeypatch.setattr(offer, "lack_of_kvm", lambda: "no KVM")
    assert (offer.make(print).lack, tried) == ("no KVM", [])
    monkeypatch.setattr(offer, "lack_of_kvm", lambda: "")
    assert ([offer.make(print).lack for _ in range(2)], tried) == (["no route"] * 2, [1])
    monkeypatch.setenv(offer.VARIABLE, "kvm")
    with pytest.raises(CasemateError, match="use auto, firecracker or qemu"):
        offer.make(print)
