"""The real supervisor code, cells and jails, around a stand-in for the two programs."""

import contextlib
import secrets

import pytest

from casemate.firecracker import install, pin
from casemate.linux.cgroups import Cgroup
from casemate.runtime.release import Artifact
from casemate.supervisor import disks, firecracker_threads, monitors
from casemate.supervisor.cell import Cell
from casemate.supervisor.firecracker import Firecracker
from casemate.supervisor.monitor import Shape
from tests.rigs import jailer
from tests.rigs.firecracker_releases import ReleaseServer

UID = 1_890_000_000


@pytest.fixture
def releases(monkeypatch, tmp_path):
    """An empty cache, and a mock of GitHub that has no release yet."""
    monkeypatch.setenv("CASEMATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(install.VARIABLE, raising=False)
    with ReleaseServer() as server:
        monkeypatch.setattr(pin, "RELEASES_URL", server.url)
        yield server


@pytest.fixture
def kvm(monkeypatch, tmp_path):
    """The stand-in makes no VM, and so no timer thread."""
    (tmp_path / "kvm").touch()
    for module in (monitors, firecracker_threads):
        monkeypatch.setattr(module, "KVM", tmp_path / "kvm")
    monkeypatch.setattr(firecracker_threads, "timer_charged_to", contextlib.nullcontext)
    return tmp_path / "kvm"


@pytest.fixture
def shape(tmp_path):
    images = [tmp_path / name for name in ("kernel", "agent", "root")]
    for path in images:
        path.write_text(path.name)
    return Shape(2, 256 << 20, 16 << 20, *(Artifact(path=path, sha256="") for path in images))


@pytest.fixture
def cgroup():
    parent = Cgroup(f"casemate-test-{secrets.token_hex(4)}")
    yield parent
    parent.destroy()


@pytest.fixture
def monitor_with(tmp_path, kvm):
    def make(**behaviour):
        programs = jailer.install(tmp_path / "bin", **behaviour)
        return Firecracker(programs, tmp_path / "snapshots")

    return make


@pytest.fixture
def new_cell(tmp_path, cgroup, shape):
    made = []

    def make(monitor):
        name = f"cell-{len(made)}"
        made.append(Cell(name, UID + len(made), tmp_path / name, cgroup / name))
        made[-1].build(monitor.limits(shape))
        disks.make(made[-1].disk, shape.disk)
        return made[-1]

    yield make
    for cell in made:
        cell.destroy()
