"""Which kernels a supervisor may boot, and how it tracks two kinds of them."""

import dataclasses
from unittest.mock import AsyncMock

import pytest

from casemate.runtime.ipc import CallError, Message
from casemate.runtime.release import LiveRelease
from casemate.supervisor import reviving

SANDBOX_ID = "aaaaaaaa0000000000000001"


def publish_images(host, images, **fields):
    """`images` maps the name of each kernel image to a seed for its content."""
    seeds = {"agent": "agent", "root-python": "root", "initramfs-debian": "initramfs", **images}
    artifacts = {name: host.image(seed) for name, seed in seeds.items()}
    release = LiveRelease(host.layout.release).get()
    release = release.model_copy(update={"images": artifacts, **fields})
    host.layout.release.write_text(release.model_dump_json())
    host.supervisor.kernels.follow(release)
    return release


def save_on_debian(host):
    saved = host.save(SANDBOX_ID)
    shape = dataclasses.replace(saved.shape, initramfs=host.image("initramfs"))
    host.shelf.saved[SANDBOX_ID] = saved = saved.model_copy(update={"shape": shape})
    return saved


async def test_only_an_emulated_host_boots_a_substitute_kernel(here):
    release = publish_images(here, {"kernel-debian": "debian"}, substitute_kernel=True)
    here.sandboxes.monitor.isolation = "emulated"
    assert here.sandboxes.select_shape(release, "base").kernel_name == "debian"
    here.sandboxes.monitor.isolation = "hardware"
    with pytest.raises(CallError, match="the minimal kernel is not built"):
        await here.sandboxes.clone("base", "key:test")
    status = (await here.supervisor.ping(Message())).body
    assert status["profiles"]["base"].startswith("failed: the minimal kernel is not built")
    assert here.supervisor.kernels.report()["substitute_kernel"] is None


async def test_kvm_does_not_resume_memory_that_holds_an_undeclared_kernel(here):
    release, saved = publish_images(here, {"kernel": "minimal"}), save_on_debian(here)
    here.sandboxes.monitor.isolation = "hardware"
    with pytest.raises(CallError, match=r"holds the debian kernel.*Its files are whole"):
        await reviving.revive(here.sandboxes, here.workspaces, release, saved, "key:test", True)


async def test_each_kernel_is_patched_by_itself_and_dropping_one_is_no_patch(here):
    kernels, here.sandboxes.journal = here.supervisor.kernels, AsyncMock()
    publish_images(here, {"kernel": "minimal 1", "kernel-debian": "debian 1"})
    publish_images(here, {"kernel": "minimal 1", "kernel-debian": "debian 2"})
    publish_images(here, {"kernel": "minimal 1"})
    publish_images(here, {"kernel": "minimal 1", "kernel-debian": "debian 3"})
    await kernels.record()
    versions = [here.image(seed).sha256[:12] for seed in ("debian 1", "debian 3")]
    ((_, record),) = here.sandboxes.journal.record.await_args_list
    assert [record[key] for key in ("kernel_name", "old_kernel", "kernel")] == ["debian", *versions]


async def test_a_moved_sandbox_takes_its_initramfs(here, there):
    save_on_debian(here)
    await there.unpack(await here.pack())
    initramfs = there.shelf.saved[SANDBOX_ID].shape.initramfs
    assert initramfs.path.is_relative_to(there.layout.root)
    assert initramfs.path.read_bytes() == here.image("initramfs").path.read_bytes()
